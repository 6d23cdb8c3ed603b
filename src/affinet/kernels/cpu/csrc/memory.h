// Hiding the cost of main memory, which is otherwise a fifth of a narrow layer's time.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "simd.h"

// Fetches what the next tile will touch, a few cache lines at a time, while products run.
class Prefetcher {
 public:
  // It is done after about so many steps.
  explicit Prefetcher(Index steps) : steps_(std::max<Index>(steps, 1)) {}

  // Up to four runs of floats. Their addresses need not be valid.
  void add(const float* tensor, Index first, Index count) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(tensor) + first * sizeof(float);
    const Index bytes = count * sizeof(float);
    runs_[count_++] = {start, start + bytes, ceil_div(bytes, kLine * steps_)};
  }

  INLINE void step() {
    for (int i = 0; i < count_; ++i) {
      Run& run = runs_[i];
      const uintptr_t end = std::min<uintptr_t>(run.end, run.next + run.lines * kLine);
      for (; run.next < end; run.next += kLine) __builtin_prefetch(reinterpret_cast<void*>(run.next), 0, 2);
    }
  }

 private:
  static constexpr Index kLine = 64;
  struct Run {
    uintptr_t next, end;
    Index lines;
  };
  Run runs_[4];
  int count_ = 0;
  Index steps_;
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
