// The backward pass. One sweep recomputes the features and treats the norms as constants. The
// norms' own gradients are known only after it, and are then added at the pixels that set them.
// Local normalisation is differentiated whole within that sweep.
#pragma once

#include "frame.h"
#include "product.h"

class Backward {
 public:
  explicit Backward(const Plan& plan)
      : plan_(plan),
        call_(plan.call),
        table_(plan.table),
        hidden_step_(padded(call_.hidden_width)),
        out_step_(padded(call_.out_width)),
        w1_step_(plane_size(table_.members * padded(call_.channels))),
        w1_(call_.dx ? call_.hidden_width * w1_step_ : 0),
        w2_(call_.w2 ? call_.out_width * hidden_step_ : 0),
        frame_(call_) {
    const Index features = plan.features();
    for (Index h = 0; call_.dx && h < call_.hidden_width; ++h)
      plan.for_features([&](int member, Index channel, Index column) {
        w1_[h * w1_step_ + member * padded(call_.channels) + channel] = call_.w1[h * features + column];
      });
    for (Index o = 0; call_.w2 && o < call_.out_width; ++o)
      std::copy_n(call_.w2 + o * call_.hidden_width, call_.hidden_width, w2_ + o * hidden_step_);
  }

  void run() {
    prefer_huge_pages(call_.dx, call_.batch * plan_.pixels * call_.channels);
    std::vector<Worker> workers;
    workers.reserve(plan_.workers);
    for (Index w = 0; w < plan_.workers; ++w) workers.emplace_back(*this);
    for_samples(plan_, workers, [&](Team<Worker> team, Index sample) { run_sample(team, sample); });
    gather_weight_gradients(workers);
  }

 private:
  // A feature that equals its pool's norm. Its place counts floats from the start of its span.
  struct Maximum {
    int32_t place;
    int8_t member, sign;
  };
  struct MarkedSpan {
    Span span;
    size_t first, last;  // in the worker's maxima
  };

  struct Worker {
    explicit Worker(const Backward& pass)
        : jets(pass.plan_),
          features(pass.table_.members * pass.plan_.plane),
          by_features(pass.table_.members * pass.plan_.plane),
          by_hidden(pass.plan_.tile_pixels * pass.hidden_step_),
          by_out(pass.plan_.tile_pixels * pass.out_step_),
          dw1(pass.table_.members * pass.call_.channels * pass.hidden_step_),
          db1(pass.hidden_step_),
          dw2(pass.call_.w2 ? pass.call_.hidden_width * pass.out_step_ : 0),
          db2(pass.out_step_),
          dframe(padded(pass.call_.channels)),
          active(pass.call_.flags & kSmooth ? 2 * pass.plan_.tile_pixels * pass.hidden_step_ : 0) {}
    TileJets jets;
    Buffer features, by_features, by_hidden, by_out, dw1, db1, dw2, db2, dframe;
    Buffer active;  // a tile's SiLU, and then its slope
    double dots[kMostPools] = {}, frame_dots[kMostPools] = {};
    std::vector<Maximum> maxima;
    std::vector<MarkedSpan> marked;
  };

  struct Sample {
    Index index;
    float unit;
    const float* norms;
    SupNorm norm;
    FrameMixer::Norm frame_norm;
  };

  void run_sample(Team<Worker> team, Index index) const {
    static constexpr float kNoNorms[1 + kMostPools] = {1};
    const float* saved = table_.evaluate_local ? kNoNorms : call_.norms + index * (1 + table_.pool_count);
    const Sample sample{index, saved[0], saved + 1, SupNorm(table_, saved + 1), FrameMixer::Norm(saved + 1)};
    const auto sweep = [&](Worker& worker, Index band) {
      plan_.for_tiles(band, [&](Tile tile) {
        table_.evaluate_local ? run_local_tile(worker, sample, tile) : run_tile(worker, sample, tile);
      });
    };
    if (!call_.dx) return team.for_bands(sweep);

    if (!(call_.flags & (kNormed | kAdds)))
      team.for_bands([&](Worker&, Index band) {
        const auto floats = plan_.band_floats(index, band);
        std::fill_n(call_.dx + floats.first, floats.second, 0.f);
      });
    // A band adds into its neighbours' rows, so threads take even bands first, then odd ones.
    const Index rounds = team.size == 1 ? 1 : 2;
    for (Index round = 0; round < rounds; ++round) team.for_bands(sweep, round, rounds);
    if (!table_.evaluate_local) add_norm_gradients(team, sample);
  }

  Prefetcher fetch_for(Index first_pixel, Index pixels) const {
    const Index channels = call_.channels, reached = first_pixel + call_.radius * call_.width;
    Prefetcher ahead(register_tiles(table_.members * channels, call_.hidden_width));
    ahead.add(call_.grad, first_pixel * call_.out_width, pixels * call_.out_width);
    ahead.add(call_.x, reached * channels, pixels * channels);
    if (call_.w2 || call_.flags & kNormed)
      ahead.add(call_.hidden, first_pixel * call_.hidden_width, pixels * call_.hidden_width);
    if (call_.dx) ahead.add(call_.dx, reached * channels, pixels * channels);
    return ahead;
  }

  // From a tile's features to the first 1 x 1's gradient, and to theirs if the input's is wanted.
  void through_perceptron(Worker& worker, Index first_pixel, Tile tile) const {
    const Index channels = call_.channels, width = call_.hidden_width, pixels = tile.pixels();
    const Planes features{worker.features, plan_.plane};
    Prefetcher ahead = fetch_for(first_pixel + tile.rows * call_.width, pixels);
    gradient_by_hidden(worker, first_pixel, pixels);
    // One channel would make one-row products, so there the members are the rows.
    const bool single = channels == 1;
    for (int member = 0; member < (single ? 1 : table_.members); ++member)
      multiply({.left = features[member], .rows = single ? table_.members : channels,
                .row_step = single ? features.step : 1, .depth = pixels, .depth_step = channels,
                .right = worker.by_hidden, .right_step = hidden_step_,
                .out = worker.dw1 + member * channels * hidden_step_, .out_step = hidden_step_,
                .width = width, .accumulate = true, .ahead = &ahead});
    if (!call_.dx) return;
    multiply({.left = worker.by_hidden, .rows = pixels, .row_step = hidden_step_,
              .depth = width, .depth_step = 1, .right = w1_, .right_step = w1_step_,
              .out = worker.by_features, .out_step = channels, .width = channels,
              .blocks = table_.members, .block_step = plan_.plane, .spare = true, .ahead = &ahead});
  }

  void run_local_tile(Worker& worker, const Sample& sample, Tile tile) const {
    const Planes features{worker.features, plan_.plane}, by_features{worker.by_features, plan_.plane};
    const LocalRun run = worker.jets.compute_local(sample.index, tile);
    table_.evaluate_local(run, features);
    through_perceptron(worker, plan_.first_pixel(sample.index, tile), tile);
    if (!call_.dx) return;
    table_.find_slopes(run, features, by_features);
    for (Index r = 0, length = run.length / tile.rows; r < tile.rows; ++r) {
      table_.pull_back_local(run.part(r * length, length), by_features.from(r * length),
                             worker.jets.stencil.gradients(tile.row(r)));
      scatter(worker, sample, tile.row(r));
    }
  }

  void run_tile(Worker& worker, const Sample& sample, Tile tile) const {
    const Planes features{worker.features, plan_.plane};
    const Index first_pixel = plan_.first_pixel(sample.index, tile);
    const Run jets = worker.jets.compute(sample.index, tile, sample.unit);
    Peak peaks[kMostPools];
    table_.evaluate(jets, sample.norm.scales, features, peaks);
    through_perceptron(worker, first_pixel, tile);
    const auto through_frame = [&](Index r, Run row) {
      if (!(call_.flags & kFramed)) return;
      const float* incoming = call_.by_columns + 4 * (first_pixel + r * call_.width);
      frame_.pull_back(row, sample.frame_norm, sample.unit, incoming, worker.jets.stencil.gradients(tile.row(r)),
                       worker.dframe, worker.frame_dots);
    };
    const Index length = jets.length / tile.rows;
    const auto row = [&](Index r) { return Run{jets.jets.from(r * length), jets.has_next, length}; };
    if (!call_.dx) {
      for (Index r = 0; r < tile.rows; ++r) through_frame(r, row(r));
      return;
    }

    float scales[kMostPools];
    bool holds_maximum[kMostPools], holds_any = false;
    for (int pool = 0; pool < table_.pool_count; ++pool) {
      scales[pool] = sample.norm.scales[pool] * sample.unit;
      holds_any |= holds_maximum[pool] = table_.pools[pool].measured &&
          sample.norm.scales[pool] != 0 && peaks[pool].value() == sample.norms[pool];
    }
    Vec dots[kMostPools] = {};
    for (Index r = 0; r < tile.rows; ++r) {
      pull_back_row(worker, tile.row(r), row(r), scales, r * length, dots);
      through_frame(r, row(r));
      scatter(worker, sample, tile.row(r));
      if (holds_any) mark_maxima(worker, sample, tile.row(r), features.from(r * length), holds_maximum);
    }
    for (int pool = 0; pool < table_.pool_count; ++pool) worker.dots[pool] += sum(dots[pool]);
  }

  void pull_back_row(Worker& worker, Span span, Run jets, const float* scales, Index start, Vec* dots) const {
    table_.pull_back(jets, scales, {worker.features + start, plan_.plane},
                     {worker.by_features + start, plan_.plane}, worker.jets.stencil.gradients(span), dots);
  }

  void scatter(Worker& worker, const Sample& sample, Span span) const {
    worker.jets.stencil.scatter(span, call_.dx + sample.index * plan_.pixels * call_.channels);
  }

  // Copies rows into padded ones, and adds them to `total`. They are zeroed where `gate` is not
  // positive, or else multiplied by `slope`, if either is given.
  static void pad_rows(const float* rows, Index step, Index count, Index width, float* out, float* total,
                       const float* gate = nullptr, const float* slope = nullptr) {
    for_vectors(width, [&](Index i, auto lanes) LAMBDA {
      Vec column = {};
      for (Index r = 0; r < count; ++r) {
        Vec v = load(rows + r * step + i, lanes);
        if (slope) v *= load(slope + r * width + i, lanes);
        else if (gate) v = keep(v, ~(load(gate + r * width + i, lanes) <= 0));
        store(out + r * padded(width) + i, v);
        column += v;
      }
      store(total + i, load(total + i) + column);
    });
  }

  void gradient_through_norm(Worker& worker, Index first_pixel, Index pixels) const {
    const Index width = call_.hidden_width, step = hidden_step_;
    const float *grad = call_.grad + first_pixel * width, *hidden = call_.hidden + first_pixel * width;
    float* out = worker.by_hidden;
    for_vectors(width, [&](Index i, auto lanes) LAMBDA {
      const auto row = [&](int r) LAMBDA { return load(call_.norm + r * width + i, lanes); };
      const Vec mean = row(0), scale = row(1), slope = row(2), offset = row(3);
      Vec column = {};
      for (Index r = 0; r < pixels; ++r) {
        const Vec centred = load(hidden + r * width + i, lanes) - mean;
        const Vec v = scale * load(grad + r * width + i, lanes) + (slope * centred + offset);
        store(out + r * step + i, v);
        column += v;
      }
      store(worker.db1 + i, load(worker.db1 + i) + column);
    });
  }

  void gradient_by_hidden(Worker& worker, Index first_pixel, Index pixels) const {
    if (call_.flags & kNormed) return gradient_through_norm(worker, first_pixel, pixels);
    const Index width = call_.hidden_width, outs = call_.out_width;
    const float* grad = call_.grad + first_pixel * outs;
    if (!call_.w2) return pad_rows(grad, width, pixels, width, worker.by_hidden, worker.db1);

    const float* hidden = call_.hidden + first_pixel * width;
    float* slope = nullptr;
    if (call_.flags & kSmooth) {
      slope = worker.active + plan_.tile_pixels * hidden_step_;
      for_vectors(pixels * width, [&](Index i, auto lanes) LAMBDA {
        const Vec v = load(hidden + i, lanes), share = sigmoid(v), active = v * share;
        store(worker.active + i, active), store(slope + i, share + active * (1 - share));
      });
      hidden = worker.active;
    }
    pad_rows(grad, outs, pixels, outs, worker.by_out, worker.db2);
    multiply({.left = hidden, .rows = width, .row_step = 1, .depth = pixels, .depth_step = width,
              .right = worker.by_out, .right_step = out_step_,
              .out = worker.dw2, .out_step = out_step_, .width = outs, .accumulate = true});
    multiply({.left = worker.by_out, .rows = pixels, .row_step = out_step_,
              .depth = outs, .depth_step = 1, .right = w2_, .right_step = hidden_step_,
              .out = worker.by_hidden, .out_step = hidden_step_, .width = hidden_step_});
    pad_rows(worker.by_hidden, hidden_step_, pixels, width, worker.by_hidden, worker.db1, hidden, slope);
  }

  void mark_maxima(Worker& worker, const Sample& sample, Span row, Planes features,
                   const bool* holds_maximum) const {
    constexpr Index kStretch = 8 * kLanes;
    const Index channels = call_.channels, length = (row.end - row.begin) * channels;
    const size_t first = worker.maxima.size();
    Index lowest = length, highest = 0;
    for (int member = 0; member < table_.members; ++member) {
      const int pool = table_.pool_of[member];
      if (!holds_maximum[pool]) continue;
      const float top = sample.norms[pool] * sample.norm.scales[pool];
      for (Index from = 0; from < length; from += kStretch) {
        const float* values = features[member] + from;
        const Index count = std::min(kStretch, length - from);
        Peak peak;
        for_vectors(count, [&](Index i, auto lanes) LAMBDA { peak.add(load(values + i, lanes)); });
        if (peak.value() != top) continue;
        for (Index i = 0; i < count; ++i) {
          if (std::abs(values[i]) != top) continue;
          worker.maxima.push_back({int32_t(from + i), int8_t(member), int8_t(values[i] < 0 ? -1 : 1)});
          lowest = std::min(lowest, from + i), highest = std::max(highest, from + i);
        }
      }
    }
    if (worker.maxima.size() == first) return;
    const Index skipped = lowest / channels;
    for (size_t i = first; i < worker.maxima.size(); ++i) worker.maxima[i].place -= skipped * channels;
    const Span span{row.y, row.begin + skipped, row.begin + highest / channels + 1};
    worker.marked.push_back({span, first, worker.maxima.size()});
  }

  // Tied maxima share their norm's gradient evenly, as in torch.amax.
  void add_norm_gradients(Team<Worker> team, const Sample& sample) const {
    double dots[kMostPools] = {}, frame_dots[kMostPools] = {}, by_norm[kMostPools];
    Index ties[kMostPools] = {};
    for (Worker& worker : team) {
      for (int pool = 0; pool < kMostPools; ++pool) {
        dots[pool] += std::exchange(worker.dots[pool], 0);
        frame_dots[pool] += std::exchange(worker.frame_dots[pool], 0);
      }
      for (const Maximum& maximum : worker.maxima) ++ties[table_.pool_of[maximum.member]];
    }
    sample.norm.pull_back(dots, by_norm);
    if (call_.flags & kFramed) sample.frame_norm.add_gradients(frame_dots, by_norm);
    float shares[kMostPools];
    for (int pool = 0; pool < table_.pool_count; ++pool)
      shares[pool] = ties[pool] ? float(by_norm[pool] * sample.unit / ties[pool]) : 0;

    for (Worker& worker : team) {
      const Planes seeds{worker.by_features, plan_.plane};
      for (const auto& [span, first, last] : worker.marked) {
        const Run jets = worker.jets.compute(sample.index, {span.y, 1, span.begin, span.end}, sample.unit);
        for (int member = 0; member < table_.members; ++member) std::fill_n(seeds[member], jets.length, 0.f);
        for (size_t i = first; i < last; ++i)
          seeds[worker.maxima[i].member][worker.maxima[i].place] = worker.maxima[i].sign;
        Vec unused[kMostPools] = {};
        pull_back_row(worker, span, jets, shares, 0, unused);
        scatter(worker, sample, span);
      }
      worker.maxima.clear(), worker.marked.clear();
    }
  }

  void gather_weight_gradients(const std::vector<Worker>& workers) const {
    const auto total = [&](Buffer Worker::*part, Index i) {
      float value = 0;
      for (const Worker& worker : workers) value += (worker.*part)[i];
      return value;
    };
    const Index width = call_.hidden_width, features = plan_.features();
    plan_.for_features([&](int member, Index channel, Index column) {
      const Index row = (member * call_.channels + channel) * hidden_step_;
      for (Index h = 0; h < width; ++h) call_.dw1[h * features + column] = total(&Worker::dw1, row + h);
    });
    for (Index h = 0; h < width; ++h) call_.db1[h] = total(&Worker::db1, h);
    for (Index c = 0; call_.flags & kFramed && c < call_.channels; ++c) call_.dframe[c] = total(&Worker::dframe, c);
    for (Index o = 0; call_.w2 && o < call_.out_width; ++o) {
      call_.db2[o] = total(&Worker::db2, o);
      for (Index h = 0; h < width; ++h) call_.dw2[o * width + h] = total(&Worker::dw2, h * out_step_ + o);
    }
  }

  const Plan& plan_;
  const Call& call_;
  const Table& table_;
  const Index hidden_step_, out_step_, w1_step_;
  Buffer w1_, w2_;
  const FrameMixer frame_;
};
