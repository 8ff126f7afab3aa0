// The start values of a keyed table's rows. Checkpoints depend on their bits for good.

#pragma once

#include <cstddef>
#include <cstdint>

namespace splitstep {

// Writes `width` normal draws for each key to `out`. They depend on `seed` and the key alone, and use only
// arithmetic that IEEE 754 rounds one way, so every processor gives the same bits.
void DrawStartValues(uint64_t seed, float mean, float deviation, const int64_t* keys, size_t count,
                     size_t width, float* out);

}  // namespace splitstep
