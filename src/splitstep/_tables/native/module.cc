// The module splitstep._tables._native. Its stub, _native.pyi, documents it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "arrays.h"
#include "ids.h"
#include "key_module.h"
#include "moves.h"
#include "parallel.h"
#include "passes.h"
#include "sums.h"

namespace splitstep {
namespace {

// A job arrives as a tuple of `N` fields.
template <size_t N>
std::array<nb::handle, N> Fields(nb::handle job) {
  if (!PyTuple_Check(job.ptr()) || PyTuple_GET_SIZE(job.ptr()) != N) {
    throw nb::type_error(("Expected a tuple of " + std::to_string(N) + ".").c_str());
  }
  std::array<nb::handle, N> fields;
  for (size_t i = 0; i < N; ++i) fields[i] = PyTuple_GET_ITEM(job.ptr(), i);
  return fields;
}

template <class T>
T Cast(nb::handle value, const char* expected) {
  T result{};
  if (value.is_none() || !nb::try_cast(value, result)) throw nb::type_error(expected);
  return result;
}

// Takes (columns, history, last steps) into `pass`.
void SetTable(Pass& pass, nb::handle table, bool writes, Arrays& arrays) {
  const auto view = [&](nb::handle array) { return writes ? arrays.Output(array) : arrays.Input(array); };
  const auto [columns, history, last_steps] = Fields<3>(table);
  for (const nb::handle column : columns) pass.columns.push_back(view(column));
  Require(!pass.columns.empty(), "A table needs a column.");
  if (history.is_none()) return;
  pass.history = Cast<const History*>(history, "Expected a History.");
  pass.last_steps = view(last_steps);
}

void SetIds(Pass& pass, nb::handle ids, Arrays& arrays) {
  if (!ids.is_none()) pass.ids = arrays.RowIds(ids, pass.columns[0].rows);
}

// Each function takes a tuple of jobs, which keeps their programs and histories alive without the GIL.
std::vector<double> RunPrograms(const nb::tuple& jobs) {
  Arrays arrays;
  std::vector<Pass> passes;
  for (const nb::handle job : jobs) {
    const auto [kind, table, program, scalars, ids, gradient, all_rows] = Fields<7>(job);
    Pass& pass = passes.emplace_back();
    const auto name = Cast<std::string>(kind, "Expected the name of a kind of pass.");
    Require(name == "update" || name == "sum" || name == "max", "A program can update, sum or find the max.");
    pass.kind = name == "update" ? Pass::Kind::kUpdate : name == "sum" ? Pass::Kind::kSum : Pass::Kind::kMax;
    SetTable(pass, table, pass.kind == Pass::Kind::kUpdate, arrays);
    SetIds(pass, ids, arrays);
    pass.program = Cast<const Program*>(program, "Expected a Program.");
    pass.scalars = Cast<std::vector<double>>(scalars, "Expected a sequence of scalars.");
    pass.gradient = arrays.Input(gradient);
    pass.all_rows = Cast<bool>(all_rows, "Expected a bool.");
  }
  std::vector<double> totals;
  WithoutGil([&] { totals = RunPasses(passes); });
  return totals;
}

void ReadCaughtUp(const nb::tuple& jobs) {
  Arrays arrays;
  std::vector<Pass> passes;
  for (const nb::handle job : jobs) {
    const auto [table, column, ids, out] = Fields<4>(job);
    Pass& pass = passes.emplace_back();
    pass.kind = Pass::Kind::kRead;
    SetTable(pass, table, false, arrays);
    SetIds(pass, ids, arrays);
    pass.read_column = Cast<int>(column, "Expected the number of a column.");
    pass.out = arrays.Output(out);
  }
  WithoutGil([&] { RunPasses(passes); });
}

void CatchUp(nb::handle table, nb::handle ids, int64_t until) {
  Arrays arrays;
  std::vector<Pass> passes(1);
  passes[0].kind = Pass::Kind::kCatchUp;
  passes[0].until = until;
  SetTable(passes[0], table, true, arrays);
  SetIds(passes[0], ids, arrays);
  WithoutGil([&] { RunPasses(passes); });
}

void MoveRows(const nb::tuple& jobs, bool scatter) {
  Arrays arrays;
  std::vector<Move> moves;
  for (const nb::handle job : jobs) {
    const auto [table, ids, rows] = Fields<3>(job);
    Arrays::RequireSameDtype(table, rows);
    const Matrix held = scatter ? arrays.Output(table) : arrays.Input(table);
    moves.push_back(
        {held, arrays.RowIds(ids, held.rows), scatter ? arrays.Input(rows) : arrays.Output(rows)});
  }
  WithoutGil([&] { scatter ? Scatter(moves) : Gather(moves); });
}

void SegmentSums(const nb::tuple& jobs) {
  Arrays arrays;
  std::vector<SegmentSum> sums;
  for (const nb::handle job : jobs) {
    const auto [values, segments, out] = Fields<3>(job);
    const Matrix total = arrays.Output(out);
    sums.push_back({arrays.InputRows(values, out), arrays.RowIds(segments, total.rows), total});
  }
  WithoutGil([&] { SumSegments(sums); });
}

void WholeSums(const nb::tuple& jobs) {
  Arrays arrays;
  std::vector<WholeSum> sums;
  for (const nb::handle job : jobs) {
    const auto [terms, out] = Fields<2>(job);
    sums.push_back({{}, arrays.Output(out)});
    for (const nb::handle term : terms) {
      const auto [scale, values] = Fields<2>(term);
      sums.back().terms.push_back({Cast<double>(scale, "Expected a scale."), arrays.Input(values), {}});
    }
  }
  WithoutGil([&] { SumWholes(sums); });
}

std::vector<int64_t> Merges(const nb::tuple& jobs) {
  Arrays arrays;
  std::vector<Merge> merges;
  for (const nb::handle job : jobs) {
    const auto [terms, rows, merged_ids, out] = Fields<4>(job);
    const auto limit = Cast<int64_t>(rows, "Expected a count of rows.");
    merges.push_back({{}, limit, arrays.Output(merged_ids), arrays.Output(out)});
    for (const nb::handle term : terms) {
      const auto [scale, ids, values] = Fields<3>(term);
      merges.back().terms.push_back(
          {Cast<double>(scale, "Expected a scale."), arrays.Input(values), arrays.RowIds(ids, limit)});
    }
  }
  std::vector<int64_t> counts;
  WithoutGil([&] { counts = MergeRows(merges); });
  return counts;
}

std::pair<int64_t, std::vector<int64_t>> Partition(nb::handle ids, nb::handle tables, nb::handle distinct,
                                                   nb::handle positions, nb::handle counts,
                                                   nb::handle unread) {
  Arrays arrays;
  const Matrix counted = counts.is_none() ? Matrix{} : arrays.Output(counts);
  const Matrix skipped = unread.is_none() ? Matrix{} : arrays.Input(unread);
  const Matrix given = arrays.Input(ids), groups = arrays.Input(tables);
  const Matrix found = arrays.Output(distinct), places = arrays.Output(positions);
  Require(groups.dtype == Dtype::kInt64 && groups.width == 3, "Each table needs three int64.");
  const std::vector<IdGroup> own(groups.As<IdGroup>(), groups.As<IdGroup>() + groups.rows);
  std::pair<int64_t, std::vector<int64_t>> result;
  WithoutGil(
      [&] { result.first = PartitionIds(given, own, found, places, counted, skipped, result.second); });
  return result;
}

Matrix Steps(const History& history, nb::handle steps, Arrays& arrays) {
  const Matrix matrix = arrays.Input(steps);
  Require(matrix.dtype == Dtype::kFloat64 && matrix.width == history.step_size(),
          "A step of n columns is n * n + 2 float64.");
  return matrix;
}

void BindHistory(nb::module_& module) {
  nb::class_<History>(module, "History")
      .def(nb::init<int, History::Quotient, int64_t, int64_t>(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg())
      .def_prop_ro("first", &History::first)
      .def_prop_ro("now", &History::now)
      .def("copy", [](const History& history) { return history; })
      .def("steps",
           [](const History& history) {
             return nb::bytes(history.steps().data(), history.steps().size() * sizeof(double));
           })
      .def("admits",
           [](const History& history, const std::vector<double>& step) {
             return static_cast<int>(step.size()) == history.step_size() && history.Admits(step.data());
           })
      .def("append",
           [](History& history, const std::vector<double>& step) {
             Require(static_cast<int>(step.size()) == history.step_size(), "The step is of another size.");
             history.Append(step.data());
           })
      .def("replay", [](History& history, nb::handle steps) {
        Arrays arrays;
        const Matrix matrix = Steps(history, steps, arrays);
        WithoutGil([&] {
          for (int64_t i = 0; i < matrix.rows; ++i) history.Append(matrix.As<double>() + i * matrix.width);
        });
      });
}

void BindSettings(nb::module_& module) {
  module.def("threads", &Threads);
  module.def("set_threads", &SetThreads);
  module.def("use_openmp", &UseOpenMp);
  module.def("instruction_sets", [] { return static_cast<int>(BestInstructionSet()) + 1; });
  module.def("set_instruction_set", [](int level) {
    Require(level >= 0 && level <= static_cast<int>(BestInstructionSet()), "The processor lacks that set.");
    instruction_set = static_cast<InstructionSet>(level);
  });
}

}  // namespace
}  // namespace splitstep

NB_MODULE(_native, module) {
  using namespace splitstep;
  ImportNumpy();
  nb::set_leak_warnings(false);  // Daemon threads may still hold programs at exit.
  BindSettings(module);
  BindHistory(module);
  BindKeys(module);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::vector<Program::Instruction>&, const std::vector<int>&>())
      .def("evaluate", &Program::Evaluate);
  module.def("run_programs", &RunPrograms);
  module.def("read_caught_up", &ReadCaughtUp);
  module.def("catch_up", &CatchUp, nb::arg(), nb::arg().none(), nb::arg());
  module.def("gather", [](const nb::tuple& jobs) { MoveRows(jobs, false); });
  module.def("scatter", [](const nb::tuple& jobs) { MoveRows(jobs, true); });
  module.def("sum_segments", &SegmentSums);
  module.def("sum_wholes", &WholeSums);
  module.def("merge_rows", &Merges);
  module.def("partition_ids", &Partition, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg("counts") = nb::none(), nb::arg("unread") = nb::none());
}
