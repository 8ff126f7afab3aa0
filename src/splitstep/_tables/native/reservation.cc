#include "reservation.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace splitstep {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallStep = size_t{64} << 10;  // A multiple of every usual page size.

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

Reservation::Reservation(size_t limit) : limit_(RoundUp(limit, kSmallStep)) {
  if (limit > SIZE_MAX / 2) throw std::bad_alloc();
  // The system counts no memory for pages that cannot be accessed, even where it never overcommits.
  mapping_ = mmap(nullptr, limit_ + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  start_ = reinterpret_cast<void*>(RoundUp(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(start_, limit_, MADV_HUGEPAGE);  // Only a hint.
#endif
}

Reservation::~Reservation() { munmap(mapping_, limit_ + kHugePage); }

void Reservation::Extend(size_t bytes) {
  if (bytes > limit_) throw std::bad_alloc();
  // A model may have hundreds of small tables, which should not take a huge page each.
  const size_t usable = std::min(limit_, RoundUp(bytes, bytes < kHugePage ? kSmallStep : kHugePage));
  if (mprotect(data<char>() + usable_, usable - usable_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
#ifdef MADV_POPULATE_WRITE
  // One call is cheaper than a fault for each small page. It too is only a hint.
  if (usable <= kHugePage) madvise(data<char>() + usable_, usable - usable_, MADV_POPULATE_WRITE);
#endif
  usable_ = usable;
}

}  // namespace splitstep
