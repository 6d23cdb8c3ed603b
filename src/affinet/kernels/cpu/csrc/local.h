// Local normalisation and its derivatives, over runs of jets.
//
// A divisor is a sum over one pixel's channels. It is spread over those channels again, so that
// the polynomials are evaluated on flat runs, which fill the vectors at any channel count.
#pragma once

#include "pointwise.h"

// Replaces each float of the plane by `finish` of its pixel's sum.
template <class Finish>
INLINE void mix_channels(float* plane, const LocalRun& run, Finish finish) {
  const Index channels = run.channels, pixels = run.length / channels;
  float* const sums = run.sums;
  for (Index pixel = 0; pixel < pixels; pixel += 4) {
    const float* first = plane + pixel * channels;
    Vec a = {}, b = {}, c = {}, d = {};
    for_vectors(channels, [&](Index i, auto lanes) LAMBDA {
      a += load(first + i, lanes), b += load(first + channels + i, lanes);
      c += load(first + 2 * channels + i, lanes), d += load(first + 3 * channels + i, lanes);
    });
    store_sums(sums + pixel, a, b, c, d);
  }
  for (Index pixel = 0; pixel < pixels; pixel += kLanes) store(sums + pixel, finish(load(sums + pixel)));
  // Only a pixel that is narrower than a vector spills into the next, which then overwrites that.
  for (Index i = 0; i < channels; i += kLanes) {
    const Index offset = channels < kLanes ? 0 : std::min(i, channels - kLanes);
    for (Index pixel = 0; pixel < pixels; ++pixel) store(plane + pixel * channels + offset, sums[pixel] - Vec{});
  }
}

inline __attribute__((noinline)) void inverse_roots(const LocalRun& run, float floor) {
  const float share = 1.f / run.channels;
  mix_channels(run.roots, run, [=](Vec sum) LAMBDA { return 1 / square_root(square_root(sum * share + floor)); });
}

inline __attribute__((noinline)) void total_slopes(const LocalRun& run) {
  const float share = -0.25f / run.channels;
  mix_channels(run.slopes, run, [=](Vec sum) LAMBDA { return sum * share; });
}

// The last channel's neighbour is 0, which makes every term that reads it vanish.
template <class Lanes>
INLINE void load_pair(const Run& run, Index i, Lanes lanes, Vec* jet, Vec* next) {
  load_jets(run.jets, i, lanes, jet, next);
  const Bits has_next = (Bits)load(run.has_next + i);
#pragma GCC unroll 6
  for (int part = 0; part < kJetSize; ++part) next[part] = keep(next[part], has_next);
}

template <class T>
INLINE Vec scale_of(int member, Vec root) {
  const int pool = T::kPoolOf[member], quarters = T::kQuarters[pool];
  const Vec square = root * root;
  Vec scale = T::kGains[pool] - Vec{};
  for (int k = 0; k < quarters / 4; ++k) scale *= square * square;
  return scale * (quarters & 2 ? square : 1 - Vec{}) * (quarters & 1 ? root : 1 - Vec{});
}

template <class T>
void evaluate_local(LocalRun run, Planes features) {
  for_vectors(run.length, [&](Index i, auto lanes) LAMBDA {
    Vec jet[kJetSize], next[kJetSize];
    load_pair(run, i, lanes, jet, next);
    store(run.roots + i, T::measure(jet, next));
  });
  inverse_roots(LocalRun(run), T::kFloor);
  for_vectors(run.length, [&](Index i, auto lanes) LAMBDA {
    Vec jet[kJetSize], next[kJetSize], member[T::kMembers];
    load_pair(run, i, lanes, jet, next);
    jet[0] = load(run.values + i, lanes);
    T::values(jet, next, member);
    const Vec root = load(run.roots + i);
#pragma GCC unroll 8
    for (int m = 0; m < T::kMembers; ++m) store(features[m] + i, member[m] * scale_of<T>(m, root));
  });
}

// A feature is a power of the measure, so its derivative by that is a multiple of itself.
template <class T>
void find_slopes(LocalRun run, Planes features, Planes gradients) {
  for_vectors(run.length, [&](Index i, auto) LAMBDA {
    Vec total = {};
#pragma GCC unroll 8
    for (int m = 0; m < T::kMembers; ++m)
      if (const float quarters = T::kQuarters[T::kPoolOf[m]])
        total += quarters * load(gradients[m] + i) * load(features[m] + i);
    const Vec root = load(run.roots + i), square = root * root;
    store(run.slopes + i, total * (square * square));
  });
  total_slopes(LocalRun(run));
}

template <class T>
void pull_back_local(LocalRun run, Planes gradients, Planes out) {
  Vec carried[kJetSize] = {};
  for_vectors(run.length, [&](Index i, auto lanes) LAMBDA {
    Vec jet[kJetSize], next[kJetSize], seed[T::kMembers + 1];
    load_pair(run, i, lanes, jet, next);
    const Vec root = load(run.roots + i);
#pragma GCC unroll 8
    for (int m = 0; m < T::kMembers; ++m) seed[m] = load(gradients[m] + i) * scale_of<T>(m, root);
    seed[T::kMembers] = load(run.slopes + i);
    store_jet_gradients<T>(jet, next, seed, carried, out.from(i), lanes);
  });
}

template <class T>
constexpr Table local_table_of(const char* name) {
  static_assert(T::kMembers <= kMostMembers && T::kPools <= kMostPools);
  return {name, T::kMembers, T::kPools, T::kPoolOf, T::kPaired, T::kPoolRules, nullptr, nullptr,
          evaluate_local<T>, find_slopes<T>, pull_back_local<T>};
}
