#include "key_map.h"

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "parallel.h"

namespace splitstep {
namespace {

constexpr int32_t kAbsent = KeyIndex::kAbsent;
constexpr size_t kBlock = KeyIndex::kPrefetchBlock;
constexpr size_t kAhead = 24;
constexpr int64_t kElementsLikeKey = 64;  // Finding a key takes as long as handling this many elements.

uint32_t SaturatingSum(uint32_t a, uint32_t b) { return a + std::min(b, UINT32_MAX - a); }

}  // namespace

KeyMap::KeyMap(const KeyMapOptions& options, int32_t step)
    : options_(options),
      rows_(options.most_keys, options.expire, step),
      candidates_(options.most_keys, options.expire, step),
      step_(step) {}

size_t KeyMap::Find(const int64_t* keys, size_t count, int32_t* slots, int32_t* missing) const {
  std::lock_guard lock(mutex_);
  Pieces pieces;
  pieces.Add(0, count, kElementsLikeKey);
  pieces.Run([&](const Pieces::Piece& piece, int64_t) {
    for (size_t first = piece.begin, end = piece.end; first < end; first += kBlock) {
      const size_t size = std::min(kBlock, end - first);
      rows_.index().Prefetch(keys + first, size);
      for (size_t i = first; i < first + size; ++i) slots[i] = rows_.Find(keys[i]);
    }
  });
  size_t missed = 0;
  for (size_t i = 0; i < count; ++i) {
    missing[missed] = static_cast<int32_t>(i);
    missed += slots[i] == kAbsent;
    slots[i] = std::max(slots[i], 0);
  }
  return missed;
}

size_t KeyMap::Touch(const int64_t* keys, const uint32_t* counts, size_t count, int32_t step, int32_t* slots,
                     int32_t* admitted) {
  std::lock_guard lock(mutex_);
  if (step < step_ || step - int64_t{step_} > 1)
    throw std::invalid_argument("Keys occur in this step or the next.");
  if (std::find(counts, counts + count, 0u) != counts + count) throw std::invalid_argument("A count is 0.");
  size_t admissions = 0;
  const auto seen = [&](size_t i) {
    const uint32_t total = SaturatingSum(rows_.index().entry(slots[i]).count, counts[i]);
    rows_.Replace(slots[i], {keys[i], step, total});
  };
  for (size_t first = 0; first < count; first += kBlock) {
    int64_t sought[kBlock];
    size_t positions[kBlock], unknown = 0;
    for (size_t i = first; i < std::min(count, first + kBlock); ++i) {
      if (i + kAhead < count) rows_.index().PrefetchEntry(slots[i + kAhead]);
      if (rows_.Holds(slots[i], keys[i])) {
        seen(i);
      } else {
        sought[unknown] = keys[i];
        positions[unknown++] = i;
      }
    }
    rows_.index().Prefetch(sought, unknown);
    if (candidates_.live() != 0) candidates_.index().Prefetch(sought, unknown);
    for (size_t n = 0; n < unknown; ++n) {
      const size_t i = positions[n];
      if ((slots[i] = rows_.Find(keys[i])) != kAbsent) {
        seen(i);
      } else if (keys[i] != options_.padding &&
                 (slots[i] = TouchNew({keys[i], step, counts[i]})) != kAbsent) {
        admitted[admissions++] = static_cast<int32_t>(i);
        ++admissions_;
      }
    }
  }
  return admissions;
}

int32_t KeyMap::TouchNew(KeyEntry entry) {
  const int32_t waiting = candidates_.live() != 0 ? candidates_.Find(entry.key) : kAbsent;
  if (waiting != kAbsent) entry.count = SaturatingSum(candidates_.index().entry(waiting).count, entry.count);
  if (entry.count >= options_.admit) {
    const int32_t slot = rows_.Insert(entry);
    if (waiting != kAbsent) candidates_.Erase(waiting);
    return slot;
  }
  if (waiting == kAbsent) {
    candidates_.Insert(entry);
  } else {
    candidates_.Replace(waiting, entry);
  }
  return kAbsent;
}

void KeyMap::Advance(int32_t step) {
  std::lock_guard lock(mutex_);
  if (step < step_) throw std::invalid_argument("Steps do not go back.");
  step_ = step;
  rows_.Advance(step);
  candidates_.Advance(step);
}

void KeyMap::Load(const KeyEntry* entries, size_t count, bool candidates, int32_t* slots) {
  std::lock_guard lock(mutex_);
  AgingKeys& keys = candidates ? candidates_ : rows_;
  for (size_t i = 0; i < count; ++i) {
    if (i % kBlock == 0) {
      int64_t ahead[kBlock];
      const size_t size = std::min(kBlock, count - i);
      std::transform(entries + i, entries + i + size, ahead, [](const KeyEntry& entry) { return entry.key; });
      keys.index().Prefetch(ahead, size);
    }
    const KeyEntry& entry = entries[i];
    if (entry.count == 0 || entry.last_seen - int64_t{step_} > 1)
      throw std::invalid_argument("A key has not occurred yet.");
    if (entry.key == options_.padding || keys.Expired(entry.last_seen) ||
        (candidates && rows_.Find(entry.key) != kAbsent)) {
      slots[i] = kAbsent;
    } else if ((slots[i] = keys.Find(entry.key)) == kAbsent) {
      slots[i] = keys.Insert(entry);
    } else {
      keys.Replace(slots[i], entry);
    }
  }
}

std::shared_ptr<KeySnapshot> KeyMap::Snapshot(bool candidates) {
  std::lock_guard lock(mutex_);
  return (candidates ? candidates_ : rows_).Snapshot();
}

std::vector<KeyRecord> KeyMap::Read(bool candidates, KeySnapshot& snapshot, int64_t since,
                                    const std::vector<bool>& wanted) const {
  std::vector<KeyRecord> records;
  for (;; std::this_thread::yield()) {  // A mutex is not fair, and a step may be waiting for it.
    std::lock_guard lock(mutex_);
    if ((candidates ? candidates_ : rows_).Scan(snapshot)) {
      records.swap(snapshot.records);
      break;
    }
  }
  const auto unchanged = [&](const KeyRecord& record) {
    const auto slot = static_cast<size_t>(record.slot);
    return record.entry.last_seen < since && !(slot < wanted.size() && wanted[slot]);
  };
  records.erase(std::remove_if(records.begin(), records.end(), unchanged), records.end());
  const auto by_key = [](const KeyRecord& a, const KeyRecord& b) { return a.entry.key < b.entry.key; };
  std::sort(records.begin(), records.end(), by_key);
  return records;
}

KeyMapStats KeyMap::stats() const {
  std::lock_guard lock(mutex_);
  const auto bytes = static_cast<int64_t>(rows_.index().bytes() + candidates_.index().bytes());
  return {rows_.live(), candidates_.live(), admissions_, rows_.expiries(), rows_.index().slots(), bytes};
}

}  // namespace splitstep
