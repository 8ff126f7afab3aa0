// Keys that expire by step, and snapshots of them.
//
// A key is forgotten at the very step at which it expires: from then on nothing finds or counts it. Its slot
// is freed somewhat later, by a clock hand that passes over a share of the slots at each step.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "key_index.h"

namespace splitstep {

struct KeyRecord {
  KeyEntry entry;
  int64_t slot;
};

// The keys as they were at one step. It fills gradually: an entry is copied when a scan reaches it, or just
// before it changes, whichever comes first.
struct KeySnapshot {
  int64_t oldest;  // The earliest `last_seen` that had not expired.
  std::vector<bool> copied;
  size_t scanned = 0;
  std::vector<KeyRecord> records;
};

// Threads need a lock to share one, which also guards its snapshots until their scans end.
class AgingKeys {
 public:
  AgingKeys(int32_t most_keys, std::optional<int32_t> expire, int32_t step);

  // The slot of a key that has not expired, or KeyIndex::kAbsent.
  int32_t Find(int64_t key) const {
    const int32_t slot = index_.Find(key);
    return slot == KeyIndex::kAbsent || Expired(index_.entry(slot).last_seen) ? KeyIndex::kAbsent : slot;
  }
  // Whether Find would give `slot`, which may be any number.
  bool Holds(int32_t slot, int64_t key) const {
    if (slot < 0 || slot >= index_.slots()) return false;
    const KeyEntry& entry = index_.entry(slot);
    return entry.key == key && entry.count != 0 && !Expired(entry.last_seen);
  }
  bool Expired(int32_t last_seen) const { return last_seen < oldest_; }

  // These take entries that have not expired, and slots that Find gave. Insert takes a key that it did not.
  int32_t Insert(const KeyEntry& entry);
  void Replace(int32_t slot, const KeyEntry& entry) {
    if (!snapshots_.empty()) BeforeChange(slot);
    if (expire_) {
      Count(entry.last_seen, 1);
      Count(index_.entry(slot).last_seen, -1);
    }
    index_.entry(slot) = entry;
  }
  void Erase(int32_t slot);

  // Moves on to a later step.
  void Advance(int32_t step);

  std::shared_ptr<KeySnapshot> Snapshot();
  // Scans some more of a snapshot's slots. Returns whether it is complete.
  bool Scan(KeySnapshot& snapshot) const;

  const KeyIndex& index() const { return index_; }
  int64_t live() const { return live_; }
  int64_t expiries() const { return expiries_; }

 private:
  void Count(int32_t last_seen, int change);
  void BeforeChange(int32_t slot);
  void Copy(int32_t slot, KeySnapshot& snapshot) const;
  void Reclaim(int64_t quota);

  KeyIndex index_;
  const std::optional<int32_t> expire_;
  int64_t oldest_;
  int64_t live_ = 0;
  int64_t expiries_ = 0;
  std::deque<int32_t> by_step_;  // How many live keys were last seen at each step from `first_step_` on.
  int64_t first_step_ = 0;
  int32_t hand_ = 0;
  std::vector<std::shared_ptr<KeySnapshot>> snapshots_;
};

}  // namespace splitstep
