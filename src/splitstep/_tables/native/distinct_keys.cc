#include "distinct_keys.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "key_hash.h"
#include "matrix.h"

namespace splitstep {
namespace {

// Numbers the distinct keys in the order in which they occur, with -1 for the unread. Returns their count.
int32_t NumberKeys(const int64_t* keys, const uint8_t* unread, int64_t count, int64_t* distinct,
                   uint32_t* counts, int32_t* numbers) {
  static const uint64_t salt = RandomSalt();
  // At most a quarter full, so that a probe seldom meets another key.
  const uint64_t mask = (uint64_t{1} << (64 - __builtin_clzll(4 * count + 1))) - 1;
  std::vector<int32_t> cells(mask + 1, -1);
  int32_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (unread && unread[i]) {
      numbers[i] = -1;
      continue;
    }
    const int64_t key = keys[i];
    // An empty cell stands for the next number. With the key there in advance, no branch asks whether it is
    // new.
    distinct[found] = key;
    counts[found] = 0;
    uint64_t at = SplitMix(key ^ salt) & mask;
    uint32_t number;
    while (distinct[number = std::min<uint32_t>(cells[at], found)] != key) at = (at + 1) & mask;
    numbers[i] = cells[at] = number;
    ++counts[number];
    found += static_cast<int32_t>(number) == found;
  }
  return found;
}

}  // namespace

void PartitionKeys(const int64_t* keys, const uint8_t* unread, int64_t count, int64_t partitions,
                   int64_t* distinct, uint32_t* counts, int32_t* positions, int64_t* ends) {
  Require(count <= INT32_MAX, "There are too many keys for one call: the limit is 2^31.");
  const int32_t found = NumberKeys(keys, unread, count, distinct, counts, positions);
  if (partitions == 1) {
    ends[0] = found;
    for (int64_t i = 0; unread && i < count; ++i) positions[i] = std::max(positions[i], 0);
    return;
  }
  const std::vector<int64_t> unsorted(distinct, distinct + found);
  const std::vector<uint32_t> unsorted_counts(counts, counts + found);
  std::vector<int32_t> places(found + 1);  // By number plus one: first the partition, and then the place.
  std::fill_n(ends, partitions, 0);
  for (int32_t n = 0; n < found; ++n) ++ends[places[n + 1] = ShardOf(unsorted[n], partitions)];
  for (int64_t p = 0, total = 0; p < partitions; ++p) total += std::exchange(ends[p], total);
  for (int32_t n = 0; n < found; ++n) {
    const int32_t place = places[n + 1] = ends[places[n + 1]]++;
    distinct[place] = unsorted[n];
    counts[place] = unsorted_counts[n];
  }
  for (int64_t i = 0; i < count; ++i) positions[i] = places[positions[i] + 1];
}

}  // namespace splitstep
