#include "sums.h"

#include <algorithm>

#include "floats.h"
#include "ids.h"
#include "parallel.h"

namespace splitstep {
namespace {

constexpr int64_t kSpan = 1024;  // Elements of a row that are summed at a time.
constexpr int64_t kAddendsAhead = 12;

struct Addend {
  const char* row;
  double scale;
};

// What all three sums come down to: row r of `out` is the sum of `addends[starts[r]]` up to `starts[r + 1]`.
struct RowSums {
  Dtype dtype = Dtype::kFloat32;
  std::vector<Addend> addends;
  std::vector<int64_t> starts;
  Matrix out;

  int64_t rows() const { return starts.size() - 1; }
  int64_t spans_per_row() const { return (out.width + kSpan - 1) / kSpan; }
};

template <class In, class Out>
void SumSpans(const RowSums& sums, int64_t begin, int64_t end) {
  using Stored = typename In::Stored;
  using T = typename In::Wide;
  const Matrix out = sums.out;
  const Addend* addends = sums.addends.data();
  const int64_t total_addends = sums.addends.size(), spans = sums.spans_per_row();
  alignas(64) T total[kSpan];
  int64_t row = begin / spans, offset = begin % spans * kSpan;
  for (int64_t span = begin; span < end; ++span) {
    const int64_t count = std::min(kSpan, out.width - offset);
    const int64_t first = sums.starts[row], last = sums.starts[row + 1];
    if (first == last) ForEachElement(count, [&](int64_t k) { total[k] = 0; });
    for (int64_t i = first; i < last; ++i) {
      if (spans == 1 && i + kAddendsAhead < total_addends) {
        Prefetch(addends[i + kAddendsAhead].row, count * sizeof(Stored));
      }
      const Stored* values = reinterpret_cast<const Stored*>(addends[i].row) + offset;
      const auto scale = static_cast<T>(addends[i].scale);
      if (i == first) {
        ForEachElement(count, [&](int64_t k) { total[k] = In::Widen(values[k]) * scale; });
      } else {
        ForEachElement(count, [&](int64_t k) { total[k] += In::Widen(values[k]) * scale; });
      }
    }
    Store<Out>(total, count, out.At(row, offset));
    offset += kSpan;
    if (offset >= out.width) offset = 0, ++row;
  }
}

void Run(const std::vector<RowSums>& jobs) {
  Pieces pieces;
  for (size_t i = 0; i < jobs.size(); ++i) {
    pieces.Add(i, jobs[i].rows() * jobs[i].spans_per_row(), std::min(kSpan, jobs[i].out.width));
  }
  pieces.Run([&](const Pieces::Piece& piece, int64_t) {
    const RowSums& sums = jobs[piece.job];
    const FlushSubnormals flush;
    WithFormat(sums.dtype, [&](auto format) {
      using In = decltype(format);
      if (sums.out.dtype == sums.dtype) {
        Vectorized([&] { SumSpans<In, In>(sums, piece.begin, piece.end); });
      } else {
        WithFormat(sums.out.dtype,
                   [&](auto out) { SumSpans<In, decltype(out)>(sums, piece.begin, piece.end); });
      }
    });
  });
}

Dtype DtypeOf(const std::vector<Term>& terms, const Matrix& out) {
  Require(!terms.empty(), "A sum needs a term.");
  const Dtype dtype = terms[0].values.dtype;
  Require(IsFloat(dtype) && IsFloat(out.dtype), "Only bfloat16, float16, float32 and float64 can be summed.");
  for (const Term& term : terms) Require(term.values.dtype == dtype, "The terms of a sum differ in dtype.");
  return dtype;
}

RowSums Plan(const SegmentSum& job) {
  const auto& [values, segments, out] = job;
  Require(IsFloat(values.dtype) && IsFloat(out.dtype),
          "Only bfloat16, float16, float32 and float64 can be summed.");
  const int64_t rows = values.rows.size();
  Require(rows == static_cast<int64_t>(segments.size()), "There must be one segment for each row.");
  Require(values.width == out.width, "The rows are not as wide as their sums.");
  RowSums sums{values.dtype, std::vector<Addend>(rows), std::vector<int64_t>(out.rows + 2), out};
  // A counting sort. The counts lie two places on, so that placing the rows leaves the starts behind.
  for (const int64_t segment : segments) ++sums.starts[segment + 2];
  for (int64_t row = 2; row < out.rows + 2; ++row) sums.starts[row] += sums.starts[row - 1];
  for (int64_t i = 0; i < rows; ++i) sums.addends[sums.starts[segments[i] + 1]++] = {values.rows[i], 1};
  sums.starts.pop_back();
  return sums;
}

RowSums Plan(const WholeSum& job) {
  RowSums sums{
      DtypeOf(job.terms, job.out), {}, {0, static_cast<int64_t>(job.terms.size())}, job.out.AsOneRow()};
  for (const Term& term : job.terms) {
    Require(term.values.size() == job.out.size(), "A term is not as large as its sum.");
    sums.addends.push_back({term.values.data, term.scale});
  }
  return sums;
}

RowSums Plan(const Merge& job) {
  RowSums sums{DtypeOf(job.terms, job.out), {}, {}, job.out};
  Ids ids;
  std::vector<Addend> given;
  for (const auto& [scale, values, own] : job.terms) {
    Require(values.rows == static_cast<int64_t>(own.size()), "There must be one row for each id.");
    Require(values.width == job.out.width, "The rows are not as wide as their sums.");
    ids.insert(ids.end(), own.begin(), own.end());
    given.reserve(ids.size());
    for (int64_t i = 0; i < values.rows; ++i) given.push_back({values.At(i), scale});
  }
  const int64_t room = std::min<int64_t>(ids.size(), job.limit);
  Require(job.ids.dtype == Dtype::kInt64, "The merged ids must be int64.");
  Require(job.ids.size() >= room && job.out.rows >= room, "There is no room for the merged rows.");

  const SortedKeys sorted(ids, job.limit);
  sums.addends.resize(sorted.size());
  sums.starts.resize(sorted.size() + 1);
  int64_t found = 0;
  for (int64_t i = 0, previous = -1; i < sorted.size(); ++i) {
    found += sorted.key(i) != previous;
    job.ids.As<int64_t>()[found - 1] = previous = sorted.key(i);
    sums.starts[found] = i + 1;
    sums.addends[i] = given[sorted.position(i)];
  }
  sums.starts.resize(found + 1);
  return sums;
}

template <class Job>
std::vector<RowSums> PlanAndRun(const std::vector<Job>& jobs) {
  int64_t rows = 0;
  for (const Job& job : jobs) rows += job.out.rows;
  std::vector<RowSums> sums(jobs.size());
  ParallelFor(jobs.size(), 8 * rows, [&](int64_t i) { sums[i] = Plan(jobs[i]); });
  Run(sums);
  return sums;
}

}  // namespace

void SumSegments(const std::vector<SegmentSum>& jobs) { PlanAndRun(jobs); }

void SumWholes(const std::vector<WholeSum>& jobs) { PlanAndRun(jobs); }

std::vector<int64_t> MergeRows(const std::vector<Merge>& jobs) {
  std::vector<int64_t> counts;
  for (const RowSums& sums : PlanAndRun(jobs)) counts.push_back(sums.rows());
  return counts;
}

}  // namespace splitstep
