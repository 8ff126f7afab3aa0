// One pass over some rows of a table: load them, catch them up, run a program, and do something with the
// result. Updates, reductions and caught-up reads are all such passes, so they see the same bits.

#pragma once

#include <optional>
#include <vector>

#include "history.h"
#include "matrix.h"
#include "program.h"

namespace splitstep {

// A pass owns only its ids and scalars. Nothing else may write its arrays or its history while it runs.
struct Pass {
  enum class Kind {
    kUpdate,   // Writes the program's results to the columns. The rows are then one step past the history.
    kSum,      // Reduces the program's one result.
    kMax,      // Likewise.
    kRead,     // Writes the column `read_column` to `out`. It has no program.
    kCatchUp,  // Writes the columns back, as of the step `until`. It has no program.
  };

  Kind kind = Kind::kUpdate;
  std::vector<Matrix> columns;
  std::optional<Ids> ids;  // Without them, all rows. REQUIRES: they are rows of the columns.

  const Program* program = nullptr;
  std::vector<double> scalars;
  Matrix gradient;        // A row for each id.
  bool all_rows = false;  // Whether the rows that `ids` lacks take part too, with a zero gradient.

  const History* history = nullptr;  // If null, every row is current.
  Matrix last_steps;                 // For each row, the low 32 bits of the step that it has reached.
  int64_t until = 0;

  int read_column = 0;
  Matrix out;
};

// Checks every pass, then runs them all. Returns the value of each reduction, and 0 for each other pass.
// Passes that write must be of different tables.
std::vector<double> RunPasses(std::vector<Pass>& passes);

}  // namespace splitstep
