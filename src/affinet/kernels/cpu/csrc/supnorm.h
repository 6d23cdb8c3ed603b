// One sample's divisors, from its pools' norms, and their derivatives.
#pragma once

#include <cfloat>
#include <cmath>

#include "tables.h"

// A power of two that brings the peak near 1, so that cubes neither overflow nor vanish.
inline float unit_for(float peak) {
  if (!std::isfinite(peak)) return NAN;
  return peak < FLT_MIN ? 0 : std::ldexp(1.f, -std::min(std::ilogb(peak), 126));
}

class SupNorm {
 public:
  SupNorm(const Table& table, const float* norms) : table_(table), norms_(norms) {
    for (int p = 0; p < table.pool_count; ++p) {
      const Pool& pool = table.pools[p];
      double floor = pool.floor;
      for (int other = 0; other < table.pool_count; ++other)
        if (pool.powers[other] != 0)
          floor *= norms[other] <= kNegligible ? 0 : std::pow(norms[other], pool.powers[other]);
      floored_[p] = !pool.measured || floor > norms[p];
      const float divisor = floored_[p] ? float(floor) : norms[p];
      scales[p] = divisor <= kNegligible ? 0 : 1 / divisor;
    }
  }

  // The gradient by each norm, from each pool's sum of feature times gradient by the feature.
  void pull_back(const double* dots, double* by_norm) const {
    std::fill_n(by_norm, table_.pool_count, 0.0);
    for (int p = 0; p < table_.pool_count; ++p)
      for (int other = 0; other < table_.pool_count && scales[p] != 0; ++other) {
        const float power = floored_[p] ? table_.pools[p].powers[other] : float(other == p);
        if (power != 0) by_norm[other] -= dots[p] * power / norms_[other];
      }
  }

  float scales[kMostPools];

 private:
  const Table& table_;
  const float* norms_;
  bool floored_[kMostPools];
};

constexpr float kOnes[kMostPools] = {1, 1, 1, 1, 1, 1, 1, 1};
