// Sorting row ids, and finding the distinct ones. The functions keep no state.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "matrix.h"

namespace splitstep {

// Keys in ascending order, each with the position that it came from. Equal keys keep their order.
//
// A radix sort is as fast here as a hash table, and no choice of ids slows it.
class SortedKeys {
 public:
  // REQUIRES: 0 <= keys[i] < limit. Throws unless a key and a position fit in 64 bits together.
  SortedKeys(const Ids& keys, int64_t limit);

  int64_t size() const { return size_; }
  int64_t key(int64_t i) const { return packed_[i] >> position_bits_; }
  int64_t position(int64_t i) const { return packed_[i] & ((uint64_t{1} << position_bits_) - 1); }

 private:
  int64_t size_;
  int position_bits_;
  std::unique_ptr<uint64_t[]> packed_;
};

// Throws if an id is there twice. REQUIRES: 0 <= ids[i] < limit.
void RequireDistinct(const Ids& ids, int64_t limit);

// A table that is mod-partitioned, and how many of a batch's ids are for it.
struct IdGroup {
  static constexpr int64_t kKeyed = -1;  // In place of the rows.

  int64_t count, rows, partitions;
};

// Finds each table's distinct ids, and orders them by partition and then by row.
//
// `ids` has the tables' ids one after another, with -1 for no row. A table's distinct ids, each as a row of
// its partition, go to `distinct` from where its ids begin. `positions` gets each id's place among them, and
// 0 for -1. `ends` gets, for each partition of each table, where its distinct ids end among the table's.
//
// A keyed table's ids are as in PartitionKeys, which takes `counts` and `unread`. Either may be empty
// otherwise.
//
// Returns the position of the first id that is out of range, or -1 if there is none.
int64_t PartitionIds(const Matrix& ids, const std::vector<IdGroup>& tables, const Matrix& distinct,
                     const Matrix& positions, const Matrix& counts, const Matrix& unread,
                     std::vector<int64_t>& ends);

}  // namespace splitstep
