#include "parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "matrix.h"

namespace splitstep {
namespace {

constexpr int64_t kElementsPerThread = 1 << 16;  // They take about as long as waking a thread does.
constexpr int kMostThreads = 1024;

// One call of ParallelFor.
class Batch {
 public:
  Batch(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  void Work() {
    for (int64_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < count_;) {
      try {
        task_(i);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        if (!error_ || i < failed_) error_ = std::current_exception(), failed_ = i;
      }
    }
  }

  void Rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0};
  std::mutex mutex_;
  std::exception_ptr error_;
  int64_t failed_ = 0;
};

// Never destroyed, because its threads outlive main().
class Pool {
 public:
  // Works on `batch` with up to `helpers` threads. It does not wait for one that has yet to wake.
  void Run(Batch& batch, int helpers) {
    std::unique_lock lock(mutex_);
    if (batch_ != nullptr) {
      lock.unlock();
      return batch.Work();
    }
    Grow(helpers);
    batch_ = &batch;
    wanted_ = helpers;
    lock.unlock();
    for (int i = 0; i < helpers; ++i) work_.notify_one();
    batch.Work();
    lock.lock();
    wanted_ = 0;
    done_.wait(lock, [&] { return working_ == 0; });
    batch_ = nullptr;
  }

 private:
  void Grow(int helpers) {
    if (started_ >= helpers) return;
    sigset_t all, saved;  // Signals are for Python's threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    try {
      for (; started_ < helpers; ++started_) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {
      // At the system's limit of threads, those that exist do the work.
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  void Serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "splitstep-rows");
#endif
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return wanted_ > 0; });
      --wanted_, ++working_;
      Batch* batch = batch_;
      lock.unlock();
      batch->Work();
      lock.lock();
      if (--working_ == 0) done_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_, done_;
  Batch* batch_ = nullptr;
  int started_ = 0, wanted_ = 0, working_ = 0;
};

std::atomic<int> thread_limit{1};

// GCC's entry point for `#pragma omp parallel`, which LLVM's and Intel's runtimes have too.
using OpenMpParallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
thread_local OpenMpParallel open_mp = nullptr;

Pool& ThePool() {
  static Pool* pool = [] {
    // A child has none of the threads, and the old pool's mutex may be locked for good.
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool, open_mp = nullptr; });
    return new Pool;
  }();
  return *pool;
}

}  // namespace

int Threads() { return thread_limit; }

void SetThreads(int threads) {
  Require(threads >= 1, "The count of threads must be at least 1.");
  thread_limit = std::min(threads, kMostThreads);
  ThePool();
}

bool UseOpenMp(bool use) {
  ThePool();
  open_mp = use ? reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel")) : nullptr;
  return open_mp != nullptr;
}

void ParallelFor(int64_t count, int64_t elements, const std::function<void(int64_t)>& task) {
  Batch batch(count, task);
  const auto threads = std::min<int64_t>({Threads(), count, elements / kElementsPerThread});
  if (threads > 1 && open_mp != nullptr) {
    // The whole team, since one of another size would end and start threads.
    open_mp([](void* work) { static_cast<Batch*>(work)->Work(); }, &batch, 0, 0);
  } else if (threads > 1) {
    ThePool().Run(batch, static_cast<int>(threads - 1));
  } else {
    batch.Work();
  }
  batch.Rethrow();
}

}  // namespace splitstep
