// Hiding the cost of main memory, which is otherwise a fifth of a narrow layer's time.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "simd.h"

// Fetches what the next tile will touch, a few cache lines at a time, while products run.
class Prefetcher {
 public:
  // Up to four runs of floats. Their addresses need not be valid.
  void add(const float* tensor, Index first, Index count) {
    starts_[runs_++] = reinterpret_cast<uintptr_t>(tensor) + first * sizeof(float);
    bytes_ = std::max<Index>(bytes_, count * sizeof(float));
  }

  INLINE void step() {
    if (done_ >= bytes_) return;
    for (int run = 0; run < runs_; ++run) {
      const char* line = reinterpret_cast<const char*>(starts_[run] + done_);
      __builtin_prefetch(line, 0, 2), __builtin_prefetch(line + 64, 0, 2);
    }
    done_ += 128;
  }

 private:
  uintptr_t starts_[4];
  int runs_ = 0;
  Index done_ = 0, bytes_ = 0;
};

// A large result is fresh memory, and faulting it in by small pages costs more than filling it.
inline void prefer_huge_pages([[maybe_unused]] float* tensor, [[maybe_unused]] Index count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 1 << 21;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor);
  const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + count * sizeof(float)) / kHugePage * kHugePage;
  if (tensor && end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}
