// Memory that grows in place: nothing is copied, and no pointer into it ever moves.

#pragma once

#include <cstddef>

namespace splitstep {

// A range of address space, of which a prefix is usable. Only that prefix takes memory.
// Threads may share the memory, but only one may call Grow at a time.
class Reservation {
 public:
  // Throws std::bad_alloc if the process has no `limit` bytes of address space left.
  explicit Reservation(size_t limit);
  ~Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  // Makes the first `bytes` usable. New ones are zeros. Throws std::bad_alloc past the limit, or if the
  // system refuses.
  void Grow(size_t bytes) {
    if (bytes > usable_) Extend(bytes);
  }

  template <class T>
  T* data() const {
    return static_cast<T*>(start_);
  }

 private:
  void Extend(size_t bytes);

  size_t limit_;
  size_t usable_ = 0;
  void* mapping_;
  void* start_;  // Within the mapping, aligned for huge pages.
};

}  // namespace splitstep
