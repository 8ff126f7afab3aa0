#include "passes.h"

#include "ids.h"
#include "parallel.h"
#include "tiles.h"

namespace splitstep {
namespace {

using Kind = Pass::Kind;

bool Writes(const Pass& pass) { return pass.kind == Kind::kUpdate || pass.kind == Kind::kCatchUp; }

void Check(const Pass& pass) {
  const int columns = pass.columns.size();
  Require(columns >= 1 && columns <= kMostColumns, "A table has from 1 to 16 columns.");
  const Matrix& first = pass.columns[0];
  for (const Matrix& column : pass.columns) {
    Require(IsFloat(column.dtype), "A column must be bfloat16, float16, float32 or float64.");
    Require(column.rows == first.rows && column.width == first.width, "A table's columns differ in shape.");
  }
  const int64_t given = pass.ids ? pass.ids->size() : first.rows;
  if (pass.ids && pass.kind != Kind::kRead) RequireDistinct(*pass.ids, first.rows);

  if (pass.program) {
    Require(pass.program->columns() <= columns, "The program needs more columns.");
    Require(pass.program->scalars() <= static_cast<int>(pass.scalars.size()),
            "The program needs more scalars.");
    Require(static_cast<int>(pass.program->results().size()) == (pass.kind == Kind::kUpdate ? columns : 1),
            "An update has a result for each column, and a reduction has one.");
    Require(IsFloat(pass.gradient.dtype), "A gradient must be bfloat16, float16, float32 or float64.");
    Require(pass.gradient.rows == given, "The gradient must have one row for each id, or all the rows.");
    Require(pass.gradient.width == first.width, "The gradient's rows are not as wide as the table's.");
  }
  if (pass.kind == Kind::kRead) {
    Require(pass.read_column >= 0 && pass.read_column < columns, "The table has no such column.");
    Require(pass.out.dtype == first.dtype, "The rows differ from the table in dtype.");
    Require(pass.out.rows == given && pass.out.width == first.width, "There must be one row for each id.");
  }

  Require(pass.program || pass.history, "Catching up needs a history.");
  if (pass.history) {
    Require(pass.history->columns() == columns, "The history is of another count of columns.");
    Require(pass.last_steps.dtype == Dtype::kUint32 && pass.last_steps.size() == first.rows,
            "The last steps must be one uint32 for each row.");
    for (const Matrix& column : pass.columns) {
      Require(column.dtype == first.dtype && column.item_bytes >= 4,
              "Only columns that are all float32 or all float64 can be caught up.");
    }
    Require(!pass.history->quotient() || first.dtype == Dtype::kFloat32,
            "A quotient's series is for float32.");
    Require(pass.kind != Kind::kCatchUp || pass.until <= pass.history->now(), "That step is yet to come.");
  }
}

std::vector<uint32_t> MissedSteps(const Pass& pass, const TiledPass& tiled) {
  const History& history = *pass.history;
  const uint32_t* last_steps = pass.last_steps.As<uint32_t>();
  const auto now = static_cast<uint32_t>(history.now());
  std::vector<uint32_t> missed(tiled.rows);
  uint32_t most = 0;
  for (int64_t i = 0; i < tiled.rows; ++i) {
    missed[i] = now - last_steps[tiled.ids ? tiled.ids[i] : i];
    most = std::max(most, missed[i]);
  }
  Require(most <= history.now() - history.first(), "A row's last step is not in the history.");
  if (pass.kind == Kind::kCatchUp && pass.until != history.now()) {
    for (const uint32_t steps : missed) {
      Require(history.Boundary(history.now() - steps) == pass.until, "A row can stop only at its boundary.");
    }
  }
  return missed;
}

TiledPass Tile(Pass& pass) {
  Check(pass);
  TiledPass tiled;
  tiled.pass = &pass;
  tiled.in_float64 = pass.gradient.dtype == Dtype::kFloat64 && !pass.history;
  for (const Matrix& column : pass.columns) tiled.in_float64 |= column.dtype == Dtype::kFloat64;
  if (pass.program && pass.program->columns() == 0 && pass.kind != Kind::kUpdate) pass.history = nullptr;
  for (int j = 0; j < static_cast<int>(pass.columns.size()); ++j) {
    if (pass.history || pass.program->Reads(j)) tiled.loaded.push_back(j);
  }

  pass.all_rows &= pass.ids.has_value();
  if (pass.all_rows) {
    const SortedKeys sorted(*pass.ids, pass.columns[0].rows);
    for (int64_t i = 0; i < sorted.size(); ++i) tiled.sparse.emplace_back(sorted.key(i), sorted.position(i));
  } else if (!pass.ids && !pass.history) {
    for (Matrix& column : pass.columns) column = column.AsOneRow();
    pass.gradient = pass.gradient.AsOneRow();
  }
  const bool by_ids = pass.ids && !pass.all_rows;
  tiled.ids = by_ids ? pass.ids->data() : nullptr;
  tiled.rows = by_ids ? pass.ids->size() : pass.columns[0].rows;
  tiled.width = pass.columns[0].width;
  tiled.stride = pass.history ? (tiled.width + kLanes - 1) / kLanes * kLanes : tiled.width;
  tiled.rows_per_tile = std::max<int64_t>(1, kTile / std::max<int64_t>(1, tiled.stride));
  tiled.tiles_per_row = (tiled.width + kTile - 1) / kTile;
  if (pass.history) tiled.missed = MissedSteps(pass, tiled);
  return tiled;
}

template <class T>
double RunTiles(const TiledPass& tiled, int64_t begin, int64_t end) {
  const Program* program = tiled.pass->program;
  T* memory = Workspace<T>(program ? program->memory() : Program::ColumnOffset(kMostColumns));
  const FlushSubnormals flush;
  if (program) program->Prepare(tiled.pass->scalars.data(), memory);
  double total;
  Vectorized([&] { total = TileRunner<T>(tiled, memory).Run(begin, end); });
  return total;
}

void RecordLastSteps(const TiledPass& tiled) {
  const Pass& pass = *tiled.pass;
  const auto step = static_cast<uint32_t>(pass.kind == Kind::kUpdate ? pass.history->now() + 1 : pass.until);
  uint32_t* last_steps = pass.last_steps.As<uint32_t>();
  for (int64_t i = 0; i < tiled.rows; ++i) last_steps[tiled.ids ? tiled.ids[i] : i] = step;
}

}  // namespace

std::vector<double> RunPasses(std::vector<Pass>& passes) {
  int64_t ids = 0;
  for (const Pass& pass : passes) ids += pass.ids && pass.history ? pass.ids->size() : 0;
  std::vector<TiledPass> tiled(passes.size());
  ParallelFor(passes.size(), 8 * ids, [&](int64_t i) { tiled[i] = Tile(passes[i]); });

  Pieces pieces;
  for (size_t i = 0; i < tiled.size(); ++i) pieces.Add(i, tiled[i].tiles(), kTile);
  std::vector<double> partials(pieces.all().size());
  pieces.Run([&](const Pieces::Piece& piece, int64_t i) {
    const TiledPass& own = tiled[piece.job];
    partials[i] = (own.in_float64 ? RunTiles<double> : RunTiles<float>)(own, piece.begin, piece.end);
  });

  std::vector<double> totals;
  for (size_t i = 0; i < passes.size(); ++i) {
    totals.push_back(Neutral(passes[i].kind));
    if (passes[i].history && Writes(passes[i])) RecordLastSteps(tiled[i]);
  }
  for (size_t i = 0; i < partials.size(); ++i) {
    const size_t job = pieces.all()[i].job;
    totals[job] = Combine(passes[job].kind, totals[job], partials[i]);
  }
  return totals;
}

}  // namespace splitstep
