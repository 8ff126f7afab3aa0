// A RowProgram (see _spec/programs.py), compiled for an interpreter whose registers each hold a tile of
// elements, so that the cost of dispatch is shared among them. A Program is immutable: threads may share it.

#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "floats.h"

namespace splitstep {

constexpr int kMostColumns = 16;
constexpr int kTile = 512;          // Elements in a register.
constexpr int kChunk = 2 * kLanes;  // Elements in one step of an operation, and in a uniform register.

// clang-format off
enum class Op {
  kGradient, kColumn, kScalar, kConstant,
  kCopy, kNeg, kAbs, kSign, kSqrt, kToFloat16, kToBfloat16, kToFloat32,
  kAdd, kSub, kMul, kDiv, kMin, kMax, kLess, kLessEqual, kEqual,
  kWhere,
};
// clang-format on

// A place in the interpreter's memory. A uniform value is one chunk, which is read again and again.
struct Register {
  int32_t offset = -1;  // -1 for a value that the program does not use.
  int32_t step = 0;     // From one chunk to the next: kChunk, or 0 if uniform.

  bool used() const { return offset >= 0; }
};

struct Operation {
  Op op;
  Register out, in[3];
  double value;  // A constant, or a scalar's number.
};

class Program {
 public:
  using Instruction = std::tuple<std::string, std::vector<int>, double>;

  // Throws unless the instructions are well formed.
  Program(const std::vector<Instruction>& instructions, const std::vector<int>& results);

  int scalars() const { return scalars_; }  // How many it needs.
  int columns() const { return columns_; }  // How many it needs.
  int memory() const { return memory_; }    // In elements.

  // Where the caller loads a tile. Every column has a register, which the program may overwrite.
  static int32_t ColumnOffset(int column) { return column * kTile; }
  bool Reads(int column) const { return read_columns_ >> column & 1; }
  Register gradient() const { return gradient_; }

  const std::vector<Operation>& body() const { return body_; }  // To be run on each tile.
  const std::vector<Register>& results() const { return results_; }
  bool Changes(int column) const { return !(kept_columns_ >> column & 1); }

  // Fills the uniform registers. REQUIRES: scalars() scalars, and memory() elements.
  template <class T>
  void Prepare(const double* scalars, T* memory) const;

  // The results, in float64, of a program that uses neither columns nor the gradient.
  std::vector<double> Evaluate(const std::vector<double>& scalars) const;

 private:
  int scalars_ = 0, columns_ = 0, memory_ = 0;
  uint32_t read_columns_ = 0, kept_columns_ = 0;
  Register gradient_;
  std::vector<Operation> uniform_, body_;
  std::vector<Register> results_;
};

// The calling thread's memory for registers, until its next call. It starts on a cache line.
template <class T>
T* Workspace(int elements);

// Runs an operation on the first `count` elements of its registers, rounded up to whole chunks.
template <class T>
void Execute(const Operation& operation, T* memory, int count) {
  const auto map = [&](auto function) {
    T* out = memory + operation.out.offset;
    const auto [first, second, third] = operation.in;
    const T *a = memory + first.offset, *b = memory + second.offset, *c = memory + third.offset;
    for (const T* end = out + count; out < end;
         out += kChunk, a += first.step, b += second.step, c += third.step) {
      SPLITSTEP_SIMD
      for (int k = 0; k < kChunk; ++k) out[k] = function(a[k], b[k], c[k]);
    }
  };
  // clang-format off
  switch (operation.op) {
    case Op::kCopy: return map([](T a, T, T) { return a; });
    case Op::kNeg: return map([](T a, T, T) { return -a; });
    case Op::kAbs: return map([](T a, T, T) { return std::abs(a); });
    case Op::kSign: return map([](T a, T, T) { return a > 0 ? T{1} : a < 0 ? T{-1} : a; });
    case Op::kSqrt: return map([](T a, T, T) { return std::sqrt(a); });
    case Op::kToFloat16: return map([](T a, T, T) { return Float16::Widen(Float16::Narrow(a)); });
    case Op::kToBfloat16: return map([](T a, T, T) { return Bfloat16::Widen(Bfloat16::Narrow(a)); });
    case Op::kToFloat32: return map([](T a, T, T) { return static_cast<float>(a); });
    case Op::kAdd: return map([](T a, T b, T) { return a + b; });
    case Op::kSub: return map([](T a, T b, T) { return a - b; });
    case Op::kMul: return map([](T a, T b, T) { return a * b; });
    case Op::kDiv: return map([](T a, T b, T) { return a / b; });
    case Op::kMin: return map([](T a, T b, T) { return (a < b) | (a != a) ? a : b; });
    case Op::kMax: return map([](T a, T b, T) { return (a > b) | (a != a) ? a : b; });
    case Op::kLess: return map([](T a, T b, T) { return a < b ? T{1} : T{0}; });
    case Op::kLessEqual: return map([](T a, T b, T) { return a <= b ? T{1} : T{0}; });
    case Op::kEqual: return map([](T a, T b, T) { return a == b ? T{1} : T{0}; });
    case Op::kWhere: return map([](T a, T b, T c) { return a != 0 ? b : c; });
    case Op::kGradient: case Op::kColumn: case Op::kScalar: case Op::kConstant: return;
  }
  // clang-format on
}

}  // namespace splitstep
