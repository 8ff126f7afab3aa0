// How a Pass works through its rows, a tile at a time. Only passes.cc uses it.

#pragma once

#include <algorithm>
#include <limits>

#include "catch_up.h"
#include "passes.h"

namespace splitstep {

// A pass that has been checked, and cut into tiles: several narrow rows, or part of a wide one.
struct TiledPass {
  const Pass* pass = nullptr;
  bool in_float64 = false;
  const int64_t* ids = nullptr;  // Of the rows to visit, or null if they are 0, 1, 2 and so on.
  int64_t rows = 0, width = 0;
  int64_t stride = 0;  // Between rows in a register. Catching up pads them to whole lanes.
  int64_t rows_per_tile = 1, tiles_per_row = 1;
  std::vector<int> loaded;       // The columns that are needed.
  std::vector<uint32_t> missed;  // With a history: how many steps each visited row lags.
  std::vector<std::pair<int64_t, int64_t>>
      sparse;  // With `all_rows`: each id, ascending, and its gradient's row.

  int64_t tiles() const { return (rows + rows_per_tile - 1) / rows_per_tile * tiles_per_row; }
};

inline double Combine(Pass::Kind kind, double a, double b) {
  return kind != Pass::Kind::kMax ? a + b : (a > b) | (a != a) ? a : b;
}

inline double Neutral(Pass::Kind kind) {
  return kind == Pass::Kind::kMax ? -std::numeric_limits<double>::infinity() : 0;
}

// Runs tiles on one thread, computing in T.
template <class T>
class TileRunner {
 public:
  // `memory` has the program's registers, with the uniform ones filled.
  TileRunner(const TiledPass& tiled, T* memory) : tiled_(tiled), pass_(*tiled.pass), memory_(memory) {}

  // Returns the tiles' part of a reduction.
  double Run(int64_t begin, int64_t end) {
    std::fill_n(totals_, kLanes, Neutral(pass_.kind));
    for (int64_t tile = begin; tile < end; ++tile) {
      MoveTo(tile);
      const int size = static_cast<int>((rows_ - 1) * tiled_.stride + count_);
      if (tile == begin) ahead_ = first_;
      PrefetchUpTo(first_ + rows_);
      for (const int j : tiled_.loaded) LoadRows(pass_.columns[j], tiled_.ids, Program::ColumnOffset(j));
      if (pass_.history) CatchUp();
      if (pass_.program) {
        if (pass_.program->gradient().used()) LoadGradient();
        // The next tile's rows arrive a few at a time, since the processor can wait for only so many.
        const auto& body = pass_.program->body();
        const int64_t each = rows_ / static_cast<int64_t>(body.size() + 1) + 1;
        for (const Operation& operation : body) {
          PrefetchUpTo(std::min(ahead_ + each, first_ + 2 * rows_));
          Execute(operation, memory_, size);
        }
      }
      Finish();
    }
    double total = Neutral(pass_.kind);
    for (const double lane : totals_) total = Combine(pass_.kind, total, lane);
    return total;
  }

 private:
  void MoveTo(int64_t tile) {
    const bool wide = tiled_.tiles_per_row > 1;
    first_ = wide ? tile / tiled_.tiles_per_row : tile * tiled_.rows_per_tile;
    rows_ = std::min(tiled_.rows_per_tile, tiled_.rows - first_);
    offset_ = wide ? tile % tiled_.tiles_per_row * kTile : 0;
    count_ = static_cast<int>(std::min<int64_t>(kTile, tiled_.width - offset_));
  }

  void PrefetchUpTo(int64_t end) {
    if (!tiled_.ids) return;
    for (end = std::min(end, tiled_.rows); ahead_ < end; ++ahead_) {
      for (const int j : tiled_.loaded) {
        Prefetch(pass_.columns[j].At(tiled_.ids[ahead_]), pass_.columns[j].row_bytes());
      }
      if (pass_.history && tiled_.missed[ahead_] > 0) {
        Prefetch(pass_.history->LegFrom(pass_.history->now() - tiled_.missed[ahead_]).matrix, 128);
      }
    }
  }

  // Calls `function(elements in the array, their place in a register, their count)` for the tile's rows.
  template <class Function>
  void ForEachRun(const Matrix array, const int64_t* ids, const Function& function) const {
    const bool contiguous = !ids && tiled_.stride == tiled_.width;
    const int64_t runs = contiguous ? 1 : rows_, count = contiguous ? rows_ * count_ : count_;
    const int64_t first = first_, offset = offset_, stride = tiled_.stride;
    for (int64_t r = 0; r < runs; ++r)
      function(array.At(ids ? ids[first + r] : first + r, offset), r * stride, count);
  }

  void LoadRows(const Matrix& array, const int64_t* ids, int32_t offset) {
    T* to = memory_ + offset;
    WithFormat(array.dtype, [&](auto format) {
      ForEachRun(array, ids, [to](const char* from, int64_t at, int64_t count) {
        Load<decltype(format)>(from, count, to + at);
      });
    });
  }

  void StoreRows(int32_t offset, const Matrix& array, const int64_t* ids) {
    const T* from = memory_ + offset;
    WithFormat(array.dtype, [&](auto format) {
      ForEachRun(array, ids, [from](char* to, int64_t at, int64_t count) {
        Store<decltype(format)>(from + at, count, to);
      });
    });
  }

  void LoadGradient() {
    const int32_t offset = pass_.program->gradient().offset;
    if (!pass_.all_rows) return LoadRows(pass_.gradient, nullptr, offset);
    T* to = memory_ + offset;
    std::fill_n(to, kTile, T{0});
    const auto& sparse = tiled_.sparse;
    auto row = std::lower_bound(sparse.begin(), sparse.end(), std::pair<int64_t, int64_t>(first_, 0));
    for (; row != sparse.end() && row->first < first_ + rows_; ++row) {
      WithFormat(pass_.gradient.dtype, [&](auto format) {
        const char* from = pass_.gradient.At(row->second, offset_);
        Load<decltype(format)>(from, count_, to + (row->first - first_) * tiled_.stride);
      });
    }
  }

  void CatchUp() {
    const int64_t now = pass_.history->now(), until = pass_.kind == Pass::Kind::kCatchUp ? pass_.until : now;
    const int wanted = pass_.kind == Pass::Kind::kRead ? pass_.read_column + 1 : pass_.history->columns();
    for (int64_t r = 0; r < rows_; ++r) {
      if (!pass_.program || r % 2 == 0) PrefetchUpTo(ahead_ + 1);
      CatchUpRow(*pass_.history, now - tiled_.missed[first_ + r], until, wanted, memory_ + r * tiled_.stride,
                 count_);
    }
  }

  void Finish() {
    if (pass_.kind == Pass::Kind::kSum || pass_.kind == Pass::Kind::kMax) return Reduce();
    const bool read = pass_.kind == Pass::Kind::kRead;
    for (int j = 0; j < static_cast<int>(pass_.columns.size()); ++j) {
      if (read ? j != pass_.read_column : !pass_.history && !pass_.program->Changes(j)) continue;
      const int32_t offset = pass_.program ? pass_.program->results()[j].offset : Program::ColumnOffset(j);
      StoreRows(offset, read ? pass_.out : pass_.columns[j], read ? nullptr : tiled_.ids);
    }
  }

  // Element k of a row goes to lane k % kLanes, whatever the instruction set.
  void Reduce() {
    const Pass::Kind kind = pass_.kind;
    for (int64_t r = 0; r < rows_; ++r) {
      const T* values = memory_ + pass_.program->results()[0].offset + r * tiled_.stride;
      int at = 0;
      for (; at + kLanes <= count_; at += kLanes) {
        SPLITSTEP_SIMD
        for (int k = 0; k < kLanes; ++k) totals_[k] = Combine(kind, totals_[k], values[at + k]);
      }
      for (int k = 0; k < (count_ & (kLanes - 1)); ++k)
        totals_[k] = Combine(kind, totals_[k], values[at + k]);
    }
  }

  const TiledPass& tiled_;
  const Pass& pass_;
  T* const memory_;
  int64_t first_ = 0, rows_ = 0, offset_ = 0;  // The tile: which of the visited rows, and where in them.
  int count_ = 0;                              // Elements of each of its rows.
  int64_t ahead_ = 0;                          // The first visited row that has not been prefetched.
  double totals_[kLanes];
};

}  // namespace splitstep
