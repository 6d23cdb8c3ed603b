// The forward pass. With SupNorm, one sweep over a sample finds its norms and a second mixes its
// features. Local normalisation needs only the second.
#pragma once

#include "frame.h"
#include "product.h"

class Forward {
 public:
  explicit Forward(const Plan& plan)
      : plan_(plan),
        call_(plan.call),
        table_(plan.table),
        hidden_step_(padded(call_.hidden_width)),
        out_step_(padded(call_.out_width)),
        tile_floats_(table_.members * plan.plane),
        w1_(table_.members * call_.channels * hidden_step_),
        b1_(hidden_step_),
        w2_(call_.w2 ? call_.hidden_width * out_step_ : 0),
        b2_(out_step_),
        frame_(call_) {
    const Index tiles = ceil_div(call_.height, plan.tile_rows) * ceil_div(call_.width, plan.tile_width);
    keeps_features_ = !table_.evaluate_local && !plan.split_samples && tiles * tile_floats_ <= kFloatsKept;
    feature_floats_ = (keeps_features_ ? tiles : !table_.evaluate_local) * tile_floats_;

    const Index features = plan.features();
    plan.for_features([&](int member, Index channel, Index column) {
      float* row = w1_ + (member * call_.channels + channel) * hidden_step_;
      for (Index h = 0; h < call_.hidden_width; ++h) row[h] = call_.w1[h * features + column];
    });
    std::copy_n(call_.b1, call_.hidden_width, +b1_);
    if (!call_.w2) return;
    for (Index o = 0; o < call_.out_width; ++o)
      for (Index h = 0; h < call_.hidden_width; ++h)
        w2_[h * out_step_ + o] = call_.w2[o * call_.hidden_width + h];
    std::copy_n(call_.b2, call_.out_width, +b2_);
  }

  void run() {
    prefer_huge_pages(call_.out, call_.batch * plan_.pixels * call_.out_width);
    prefer_huge_pages(call_.hidden, call_.batch * plan_.pixels * call_.hidden_width);
    std::vector<Worker> workers;
    workers.reserve(plan_.workers);
    for (Index w = 0; w < plan_.workers; ++w)
      workers.push_back({TileJets(plan_), Buffer(feature_floats_),
                         Buffer(table_.evaluate_local ? 0 : table_.members * call_.channels * hidden_step_),
                         Buffer(plan_.tile_pixels * call_.hidden_width + kLanes), {}, 0,
                         std::vector<double>(2 * hidden_step_)});
    for_samples(plan_, workers, [&](Team<Worker> team, Index sample) {
      table_.evaluate_local ? run_locally(team, sample) : run_sample(team, sample);
    });
    if (!(call_.flags & kSums)) return;
    for (const Worker& worker : workers)
      for (Index row = 0; row < 2; ++row)
        for (Index h = 0; h < call_.hidden_width; ++h)
          call_.sums[row * call_.hidden_width + h] += worker.sums[row * hidden_step_ + h];
  }

 private:
  // Features that fit in the last-level cache are kept between the sweeps, not computed twice.
  static constexpr Index kFloatsKept = 1 << 20;

  struct Worker {
    TileJets jets;
    Buffer features, w1, active;
    Peak peaks[kMostPools];
    Index tiles_seen;
    std::vector<double> sums;
  };

  Planes next_features(Worker& worker) const {
    return {worker.features + (keeps_features_ ? worker.tiles_seen++ : 0) * tile_floats_, plan_.plane};
  }

  // The team's peak of one pool. It also readies the workers for the next sweep.
  static float take_peak(Team<Worker> team, int pool) {
    Peak peak;
    for (Worker& worker : team) peak.add(std::exchange(worker.peaks[pool], {})), worker.tiles_seen = 0;
    return peak.value();
  }

  void run_locally(Team<Worker> team, Index sample) const {
    team.for_bands([&](Worker& worker, Index band) {
      plan_.for_tiles(band, [&](Tile tile) {
        // The features overwrite the jets, which keeps more of a tile in the first cache.
        const LocalRun run = worker.jets.compute_local(sample, tile);
        table_.evaluate_local(run, run.jets);
        mix(run.jets, w1_, worker, plan_.first_pixel(sample, tile), tile);
      });
    });
  }

  void run_sample(Team<Worker> team, Index sample) const {
    float* saved = call_.norms + sample * (1 + table_.pool_count);
    team.for_bands([&](Worker& worker, Index band) {
      const auto floats = plan_.band_floats(sample, band);
      const float* values = call_.x + floats.first;
      Peak peak;
      for_vectors(floats.second, [&](Index i, auto lanes) LAMBDA { peak.add(load(values + i, lanes)); });
      worker.peaks[0].add(peak);
    });
    const float unit = saved[0] = unit_for(take_peak(team, 0));

    team.for_bands([&](Worker& worker, Index band) {
      plan_.for_tiles(band, [&](Tile tile) {
        const Run jets = worker.jets.compute(sample, tile, unit);
        table_.evaluate(jets, kOnes, next_features(worker), worker.peaks);
        if (call_.flags & kFramed) frame_.mix(jets, call_.columns + 4 * plan_.first_pixel(sample, tile));
      });
    });
    for (int pool = 0; pool < table_.pool_count; ++pool) saved[1 + pool] = take_peak(team, pool);
    const SupNorm norm(table_, saved + 1);
    const FrameMixer::Norm frame_norm(saved + 1);
    for (Worker& worker : team) normalise_weights(norm, worker.w1);

    team.for_bands([&](Worker& worker, Index band) {
      plan_.for_tiles(band, [&](Tile tile) {
        const Planes features = next_features(worker);
        Peak unused[kMostPools];
        if (!keeps_features_)
          table_.evaluate(worker.jets.compute(sample, tile, unit), kOnes, features, unused);
        const Index first_pixel = plan_.first_pixel(sample, tile);
        mix(features, worker.w1, worker, first_pixel, tile);
        if (call_.flags & kFramed) frame_.divide(frame_norm, call_.columns + 4 * first_pixel, tile.pixels());
      });
    });
  }

  // A norm is one number for the whole sample, so it can divide the weights and not the features.
  void normalise_weights(const SupNorm& norm, float* out) const {
    const Index length = call_.channels * hidden_step_;
    for (int member = 0; member < table_.members; ++member, out += length) {
      const float scale = norm.scales[table_.pool_of[member]], *weights = w1_ + member * length;
      for (Index i = 0; i < length; i += kLanes) store(out + i, load(weights + i) * scale);
    }
  }

  void mix(Planes features, const float* w1, Worker& worker, Index first_pixel, Tile tile) const {
    const Index channels = call_.channels, width = call_.hidden_width, pixels = tile.pixels();
    const Index below = first_pixel + tile.rows * call_.width;
    const Index next_read = keeps_features_ ? first_pixel + plan_.pixels : below + call_.radius * call_.width;
    Prefetcher ahead(register_tiles(pixels, width));
    ahead.add(call_.x, next_read * channels, pixels * channels);
    ahead.add(call_.out, below * call_.out_width, pixels * call_.out_width);
    if (call_.hidden) ahead.add(call_.hidden, below * width, pixels * width);

    float* kept = call_.w2 ? call_.hidden : call_.out;
    float* hidden = kept ? kept + first_pixel * width : worker.active;
    multiply({.left = features.data, .rows = pixels, .row_step = channels,
              .depth = channels, .depth_step = 1, .parts = table_.members, .part_step = features.step,
              .right = w1, .right_step = hidden_step_,
              .out = hidden, .out_step = width, .width = width,
              .bias = b1_, .relu = call_.w2 && !(call_.flags & kSmooth), .ahead = &ahead});
    if (call_.flags & kSums) add_sums(first_pixel, pixels, worker.sums.data());
    if (!call_.w2) return;
    if (call_.flags & kSmooth) {
      for_vectors(pixels * width, [&](Index i, auto lanes) LAMBDA {
        const Vec v = load(hidden + i, lanes);
        store(worker.active + i, v * sigmoid(v));
      });
      hidden = worker.active;
    }
    multiply({.left = hidden, .rows = pixels, .row_step = width, .depth = width, .depth_step = 1,
              .right = w2_, .right_step = out_step_,
              .out = call_.out + first_pixel * call_.out_width, .out_step = call_.out_width,
              .width = call_.out_width, .bias = b2_, .ahead = &ahead});
  }

  // Differences from the tile's first pixel keep the digits of a small variance.
  void add_sums(Index first_pixel, Index pixels, double* sums) const {
    const Index width = call_.hidden_width;
    const float* out = call_.out + first_pixel * width;
    for_vectors(width, [&](Index i, auto lanes) LAMBDA {
      const Vec origin = load(out + i, lanes);
      Vec total = {}, squares = {};
      for (Index r = 1; r < pixels; ++r) {
        const Vec difference = load(out + r * width + i, lanes) - origin;
        total += difference, squares += difference * difference;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const double start = origin[lane], sum = start * pixels + total[lane];
        sums[i + lane] += sum;
        sums[hidden_step_ + i + lane] += start * (sum + total[lane]) + squares[lane];
      }
    });
  }

  const Plan& plan_;
  const Call& call_;
  const Table& table_;
  const Index hidden_step_, out_step_, tile_floats_;
  Buffer w1_, b1_, w2_, b2_;
  const FrameMixer frame_;
  bool keeps_features_;
  Index feature_floats_;
};
