#include "key_index.h"

#include <algorithm>
#include <array>
#include <new>

namespace splitstep {

// A segment that has just split is over a quarter full.
KeyIndex::KeyIndex(int32_t most_keys)
    : most_keys_(most_keys),
      salt_(RandomSalt()),
      cells_((size_t{4} * most_keys + 2 * kCells) * sizeof(Cell)),
      entries_(most_keys * sizeof(KeyEntry)) {
  cells_.Grow(kCells * sizeof(Cell));
}

void KeyIndex::Prefetch(const int64_t* keys, size_t count) const {
  uint32_t hashes[kPrefetchBlock];
  const Cell* segments[kPrefetchBlock];
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = Hash(keys[i]);
    segments[i] = Cells(SegmentOf(hashes[i]));
    __builtin_prefetch(segments[i] + (hashes[i] & kMask));
  }
  for (size_t i = 0; i < count; ++i) {
    // Nearly all keys lie this close to home. A look without branches keeps many loads in flight.
    uint32_t found = 0;
    for (uint32_t probe = 0; probe < 4; ++probe) {
      const Cell cell = segments[i][(hashes[i] + probe) & kMask];
      found |= static_cast<uint32_t>(cell.slot_plus_one) & -static_cast<uint32_t>(cell.hash == hashes[i]);
    }
    PrefetchEntry(found - (found != 0));
  }
}

int32_t KeyIndex::Insert(const KeyEntry& added) {
  if (size_ == most_keys_) throw std::bad_alloc();
  const uint32_t hash = Hash(added.key);
  // Segments fill at one rate. So that they do not all split in one step, their limits range from 5/8 to 3/4.
  const uint32_t limit = kCells * 5 / 8 + (hash >> (32 - kCellBits + 3));
  while (segments_[SegmentOf(hash)].size >= limit) Split(hash);
  const int32_t slot = next_slot();
  if (slot == slots_) {
    entries_.Grow((size_t{1} + slot) * sizeof(KeyEntry));
    ++slots_;
  } else {
    first_free_ = static_cast<int32_t>(entry(slot).key);
  }
  entry(slot) = added;
  Place(SegmentOf(hash), {hash, slot + 1});
  ++size_;
  return slot;
}

void KeyIndex::Erase(int32_t slot) {
  const uint32_t hash = Hash(entry(slot).key);
  const uint32_t segment = SegmentOf(hash);
  Cell* cells = Cells(segment);
  uint32_t hole = hash & kMask;
  while (cells[hole].slot() != slot) hole = (hole + 1) & kMask;
  for (uint32_t at = (hole + 1) & kMask; cells[at].slot_plus_one != 0; at = (at + 1) & kMask) {
    const bool probed_past_hole = ((at - cells[at].hash) & kMask) >= ((at - hole) & kMask);
    if (probed_past_hole) {
      cells[hole] = cells[at];
      hole = at;
    }
  }
  cells[hole] = {};
  --segments_[segment].size;
  --size_;
  entry(slot) = {first_free_, 0, 0};
  first_free_ = slot;
}

void KeyIndex::Place(uint32_t segment, Cell cell) {
  Cell* cells = Cells(segment);
  uint32_t at = cell.hash & kMask;
  while (cells[at].slot_plus_one != 0) at = (at + 1) & kMask;
  cells[at] = cell;
  ++segments_[segment].size;
}

void KeyIndex::Split(uint32_t hash) {
  const uint32_t lower = SegmentOf(hash);
  const auto upper = static_cast<uint32_t>(segments_.size());
  const int depth = segments_[lower].depth + 1;
  if (depth + kCellBits > 32) throw std::bad_alloc();
  cells_.Grow((size_t{1} + upper) * kCells * sizeof(Cell));
  if (depth > depth_) {
    std::vector<uint32_t> doubled(2 * directory_.size());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_.swap(doubled);
    ++depth_;
  }
  segments_.push_back({0, depth});
  segments_[lower] = {0, depth};
  const size_t span = size_t{1} << (depth_ - depth);
  std::fill_n(directory_.begin() + ((hash >> (32 - depth)) | 1) * span, span, upper);

  std::array<Cell, kCells> moved;
  size_t count = 0;
  for (Cell *cell = Cells(lower), *end = cell + kCells; cell != end; ++cell) {
    moved[count] = *cell;
    count += cell->slot_plus_one != 0;
    *cell = {};
  }
  for (size_t i = 0; i < count; ++i) Place((moved[i].hash >> (32 - depth)) & 1 ? upper : lower, moved[i]);
}

}  // namespace splitstep
