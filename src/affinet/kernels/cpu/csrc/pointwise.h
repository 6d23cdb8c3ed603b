// A table's polynomials and their derivatives, over runs of jets.
//
// A run is pixels times channels, flat, so that any channel count fills the vectors. The next
// channel is then the next float, and `has_next` masks out each pixel's last channel.
#pragma once

#include "simd.h"

constexpr int kJetSize = 6, kMostMembers = 8, kMostPools = 8;

struct Planes {
  float* data;
  Index step;
  INLINE float* operator[](int plane) const { return data + plane * step; }
  INLINE Planes from(Index offset) const { return {data + offset, step}; }
};

struct Run {
  Planes jets;
  const float* has_next;
  Index length;
};

// A run for local normalisation. The jets' first plane is unused, since `values` needs no scaling.
struct LocalRun : Run {
  const float* values;
  Index channels;
  float* roots;   // a plane: each pixel's measure to the power -1/4
  float* slopes;  // a plane: the gradient by each term of that measure
  float* sums;    // scratch, with a float for each pixel
  LocalRun part(Index start, Index floats) const {
    return {{jets.from(start), has_next, floats}, values + start, channels, roots + start, slopes + start, sums};
  }
};

struct Pool {
  bool measured;
  float floor;  // 0 where there is no reference
  float powers[kMostPools];
};

struct Table {
  const char* name;
  int members, pool_count;
  const int* pool_of;
  const bool* paired;
  const Pool* pools;
  // Writes each member times its pool's scale, and adds the unscaled members to `peaks`.
  void (*evaluate)(Run, const float* scales, Planes features, Peak* peaks);
  // Turns gradients by the features into gradients by the jets, and adds each pool's sum of
  // gradient times feature to `dots`.
  void (*pull_back)(Run, const float* scales, Planes features, Planes gradients, Planes out,
                    Vec* dots);
  // A table of local normalisation has these in their place. The first fills the run's roots, the
  // second its slopes, and the third reads both.
  void (*evaluate_local)(LocalRun, Planes features) = nullptr;
  void (*find_slopes)(LocalRun, Planes features, Planes gradients) = nullptr;
  void (*pull_back_local)(LocalRun, Planes gradients, Planes out) = nullptr;
};

template <class Lanes>
INLINE void load_jets(Planes jets, Index i, Lanes lanes, Vec* jet, Vec* next) {
#pragma GCC unroll 6
  for (int part = 0; part < kJetSize; ++part) {
    jet[part] = load(jets[part] + i, lanes);
    next[part] = load(jets[part] + i + 1, lanes);
  }
}

// Never inlined: the backward pass finds each maximum again by comparing bits.
template <class T>
__attribute__((noinline)) void evaluate(Run run, const float* scales, Planes features, Peak* peaks) {
  Peak peak[T::kPools];
  float scale[T::kPools];
  std::copy_n(scales, T::kPools, scale);
  for_vectors(run.length, [&](Index i, auto lanes) LAMBDA {
    Vec jet[kJetSize], next[kJetSize], member[T::kMembers];
    load_jets(run.jets, i, lanes, jet, next);
    T::values(jet, next, member);
    const Bits has_next = (Bits)load(run.has_next + i);
#pragma GCC unroll 8
    for (int m = 0; m < T::kMembers; ++m) {
      const Vec value = T::kPaired[m] ? keep(member[m], has_next) : member[m];
      peak[T::kPoolOf[m]].add_number(value);
      store(features[m] + i, value * scale[T::kPoolOf[m]]);
    }
  });
  for (int pool = 0; pool < T::kPools; ++pool) peaks[pool].add(peak[pool]);
}

// `carried` takes the gradients by the next channel from one vector to the one after it.
template <class T, class Lanes>
INLINE void store_jet_gradients(const Vec* jet, const Vec* next, const Vec* seed, Vec* carried, Planes out,
                                Lanes lanes) {
  Vec by_jet[kJetSize] = {}, by_next[kJetSize] = {};
  T::gradients(jet, next, seed, by_jet, by_next);
#pragma GCC unroll 6
  for (int part = 0; part < kJetSize; ++part) {
    if (T::kReadsNext[part]) by_jet[part] += shift_in(carried[part], by_next[part]);
    carried[part] = by_next[part];
    store(out[part], by_jet[part], lanes);
  }
}

// Gradients by a pair's missing last channel are zero, as its packed weights are.
template <class T>
void pull_back(Run run, const float* scales, Planes features, Planes gradients, Planes out,
               Vec* dots) {
  Vec dot[T::kPools] = {}, carried[kJetSize] = {};
  float scale[T::kPools];
  std::copy_n(scales, T::kPools, scale);
  for_vectors(run.length, [&](Index i, auto lanes) LAMBDA {
    Vec jet[kJetSize], next[kJetSize], seed[T::kMembers];
    load_jets(run.jets, i, lanes, jet, next);
#pragma GCC unroll 8
    for (int m = 0; m < T::kMembers; ++m) {
      const Vec gradient = load(gradients[m] + i, lanes);
      dot[T::kPoolOf[m]] += gradient * load(features[m] + i, lanes);
      seed[m] = gradient * scale[T::kPoolOf[m]];
    }
    store_jet_gradients<T>(jet, next, seed, carried, out.from(i), lanes);
  });
  for (int pool = 0; pool < T::kPools; ++pool) dots[pool] += dot[pool];
}

template <class T>
constexpr Table table_of(const char* name) {
  static_assert(T::kMembers <= kMostMembers && T::kPools <= kMostPools);
  return {name, T::kMembers, T::kPools, T::kPoolOf, T::kPaired, T::kPoolRules, evaluate<T>,
          pull_back<T>};
}
