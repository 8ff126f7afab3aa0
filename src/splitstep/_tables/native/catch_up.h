// Applies a History to one row that has been loaded into registers. It keeps no state.

#pragma once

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

// The sum of a leg's quotients for kLanes elements, by Clenshaw's recurrence.
template <class T>
void SumQuotients(const T* m, const T* v, T center, const T* series, int terms, T* out) {
  T y[kLanes], next[kLanes], after[kLanes];
  SPLITSTEP_SIMD
  for (int k = 0; k < kLanes; ++k) {
    const T inverse = 1 / (std::sqrt(v[k]) + center);
    y[k] = 2 * center * inverse - 1;
    out[k] = m[k] * inverse;
    next[k] = after[k] = 0;
  }
  for (int n = terms - 1; n > 0; --n) {
    SPLITSTEP_SIMD
    for (int k = 0; k < kLanes; ++k) {
      const T current = (y[k] + y[k]) * next[k] + (series[n] - after[k]);
      after[k] = next[k];
      next[k] = current;
    }
  }
  SPLITSTEP_SIMD
  for (int k = 0; k < kLanes; ++k) out[k] *= y[k] * next[k] + (series[0] - after[k]);
}

template <class T>
void ApplyDiagonal(int n, const History::Leg& leg, T* row, int count) {
  for (int i = 0; i < n; ++i) {
    const int at = i * (n + 1);
    const Factor<T> factor(leg.then ? leg.then[at] * leg.matrix[at] : leg.matrix[at]);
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
// with room for whole lanes. REQUIRES: history.first() <= step, and `until` is now or the step's boundary.
template <class T>
void CatchUpRow(const History& history, int64_t step, int64_t until, T* row, int count) {
  const int n = history.columns();
  while (step < until) {
    const History::Leg leg = history.LegFrom(step);
    step = leg.end;
    alignas(64) T moved[kTile];
    if (leg.terms > 0) {
      const double* entry = leg.matrix + n * n;
      const double scale = leg.then ? leg.then[0] : 1;
      T series[History::kMostTerms];
      for (int i = 0; i < leg.terms; ++i) series[i] = static_cast<T>(entry[1 + i] * scale);
      const T* m = row + Program::ColumnOffset(history.quotient()->first);
      const T* v = row + Program::ColumnOffset(history.quotient()->second);
      for (int at = 0; at < count; at += kLanes) {
        internal::SumQuotients(m + at, v + at, static_cast<T>(entry[0]), series, leg.terms, moved + at);
      }
    }
    if (history.diagonal()) {
      internal::ApplyDiagonal(n, leg, row, count);
    } else {
      internal::ApplyMatrix(n, leg, row, count);
    }
    for (int at = 0; leg.terms > 0 && at < count; at += kLanes) {
      SPLITSTEP_SIMD
      for (int k = 0; k < kLanes; ++k) row[at + k] += moved[at + k];
    }
  }
}

}  // namespace splitstep
