#include "ids.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "distinct_keys.h"
#include "parallel.h"

namespace splitstep {
namespace {

constexpr int kMostDigitBits = 11;  // The counts of a digit, and a cache line for each, stay in the cache.
constexpr int64_t kFewKeys = 64;    // A comparison sort is faster for these.

// The bits that numbers below `limit` need.
int BitsBelow(int64_t limit) { return limit <= 1 ? 0 : 64 - __builtin_clzll(limit - 1); }

// Returns as PartitionIds does, for one table.
template <class In, class Out>
int64_t PartitionTable(const In* ids, const IdGroup& table, Out* distinct, int32_t* positions,
                       int64_t* ends) {
  const int64_t partitions = table.partitions, height = (table.rows + partitions - 1) / partitions;
  const int64_t no_row = height * partitions;
  const bool narrow = no_row <= UINT32_MAX;  // Division in 32 bits is several times as fast.
  Ids keys(table.count);
  for (int64_t i = 0; i < table.count; ++i) {
    const int64_t id = ids[i];
    if (id < -1 || id >= table.rows) return i;
    if (id < 0 || partitions == 1) {
      keys[i] = id < 0 ? no_row : id;
    } else {
      const int64_t row =
          narrow ? static_cast<uint32_t>(id) / static_cast<uint32_t>(partitions) : id / partitions;
      keys[i] = (id - row * partitions) * height + row;
    }
  }

  const SortedKeys sorted(keys, no_row + 1);
  int64_t i = 0, found = 0, previous = -1;
  for (int64_t partition = 0; partition < partitions; ++partition) {
    const int64_t first = partition * height;
    for (; i < table.count && sorted.key(i) < first + height; ++i) {
      found += sorted.key(i) != previous;
      previous = sorted.key(i);
      distinct[found - 1] = static_cast<Out>(previous - first);
      positions[sorted.position(i)] = static_cast<int32_t>(found - 1);
    }
    ends[partition] = found;
  }
  for (; i < table.count; ++i) positions[sorted.position(i)] = 0;
  return -1;
}

template <class Function>
void WithIntegers(const Matrix& array, const Function& function) {
  if (array.dtype == Dtype::kInt32) return function(array.As<int32_t>());
  function(array.As<int64_t>());
}

}  // namespace

SortedKeys::SortedKeys(const Ids& keys, int64_t limit)
    : size_(keys.size()), position_bits_(BitsBelow(size_)), packed_(new uint64_t[size_]) {
  const int64_t size = size_;
  const int key_bits = BitsBelow(limit), position_bits = position_bits_;
  Require(size <= INT32_MAX && key_bits + position_bits <= 64,
          "There are too many ids for one call: the limit is 2^31, and 2^64 over the table's rows.");
  uint64_t* from = packed_.get();
  for (int64_t i = 0; i < size; ++i) from[i] = static_cast<uint64_t>(keys[i]) << position_bits | i;
  if (std::is_sorted(from, from + size)) return;
  if (size <= kFewKeys) {
    std::sort(from, from + size);
    return;
  }

  const int widest = std::min(kMostDigitBits, position_bits);
  const int passes = (key_bits + widest - 1) / widest, digit_bits = (key_bits + passes - 1) / passes;
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  std::unique_ptr<uint64_t[]> spare(new uint64_t[size]);
  for (int shift = position_bits; shift < position_bits + key_bits; shift += digit_bits) {
    uint32_t starts[1 << kMostDigitBits];
    std::fill_n(starts, mask + 1, 0);
    for (int64_t i = 0; i < size; ++i) ++starts[from[i] >> shift & mask];
    for (uint32_t digit = 0, total = 0; digit <= mask; ++digit) {
      total += std::exchange(starts[digit], total);
    }
    uint64_t* to = spare.get();
    for (int64_t i = 0; i < size; ++i) to[starts[from[i] >> shift & mask]++] = from[i];
    packed_.swap(spare);
    from = to;
  }
}

void RequireDistinct(const Ids& ids, int64_t limit) {
  if (std::adjacent_find(ids.begin(), ids.end(), std::greater_equal<>()) == ids.end()) return;
  const SortedKeys sorted(ids, limit);
  for (int64_t i = 1; i < sorted.size(); ++i) {
    if (sorted.key(i) == sorted.key(i - 1)) {
      throw std::invalid_argument("The id " + std::to_string(sorted.key(i)) + " is given twice.");
    }
  }
}

int64_t PartitionIds(const Matrix& ids, const std::vector<IdGroup>& tables, const Matrix& distinct,
                     const Matrix& positions, const Matrix& counts, const Matrix& unread,
                     std::vector<int64_t>& ends) {
  for (const Matrix* array : {&ids, &distinct}) {
    Require(array->dtype == Dtype::kInt32 || array->dtype == Dtype::kInt64, "Ids must be int32 or int64.");
  }
  Require(positions.dtype == Dtype::kInt32, "Positions must be int32.");
  Require(distinct.size() == ids.size() && positions.size() == ids.size(),
          "Each id needs room for its result.");
  std::vector<int64_t> first_id{0}, first_end{0};
  for (const IdGroup& table : tables) {
    Require(table.count >= 0 && table.count <= ids.size(), "The tables' counts do not add up to the ids.");
    if (table.rows == IdGroup::kKeyed) {
      Require(ids.dtype == Dtype::kInt64 && distinct.dtype == Dtype::kInt64, "Keys must be int64.");
      Require(counts.dtype == Dtype::kUint32 && counts.size() == ids.size(),
              "Each key needs room for its count.");
      Require(!unread.data || (unread.item_bytes == 1 && unread.size() == ids.size()),
              "Each key needs one mark.");
    } else {
      Require(table.rows >= 0 && table.rows <= INT64_MAX / 2, "A table has from 0 to 2^62 rows.");
    }
    Require(table.partitions >= 1 && table.partitions <= 1 << 20, "A table has from 1 to 2^20 partitions.");
    Require(distinct.dtype == Dtype::kInt64 || table.rows <= INT32_MAX, "The table's ids need int64.");
    first_id.push_back(first_id.back() + table.count);
    first_end.push_back(first_end.back() + table.partitions);
  }
  Require(first_id.back() == ids.size(), "The tables' counts do not add up to the ids.");

  ends.assign(first_end.back(), 0);
  std::vector<int64_t> outside(tables.size(), -1);
  ParallelFor(tables.size(), 8 * ids.size(), [&](int64_t t) {
    const int64_t first = first_id[t];
    if (tables[t].rows == IdGroup::kKeyed) {
      return PartitionKeys(ids.As<int64_t>() + first, unread.data ? unread.As<uint8_t>() + first : nullptr,
                           tables[t].count, tables[t].partitions, distinct.As<int64_t>() + first,
                           counts.As<uint32_t>() + first, positions.As<int32_t>() + first,
                           &ends[first_end[t]]);
    }
    WithIntegers(ids, [&](const auto* in) {
      WithIntegers(distinct, [&](auto* out) {
        outside[t] = PartitionTable(in + first, tables[t], out + first, positions.As<int32_t>() + first,
                                    &ends[first_end[t]]);
      });
    });
  });
  for (size_t t = 0; t < tables.size(); ++t) {
    if (outside[t] >= 0) return first_id[t] + outside[t];
  }
  return -1;
}

}  // namespace splitstep
