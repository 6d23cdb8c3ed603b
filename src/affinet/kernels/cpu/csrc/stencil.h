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
    int radius;
    INLINE explicit Taps(const Image& image)
        : smooth_centre(image.smooth_centre), second_centre(image.second_centre), leak(image.leak), radius(image.radius) {
      for (int k = 0; k < (kRadius ? kRadius : image.radius); ++k)
        smooth[k] = image.smooth[k], first[k] = image.first[k], second[k] = image.second[k];
    }
  };

  template <class Float>
  INLINE Float* pixel(Float* data, Index y, Index x, float* outside) const {
    if (image_.zero_padding && (y < 0 || y >= image_.height)) return outside;
    return data + (std::clamp<Index>(y, 0, image_.height - 1) * image_.width + x) * image_.channels;
  }

  // A pixel after the vertical pass.
  struct Column {
    Vec smooth, first, second;
  };

  // `row(k)` is the pixel k rows further down.
  template <int kRadius, class Row>
  INLINE Column vertical(const Taps<kRadius>& taps, float unit, Row row) const {
    const Vec centre = row(0), twice = centre + centre;
    Vec smooth = centre, first = {}, second = taps.leak * centre;
    for (int k = 0; k < (kRadius ? kRadius : taps.radius); ++k) {
      const Vec ahead = row(k + 1), behind = row(-k - 1), even = (ahead + behind) - twice;
      smooth += taps.smooth[k] * even;
      first = k ? first + taps.first[k] * (ahead - behind) : taps.first[k] * (ahead - behind);
      second += taps.second[k] * even;
    }
    return {smooth * unit, first * unit, second * unit};
  }

  // `column(k)` is the one k pixels further right.
  template <int kRadius, class Columns>
  INLINE void horizontal(const Taps<kRadius>& taps, Planes jets, Columns column) const {
    const Column centre = column(0);
    const Vec twice = 2 * centre.smooth;
    Vec ux = {}, uxx = taps.leak * centre.smooth, uxy = {};
    Vec uy = taps.smooth_centre * centre.first, uyy = taps.smooth_centre * centre.second;
    for (int k = 0; k < (kRadius ? kRadius : taps.radius); ++k) {
      const Column ahead = column(k + 1), behind = column(-k - 1);
      const Vec x_term = taps.first[k] * (ahead.smooth - behind.smooth);
      const Vec xy_term = taps.first[k] * (ahead.first - behind.first);
      ux = k ? ux + x_term : x_term;
      uxx += taps.second[k] * ((ahead.smooth + behind.smooth) - twice);
      uxy = k ? uxy + xy_term : xy_term;
      uy += taps.smooth[k] * (ahead.first + behind.first);
      uyy += taps.smooth[k] * (ahead.second + behind.second);
    }
    store(jets[1], ux), store(jets[2], uy), store(jets[3], uxx), store(jets[4], uxy), store(jets[5], uyy);
  }

  // With whole vectors of channels, five columns slide along the row in registers.
  __attribute__((noinline)) void slide(const float* x, float unit, Span span, Planes jets) const {
    const Index channels = image_.channels, last = image_.width - 1;
    const bool zero_padding = image_.zero_padding;
    const Taps<2> taps(image_);
    const Index start = std::max<Index>(span.begin - 2, 0);
    const float* rows[5];
    for (int k = 0; k < 5; ++k) rows[k] = pixel(x, span.y + k - 2, start, zeros_);
    for (Index i = 0; i < channels; i += kLanes) {
      Column a = {}, b = {}, c = {}, d = {}, e = {};
      for (Index place = start, at = i; place < span.end + 2; ++place, at += channels) {
        if (place <= last) e = vertical(taps, unit, [&](int k) LAMBDA { return load(rows[k + 2] + at); });
        else if (zero_padding) e = Column{};
        if (place == 0 && !zero_padding) c = d = e;
        const Column window[] = {a, b, c, d, e};
        if (const Index done = place - 2 - span.begin; done >= 0)
          horizontal(taps, jets.from(done * channels + i), [&](int k) LAMBDA { return window[k + 2]; });
        a = b, b = c, c = d, d = e;
      }
    }
  }

  template <int kRadius>
  void differentiate(const float* x, float unit, Span span, Planes jets) {
    const int radius = kRadius ? kRadius : image_.radius;
    const Index channels = image_.channels;
    if (kRegisters >= 32 && kRadius == 2 && channels % kLanes == 0) return slide(x, unit, span, jets);
    const Taps<kRadius> taps(image_);
    const Span read = image_.around(span, image_.radius);
    const Planes columns{columns_ + margin_, step_};

    const float* rows[2 * taps.kSize + 1];
    for (int k = -radius; k <= radius; ++k) rows[k + radius] = pixel(x, span.y + k, read.begin, zeros_);
    const Planes inside = columns.from((read.begin - span.begin) * channels);
    for_vectors((read.end - read.begin) * channels, [&](Index i, auto lanes) LAMBDA {
      const Column column = vertical(taps, unit, [&](int k) LAMBDA { return load(rows[k + radius] + i, lanes); });
      store(inside[0] + i, column.smooth), store(inside[1] + i, column.first), store(inside[2] + i, column.second);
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

    for (Index i = 0, length = (span.end - span.begin) * channels; i < length; i += kLanes)
      horizontal(taps, jets.from(i), [&](int k) LAMBDA {
        const Planes at = columns.from(i + k * channels);
        return Column{load(at[0]), load(at[1]), load(at[2])};
      });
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
