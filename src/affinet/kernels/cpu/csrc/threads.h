// Running on torch's own threads, so that there is one pool of them.
#pragma once

#include <atomic>

#include "simd.h"

using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task, void* context);

constexpr Index kFloatsWorthThreads = 1 << 14;

// Runs body(worker) for each worker at once.
template <class Body>
void in_parallel(ParallelFor parallel_for, Index workers, Body body) {
  std::atomic<bool> out_of_memory{false};
  auto guarded = [&](int64_t begin, int64_t end) {
    [[maybe_unused]] FlushDenormals flush;
    try {
      for (Index worker = begin; worker < end; ++worker) body(worker);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  const Task task = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(guarded)*>(context))(begin, end);
  };
  if (workers > 1 && parallel_for) parallel_for(0, workers, 1, task, &guarded);
  else guarded(0, workers);
  if (out_of_memory) throw std::bad_alloc();
}
