// Conversions between the four float dtypes, without branches so that they vectorize. All round to nearest.

#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "matrix.h"
#include "simd.h"

namespace splitstep {

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// A format says how a dtype is stored, and how to widen it for arithmetic and narrow it again.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static T Widen(T x) { return x; }
  static T Narrow(T x) { return x; }
};

struct Bfloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static float Widen(uint16_t x) { return BitCast<float>(uint32_t{x} << 16); }
  static uint16_t Narrow(float x) {
    const auto bits = BitCast<uint32_t>(x);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return static_cast<uint16_t>((x != x ? bits | 0x400000 : rounded) >> 16);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float Widen(uint16_t x) {
    const int32_t magnitude = x & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const auto subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return BitCast<float>((magnitude < 0x400 ? subnormal : normal) | (x & 0x8000u) << 16);
  }

  static uint16_t Narrow(float x) {
    const auto bits = BitCast<uint32_t>(x);
    const uint32_t magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Beside one half, a float's last place is float16's smallest number, so the addition rounds for us.
    const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
    const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t finite = magnitude < BitCast<uint32_t>(0x1p-14f) ? subnormal : normal;
    return static_cast<uint16_t>((magnitude < BitCast<uint32_t>(0x1p16f) ? finite : special) |
                                 (bits >> 16 & 0x8000));
  }
};

// Calls `function` with the format of `dtype`. REQUIRES: IsFloat(dtype).
template <class Function>
void WithFormat(Dtype dtype, const Function& function) {
  if (dtype == Dtype::kFloat32) return function(Plain<float>{});
  if (dtype == Dtype::kFloat64) return function(Plain<double>{});
  if (dtype == Dtype::kBfloat16) return function(Bfloat16{});
  function(Float16{});
}

// Elements in one step of a kernel's loop. A fixed count spares short rows the loop's preamble.
constexpr int kLanes = 16;

// Calls `function(k)` for each k below `count`. The calls must be independent.
template <class Function>
void ForEachElement(int64_t count, const Function& function) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) {
    SPLITSTEP_SIMD
    for (int k = 0; k < kLanes; ++k) function(start + k);
  }
  for (int k = 0; k < (count & (kLanes - 1)); ++k) function(start + k);
}

template <class Format, class T>
void Load(const char* from, int64_t count, T* to) {
  const auto* stored = reinterpret_cast<const typename Format::Stored*>(from);
  ForEachElement(count, [=](int64_t k) { to[k] = static_cast<T>(Format::Widen(stored[k])); });
}

template <class Format, class T>
void Store(const T* from, int64_t count, char* to) {
  auto* stored = reinterpret_cast<typename Format::Stored*>(to);
  using Wide = typename Format::Wide;
  ForEachElement(count, [=](int64_t k) { stored[k] = Format::Narrow(static_cast<Wide>(from[k])); });
}

}  // namespace splitstep
