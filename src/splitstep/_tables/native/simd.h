// Runs a kernel with the widest vector instructions that the processor has.
//
// Kernels are plain loops, which the compiler vectorizes once for each instruction set. They use only
// operations that IEEE 754 rounds exactly, in an order that the source fixes, and the build forbids fused
// multiply-adds. So every instruction set gives the same bits.

#pragma once

#include <atomic>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define SPLITSTEP_SIMD _Pragma("omp simd")

namespace splitstep {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

inline InstructionSet BestInstructionSet() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    return InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

// Tests lower it.
inline std::atomic<InstructionSet> instruction_set{BestInstructionSet()};

namespace internal {

#if defined(__x86_64__)
template <class Kernel>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq"), gnu::flatten]] void WithAvx512(const Kernel& kernel) {
  kernel();
}

template <class Kernel>
[[gnu::target("avx2"), gnu::flatten]] void WithAvx2(const Kernel& kernel) {
  kernel();
}
#endif

template <class Kernel>
[[gnu::flatten, gnu::noinline]] void WithBaseline(const Kernel& kernel) {
  kernel();
}

}  // namespace internal

// Calls `kernel`. It is compiled three times with all that it calls, so it should not allocate or throw.
template <class Kernel>
void Vectorized(const Kernel& kernel) {
#if defined(__x86_64__)
  const InstructionSet chosen = instruction_set.load(std::memory_order_relaxed);
  if (chosen == InstructionSet::kAvx512) return internal::WithAvx512(kernel);
  if (chosen == InstructionSet::kAvx2) return internal::WithAvx2(kernel);
#endif
  internal::WithBaseline(kernel);
}

// While one exists, its thread rounds to nearest and takes subnormal numbers for zero, as XLA does.
// Decaying moments pass through them, and they are a hundred times as slow.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Get()) { Set(kMode); }
  ~FlushSubnormals() { Set(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kMode = 0x9fc0;  // MXCSR: FTZ, DAZ, and all exceptions masked.
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kMode = uint64_t{1} << 24;  // FPCR: FZ.
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "splitstep runs on x86-64 and aarch64."
#endif

  uint64_t saved_;
};

}  // namespace splitstep
