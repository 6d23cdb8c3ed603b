// An EquivarLayer's product with its frame: pairs of channels times a 2 x 2 matrix at each pixel.
#pragma once

#include "memory.h"
#include "threads.h"

// Mirrored field for field in engine.py. Images are (pixels, channels).
struct SteerCall {
  Index pixels, channels, blocks, threads;
  ParallelFor parallel_for;
  const Index* spans;  // of each block: its first channel, and how many pairs it has
  const float *coefficients, *matrices, *grad;  // a matrix for each block, column by column
  float *out, *by_matrices;
};

class Steer {
 public:
  explicit Steer(const SteerCall& call) : call_(call) {}

  void forward() const {
    sweep(call_.coefficients, [&](Index first, Index length, Index matrix) LAMBDA {
      const Vec m = four(call_.matrices + matrix), same = pick<0, 3, 0, 1>(m, m), across = pick<2, -1, 0, 1>(m, m);
      for_vectors(length, [&](Index i, auto lanes) LAMBDA {
        const Vec pairs = load(call_.coefficients + first + i, lanes);
        store(call_.out + first + i, same * pairs + across * swapped(pairs), lanes);
      });
    });
  }

  // `out` gets the gradient by the coefficients.
  void backward() const {
    const Bits even = pick<0, kLanes, 0, 1>(Vec{} + 1, Vec{}) > 0;
    sweep(call_.grad, [&](Index first, Index length, Index matrix) LAMBDA {
      const Vec m = four(call_.matrices + matrix), same = pick<0, 3, 0, 1>(m, m), across = pick<1, 1, 0, 1>(m, m);
      Vec by_same = {}, by_across = {};
      for_vectors(length, [&](Index i, auto lanes) LAMBDA {
        const Vec grad = load(call_.grad + first + i, lanes), pairs = load(call_.coefficients + first + i, lanes);
        store(call_.out + first + i, same * grad + across * swapped(grad), lanes);
        by_same += grad * pairs, by_across += swapped(grad) * pairs;
      });
      store_sums(call_.by_matrices + matrix, keep(by_same, even), keep(by_across, even),
                 keep(by_across, ~even), keep(by_same, ~even));
    });
  }

 private:
  static constexpr Index kTile = 64;

  static INLINE Vec swapped(Vec v) { return pick<0, 1, 1>(v, v); }
  static INLINE Vec four(const float* p) { return Vec{p[0], p[1], p[2], p[3]}; }

  // Copies `source` to `out`, and calls body(first float, length, matrix) for each pixel's blocks.
  template <class Body>
  void sweep(const float* source, Body body) const {
    const Index channels = call_.channels, floats = call_.pixels * channels;
    const Index workers = floats < kFloatsWorthThreads ? 1 : call_.threads;
    prefer_huge_pages(call_.out, floats);
    in_parallel(call_.parallel_for, workers, [&](Index w) {
      const Index last = call_.pixels * (w + 1) / workers;
      for (Index begin = call_.pixels * w / workers; begin < last; begin += kTile) {
        const Index end = std::min(begin + kTile, last);
        for_vectors((end - begin) * channels, [&](Index i, auto lanes) LAMBDA {
          store(call_.out + begin * channels + i, load(source + begin * channels + i, lanes), lanes);
        });
        for (Index block = 0; block < call_.blocks; ++block)
          for (Index pixel = begin; pixel < end; ++pixel)
            body(pixel * channels + call_.spans[2 * block], 2 * call_.spans[2 * block + 1],
                 4 * (pixel * call_.blocks + block));
      }
    });
  }

  const SteerCall call_;
};
