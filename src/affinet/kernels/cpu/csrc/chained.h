// The published u_xy: one first-order filter applied to the padded result of the other.
//
// Padding between the two leaves the result separable, but gives each position near a border
// taps of its own. So each axis is a banded matrix, whose rows are worked out in advance.
#pragma once

#include <array>
#include <vector>

#include "image.h"

class ChainedStencil {
 public:
  static constexpr int kReach = 6;

  ChainedStencil(const Image& image, Index longest_span)
      : image_(image),
        down_(axis(image.height, !image.zero_padding)),
        across_(axis(image.width, image.zero_padding)),
        column_(plane_size((longest_span + 2 * kReach) * image.channels)),
        zeros_(plane_size(image.channels)) {}

  // u_xy of `unit * x` along the span. It may write a vector past its end.
  void differentiate(const float* x, float unit, Span span, float* out) {
    const Index channels = image_.channels;
    const Span read = image_.around(span, kReach);
    const float* sources[kTaps];
    for (int k = 0; k < kTaps; ++k) sources[k] = row(x, read, k);
    const Taps down = down_[span.y];
    for_vectors((read.end - read.begin) * channels, [&](Index i, auto lanes) LAMBDA {
      store(column_ + i, weigh(down, sources, i, lanes) * unit);
    });
    for (Index at = span.begin; at < span.end; ++at, out += channels) {
      for (int k = 0; k < kTaps; ++k)
        sources[k] = column_ + (std::clamp(at + k - kReach, read.begin, read.end - 1) - read.begin) * channels;
      const Taps across = across_[at];
      for (Index i = 0; i < channels; i += kLanes) store(out + i, weigh(across, sources, i, Whole{}));
    }
  }

  // Adds the transpose, applied to the span's gradients by u_xy, to dx.
  void scatter(const float* gradients, Span span, float* dx) {
    const Index channels = image_.channels;
    const Span read = image_.around(span, kReach);
    for (Index at = read.begin; at < read.end; ++at) {
      const float* sources[kTaps];
      Taps across;
      for (int k = 0; k < kTaps; ++k) {
        const Index from = at + kReach - k;
        const bool inside = span.begin <= from && from < span.end;
        sources[k] = inside ? gradients + (from - span.begin) * channels : +zeros_;
        across[k] = inside ? across_[from][k] : 0;
      }
      float* out = column_ + (at - read.begin) * channels;
      for (Index i = 0; i < channels; i += kLanes) store(out + i, weigh(across, sources, i, Whole{}));
    }
    for (int k = 0; k < kTaps; ++k) {
      const float tap = down_[span.y][k], *column = column_;
      float* out = row(dx, read, k);
      if (tap == 0) continue;
      for_vectors((read.end - read.begin) * channels, [&](Index i, auto lanes) LAMBDA {
        store(out + i, load(out + i, lanes) + tap * load(column + i), lanes);
      });
    }
  }

 private:
  static constexpr int kTaps = 2 * kReach + 1;
  using Taps = std::array<float, kTaps>;  // 0 for a pixel outside the image

  std::vector<Taps> axis(Index length, bool derivative_first) const {
    const int radius = image_.radius;
    const auto tap = [&](bool derivative, int k) -> float {
      if (k == 0) return derivative ? 0 : image_.smooth_centre;
      if (!derivative) return image_.smooth[std::abs(k) - 1];
      return k > 0 ? image_.first[k - 1] : -image_.first[-k - 1];
    };
    std::vector<Taps> rows(length, Taps{});
    for (Index at = 0; at < length; ++at)
      for (int outer = -radius; outer <= radius; ++outer)
        for (int inner = -radius; inner <= radius; ++inner) {
          const Index between = std::clamp<Index>(at + outer, 0, length - 1);
          const Index source = std::clamp<Index>(between + inner, 0, length - 1);
          if (image_.zero_padding && (between != at + outer || source != between + inner)) continue;
          rows[at][source - at + kReach] += tap(!derivative_first, outer) * tap(derivative_first, inner);
        }
    return rows;
  }

  template <class Float>
  Float* row(Float* data, Span span, int tap) const {
    const Index y = std::clamp<Index>(span.y + tap - kReach, 0, image_.height - 1);
    return data + (y * image_.width + span.begin) * image_.channels;
  }

  template <class Lanes>
  static INLINE Vec weigh(const Taps& taps, const float* const* sources, Index i, Lanes lanes) {
    Vec halves[2] = {};
#pragma GCC unroll 13
    for (int k = 0; k < kTaps; ++k) halves[k % 2] += taps[k] * load(sources[k] + i, lanes);
    return halves[0] + halves[1];
  }

  const Image image_;
  const std::vector<Taps> down_, across_;
  Buffer column_, zeros_;
};
