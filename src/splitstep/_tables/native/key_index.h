// A hash table from 64-bit keys to dense slots, which never stops to grow.
//
// It uses extendible hashing: a directory maps the top bits of a hash to a segment of 32 kB, and a full
// segment splits in two. Within a segment, probing is linear, and deletion leaves no tombstone. A cell holds
// 32 bits of the hash and a slot, so a key takes 16 bytes for its entry and 10 to 27 for cells.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "key_hash.h"
#include "reservation.h"

namespace splitstep {

struct KeyEntry {
  int64_t key;
  int32_t last_seen;  // A step.
  uint32_t count;     // Of occurrences. It is 0 only in a free slot.
};

// Threads need a lock to share one. Slots depend on the order of insertions and deletions alone.
class KeyIndex {
 public:
  static constexpr int32_t kAbsent = -1;
  static constexpr size_t kPrefetchBlock = 64;

  explicit KeyIndex(int32_t most_keys);

  int32_t Find(int64_t key) const {
    const uint32_t hash = Hash(key);
    const Cell* cells = Cells(SegmentOf(hash));
    for (uint32_t at = hash & kMask; cells[at].slot_plus_one != 0; at = (at + 1) & kMask) {
      if (cells[at].hash == hash && entry(cells[at].slot()).key == key) return cells[at].slot();
    }
    return kAbsent;
  }

  // Brings what Find will read for at most kPrefetchBlock keys into the cache.
  void Prefetch(const int64_t* keys, size_t count) const;

  // Likewise for the entry in a slot, which may be any number.
  void PrefetchEntry(uint32_t slot) const {
    __builtin_prefetch(entries_.data<KeyEntry>() + std::min<uint32_t>(slot, slots_));
  }

  // Stores an entry whose key is absent in next_slot(). Throws std::bad_alloc, and then changes nothing.
  int32_t Insert(const KeyEntry& entry);

  // Frees a slot that is in use.
  void Erase(int32_t slot);

  KeyEntry& entry(int32_t slot) { return entries_.data<KeyEntry>()[slot]; }
  const KeyEntry& entry(int32_t slot) const { return entries_.data<KeyEntry>()[slot]; }
  int32_t next_slot() const { return first_free_ == kAbsent ? slots_ : first_free_; }
  int32_t size() const { return size_; }
  int32_t slots() const { return slots_; }  // Every slot that was ever used is below this.
  size_t bytes() const { return segments_.size() * kCells * sizeof(Cell) + slots_ * sizeof(KeyEntry); }

 private:
  static constexpr int kCellBits = 12;
  static constexpr uint32_t kCells = 1u << kCellBits;
  static constexpr uint32_t kMask = kCells - 1;

  struct Cell {
    uint32_t hash;
    int32_t slot_plus_one;  // So that fresh memory is empty.
    int32_t slot() const { return slot_plus_one - 1; }
  };
  struct Segment {
    uint32_t size;
    int depth;  // How many top bits the hashes in it share.
  };

  uint32_t Hash(int64_t key) const {
    return static_cast<uint32_t>(SplitMix(static_cast<uint64_t>(key) ^ salt_));
  }
  uint32_t SegmentOf(uint32_t hash) const { return directory_[uint64_t{hash} >> (32 - depth_)]; }
  Cell* Cells(uint32_t segment) const { return cells_.data<Cell>() + size_t{segment} * kCells; }
  void Place(uint32_t segment, Cell cell);
  void Split(uint32_t hash);

  const int32_t most_keys_;
  const uint64_t salt_;
  Reservation cells_;
  Reservation entries_;
  std::vector<uint32_t> directory_{0};
  std::vector<Segment> segments_{{0, 0}};
  int depth_ = 0;  // Of the directory.
  int32_t size_ = 0;
  int32_t slots_ = 0;
  int32_t first_free_ = kAbsent;  // A free slot's key is the next free slot.
};

}  // namespace splitstep
