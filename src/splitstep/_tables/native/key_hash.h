// The hash behind the placement of keys and their start values. Checkpoints depend on it for good.

#pragma once

#include <cstdint>
#include <random>

namespace splitstep {

constexpr uint64_t kSplitMixStep = 0x9E3779B97F4A7C15;

// The output of SplitMix64 in the state `bits`. It is a bijection.
inline uint64_t SplitMix(uint64_t bits) {
  bits += kSplitMixStep;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Keys come from outside. A salt keeps them from being chosen to collide in a hash table.
inline uint64_t RandomSalt() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

// As `shard_of` in _spec/keyed.py.
inline uint32_t ShardOf(int64_t key, uint32_t shards) {
  return static_cast<uint32_t>((SplitMix(static_cast<uint64_t>(key)) >> 32) * shards >> 32);
}

}  // namespace splitstep
