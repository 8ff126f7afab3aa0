// The process's one pool of threads. They start on first use, sleep when idle, and start anew after a fork.
//
// Any thread may call these functions. A caller that finds the pool busy does all its work itself.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace splitstep {

// The most threads that work on one call, the caller included.
int Threads();
void SetThreads(int threads);

// Has the calling thread's work done by its OpenMP team, or again by the pool. Such a team spins for a while
// after each parallel region of PyTorch's, so the pool's threads would find no free core. Returns whether the
// team is used, which needs an OpenMP runtime that is loaded already.
bool UseOpenMp(bool use);

// Calls `task(i)` for each i below `count`, in any order, and rethrows the exception of the lowest that
// threw. `elements` is about how many all the tasks handle together. Too few are not worth waking a thread
// for.
void ParallelFor(int64_t count, int64_t elements, const std::function<void(int64_t)>& task);

// Several jobs' work, cut into pieces. The cuts never depend on the count of threads.
class Pieces {
 public:
  struct Piece {
    size_t job;
    int64_t begin, end;
  };

  // Adds a job's `units`, each of which is `elements` large and stays whole.
  void Add(size_t job, int64_t units, int64_t elements) {
    const int64_t each = std::max<int64_t>(1, kElements / std::max<int64_t>(elements, 16));
    for (int64_t begin = 0; begin < units; begin += each) {
      pieces_.push_back({job, begin, std::min(units, begin + each)});
    }
    elements_ += units * std::max<int64_t>(elements, 16);
  }

  const std::vector<Piece>& all() const { return pieces_; }

  // Calls `task(piece, its position in all())` for each piece, in parallel.
  template <class Task>
  void Run(const Task& task) const {
    ParallelFor(pieces_.size(), elements_, [&](int64_t i) { task(pieces_[i], i); });
  }

 private:
  static constexpr int64_t kElements = 1 << 15;

  std::vector<Piece> pieces_;
  int64_t elements_ = 0;
};

}  // namespace splitstep
