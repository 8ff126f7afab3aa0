// Applies a History to one row that has been loaded into registers. It keeps no state.

#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "history.h"
#include "program.h"

namespace splitstep {
namespace internal {

// A factor, as 0 or 1 plus the rest. Rounding one that is near 1 would err the same way at every step.
template <class T>
class Factor {
 public:
  explicit Factor(double factor) : whole_(factor > 0.5), rest_(static_cast<T>(factor - whole_)) {}

  T operator()(T x) const {
    return std::abs(x) <= std::numeric_limits<T>::max() ? x * whole_ + x * rest_ : x;
  }

 private:
  T whole_, rest_;
};

// The sum of a leg's quotients for N elements, by Clenshaw's recurrence.
template <int N, class T>
void SumQuotients(const T* m, const T* v, const double* entry, double scale, int terms, T* out) {
  const auto center = static_cast<T>(entry[0]);
  const auto series = [&](int n) { return n < terms ? static_cast<T>(entry[1 + n] * scale) : 0; };
  // The first two rounds are written out, since compilers clear an array by a slow call.
  const int top = std::max(terms - 1, 2);
  const T last = series(top), second_last = series(top - 1);
  T y[N], next[N], after[N];
  SPLITSTEP_SIMD
  for (int k = 0; k < N; ++k) {
    const T inverse = 1 / (std::sqrt(v[k]) + center);
    y[k] = 2 * center * inverse - 1;
    out[k] = m[k] * inverse;
    next[k] = (y[k] + y[k]) * last + second_last;
    after[k] = last;
  }
  for (int n = top - 2; n > 0; --n) {
    const T coefficient = series(n);
    SPLITSTEP_SIMD
    for (int k = 0; k < N; ++k) {
      const T current = (y[k] + y[k]) * next[k] + (coefficient - after[k]);
      after[k] = next[k];
      next[k] = current;
    }
  }
  const T coefficient = series(0);
  SPLITSTEP_SIMD
  for (int k = 0; k < N; ++k) out[k] *= y[k] * next[k] + (coefficient - after[k]);
}

// Writes how far a leg's quotients move each element, unless they move none.
template <class T>
bool SumQuotients(const History& history, const History::Leg& leg, const T* row, int count, T* out) {
  if (leg.terms == 0) return false;
  const T* m = row + Program::ColumnOffset(history.quotient()->first);
  const T* v = row + Program::ColumnOffset(history.quotient()->second);
  // Rows that have never been updated are common, and their series is the longest.
  if (m[0] == 0 && std::all_of(m, m + count, [](T x) { return x == 0; })) return false;
  const double* entry = leg.matrix + history.columns() * history.columns();
  const double scale = leg.then ? leg.then[0] : 1;
  int at = 0;
  // The recurrence is one long chain, so the more elements it takes at once, the less the processor waits.
  for (; at + kLanes < count; at += 2 * kLanes) {
    SumQuotients<2 * kLanes>(m + at, v + at, entry, scale, leg.terms, out + at);
  }
  if (at < count) SumQuotients<kLanes>(m + at, v + at, entry, scale, leg.terms, out + at);
  return true;
}

// Scales the first `wanted` of n columns.
template <class T>
void ApplyDiagonal(int n, int wanted, const History::Leg& leg, T* row, int count) {
  for (int i = 0; i < wanted; ++i) {
    const int at = i * (n + 1);
    const double product = leg.then ? leg.then[at] * leg.matrix[at] : leg.matrix[at];
    if (product == 1) continue;
    const Factor<T> factor(product);
    for (T *x = row + Program::ColumnOffset(i), *end = x + count; x < end; x += kLanes) {
      SPLITSTEP_SIMD
      for (int k = 0; k < kLanes; ++k) x[k] = factor(x[k]);
    }
  }
}

// On a diagonal matrix it gives the bits of ApplyDiagonal.
template <class T>
void ApplyMatrix(int n, const History::Leg& leg, T* row, int count) {
  double product[kMostColumns * kMostColumns];
  for (int i = 0; leg.then && i < n; ++i) {
    for (int j = 0; j < n; ++j) {
      double sum = 0;
      for (int k = 0; k < n; ++k) sum += leg.then[i * n + k] * leg.matrix[k * n + j];
      product[i * n + j] = sum;
    }
  }
  const double* matrix = leg.then ? product : leg.matrix;
  for (T* end = row + count; row < end; row += kLanes) {
    T old[kMostColumns][kLanes];
    for (int j = 0; j < n; ++j) std::memcpy(old[j], row + Program::ColumnOffset(j), sizeof(old[j]));
    for (int i = 0; i < n; ++i) {
      T* x = row + Program::ColumnOffset(i);
      const Factor<T> factor(matrix[i * (n + 1)]);
      SPLITSTEP_SIMD
      for (int k = 0; k < kLanes; ++k) x[k] = factor(x[k]);
      for (int j = 0; j < n; ++j) {
        const auto weight = static_cast<T>(matrix[i * n + j]);
        if (j == i || weight == 0) continue;
        SPLITSTEP_SIMD
        for (int k = 0; k < kLanes; ++k) x[k] += weight * old[j][k];
      }
    }
  }
}

}  // namespace internal

// Brings `count` elements of a row from `step` to `until`. Column j is at `row + Program::ColumnOffset(j)`,
// with room for whole lanes. Only the first `wanted` columns are right afterwards.
// REQUIRES: history.first() <= step, and `until` is now or the step's boundary.
template <class T>
void CatchUpRow(const History& history, int64_t step, int64_t until, int wanted, T* row, int count) {
  const int n = history.columns();
  while (step < until) {
    const History::Leg leg = history.LegFrom(step);
    step = leg.end;
    alignas(64) T moved[kTile];
    bool moves = false;
    if constexpr (std::is_same_v<T, float>) moves = internal::SumQuotients(history, leg, row, count, moved);
    if (history.diagonal()) {
      internal::ApplyDiagonal(n, step < until ? n : wanted, leg, row, count);
    } else {
      internal::ApplyMatrix(n, leg, row, count);
    }
    for (int at = 0; moves && at < count; at += kLanes) {
      SPLITSTEP_SIMD
      for (int k = 0; k < kLanes; ++k) row[at + k] += moved[at + k];
    }
  }
}

}  // namespace splitstep
