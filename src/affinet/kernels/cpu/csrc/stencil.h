// Separable derivative stencils on one row of a channels-last image, and their transpose.
#pragma once

#include <optional>

#include "chained.h"
#include "pointwise.h"

constexpr int kMostRadius = 16;

class RowStencil {
 public:
  RowStencil(const Image& image, Index longest_span)
      : image_(image),
        margin_(padded(2 * image.radius * image.channels)),
        step_(plane_size(longest_span * image.channels + 2 * margin_)),
        columns_(3 * step_),
        gradients_(kJetSize * step_),
        zeros_(step_),
        discarded_(step_) {
    if (image.chained) chained_.emplace(image, longest_span);
  }

  // The five derivatives of `unit * x` along the span. It may write a vector past their end.
  void differentiate(const float* x, float unit, Span span, Planes jets) {
    with_radius([&](auto radius) { differentiate<radius()>(x, unit, span, jets); });
    if (chained_) chained_->differentiate(x, unit, span, jets[4]);
  }

  // Where to put the span's gradients by the jets before calling `scatter`.
  Planes gradients(Span span) {
    const Planes planes{gradients_ + margin_, step_};
    const Index length = (span.end - span.begin) * image_.channels;
    if (length != last_length_)
      for (int part = 0; part < kJetSize; ++part) std::fill_n(planes[part] + length, margin_, 0.f);
    last_length_ = length;
    return planes;
  }

  // Adds the transposed stencils of those gradients to dx.
  void scatter(Span span, float* dx) {
    const Index channels = image_.channels;
    if (chained_) {
      float* by_uxy = gradients(span)[4];
      chained_->scatter(by_uxy, span, dx);
      std::fill_n(by_uxy, (span.end - span.begin) * channels, 0.f);
    }
    const auto add = [&](Index from, Index to, Index pixels) {
      const Planes source{gradients_ + margin_ + (from - span.begin) * channels, step_};
      with_radius([&](auto radius) { scatter<radius()>(source, dx, span.y, to, pixels); });
    };
    const Span read = image_.around(span, image_.radius);
    add(read.begin, read.begin, read.end - read.begin);
    if (image_.zero_padding) return;
    for (Index x = span.begin - image_.radius; x < 0; ++x) add(x, 0, 1);
    for (Index x = image_.width; x < span.end + image_.radius; ++x) add(x, image_.width - 1, 1);
  }

 private:
  // The usual radii get unrolled loops; 0 stands for any other.
  template <class Body>
  INLINE void with_radius(Body body) const {
    if (image_.radius == 2) body(std::integral_constant<int, 2>());
    else if (image_.radius == 3) body(std::integral_constant<int, 3>());
    else body(std::integral_constant<int, 0>());
  }

  // Local copies, which stay in registers whatever is stored.
  template <int kRadius>
  struct Taps {
    static constexpr int kSize = kRadius ? kRadius : kMostRadius;
    float smooth[kSize], first[kSize], second[kSize], smooth_centre, second_centre, leak;
    INLINE explicit Taps(const Image& image)
        : smooth_centre(image.smooth_centre), second_centre(image.second_centre), leak(image.leak) {
      for (int k = 0; k < (kRadius ? kRadius : image.radius); ++k)
        smooth[k] = image.smooth[k], first[k] = image.first[k], second[k] = image.second[k];
    }
  };

  template <class Float>
  INLINE Float* pixel(Float* data, Index y, Index x, float* outside) const {
    if (image_.zero_padding && (y < 0 || y >= image_.height)) return outside;
    return data + (std::clamp<Index>(y, 0, image_.height - 1) * image_.width + x) * image_.channels;
  }

  template <int kRadius>
  void differentiate(const float* x, float unit, Span span, Planes jets) {
    const int radius = kRadius ? kRadius : image_.radius;
    const Index channels = image_.channels;
    const Taps<kRadius> taps(image_);
    const Span read = image_.around(span, image_.radius);
    const Planes columns{columns_ + margin_, step_};

    const float *middle = pixel(x, span.y, read.begin, zeros_), *below[taps.kSize], *above[taps.kSize];
    for (int k = 0; k < radius; ++k) {
      below[k] = pixel(x, span.y + k + 1, read.begin, zeros_);
      above[k] = pixel(x, span.y - k - 1, read.begin, zeros_);
    }
    const Planes inside = columns.from((read.begin - span.begin) * channels);
    for_vectors((read.end - read.begin) * channels, [&](Index i, auto lanes) LAMBDA {
      const Vec centre = load(middle + i, lanes), twice = centre + centre;
      Vec smooth = centre, first = {}, second = taps.leak * centre;
      for (int k = 0; k < radius; ++k) {
        const Vec ahead = load(below[k] + i, lanes), behind = load(above[k] + i, lanes);
        const Vec even = (ahead + behind) - twice;
        smooth += taps.smooth[k] * even;
        first = k ? first + taps.first[k] * (ahead - behind) : taps.first[k] * (ahead - behind);
        second += taps.second[k] * even;
      }
      store(inside[0] + i, smooth * unit);
      store(inside[1] + i, first * unit);
      store(inside[2] + i, second * unit);
    });

    const bool zero_padding = image_.zero_padding;
    const auto pad = [&](Index to, Index from) LAMBDA {
      const Planes target = columns.from((to - span.begin) * channels);
      const Planes source = columns.from((from - span.begin) * channels);
      for_vectors(channels, [&](Index i, auto lanes) LAMBDA {
        for (int plane = 0; plane < 3; ++plane)
          store(target[plane] + i, zero_padding ? Vec{} : load(source[plane] + i), lanes);
      });
    };
    for (Index to = span.begin - radius; to < 0; ++to) pad(to, 0);
    for (Index to = image_.width; to < span.end + radius; ++to) pad(to, image_.width - 1);

    for (Index i = 0, length = (span.end - span.begin) * channels; i < length; i += kLanes) {
      const float *p0 = columns[0] + i, *p1 = columns[1] + i, *p2 = columns[2] + i;
      Vec ux = {}, uxx = taps.leak * load(p0), uxy = {};
      Vec uy = taps.smooth_centre * load(p1), uyy = taps.smooth_centre * load(p2);
      const Vec twice0 = 2 * load(p0);
      for (int k = 0; k < radius; ++k) {
        const Index offset = (k + 1) * channels;
        const Vec ahead0 = load(p0 + offset), behind0 = load(p0 - offset);
        const Vec ahead1 = load(p1 + offset), behind1 = load(p1 - offset);
        const Vec x_term = taps.first[k] * (ahead0 - behind0);
        const Vec xy_term = taps.first[k] * (ahead1 - behind1);
        ux = k ? ux + x_term : x_term;
        uxx += taps.second[k] * ((ahead0 + behind0) - twice0);
        uxy = k ? uxy + xy_term : xy_term;
        uy += taps.smooth[k] * (ahead1 + behind1);
        uyy += taps.smooth[k] * (load(p2 + offset) + load(p2 - offset));
      }
      store(jets[1] + i, ux), store(jets[2] + i, uy);
      store(jets[3] + i, uxx), store(jets[4] + i, uxy), store(jets[5] + i, uyy);
    }
  }

  template <int kRadius>
  void scatter(Planes source, float* dx, Index y, Index x, Index pixels) {
    const int radius = kRadius ? kRadius : image_.radius;
    const Index channels = image_.channels;
    const Taps<kRadius> taps(image_);
    const float smooth_centre = taps.smooth_centre, second_centre = taps.second_centre;
    float *middle = pixel(dx, y, x, discarded_), *below[taps.kSize], *above[taps.kSize];
    for (int k = 0; k < radius; ++k) {
      below[k] = pixel(dx, y + k + 1, x, discarded_);
      above[k] = pixel(dx, y - k - 1, x, discarded_);
    }
    for_vectors(pixels * channels, [&](Index i, auto lanes) LAMBDA {
      const Planes at = source.from(i);
      Vec smooth = second_centre * load(at[3]);
      Vec first = smooth_centre * load(at[2]), second = smooth_centre * load(at[5]);
      for (int k = 0; k < radius; ++k) {
        const Planes ahead = at.from((k + 1) * channels), behind = at.from(-(k + 1) * channels);
        smooth += taps.first[k] * (load(behind[1]) - load(ahead[1]));
        smooth += taps.second[k] * (load(behind[3]) + load(ahead[3]));
        first += taps.smooth[k] * (load(behind[2]) + load(ahead[2]));
        first += taps.first[k] * (load(behind[4]) - load(ahead[4]));
        second += taps.smooth[k] * (load(behind[5]) + load(ahead[5]));
      }
      const auto add = [&](float* row, Vec v) LAMBDA { store(row + i, load(row + i, lanes) + v, lanes); };
      add(middle, load(at[0]) + smooth_centre * smooth + second_centre * second);
      for (int k = 0; k < radius; ++k) {
        const Vec even = taps.smooth[k] * smooth + taps.second[k] * second;
        add(below[k], even + taps.first[k] * first);
        add(above[k], even - taps.first[k] * first);
      }
    });
  }

  const Image image_;
  const Index margin_, step_;
  Buffer columns_, gradients_, zeros_, discarded_;
  std::optional<ChainedStencil> chained_;
  Index last_length_ = 0;
};
