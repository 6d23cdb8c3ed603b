// What Python passes in, and how the work on it is cut into tiles and spread over threads.
#pragma once

#include <cmath>
#include <vector>

#include "stencil.h"
#include "threads.h"

enum Flag {
  kZeroPadding = 1,
  kChained = 2,  // the published stencils, whose taps are followed by their leak
  kSums = 4,     // `sums` is given
  kNormed = 8,   // `norm` is given
  kFramed = 16,  // `frame` is given
  kSmooth = 32,  // SiLU stands for ReLU, and `hidden` holds its input
  kAdds = 64,    // `dx` holds a gradient that skips the layer, and is added to
};

// Mirrored field for field in engine.py. Images are channels-last; weights are (out, in).
struct Call {
  const char* table;
  Index batch, height, width, channels, hidden_width, out_width, radius, flags, threads;
  ParallelFor parallel_for;
  const float *taps, *x, *w1, *b1, *w2, *b2, *grad;
  // `hidden` may be null in a forward pass that no backward pass follows.
  float *out, *hidden, *norms, *dx, *dw1, *db1, *dw2, *db2;
  // These two serve a PDE step, whose batch norm follows the first 1 x 1.
  double* sums;  // gains two rows: each output channel's sum, and that of its squares
  // Four rows. The gradient by the output is scale * grad + slope * (hidden - mean) + offset.
  // It implies kAdds.
  const float* norm;
  // The affine frame, mixed over the channels with these weights, has four `columns` a pixel.
  const float *frame, *by_columns;
  float *columns, *dframe;
};

// Whole rows, or part of one row, so that its pixels are consecutive in memory.
struct Tile {
  Index y, rows, begin, end;
  Index pixels() const { return rows * (end - begin); }
  Span row(Index r) const { return {y + r, begin, end}; }
};

class Plan {
 public:
  Plan(const Call& call, const Table& table)
      : call(call),
        table(table),
        image{call.height, call.width, call.channels, int(call.radius), bool(call.flags & kZeroPadding),
              bool(call.flags & kChained), call.taps, call.taps + call.radius,
              call.taps + 2 * call.radius, call.flags & kChained ? call.taps[3 * call.radius] : 0},
        pixels(call.height * call.width) {
    const Index wanted = std::clamp<Index>(kTileFloats / call.channels, kFewestPixels, kMostPixels);
    tile_width = ceil_div(call.width, ceil_div(call.width, wanted));
    tile_rows = tile_width < call.width ? 1 : wanted / call.width;
    tile_rows = ceil_div(call.height, ceil_div(call.height, tile_rows));
    tile_pixels = tile_rows * tile_width;
    plane = plane_size(tile_pixels * call.channels);

    // Two bands that are not neighbours must not reach the same row.
    const Index share = std::min<Index>(call.height / (8 * call.threads), 32);
    const Index reach = image.chained ? ChainedStencil::kReach : call.radius;
    band_rows = ceil_div(std::max(share, 2 * reach), tile_rows) * tile_rows;
    bands = ceil_div(call.height, band_rows);

    const bool worth_threads = call.batch * pixels * call.channels >= kFloatsWorthThreads;
    const Index idle = ceil_div(call.batch, call.threads) * call.threads - call.batch;
    split_samples = 4 * idle > call.batch && pixels * call.channels >= kFloatsWorthThreads;
    workers = !worth_threads ? 1 : split_samples ? call.threads : std::min(call.threads, call.batch);

    has_next = Buffer(plane);
    for (Index i = 0, channel = 0; i < plane; ++i) {
      if (++channel == call.channels) channel = 0;
      else std::memset(has_next + i, 0xff, sizeof(float));
    }
  }

  // Column by column, so that the rows under the stencil stay in cache however wide the image is.
  template <class Body>
  void for_tiles(Index band, Body body) const {
    const Index top = band * band_rows, bottom = std::min(top + band_rows, call.height);
    for (Index x = 0; x < call.width; x += tile_width)
      for (Index y = top; y < bottom; y += tile_rows)
        body(Tile{y, std::min(tile_rows, bottom - y), x, std::min(x + tile_width, call.width)});
  }

  Index first_pixel(Index sample, Tile tile) const {
    return sample * pixels + tile.y * call.width + tile.begin;
  }

  // The band's floats within a tensor shaped like the input: where they start, and how many.
  std::pair<Index, Index> band_floats(Index sample, Index band) const {
    const Index top = band * band_rows, rows = std::min(band_rows, call.height - top);
    return {(sample * pixels + top * call.width) * call.channels, rows * call.width * call.channels};
  }

  // Calls body(member, channel, column of w1) for each feature.
  template <class Body>
  void for_features(Body body) const {
    Index column = 0;
    for (int member = 0; member < table.members; ++member)
      for (Index channel = 0; channel < call.channels - table.paired[member]; ++channel)
        body(member, channel, column++);
  }

  Index features() const {
    return table.members * call.channels - std::count(table.paired, table.paired + table.members, true);
  }

  const Call& call;
  const Table& table;
  const Image image;
  const Index pixels;
  Index tile_rows, tile_width, tile_pixels, plane, band_rows, bands, workers;
  bool split_samples;  // too few samples to give each thread its own
  Buffer has_next;

 private:
  static constexpr Index kTileFloats = 1024, kFewestPixels = 64, kMostPixels = 256;
};

// The workers on one sample: a single one, or all of them sharing its bands.
template <class Worker>
struct Team {
  const Plan& plan;
  Worker* members;
  Index size;

  Worker* begin() const { return members; }
  Worker* end() const { return members + size; }

  // Calls body(worker, band) for bands first, first + step, ...
  template <class Body>
  void for_bands(Body body, Index first = 0, Index step = 1) const {
    const Index count = ceil_div(plan.bands - first, step);
    const auto share = [&](Index w) {
      for (Index i = count * w / size; i < count * (w + 1) / size; ++i)
        body(members[w], first + i * step);
    };
    if (size == 1) share(0);
    else in_parallel(plan.call.parallel_for, size, share);
  }
};

// Calls body(team, sample) for each sample. The shares are fixed, so sums are reproducible.
template <class Worker, class Body>
void for_samples(const Plan& plan, std::vector<Worker>& workers, Body body) {
  const Index batch = plan.call.batch, count = plan.workers;
  if (plan.split_samples) {
    for (Index sample = 0; sample < batch; ++sample)
      body(Team<Worker>{plan, workers.data(), count}, sample);
    return;
  }
  in_parallel(plan.call.parallel_for, count, [&](Index w) {
    for (Index sample = batch * w / count; sample < batch * (w + 1) / count; ++sample)
      body(Team<Worker>{plan, &workers[w], 1}, sample);
  });
}

// A worker's jets of one tile.
class TileJets {
 public:
  explicit TileJets(const Plan& plan)
      : stencil(plan.image, plan.tile_width),
        plan_(plan),
        jets_(std::max(kJetSize, plan.table.members) * plan.plane),
        // Sums are taken four pixels at a time.
        local_step_(plan.table.evaluate_local ? plane_size((plan.tile_pixels + 3) * plan.call.channels) : 0),
        local_(3 * local_step_) {}

  Run compute(Index sample, Tile tile, float unit) {
    const float* values = values_of(sample, tile);
    float* scaled = jets_;
    for_vectors(tile.pixels() * plan_.call.channels, [&](Index i, auto lanes) LAMBDA {
      store(scaled + i, load(values + i, lanes) * unit);
    });
    return differentiate(sample, tile, unit);
  }

  LocalRun compute_local(Index sample, Tile tile) {
    const Planes local{local_, local_step_};
    return {differentiate(sample, tile, 1), values_of(sample, tile), plan_.call.channels, local[0], local[1], local[2]};
  }

  RowStencil stencil;

 private:
  const float* values_of(Index sample, Tile tile) const {
    return plan_.call.x + plan_.first_pixel(sample, tile) * plan_.call.channels;
  }

  Run differentiate(Index sample, Tile tile, float unit) {
    const Call& call = plan_.call;
    const Planes jets{jets_, plan_.plane};
    const Index length = tile.pixels() * call.channels;
    for (Index r = 0; r < tile.rows; ++r)
      stencil.differentiate(call.x + sample * plan_.pixels * call.channels, unit, tile.row(r),
                            jets.from(r * (tile.end - tile.begin) * call.channels));
    // Pairs peek one float further, and what an earlier sample left there may be NaN.
    for (int part = 0; part < kJetSize; ++part) jets[part][length] = 0;
    return {jets, plan_.has_next, length};
  }

  const Plan& plan_;
  Buffer jets_;
  const Index local_step_;
  Buffer local_;
};
