// Finding a batch's distinct keys. The function keeps no state.

#pragma once

#include <cstdint>

namespace splitstep {

// As PartitionIds, for one keyed table. Within a partition, keys keep the order in which they first occur.
//
// `counts` gets how often each distinct key occurs. Where `unread` is set, if it is not null, there is no
// key.
void PartitionKeys(const int64_t* keys, const uint8_t* unread, int64_t count, int64_t partitions,
                   int64_t* distinct, uint32_t* counts, int32_t* positions, int64_t* ends);

}  // namespace splitstep
