// Local normalisation and its derivatives, over runs of jets.
//
// A divisor is a sum over one pixel's channels. So these sweeps go pixel by pixel, in groups of as
// many pixels as a vector has lanes, whose sums and roots then take one vector each.
#pragma once

#include "pointwise.h"

template <class T>
class PixelGroup {
 public:
  // The group that starts `first` floats into the run.
  INLINE PixelGroup(Run run, Index first, Index channels)
      : jets_(run.jets.from(first)),
        has_next_(run.has_next),
        channels_(channels),
        pixels_(int(std::min<Index>(kLanes, (run.length - first) / channels))) {}

  // The measure to the power -1/4.
  INLINE Vec inverse_roots() const {
    const Vec total = sum_channels([&](Index at, Bits has_next, auto lanes) LAMBDA {
      Vec jet[kJetSize], next[kJetSize];
      load_pair(at, has_next, lanes, jet, next);
      return T::measure(jet, next);
    });
    return 1 / square_root(square_root(total * (1.f / channels_) + T::kFloor));
  }

  INLINE void write_features(Vec roots, Planes features) const {
    const Scales scales(roots);
    for_vectors(channels_, [&](Index i, auto lanes) LAMBDA {
      const Bits has_next = (Bits)load(has_next_ + i);
      for (Index pixel = 0, at = i; pixel < pixels_; ++pixel, at += channels_) {
        Vec jet[kJetSize], next[kJetSize], member[T::kMembers];
        load_pair(at, has_next, lanes, jet, next);
        T::values(jet, next, member);
#pragma GCC unroll 8
        for (int m = 0; m < T::kMembers; ++m) store(features[m] + at, scales.apply(member[m], m, pixel), lanes);
      }
    });
  }

  INLINE void pull_back(Vec roots, Planes features, Planes gradients, Planes out) const {
    const Vec dots = sum_channels([&](Index at, Bits, auto lanes) LAMBDA {
      Vec total = {};
#pragma GCC unroll 8
      for (int m = 0; m < T::kMembers; ++m)
        if (const float quarters = T::kQuarters[T::kPoolOf[m]])
          total += quarters * load(gradients[m] + at, lanes) * load(features[m] + at, lanes);
      return total;
    });
    alignas(64) float by_measure[kLanes];
    store(by_measure, dots * (-0.25f / channels_) * (roots * roots) * (roots * roots));
    const Scales scales(roots);
    for (Index pixel = 0, start = 0; pixel < pixels_; ++pixel, start += channels_) {
      Vec carried[kJetSize] = {};
      for_vectors(channels_, [&](Index i, auto lanes) LAMBDA {
        Vec jet[kJetSize], next[kJetSize], seed[T::kMembers + 1];
        load_pair(start + i, (Bits)load(has_next_ + i), lanes, jet, next);
#pragma GCC unroll 8
        for (int m = 0; m < T::kMembers; ++m) seed[m] = scales.apply(load(gradients[m] + start + i), m, pixel);
        seed[T::kMembers] = by_measure[pixel] - Vec{};
        store_jet_gradients<T>(jet, next, seed, carried, out.from(start + i), lanes);
      });
    }
  }

 private:
  // Each pool's factor at each pixel of the group.
  class Scales {
   public:
    INLINE explicit Scales(Vec roots) {
#pragma GCC unroll 8
      for (int pool = 0; pool < T::kPools; ++pool) {
        Vec scale = T::kGains[pool] - Vec{};
        for (int k = 0; k < T::kQuarters[pool]; ++k) scale *= roots;
        if (T::kQuarters[pool]) store(values_[pool], scale);
      }
    }
    INLINE Vec apply(Vec v, int member, Index pixel) const {
      const int pool = T::kPoolOf[member];
      return v * (T::kQuarters[pool] ? values_[pool][pixel] : T::kGains[pool]);
    }

   private:
    alignas(64) float values_[T::kPools][kLanes];
  };

  // The last channel's neighbour is 0, which makes every term that reads it vanish.
  template <class Lanes>
  INLINE void load_pair(Index at, Bits has_next, Lanes lanes, Vec* jet, Vec* next) const {
    load_jets(jets_, at, lanes, jet, next);
#pragma GCC unroll 6
    for (int part = 0; part < kJetSize; ++part) next[part] = keep(next[part], has_next);
  }

  // Lane p is the sum of term(place, has_next, lanes) over the channels of pixel p.
  template <class Term>
  INLINE Vec sum_channels(Term term) const {
    Vec sums[kLanes] = {};
    for_vectors(channels_, [&](Index i, auto lanes) LAMBDA {
      const Bits has_next = (Bits)load(has_next_ + i);
#pragma GCC unroll 16
      for (int pixel = 0; pixel < kLanes; ++pixel)
        if (pixel < pixels_) sums[pixel] += term(pixel * channels_ + i, has_next, lanes);
    });
#pragma GCC unroll 4
    for (int count = kLanes / 2; count; count /= 2)
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) sums[i] = add_pairs(sums[2 * i], sums[2 * i + 1]);
    return sums[0];
  }

  const Planes jets_;
  const float* const has_next_;
  const Index channels_;
  const int pixels_;
};

template <class T>
void evaluate_local(Run run, Index channels, float* roots, Planes features) {
  // All the roots come first, since each takes longer to arrive than to issue.
  for (Index first = 0, pixel = 0; first < run.length; first += kLanes * channels, pixel += kLanes)
    store(roots + pixel, PixelGroup<T>(run, first, channels).inverse_roots());
  for (Index first = 0, pixel = 0; first < run.length; first += kLanes * channels, pixel += kLanes)
    PixelGroup<T>(run, first, channels).write_features(load(roots + pixel), features.from(first));
}

template <class T>
void pull_back_local(Run run, Index channels, const float* roots, Planes features, Planes gradients, Planes out) {
  for (Index first = 0; first < run.length; first += kLanes * channels, roots += kLanes)
    PixelGroup<T>(run, first, channels).pull_back(load(roots), features.from(first), gradients.from(first), out.from(first));
}

template <class T>
constexpr Table local_table_of(const char* name) {
  static_assert(T::kMembers <= kMostMembers && T::kPools <= kMostPools);
  return {name, T::kMembers, T::kPools, T::kPoolOf, T::kPaired, T::kPoolRules, nullptr, nullptr,
          evaluate_local<T>, pull_back_local<T>};
}
