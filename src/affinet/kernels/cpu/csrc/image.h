// The shape of a channels-last image, with its padding and the taps that differentiate it.
#pragma once

#include <numeric>

#include "simd.h"

// Pixels [begin, end) of row y.
struct Span {
  Index y, begin, end;
};

// The taps are those of `Stencil` in stencils.py.
struct Image {
  Index height, width, channels;
  int radius;
  bool zero_padding, chained;
  const float *smooth, *first, *second;  // at offsets 1 to radius
  float leak;
  float smooth_centre = std::accumulate(smooth, smooth + radius, -0.5f) * -2;
  float second_centre = std::accumulate(second, second + radius, 0.f) * -2 + leak;

  Span around(Span span, Index reach) const {
    return {span.y, std::max<Index>(span.begin - reach, 0), std::min(span.end + reach, width)};
  }
};
