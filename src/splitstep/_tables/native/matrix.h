// Views of arrays, as the kernels see them. A view owns nothing, and threads may share it.

#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace splitstep {

// Arithmetic takes the four floats. Rows of any other dtype can only be moved.
enum class Dtype { kBfloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64, kUint32, kOther };

inline bool IsFloat(Dtype dtype) { return dtype <= Dtype::kFloat64; }

// A contiguous array, as rows of `width` elements. An array with no axes is one row of one element.
struct Matrix {
  char* data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t item_bytes = 0;
  Dtype dtype = Dtype::kOther;

  int64_t size() const { return rows * width; }
  int64_t row_bytes() const { return width * item_bytes; }
  char* At(int64_t row, int64_t offset = 0) const { return data + (row * width + offset) * item_bytes; }
  Matrix AsOneRow() const { return {data, 1, size(), item_bytes, dtype}; }
  template <class T>
  T* As() const {
    return reinterpret_cast<T*>(data);
  }
};

// Rows that may lie anywhere, each of `width` consecutive elements. It does not own them.
struct StridedRows {
  std::vector<const char*> rows;
  int64_t width;
  Dtype dtype;
};

// Row ids that have been checked. They are a copy, so that no other thread can change them afterwards.
using Ids = std::vector<int64_t>;

// Python sees a ValueError.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Asks for the first few cache lines of a row. The processor follows a longer one by itself.
inline void Prefetch(const void* row, int64_t bytes) {
  constexpr uintptr_t kLine = 64, kMost = 8 * kLine;
  const auto start = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = start + (static_cast<uintptr_t>(bytes) < kMost ? bytes : kMost);
  for (uintptr_t line = start & ~(kLine - 1); line < end; line += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

}  // namespace splitstep
