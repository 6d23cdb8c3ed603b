// The C interface. It does not link libtorch, so one build serves every PyTorch version.
#include "backward.h"
#include "forward.h"
#include "steer.h"
#include "step.h"

#if defined(_WIN32) || defined(__CYGWIN__)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

enum Status { kDone, kUnknownTable, kOutOfMemory };

template <class Work>
static Status guarded(Work work) {
  try {
    work();
    return kDone;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

template <class Pass>
static Status run(const Call& call) {
  for (const Table& table : kTables)
    if (!std::strcmp(table.name, call.table))
      return guarded([&] {
        const Plan plan(call, table);
        Pass(plan).run();
      });
  return kUnknownTable;
}

static Status run(const StepCall& call, void (StepSweep::*sweep)() const) {
  return guarded([&] { (StepSweep(call).*sweep)(); });
}

EXPORT int affinet_forward(const Call* call) { return run<Forward>(*call); }
EXPORT int affinet_backward(const Call* call) { return run<Backward>(*call); }
EXPORT int affinet_step_moments(const StepCall* call) { return run(*call, &StepSweep::moments); }
EXPORT int affinet_step_update(const StepCall* call) { return run(*call, &StepSweep::update); }
EXPORT int affinet_step_correlate(const StepCall* call) { return run(*call, &StepSweep::correlate); }
EXPORT int affinet_step_pull_back(const StepCall* call) { return run(*call, &StepSweep::pull_back); }
EXPORT int affinet_steer_forward(const SteerCall* call) { return Steer(*call).forward(), kDone; }
EXPORT int affinet_steer_backward(const SteerCall* call) { return Steer(*call).backward(), kDone; }

EXPORT const char* affinet_tables_digest() { return kTablesDigest; }

// Multiply-adds that never touch memory: the peak that benchmarks compare with. Returns how many
// it did; `sink` keeps the compiler from dropping them.
EXPORT Index affinet_multiply_adds(Index rounds, float* sink) {
  constexpr int kChains = 12;
  Vec chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vec{} + float(i);
  const float factor = *sink;
  for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec& chain : chains) chain = chain * factor + factor;
  }
  for (Vec chain : chains) *sink += sum(chain);
  return rounds * kChains * kLanes;
}
