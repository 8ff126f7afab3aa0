#include "start_values.h"

#include <algorithm>
#include <cmath>

#include "floats.h"
#include "key_hash.h"

namespace splitstep {
namespace {

constexpr size_t kBlock = 128;  // Pairs of draws.

// The logarithm of n / 2^31, for n from 1 to 2^31. The C library's differs between machines.
inline float LogOfFraction(float n) {
  // n = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kSqrtHalf = 0x3F3504F3;
  const uint32_t shifted = BitCast<uint32_t>(n) - kSqrtHalf;
  const float m = BitCast<float>((shifted & 0x7FFFFF) + kSqrtHalf);
  const auto e = static_cast<float>(static_cast<int32_t>(shifted >> 23) - 31);
  const float s = (m - 1) / (m + 1);
  const float q = s * s;
  return e * 0.69314718f + s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9)))));
}

// The Box-Muller transform, without branches so that it vectorizes.
void ToNormals(const uint32_t* radii, const uint32_t* angles, float mean, float deviation, float* out) {
  for (size_t i = 0; i < kBlock; ++i) {
    const auto uniform = static_cast<float>(static_cast<int32_t>(radii[i] >> 1 | 1));
    const float radius = std::sqrt(-2 * LogOfFraction(uniform)) * 0.70710678f;
    // An angle within an eighth of a turn from the diagonal. Two more bits choose the quadrant.
    const float x = static_cast<float>(static_cast<int32_t>(angles[i] << 2)) * (0.78539816f / 2147483648.f);
    const float q = x * x;
    const float sine = x * (1 + q * (-1.f / 6 + q * (1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880)))));
    const float cosine = 1 + q * (-1.f / 2 + q * (1.f / 24 + q * (-1.f / 720 + q * (1.f / 40320))));
    const uint32_t first = BitCast<uint32_t>(radius * (cosine - sine)) ^ (angles[i] & 0x80000000);
    const uint32_t second = BitCast<uint32_t>(radius * (cosine + sine)) ^ (angles[i] << 1 & 0x80000000);
    out[2 * i] = mean + deviation * BitCast<float>(first);
    out[2 * i + 1] = mean + deviation * BitCast<float>(second);
  }
}

}  // namespace

void DrawStartValues(uint64_t seed, float mean, float deviation, const int64_t* keys, size_t count,
                     size_t width, float* out) {
  const size_t pairs = (width + 1) / 2;
  uint32_t radii[kBlock] = {};
  uint32_t angles[kBlock] = {};
  float normals[2 * kBlock];
  // A block holds some whole rows, or part of one.
  const size_t rows_per_block = std::max<size_t>(1, kBlock / std::max<size_t>(1, pairs));
  for (size_t first_row = 0; first_row < count; first_row += rows_per_block) {
    const size_t rows = std::min(rows_per_block, count - first_row);
    for (size_t first_pair = 0; first_pair < pairs; first_pair += kBlock) {
      const size_t span = std::min(kBlock, pairs - first_pair);
      for (size_t row = 0; row < rows; ++row) {
        const uint64_t state = SplitMix(SplitMix(static_cast<uint64_t>(keys[first_row + row])) ^ seed);
        for (size_t pair = 0; pair < span; ++pair) {
          const uint64_t bits = SplitMix(state + (first_pair + pair) * kSplitMixStep);
          radii[row * span + pair] = static_cast<uint32_t>(bits >> 32);
          angles[row * span + pair] = static_cast<uint32_t>(bits);
        }
      }
      ToNormals(radii, angles, mean, deviation, normals);
      for (size_t row = 0; row < rows; ++row) {
        std::copy_n(normals + 2 * row * span, std::min(2 * span, width - 2 * first_pair),
                    out + (first_row + row) * width + 2 * first_pair);
      }
    }
  }
}

}  // namespace splitstep
