// The sweeps of a PDE step that lie between its first 1 x 1 and its output. kernels/step.py works out
// their weights. They never store the activations, but make them again from the hidden features.
#pragma once

#include <vector>

#include "product.h"
#include "threads.h"

// Mirrored field for field in engine.py. Images are (pixels, channels), and matrices dense.
struct StepCall {
  Index pixels, channels, hidden_width, rectify, threads;
  ParallelFor parallel_for;
  const float *activation, *weight, *feedback, *x, *hidden, *grad;
  float *out, *dx, *by_hidden;
  double* sums;
};

// `activation` has four rows. A pixel's activations are
//   a = relu(scale * (hidden - mean) + shift) - centre,
// followed, as far as the weights and the sums go, by a 1. That brings in biases and plain sums.
class StepSweep {
 public:
  explicit StepSweep(const StepCall& call)
      : call_(call),
        width_(call.hidden_width),
        step_(padded(width_)),
        sums_step_(padded(width_ + 1)),
        activation_(padded_rows(call.activation, 4, width_, step_)) {}

  // sums = a^T a, at least on and above the diagonal.
  void moments() const {
    sweep(width_ + 1, width_ + 1, [&](Worker& worker, Index first, Index count) {
      Prefetcher ahead = fetch(first + count, {}, register_tiles(width_, width_) / 2);
      for (Index column = 0; column < width_; column += kPanelWidth) {
        const Index end = std::min(column + kPanelWidth, width_);
        multiply({.left = worker.active, .rows = end, .row_step = 1, .depth = count, .depth_step = step_,
                  .right = worker.active + column, .right_step = step_,
                  .out = worker.sums + column, .out_step = sums_step_, .width = padded(end - column),
                  .ahead = &ahead});
      }
      total_into_last_column(worker, worker.active, step_, count, width_);
    });
  }

  // out = a weight, plus x if that is given, and rectified if asked.
  void update() const {
    const Index channels = call_.channels;
    const Buffer weight = padded_rows(call_.weight, width_ + 1, channels, padded(channels));
    prefer_huge_pages(call_.out, call_.pixels * channels);
    sweep(0, 0, [&](Worker& worker, Index first, Index count) {
      Prefetcher ahead = fetch(first + count, {call_.x, call_.out}, register_tiles(kTile, channels));
      multiply({.left = worker.active, .rows = count, .row_step = step_, .depth = width_, .depth_step = 1,
                .right = weight, .right_step = padded(channels),
                .out = worker.product, .out_step = channels, .width = channels, .spare = true,
                .bias = weight + width_ * padded(channels), .ahead = &ahead});
      const float *x = call_.x ? call_.x + first * channels : nullptr, *change = worker.product;
      float* out = call_.out + first * channels;
      const bool rectify = call_.rectify;
      for_vectors(count * channels, [&](Index i, auto lanes) LAMBDA {
        const Vec sum = x ? load(x + i, lanes) + load(change + i) : load(change + i);
        store(out + i, rectify ? relu(sum) : sum, lanes);
      });
    });
  }

  // dx = grad, where the output was not cut off, and sums = dx^T a.
  void correlate() const {
    const Index channels = call_.channels;
    prefer_huge_pages(call_.dx, call_.pixels * channels);
    sweep(channels, width_ + 1, [&](Worker& worker, Index first, Index count) {
      const float *grad = call_.grad + first * channels, *out = call_.out ? call_.out + first * channels : nullptr;
      float* dx = call_.dx + first * channels;
      for_vectors(count * channels, [&](Index i, auto lanes) LAMBDA {
        const Vec v = load(grad + i, lanes);
        store(dx + i, out ? keep(v, ~(load(out + i, lanes) <= 0)) : v, lanes);
      });
      Prefetcher ahead = fetch(first + count, {call_.grad, call_.out, call_.dx}, register_tiles(channels, step_));
      multiply({.left = dx, .rows = channels, .row_step = 1, .depth = count, .depth_step = channels,
                .right = worker.active, .right_step = step_,
                .out = worker.sums, .out_step = sums_step_, .width = step_, .ahead = &ahead});
      total_into_last_column(worker, dx, channels, count, channels);
    });
  }

  // by_hidden = dx weight + a feedback, where the unit was not cut off. `sums` has two rows: the
  // sum of that, and of that times hidden - mean.
  void pull_back() const {
    const Index channels = call_.channels, width = width_, step = step_;
    const Buffer weight = padded_rows(call_.weight, channels, width, step);
    const Buffer feedback = padded_rows(call_.feedback, call_.feedback ? width + 1 : 0, width, step);
    prefer_huge_pages(call_.by_hidden, call_.pixels * width);
    sweep(2, width, [&](Worker& worker, Index first, Index count) {
      Prefetcher ahead = fetch(first + count, {call_.dx}, register_tiles(kTile, width));
      ahead.add(call_.by_hidden, (first + count) * width, kTile * width);
      multiply({.left = call_.dx + first * channels, .rows = count, .row_step = channels,
                .depth = channels, .depth_step = 1, .right = weight, .right_step = step,
                .out = worker.product, .out_step = step, .width = padded(width),
                .bias = call_.feedback ? feedback + width * step : nullptr, .ahead = &ahead});
      if (call_.feedback)
        multiply({.left = worker.active, .rows = count, .row_step = step, .depth = width, .depth_step = 1,
                  .right = feedback, .right_step = step,
                  .out = worker.product, .out_step = step, .width = width, .accumulate = true});
      const float *hidden = call_.hidden + first * width, *product = worker.product;
      float* by_hidden = call_.by_hidden + first * width;
      for_vectors(width, [&](Index i, auto lanes) LAMBDA {
        const Unit unit = unit_at(i);
        Vec total = {}, moment = {};
        for (Index r = 0; r < count; ++r) {
          const Vec centred = load(hidden + r * width + i, lanes) - unit.mean;
          const Vec v = keep(load(product + r * step + i), ~(unit.scale * centred + unit.shift <= 0));
          store(by_hidden + r * width + i, v, lanes);
          total += v, moment += v * centred;
        }
        store(worker.sums + i, total), store(worker.sums + sums_step_ + i, moment);
      });
    });
  }

 private:
  static constexpr Index kTile = 96;

  struct Worker {
    Buffer active, product, sums;
  };
  struct Unit {
    Vec mean, scale, shift, centre;
  };

  INLINE Unit unit_at(Index i) const {
    const float* at = activation_ + i;
    return {load(at), load(at + step_), load(at + 2 * step_), load(at + 3 * step_)};
  }

  static Buffer padded_rows(const float* matrix, Index rows, Index width, Index step) {
    Buffer out(rows * step);
    for (Index r = 0; r < rows; ++r) std::copy_n(matrix + r * width, width, out + r * step);
    return out;
  }

  // The tile's hidden features and these images, over about so many register tiles.
  Prefetcher fetch(Index first, std::initializer_list<const float*> images, Index steps) const {
    Prefetcher ahead(steps);
    ahead.add(call_.hidden, first * width_, kTile * width_);
    for (const float* image : images)
      if (image) ahead.add(image, first * call_.channels, kTile * call_.channels);
    return ahead;
  }

  void activate(Index first, Index count, float* active) const {
    const Index width = width_, step = step_;
    const float* hidden = call_.hidden + first * width;
    for_vectors(width, [&](Index i, auto lanes) LAMBDA {
      const Unit unit = unit_at(i);
      for (Index r = 0; r < count; ++r) {
        const Vec centred = load(hidden + r * width + i, lanes) - unit.mean;
        store(active + r * step + i, relu(unit.scale * centred + unit.shift) - unit.centre);
      }
    });
  }

  // The products with that 1. As a column of its own it would double a narrow layer's work.
  void total_into_last_column(Worker& worker, const float* rows, Index step, Index count, Index width) const {
    for_vectors(width, [&](Index i, auto lanes) LAMBDA {
      Vec total = {};
      for (Index r = 0; r < count; ++r) total += load(rows + r * step + i, lanes);
      for (Index lane = 0; lane < std::min<Index>(kLanes, width - i); ++lane)
        worker.sums[(i + lane) * sums_step_ + width_] = total[lane];
    });
  }

  // Calls body(worker, first pixel, count) for each tile, with its activations ready. What that
  // leaves in the worker's rows x columns sums is added up in double precision.
  template <class Body>
  void sweep(Index rows, Index columns, Body body) const {
    const Index tiles = ceil_div(call_.pixels, kTile), floats = rows * sums_step_;
    const Index workers = call_.pixels * width_ < kFloatsWorthThreads ? 1 : call_.threads;
    std::vector<std::vector<double>> totals(workers, std::vector<double>(floats));
    in_parallel(call_.parallel_for, workers, [&](Index w) {
      Worker worker{Buffer(kTile * step_), Buffer(kTile * std::max(step_, call_.channels)), Buffer(floats)};
      for (Index tile = tiles * w / workers; tile < tiles * (w + 1) / workers; ++tile) {
        const Index first = tile * kTile, count = std::min(kTile, call_.pixels - first);
        activate(first, count, worker.active);
        body(worker, first, count);
        const float* sums = worker.sums;
        for (Index i = 0; i < floats; ++i) totals[w][i] += sums[i];
      }
    });
    for (const std::vector<double>& total : totals)
      for (Index r = 0; r < rows; ++r)
        for (Index c = 0; c < columns; ++c) call_.sums[r * columns + c] += total[r * sums_step_ + c];
  }

  const StepCall& call_;
  const Index width_, step_, sums_step_;
  const Buffer activation_;
};
