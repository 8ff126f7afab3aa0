#include "aging_keys.h"

#include <algorithm>

namespace splitstep {
namespace {

constexpr size_t kScanBlock = size_t{1} << 14;  // Slots; a commit may have to wait for so many.
constexpr int32_t kLapsPerLifetime = 8;         // So at most an eighth of the slots hold expired keys.

}  // namespace

AgingKeys::AgingKeys(int32_t most_keys, std::optional<int32_t> expire, int32_t step)
    : index_(most_keys), expire_(expire), oldest_(expire ? int64_t{step} - *expire + 1 : INT64_MIN) {}

int32_t AgingKeys::Insert(const KeyEntry& entry) {
  int32_t slot = expire_ ? index_.Find(entry.key) : KeyIndex::kAbsent;
  if (slot == KeyIndex::kAbsent) {
    BeforeChange(index_.next_slot());
    slot = index_.Insert(entry);
  } else {
    BeforeChange(slot);
    index_.entry(slot) = entry;
  }
  Count(entry.last_seen, 1);
  return slot;
}

void AgingKeys::Erase(int32_t slot) {
  BeforeChange(slot);
  Count(index_.entry(slot).last_seen, -1);
  index_.Erase(slot);
}

void AgingKeys::Advance(int32_t step) {
  const auto done = [](const auto& open) {
    return open.use_count() == 1 || open->scanned == open->copied.size();
  };
  snapshots_.erase(std::remove_if(snapshots_.begin(), snapshots_.end(), done), snapshots_.end());
  if (!expire_) return;
  oldest_ = int64_t{step} - *expire_ + 1;
  int64_t expired = 0;
  for (; !by_step_.empty() && first_step_ < oldest_; by_step_.pop_front(), ++first_step_)
    expired += by_step_[0];
  live_ -= expired;
  expiries_ += expired;
  // Keys that came together lie together and expire together. The quota spreads their cost over steps.
  if (const int64_t waiting = index_.size() - live_) Reclaim(2 * expired + waiting / 64 + 1);
}

void AgingKeys::Reclaim(int64_t quota) {
  int64_t visits = index_.slots() / std::max(1, *expire_ / kLapsPerLifetime) + 1;
  visits = std::min<int64_t>(visits, index_.slots());
  while (visits > 0 && quota > 0) {
    int64_t keys[KeyIndex::kPrefetchBlock];
    int32_t slots[KeyIndex::kPrefetchBlock];
    size_t count = 0;
    for (; visits > 0 && count < KeyIndex::kPrefetchBlock; --visits) {
      if (const KeyEntry& entry = index_.entry(hand_); entry.count != 0 && Expired(entry.last_seen)) {
        keys[count] = entry.key;
        slots[count++] = hand_;
      }
      if (++hand_ == index_.slots()) hand_ = 0;
    }
    index_.Prefetch(keys, count);
    for (size_t i = 0; i < count; ++i) {
      BeforeChange(slots[i]);
      index_.Erase(slots[i]);
    }
    quota -= static_cast<int64_t>(count);
  }
}

void AgingKeys::Count(int32_t last_seen, int change) {
  if (expire_) {
    if (by_step_.empty()) first_step_ = last_seen;
    for (; last_seen < first_step_; --first_step_) by_step_.push_front(0);
    const auto at = static_cast<size_t>(last_seen - first_step_);
    if (at >= by_step_.size()) by_step_.resize(at + 1);
    by_step_[at] += change;
  }
  live_ += change;
}

std::shared_ptr<KeySnapshot> AgingKeys::Snapshot() {
  auto snapshot = std::make_shared<KeySnapshot>();
  snapshot->oldest = oldest_;
  snapshot->copied.resize(index_.slots());
  snapshot->records.reserve(live_);  // It takes memory only as it fills, and a commit never copies it.
  snapshots_.push_back(snapshot);
  return snapshot;
}

bool AgingKeys::Scan(KeySnapshot& snapshot) const {
  const size_t stop = std::min(snapshot.copied.size(), snapshot.scanned + kScanBlock);
  for (; snapshot.scanned < stop; ++snapshot.scanned) Copy(static_cast<int32_t>(snapshot.scanned), snapshot);
  return stop == snapshot.copied.size();
}

void AgingKeys::BeforeChange(int32_t slot) {
  for (const auto& snapshot : snapshots_) Copy(slot, *snapshot);
}

void AgingKeys::Copy(int32_t slot, KeySnapshot& snapshot) const {
  const auto at = static_cast<size_t>(slot);
  if (at >= snapshot.copied.size() || snapshot.copied[at]) return;
  snapshot.copied[at] = true;
  const KeyEntry& entry = index_.entry(slot);
  if (entry.count != 0 && entry.last_seen >= snapshot.oldest) snapshot.records.push_back({entry, slot});
}

}  // namespace splitstep
