// The steps that a table's untouched rows have yet to make, summed up so that any count of them costs one.
//
// With a zero gradient, a step maps a row's columns x to A x, and adds w x[m] / (sqrt(x[v]) + e) to the first
// (see _tables/untouched.py). For each step s there is an entry for the rows that were last updated then: the
// product of the matrices since, and the sum of the quotients since as a Chebyshev series,
//
//   x[m] / (u + E) * sum_n C[n] T_n(y),   where u = sqrt(x[v]) and y = (E - u) / (E + u).
//
// Each quotient has such a series for any E > 0, with r = sqrt(e / E):
//
//   1 / (u + e) = 1 / ((u + E) r) * (1 + 2 sum_{n>0} ((1 - r) / (1 + r))^n T_n(y)).
//
// A step updates only the recent entries. Once x[m] / sqrt(x[v]) has decayed to nothing, a block of entries
// closes, and one matrix carries it on. At the second multiple of the period after s, its boundary, an entry
// stops for good, and its rows go on from there as if they had been updated then. That they are rounded there
// is part of the result, so the store may write them back at any time in the next period, in any order, and
// change no bit of what is read later. After that period the entry is dropped, which bounds the memory.
//
// Threads may share a History while none calls Append.

#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace splitstep {

class History {
 public:
  static constexpr int kMostTerms = 32;
  using Quotient = std::optional<std::pair<int, int>>;  // The columns m and v.

  // The steps from one to its boundary, or to now if that comes first. It is valid until Append.
  struct Leg {
    const double* matrix;  // By rows. After it come E and the series.
    const double* then;    // A matrix that follows, or null.
    int terms;
    int64_t end;
  };

  // Starts with no steps, at step `first`. That must be a multiple of `period`, a power of two.
  History(int columns, Quotient quotient, int64_t period, int64_t first);

  int columns() const { return columns_; }
  const Quotient& quotient() const { return quotient_; }
  bool diagonal() const { return diagonal_; }  // Whether every matrix has been.
  int64_t first() const { return first_; }     // The oldest step from which a row can be caught up.
  int64_t now() const { return now_; }

  // The steps from first() to now(). A step is A by rows, w and e. Appending them anew gives the same bits.
  const std::vector<double>& steps() const { return steps_; }
  int step_size() const { return columns_ * columns_ + 2; }

  // Whether the series can take this step within float32's precision. REQUIRES: step_size() values.
  bool Admits(const double* step) const;
  // Throws, and changes nothing, unless Admits(step). No row may still need what it drops: see above.
  void Append(const double* step);

  int64_t Boundary(int64_t step) const { return (step & -period_) + 2 * period_; }

  // REQUIRES: first() <= step < now().
  Leg LegFrom(int64_t step) const {
    const Block& block = blocks_[(step - first_) >> block_bits_];
    const double* matrix = &block.entries[(step & (BlockSize() - 1)) * Stride(block)];
    const int64_t boundary = Boundary(step);
    return {matrix, block.closed() ? block.then.data() : nullptr, block.terms,
            boundary < now_ ? boundary : now_};
  }

 private:
  struct Block {
    int terms = 0;  // Of each entry's series.
    std::vector<double> entries, then;

    bool closed() const { return !then.empty(); }
  };

  // One step's quotient as a series for one entry: weight * (1, 2 ratio, 2 ratio^2, ...).
  struct Series {
    double weight = 0, ratio = 0;
    int terms = 0;
  };

  int64_t BlockSize() const { return int64_t{1} << block_bits_; }
  int Stride(const Block& block) const { return columns_ * columns_ + 1 + block.terms; }
  size_t FirstLiveBlock() const;
  bool HasDecayed(const double* entry) const;
  Series Expand(const double* entry, int terms, const double* step) const;
  bool Plan(const double* step, std::vector<Series>& plan) const;
  std::vector<double> NewEntry(const double* step) const;
  void Widen(Block& block, int terms) const;
  void Multiply(const double* step, double* matrix) const;

  int columns_;
  Quotient quotient_;
  int64_t period_, first_, now_;
  int block_bits_ = 0;
  bool diagonal_ = true;
  std::vector<Block> blocks_;
  std::vector<double> steps_;
};

}  // namespace splitstep
