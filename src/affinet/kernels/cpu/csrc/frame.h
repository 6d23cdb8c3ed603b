// An EquivarLayer's affine frame, from the jets that its invariants need anyway.
#pragma once

#include "call.h"
#include "supnorm.h"

class FrameMixer {
 public:
  explicit FrameMixer(const Call& call) : channels_(call.channels), weights_(padded(channels_)) {
    if (call.flags & kFramed) std::copy_n(call.frame, channels_, +weights_);
  }

  // The frame's divisors. They follow from the norms of a layer's first two pools, u and K.
  class Norm {
   public:
    explicit Norm(const float* layer_norms) : norms_{layer_norms[0], layer_norms[1]} {}
    Norm(const Norm&) = delete;
    float scale(int column) const { return norm_.scales[T::kPoolOf[kFirst + column]]; }
    void add_gradients(const double* dots, double* by_norm) const {
      double own[kMostPools];
      norm_.pull_back(dots, own);
      for (int pool = 0; pool < kFirst; ++pool) by_norm[pool] += own[pool];
    }

   private:
    const float norms_[kMostPools];
    const SupNorm norm_{kTable, norms_};
  };

  // Before they are divided, which has to wait for the norms.
  void mix(Run run, float* columns) const {
    for (Index start = 0; start < run.length; start += channels_, columns += 4) {
      Vec sums[4] = {};
      for_vectors(channels_, [&](Index i, auto lanes) LAMBDA {
        Vec jet[kJetSize], member[T::kMembers];
        for (int part = 0; part < kJetSize; ++part) jet[part] = load(run.jets[part] + start + i, lanes);
        T::values(jet, jet, member);
        for (int column = 0; column < 4; ++column) sums[column] += load(weights_ + i) * member[kFirst + column];
      });
      store_sums(columns, sums[0], sums[1], sums[2], sums[3]);
    }
  }

  static void divide(const Norm& norm, float* columns, Index pixels) {
    const float scales[] = {norm.scale(0), norm.scale(1), norm.scale(2), norm.scale(3)};
    for (Index i = 0; i < 4 * pixels; i += 4)
      for (int column = 0; column < 4; ++column) columns[i + column] *= scales[column];
  }

  // Adds to the gradients by the jets and by the weights, and to the sums that `Norm` takes.
  void pull_back(Run run, const Norm& norm, float unit, const float* by_columns, Planes out,
                 float* by_weights, double* dots) const {
    const float scales[] = {norm.scale(0), norm.scale(1), norm.scale(2), norm.scale(3)};
    for_vectors(channels_, [&](Index i, auto lanes) LAMBDA {
      const Vec weight = load(weights_ + i), gain = weight * unit;
      Vec by_weight[T::kPools] = {};
      const float* incoming = by_columns;
      for (Index at = i; at < run.length; at += channels_, incoming += 4) {
        Vec jet[kJetSize], member[T::kMembers], seed[T::kMembers] = {}, by_jet[kJetSize] = {};
        for (int part = 0; part < kJetSize; ++part) jet[part] = load(run.jets[part] + at, lanes);
        T::values(jet, jet, member);
        for (int column = 0; column < 4; ++column) {
          const float by_column = incoming[column] * scales[column];
          by_weight[T::kPoolOf[kFirst + column]] += by_column * member[kFirst + column];
          seed[kFirst + column] = by_column * gain;
        }
        T::gradients(jet, jet, seed, by_jet, nullptr);
        for (int part = 1; part < kJetSize; ++part)
          store(out[part] + at, load(out[part] + at, lanes) + by_jet[part], lanes);
      }
      for (int pool = kFirst; pool < T::kPools; ++pool) {
        store(by_weights + i, load(by_weights + i) + by_weight[pool]);
        dots[pool] += sum(by_weight[pool] * weight);
      }
    });
  }

 private:
  using T = affine_frame_table;
  static constexpr Table kTable = table_of<T>("");
  static constexpr int kFirst = T::kMembers - 4;  // the members and pools before the frame's own

  const Index channels_;
  const Buffer weights_;
};
