// Small matrix products in register tiles. The left operand may have any layout, since its
// entries are broadcast one by one; the right one has rows padded to whole vectors.
#pragma once

#include <array>
#include <utility>

#include "memory.h"

struct Product {
  // Entry (row, part * depth + k) is left[row * row_step + part * part_step + k * depth_step].
  const float* left;
  Index rows, row_step, depth, depth_step;
  Index parts = 1, part_step = 0;

  const float* right;
  Index right_step;

  // The columns come in `blocks` of `width`, each padded in `right` and `block_step` apart in `out`.
  float* out;
  Index out_step, width;
  Index blocks = 1, block_step = 0;

  // A vector may be written past each block's last row. Masked stores are slow on some processors.
  bool spare = false;

  const float* bias = nullptr;
  bool accumulate = false;  // `out` must then be padded too
  bool relu = false;
  Prefetcher* ahead = nullptr;
};

namespace product_detail {

constexpr int kMostVectors = kRegisters == 32 ? 4 : 2;
// Without a row step that is known at compile time, each row takes an address register.
constexpr int most_rows(int vectors, int row_step) {
  return std::min((kRegisters - vectors - 2) / vectors, row_step ? 16 : 8);
}

struct Panel {
  Index column;
  Index offset[kMostVectors];
  int lanes[kMostVectors];
};

template <int kRows, int kVectors, int kRowStep>
void tile(const Product& p, const Panel& panel, Index first_row) {
  const Index row_step = kRowStep ? kRowStep : p.row_step;
  const Index depth = p.depth, depth_step = p.depth_step, right_step = p.right_step;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    Vec start = p.bias ? load(p.bias + panel.column + v * kLanes) : Vec{};
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) sums[r][v] = start;
  }
  const float* right = p.right + panel.column;
  if (p.ahead) p.ahead->step();
  for (Index part = 0; part < p.parts; ++part) {
    const float* left = p.left + first_row * row_step + part * p.part_step;
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, left += depth_step, right += right_step) {
      Vec weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v] = load(right + v * kLanes);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const float entry = left[r * row_step];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] += entry * weights[v];
      }
    }
  }
  const Index out_step = p.out_step;
  const bool accumulate = p.accumulate, rectify = p.relu;
#pragma GCC unroll 4
  for (int v = kVectors - 1; v >= 0; --v) {
    float* out = p.out + first_row * out_step + panel.offset[v];
    const int lanes = panel.lanes[v];
    if (rectify) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) sums[r][v] = relu(sums[r][v]);
    }
    if (accumulate) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) store(out + r * out_step, load(out + r * out_step) + sums[r][v]);
    } else if (lanes == kLanes) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) store(out + r * out_step, sums[r][v]);
    } else {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) store(out + r * out_step, sums[r][v], First{lanes});
    }
  }
}

template <int kVectors, int kRowStep, int... kRows>
void tiles(const Product& p, const Panel& panel, std::integer_sequence<int, kRows...>) {
  using Tile = void (*)(const Product&, const Panel&, Index);
  static constexpr Tile by_rows[] = {tile<kRows + 1, kVectors, kRowStep>...};
  // Tiles of nearly equal height: one left with a single row would wait on its own sums.
  const int count = int(ceil_div(p.rows, sizeof...(kRows)));
  const int rows = int(p.rows) / count, taller = int(p.rows) % count;
  for (Index i = 0, row = 0; i < count; ++i) {
    by_rows[rows - 1 + (i < taller)](p, panel, row);
    row += rows + (i < taller);
  }
}

template <int kVectors>
void run_panel(const Product& p, const Panel& panel, int vectors) {
  if constexpr (kVectors > 1)
    if (vectors < kVectors) return run_panel<kVectors - 1>(p, panel, vectors);
  const auto run = [&]<int kRowStep>() {
    constexpr auto heights = std::make_integer_sequence<int, most_rows(kVectors, kRowStep)>();
    tiles<kVectors, kRowStep>(p, panel, heights);
  };
  // As many channels as columns is the usual layer.
  if (p.row_step == kVectors * kLanes) run.template operator()<kVectors * kLanes>();
  else if (p.row_step == 1) run.template operator()<1>();
  else run.template operator()<0>();
}

}  // namespace product_detail

constexpr Index kPanelWidth = product_detail::kMostVectors * kLanes;

// Columns are taken from right to left, so that what spills into the next row is overwritten.
inline void multiply(const Product& p) {
  using namespace product_detail;
  const Index last = padded(p.width) - kLanes;
  Index block = p.blocks - 1, within = last;
  for (int left = int(p.blocks * ceil_div(p.width, kLanes)), panels = int(ceil_div(left, kMostVectors));
       panels; --panels) {
    const int vectors = left / panels;
    left -= vectors;
    Panel panel{Index(left) * kLanes, {}, {}};
    for (int v = vectors - 1; v >= 0; --v) {
      panel.offset[v] = block * p.block_step + within;
      panel.lanes[v] = p.spare ? kLanes : int(std::min<Index>(kLanes, p.width - within));
      if ((within -= kLanes) < 0) within = last, --block;
    }
    run_panel<kMostVectors>(p, panel, vectors);
  }
}

// About how many register tiles a product has. Each takes one step of its prefetcher.
constexpr Index register_tiles(Index rows, Index width) {
  using namespace product_detail;
  return ceil_div(rows, most_rows(kMostVectors, 0)) * ceil_div(width, kPanelWidth);
}
