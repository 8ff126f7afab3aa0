// Copying rows of any dtype out of arrays, and into them. The functions keep no state.

#pragma once

#include <vector>

#include "matrix.h"

namespace splitstep {

// Row `ids[i]` of `table` and row i of `rows`. REQUIRES: one dtype, and ids that are rows of `table`.
struct Move {
  Matrix table;
  Ids ids;
  Matrix rows;
};

// Both check every move before they make any.
void Gather(const std::vector<Move>& moves);
void Scatter(const std::vector<Move>& moves);  // The ids of a move must be distinct.

}  // namespace splitstep
