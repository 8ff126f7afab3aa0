#include "moves.h"

#include <cstring>

#include "ids.h"
#include "parallel.h"

namespace splitstep {
namespace {

constexpr int64_t kRowsAhead = 24;  // About as many as can be on their way from memory.

// Calls `copy(row of the table, row of the rows, bytes)` for each id.
template <class Copy>
void ForEachRow(const std::vector<Move>& moves, const Copy& copy) {
  Pieces pieces;
  for (size_t i = 0; i < moves.size(); ++i) {
    const auto& [table, ids, rows] = moves[i];
    Require(rows.rows == static_cast<int64_t>(ids.size()), "There must be one row for each id.");
    Require(rows.row_bytes() == table.row_bytes(), "The rows are not as wide as the table's.");
    if (table.row_bytes() > 0) pieces.Add(i, rows.rows, table.width);
  }
  pieces.Run([&](const Pieces::Piece& piece, int64_t) {
    const Matrix table = moves[piece.job].table, rows = moves[piece.job].rows;
    const int64_t* ids = moves[piece.job].ids.data();
    const int64_t bytes = table.row_bytes();
    for (int64_t i = piece.begin - kRowsAhead; i < piece.end; ++i) {
      if (i + kRowsAhead < piece.end) Prefetch(table.data + ids[i + kRowsAhead] * bytes, bytes);
      if (i >= piece.begin) copy(table.data + ids[i] * bytes, rows.data + i * bytes, bytes);
    }
  });
}

}  // namespace

void Gather(const std::vector<Move>& moves) {
  ForEachRow(moves, [](const char* held, char* row, int64_t bytes) { std::memmove(row, held, bytes); });
}

void Scatter(const std::vector<Move>& moves) {
  for (const Move& move : moves) RequireDistinct(move.ids, move.table.rows);
  ForEachRow(moves, [](char* held, const char* row, int64_t bytes) { std::memmove(held, row, bytes); });
}

}  // namespace splitstep
