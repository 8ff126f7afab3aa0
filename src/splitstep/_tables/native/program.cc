#include "program.h"

#include <algorithm>
#include <string_view>

namespace splitstep {
namespace {

constexpr int kMostInstructions = 4096, kMostScalars = 1 << 20;

// In the order of Op.
constexpr std::string_view kNames[] = {
    "gradient", "column",     "scalar",      "constant",   "copy",  "neg",  "abs", "sign",
    "sqrt",     "to_float16", "to_bfloat16", "to_float32", "add",   "sub",  "mul", "div",
    "min",      "max",        "less",        "less_equal", "equal", "where"};

Op Parse(const std::string& name) {
  const auto* found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) throw std::invalid_argument("Row programs have no operation " + name + ".");
  return static_cast<Op>(found - kNames);
}

size_t Operands(Op op) { return op <= Op::kConstant ? 0 : op < Op::kAdd ? 1 : op < Op::kWhere ? 2 : 3; }

int Number(double value, int limit) {
  Require(value >= 0 && value < limit && value == std::floor(value),
          "A row program has at most 16 columns and 2^20 scalars, numbered from 0.");
  return static_cast<int>(value);
}

}  // namespace

Program::Program(const std::vector<Instruction>& instructions, const std::vector<int>& results) {
  Require(instructions.size() <= kMostInstructions && results.size() <= kMostInstructions,
          "A row program has at most 4096 instructions.");
  const int count = instructions.size();
  std::vector<int> last_use(count, -1);
  for (int i = 0; i < count; ++i) {
    const auto& [name, operands, value] = instructions[i];
    Require(operands.size() == Operands(Parse(name)), "An instruction has the wrong count of operands.");
    for (const int operand : operands) {
      Require(operand >= 0 && operand < i, "An operand must be an earlier instruction.");
      last_use[operand] = i;
    }
    if (Parse(name) == Op::kColumn) columns_ = std::max(columns_, Number(value, kMostColumns) + 1);
  }
  for (const int result : results) {
    Require(result >= 0 && result < count, "A result must be an instruction.");
    last_use[result] = count;
  }

  // Registers are reused as soon as they are free, so that a tile's work stays in the first cache.
  memory_ = ColumnOffset(kMostColumns);
  std::vector<Register> registers(count), free;
  const auto allocate = [&](bool uniform) {
    if (!uniform && !free.empty()) {
      const Register reused = free.back();
      free.pop_back();
      return reused;
    }
    const Register fresh{memory_, uniform ? 0 : kChunk};
    memory_ += uniform ? kChunk : kTile;
    return fresh;
  };
  const Register for_gradient = allocate(false);
  for (int i = 0; i < count; ++i) {
    const auto& [name, operands, value] = instructions[i];
    const Op op = Parse(name);
    if (op == Op::kGradient) {
      Require(!gradient_.used(), "A row program names its gradient twice.");
      registers[i] = gradient_ = for_gradient;
    } else if (op == Op::kColumn) {
      const int column = Number(value, kMostColumns);
      Require(!Reads(column), "A row program names a column twice.");
      read_columns_ |= 1u << column;
      registers[i] = {ColumnOffset(column), kChunk};
      if (column < static_cast<int>(results.size()) && results[column] == i) kept_columns_ |= 1u << column;
    } else {
      if (op == Op::kScalar) scalars_ = std::max(scalars_, Number(value, kMostScalars) + 1);
      Operation operation{op, {}, {{0, 0}, {0, 0}, {0, 0}}, value};
      bool uniform = true;
      for (size_t k = 0; k < operands.size(); ++k) {
        const Register in = operation.in[k] = registers[operands[k]];
        uniform &= in.step == 0;
        if (in.step != 0 && last_use[operands[k]] == i) {
          free.push_back(in);
          last_use[operands[k]] = -1;  // It may be an operand twice.
        }
      }
      registers[i] = operation.out = allocate(uniform);
      (uniform ? uniform_ : body_).push_back(operation);
    }
  }
  for (const int result : results) results_.push_back(registers[result]);
  // A uniform result is stored from a whole tile, like any other.
  for (Register& result : results_) {
    if (result.step != 0) continue;
    body_.push_back({Op::kCopy, allocate(false), {result, {0, 0}, {0, 0}}, 0});
    result = body_.back().out;
  }
}

template <class T>
void Program::Prepare(const double* scalars, T* memory) const {
  for (const Operation& operation : uniform_) {
    if (operation.op > Op::kConstant) {
      Execute(operation, memory, kChunk);
    } else {
      const double value =
          operation.op == Op::kScalar ? scalars[static_cast<int>(operation.value)] : operation.value;
      std::fill_n(memory + operation.out.offset, kChunk, static_cast<T>(value));
    }
  }
}

template void Program::Prepare(const double*, float*) const;
template void Program::Prepare(const double*, double*) const;

std::vector<double> Program::Evaluate(const std::vector<double>& scalars) const {
  Require(columns_ == 0 && !gradient_.used(), "The program needs rows.");
  Require(static_cast<int>(scalars.size()) >= scalars_, "The program needs more scalars.");
  const FlushSubnormals flush;
  double* memory = Workspace<double>(memory_);
  Prepare(scalars.data(), memory);
  for (const Operation& operation : body_) Execute(operation, memory, kChunk);
  std::vector<double> values;
  for (const Register result : results_) values.push_back(memory[result.offset]);
  return values;
}

template <class T>
T* Workspace(int elements) {
  struct alignas(64) Chunk {
    T values[kChunk];
  };
  thread_local std::vector<Chunk> chunks;
  chunks.resize(std::max<size_t>(chunks.size(), elements / kChunk + 1));
  return reinterpret_cast<T*>(chunks.data());
}

template float* Workspace(int);
template double* Workspace(int);

}  // namespace splitstep
