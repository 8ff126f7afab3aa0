#include "history.h"

#include <algorithm>
#include <cmath>

#include "matrix.h"
#include "program.h"
#include "simd.h"

namespace splitstep {
namespace {

constexpr int kMostBlockBits = 7;  // A step updates every open entry and every closed block: this evens them.
// What one step may leave out, relative to a step's size. A hundred such come to float32's precision.
constexpr double kNegligible = 0x1p-30;

std::vector<double> Identity(int columns) {
  std::vector<double> matrix(columns * columns);
  for (int i = 0; i < columns; ++i) matrix[i * (columns + 1)] = 1;
  return matrix;
}

}  // namespace

History::History(int columns, Quotient quotient, int64_t period, int64_t first)
    : columns_(columns), quotient_(quotient), period_(period), first_(first), now_(first) {
  Require(columns >= 1 && columns <= kMostColumns, "A history has from 1 to 16 columns.");
  Require(period >= 1 && period <= 1 << 24 && (period & (period - 1)) == 0,
          "A history's period must be a power of two, up to 2^24.");
  Require(first >= 0 && first <= INT64_MAX / 2 && first % period == 0,
          "A history must start at a multiple of its period.");
  if (quotient) {
    const auto [m, v] = *quotient;
    Require(m > 0 && m < columns && v > 0 && v < columns && m != v,
            "A history's quotient must be of two columns other than the first.");
  }
  block_bits_ = std::min(kMostBlockBits, __builtin_ctzll(period));
}

// The first block that has not reached its boundary.
size_t History::FirstLiveBlock() const {
  return std::max<int64_t>(0, (now_ & -period_) - period_ - first_) >> block_bits_;
}

bool History::HasDecayed(const double* entry) const {
  if (!quotient_) return true;
  const double m = entry[quotient_->first * (columns_ + 1)], v = entry[quotient_->second * (columns_ + 1)];
  return m * m <= kNegligible * kNegligible * v;
}

History::Series History::Expand(const double* entry, int terms, const double* step) const {
  const int size = columns_ * columns_;
  const double w = step[size], e = step[size + 1];
  if (w == 0 || HasDecayed(entry)) return {};
  // In terms of the row as it was, the step adds (w m / root) x[m] / (u + e / root).
  const double m = entry[quotient_->first * (columns_ + 1)];
  const double root = std::sqrt(entry[quotient_->second * (columns_ + 1)]);
  const double r = std::sqrt(e / (root * entry[size]));
  Series series{w * m / (root * r), (1 - r) / (1 + r), 1};
  const double ratio = std::abs(series.ratio), so_far = terms > 0 ? std::abs(entry[size + 1]) : 0;
  const double allowed = kNegligible * (so_far + std::abs(w)) * (1 - ratio);
  for (double next = 2 * std::abs(series.weight) * ratio; !(next <= allowed); next *= ratio) {
    if (++series.terms > kMostTerms) break;
  }
  return series;
}

// The entry for the rows that are current before `step`, without its series.
std::vector<double> History::NewEntry(const double* step) const {
  std::vector<double> entry = Identity(columns_);
  double center = step[columns_ * columns_ + 1];
  if (quotient_) {
    // Any E is right. The series is shortest near the e of the steps that will weigh most.
    const double m = std::abs(step[quotient_->first * (columns_ + 1)]);
    const double root = std::sqrt(step[quotient_->second * (columns_ + 1)]);
    if (m < root && root < 1) center *= 1 + std::min(3.0, (1 - root) / (root - m));
  }
  entry.push_back(static_cast<float>(center));
  return entry;
}

// Gives the series that `step` adds to each open entry and then to the new one, unless it does not fit.
bool History::Plan(const double* step, std::vector<Series>& plan) const {
  const int n = columns_;
  if (!std::all_of(step, step + step_size(), [](double x) { return std::isfinite(x); })) return false;
  if (!quotient_) return step[n * n] == 0;

  const auto [m, v] = *quotient_;
  for (int j = 0; j < n; ++j) {
    if ((j != m && step[m * n + j] != 0) || (j != v && step[v * n + j] != 0)) return false;
    if (j != 0 && step[j * n] != 0) return false;
  }
  // A quotient that has decayed must never grow back.
  const double m_decay = step[m * (n + 1)], v_decay = step[v * (n + 1)], e = step[n * n + 1];
  if (m_decay * m_decay > v_decay || e < 1e-30 || e > 1e30) return false;

  for (size_t b = FirstLiveBlock(); b < blocks_.size(); ++b) {
    const Block& block = blocks_[b];
    if (block.closed()) continue;
    for (size_t at = 0; at < block.entries.size(); at += Stride(block)) {
      plan.push_back(Expand(&block.entries[at], block.terms, step));
    }
  }
  plan.push_back(Expand(NewEntry(step).data(), 0, step));
  return std::all_of(plan.begin(), plan.end(), [](const Series& s) { return s.terms <= kMostTerms; });
}

bool History::Admits(const double* step) const {
  const FlushSubnormals flush;
  std::vector<Series> plan;
  return Plan(step, plan);
}

void History::Widen(Block& block, int terms) const {
  if (terms <= block.terms) return;
  const size_t old_stride = Stride(block), count = block.entries.size() / old_stride;
  block.terms = terms;
  std::vector<double> entries(count * Stride(block));
  for (size_t i = 0; i < count; ++i) {
    std::copy_n(&block.entries[i * old_stride], old_stride, &entries[i * Stride(block)]);
  }
  block.entries = std::move(entries);
}

// matrix = A matrix
void History::Multiply(const double* step, double* matrix) const {
  const int n = columns_;
  if (diagonal_) {
    for (int i = 0; i < n * n; i += n + 1) matrix[i] *= step[i];
    return;
  }
  for (int j = 0; j < n; ++j) {
    double old[kMostColumns];
    for (int k = 0; k < n; ++k) old[k] = matrix[k * n + j];
    for (int i = 0; i < n; ++i) {
      double sum = 0;
      for (int k = 0; k < n; ++k) sum += step[i * n + k] * old[k];
      matrix[i * n + j] = sum;
    }
  }
}

void History::Append(const double* step) {
  const FlushSubnormals flush;
  std::vector<Series> plan;
  Require(Plan(step, plan), "The history has a step that cannot be caught up.");
  const int size = columns_ * columns_;
  for (int i = 0; i < size; ++i) diagonal_ &= i % (columns_ + 1) == 0 || step[i] == 0;
  steps_.insert(steps_.end(), step, step + step_size());

  if (now_ % BlockSize() == 0) blocks_.emplace_back();
  std::vector<double> fresh = NewEntry(step);
  fresh.resize(Stride(blocks_.back()));
  blocks_.back().entries.insert(blocks_.back().entries.end(), fresh.begin(), fresh.end());

  const Series* series = plan.data();
  for (size_t b = FirstLiveBlock(); b < blocks_.size(); ++b) {
    Block& block = blocks_[b];
    if (block.closed()) {
      Multiply(step, block.then.data());
      continue;
    }
    const int64_t count = block.entries.size() / Stride(block);
    for (int64_t i = 0; i < count; ++i) {
      if (quotient_) {
        Widen(block, series->terms);
        double* sum = &block.entries[i * Stride(block)] + size + 1;
        for (int n = 0; n < block.terms; ++n) sum[n] *= step[0];
        double term = series->weight;
        for (int n = 0; n < series->terms; ++n, term *= series->ratio) sum[n] += n == 0 ? term : 2 * term;
        ++series;
      }
      Multiply(step, &block.entries[i * Stride(block)]);
    }
    if (count == BlockSize() && HasDecayed(&block.entries[(count - 1) * Stride(block)])) {
      block.then = Identity(columns_);
      block.entries.shrink_to_fit();
    }
  }

  if (++now_ - first_ == 3 * period_) {
    blocks_.erase(blocks_.begin(), blocks_.begin() + (period_ >> block_bits_));
    steps_.erase(steps_.begin(), steps_.begin() + period_ * step_size());
    first_ += period_;
  }
}

}  // namespace splitstep
