// Sums of gradients. The functions keep no state, and check every job before they run any.
//
// A sum takes its terms in the order given, in float64 if they are float64 and otherwise in float32, and
// rounds once to the dtype of `out`. The terms of one job have one dtype.

#pragma once

#include <vector>

#include "matrix.h"

namespace splitstep {

// Row r of `out` becomes the sum of the rows i of `values` with `segments[i] == r`, or zero if there is none.
// REQUIRES: the segments are rows of `out`.
struct SegmentSum {
  StridedRows values;
  Ids segments;
  Matrix out;
};

void SumSegments(const std::vector<SegmentSum>& jobs);

struct Term {
  double scale;
  Matrix values;
  Ids ids;  // For MergeRows: the id of each row of `values`.
};

// `out` becomes the sum of the scaled terms, which have as many elements. It may be one of them.
struct WholeSum {
  std::vector<Term> terms;
  Matrix out;
};

void SumWholes(const std::vector<WholeSum>& jobs);

// The int64 `ids` gets the terms' distinct ids in ascending order, and `out` the sum of the scaled rows of
// each. Both need room for all the terms' rows, or for `limit`. REQUIRES: 0 <= id < limit.
struct Merge {
  std::vector<Term> terms;
  int64_t limit;
  Matrix ids, out;
};

// Returns each job's count of distinct ids.
std::vector<int64_t> MergeRows(const std::vector<Merge>& jobs);

}  // namespace splitstep
