// Which slot holds each key's row, and which keys get one: the admission and expiry of a keyed table.

#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "aging_keys.h"

namespace splitstep {

struct KeyMapOptions {
  uint32_t admit;
  std::optional<int32_t> expire;
  std::optional<int64_t> padding;
  int32_t most_keys;  // With a row, and as many candidates.
};

struct KeyMapStats {
  int64_t rows, candidates, admissions, expiries, slots, bytes;
};

// A key that has occurred, but too seldom to have a row, is a candidate. Threads may share a KeyMap. Its
// methods throw std::bad_alloc when it cannot grow; it is then valid, with part of the call's changes.
class KeyMap {
 public:
  KeyMap(const KeyMapOptions& options, int32_t step);

  // Writes each key's slot. A key with no row gets 0, and its position goes to `missing`. Returns how many
  // did.
  size_t Find(const int64_t* keys, size_t count, int32_t* slots, int32_t* missing) const;

  // Notes that each key occurred `counts[i]` times, at least once, in `step`, which is the present one or the
  // next. Writes its slot or KeyIndex::kAbsent, and the positions of the keys admitted. Returns how many
  // were. `slots` comes in with guesses, which may be any numbers. One that is right spares a search.
  size_t Touch(const int64_t* keys, const uint32_t* counts, size_t count, int32_t step, int32_t* slots,
               int32_t* admitted);

  // Makes `step` the present one, which expires keys.
  void Advance(int32_t step);

  // Sets keys' entries, rows before candidates. Writes their slots, or KeyIndex::kAbsent for those left out:
  // the padding, expired keys, and candidates that have a row.
  void Load(const KeyEntry* entries, size_t count, bool candidates, int32_t* slots);

  // The rows or the candidates as they are now, in no time that depends on their count. See KeySnapshot.
  std::shared_ptr<KeySnapshot> Snapshot(bool candidates);

  // Completes a snapshot while other threads go on, and hands over its records, sorted by key. Keys last seen
  // before `since` are left out, unless their slots are `wanted`.
  std::vector<KeyRecord> Read(bool candidates, KeySnapshot& snapshot, int64_t since,
                              const std::vector<bool>& wanted) const;

  KeyMapStats stats() const;

 private:
  int32_t TouchNew(KeyEntry entry);

  const KeyMapOptions options_;
  mutable std::mutex mutex_;
  AgingKeys rows_;
  AgingKeys candidates_;
  int32_t step_;
  int64_t admissions_ = 0;
};

}  // namespace splitstep
