// Vectors of floats, as wide as the instruction set that this build targets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index padded(Index n) { return ceil_div(n, kLanes) * kLanes; }

// An odd number of cache lines, so that planes read side by side fall into different cache sets.
constexpr Index plane_size(Index n) { return (ceil_div(n + kLanes, 16) | 1) * 16; }

// How many lanes a load or store touches: all, or only the first few.
struct Whole {};
struct First {
  int count;
};

INLINE Vec load(const float* p, Whole = {}) { return *reinterpret_cast<const UnalignedVec*>(p); }
INLINE void store(float* p, Vec v, Whole = {}) { *reinterpret_cast<UnalignedVec*>(p) = v; }

#if defined(__AVX512F__)
INLINE Vec load(const float* p, First n) { return _mm512_maskz_loadu_ps((1 << n.count) - 1, p); }
INLINE void store(float* p, Vec v, First n) { _mm512_mask_storeu_ps(p, (1 << n.count) - 1, v); }
#elif defined(__AVX2__)
INLINE __m256i lane_mask(First n) { return (__m256i)(Bits{0, 1, 2, 3, 4, 5, 6, 7} < n.count); }
INLINE Vec load(const float* p, First n) { return _mm256_maskload_ps(p, lane_mask(n)); }
INLINE void store(float* p, Vec v, First n) { _mm256_maskstore_ps(p, lane_mask(n), v); }
#else
INLINE Vec load(const float* p, First n) {
  return Vec{p[0], n.count > 1 ? p[1] : 0, n.count > 2 ? p[2] : 0, n.count > 3 ? p[3] : 0};
}
INLINE void store(float* p, Vec v, First n) {
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < n.count) p[lane] = v[lane];
}
#endif

// Calls body(i, lanes) for each vector of n floats.
template <class Body>
INLINE void for_vectors(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Whole{});
  if (i < n) body(i, First{int(n - i)});
}

INLINE Vec keep(Vec v, Bits mask) { return (Vec)((Bits)v & mask); }
INLINE Vec relu(Vec v) { return keep(v, ~(v < 0)); }  // NaN stays

template <int kFirst, int kStep, int kFlipped, int kKept, int... kLane>
INLINE Vec shuffled(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kStep * ((kLane ^ kFlipped) & kKept))...);
#else
  return __builtin_shuffle(a, b, Bits{(kFirst + kStep * ((kLane ^ kFlipped) & kKept))...});
#endif
}

// Lane i is number kFirst + kStep * ((i ^ kFlipped) & kKept) among those of a and then b.
template <int kFirst, int kStep = 1, int kFlipped = 0, int kKept = -1>
INLINE Vec pick(Vec a, Vec b) {
  return shuffled<kFirst, kStep, kFlipped, kKept>(a, b, std::make_integer_sequence<int, kLanes>());
}

// The last lane of `before`, then all but the last of `v`.
INLINE Vec shift_in(Vec before, Vec v) { return pick<kLanes - 1>(before, v); }

// The sums of neighbouring lanes: those of a, and then those of b.
INLINE Vec add_pairs(Vec a, Vec b) { return pick<0, 2>(a, b) + pick<1, 2>(a, b); }

// Writes the sum of each vector's lanes.
INLINE void store_sums(float* four, Vec a, Vec b, Vec c, Vec d) {
  Vec sums = add_pairs(add_pairs(a, b), add_pairs(c, d));
  for (int each = kLanes / 4; each > 1; each /= 2) sums = add_pairs(sums, sums);
  std::memcpy(four, &sums, 4 * sizeof(float));
}

INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(-1, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
#endif
}

// 1 / (1 + exp(-v)), to about an ulp of 1.
INLINE Vec sigmoid(Vec v) {
  constexpr float kRounder = 12582912.f + 127;  // leaves a biased exponent in the low bits
  Vec power = v * -1.44269504f;
  power = power > 126 ? 126 : power, power = power < -126 ? -126 : power;
  const Vec rounded = power + kRounder, rest = (power - (rounded - kRounder)) * 0.69314718f;
  Vec series = rest * (1.f / 720) + 1.f / 120;
  for (float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + term;
  return 1 / (1 + series * (Vec)((Bits)rounded << 23));
}

INLINE float sum(Vec v) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += v[lane];
  return total;
}

// A running largest magnitude. It compares bit patterns, among which NaN is the largest.
struct Peak {
  Bits bits = {};
  INLINE void add(Vec v) {
    Bits magnitude = (Bits)v & 0x7fffffff;
    bits = magnitude > bits ? magnitude : bits;
  }
  // One instruction in place of two, where it need not notice a NaN.
  INLINE void add_number(Vec v) {
#if defined(__AVX512DQ__)
    bits = (Bits)_mm512_range_ps((Vec)bits, v, 0b1011);
#else
    add(v);
#endif
  }
  INLINE void add(const Peak& other) { add((Vec)other.bits); }
  INLINE float value() const {
    int32_t most = 0;
    for (int lane = 0; lane < kLanes; ++lane) most = std::max(most, bits[lane]);
    float result;
    std::memcpy(&result, &most, sizeof result);
    return result;
  }
};

// Zeroed floats, aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(Index n = 0) : storage_(new float[n + 2 * kLine]()) {
    auto address = reinterpret_cast<uintptr_t>(storage_.get());
    data_ = storage_.get() + (-address / sizeof(float)) % kLine;
  }
  operator float*() const { return data_; }

 private:
  static constexpr Index kLine = 16;
  std::unique_ptr<float[]> storage_;
  float* data_;
};

// Denormals are a hundred times slower on x86, and softmax gradients are full of them.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};
