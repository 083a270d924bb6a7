// The matrix product under convolutions and attention.
//
// Both operands are made of 4-byte words: one float, or four 8-bit values. The right operand lies in panels of 16
// columns, word after word, so one layout serves every instruction set and weights are used where they are mapped.
#pragma once

#include "core/tensor.h"

namespace edge_tta {

constexpr Index kPanel = 16;
constexpr Index kMr = 6;
constexpr Index kNrVectors = kLanes == 16 ? 4 : kLanes == 8 ? 2 : 4;
constexpr Index kNr = kNrVectors * kLanes;
constexpr Index kBlockWords = kLanes == 16 ? 128 : 256;  // so that a block of the right operand stays in the L1 cache

// A run of the sum: where it starts in each left row, at which word of a panel, and its length.
struct Run {
  Index left, right, words;
};
using Block = std::vector<Run>;

// Joins the runs that continue each other, and deals them into blocks of about kBlockWords.
inline std::vector<Block> blocks_of(const std::vector<Run>& runs) {
  Index total = 0;
  for (const Run& run : runs) total += run.words;
  const Index limit = ceil_div(total, std::max<Index>(1, (total + kBlockWords / 2) / kBlockWords));
  std::vector<Block> blocks(1);
  Index room = limit;
  for (Run run : runs) {
    while (run.words > 0) {
      if (room == 0) blocks.emplace_back(), room = limit;
      const Index words = std::min(run.words, room);
      Run* last = blocks.back().empty() ? nullptr : &blocks.back().back();
      if (last && last->left + last->words == run.left && last->right + last->words == run.right) {
        last->words += words;
      } else {
        blocks.back().push_back({run.left, run.right, words});
      }
      run = {run.left + words, run.right + words, run.words - words};
      room -= words;
    }
  }
  return blocks;
}

struct Panels {
  const float* data;
  Index stride;  // between panels
};

// Stands in where finished tiles go to memory like the others, rather than to a sink that takes them from registers.
struct NoSink {
  template <class Sums>
  void take(const Sums&, Index) const {}
};

// Of the left operand's rows from `row`. Their sums are left in `sums`, unless there is a sink.
template <class TileSink, bool kQuantised, int kRows, int kVectors>
void tile(const float* const* rows, Index row, const Block& block, Panels right, const float* ahead, float* sums,
          bool resume, const TileSink* sink) {
  using Sum = std::conditional_t<kQuantised, Ints, Vec>;
  Sum sum[kRows][kVectors];
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = resume ? load<Sum>(sums + r * kNr + v * kLanes) : Sum{};
    }
  }
  for (const Run& run : block) {
    const float* left[kRows];
    UNROLL
    for (int r = 0; r < kRows; ++r) left[r] = rows[row + r] + run.left;
    const float* word = right.data + run.right * kPanel;
    for (Index k = 0; k < run.words; ++k, word += kPanel, ahead += kPanel) {
      __builtin_prefetch(ahead, 0, 2);
      Sum w[kVectors];
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        w[v] = load<Sum>(word + v * kLanes / kPanel * right.stride + v * kLanes % kPanel);
      }
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        std::conditional_t<kQuantised, int32_t, float> scalar;
        std::memcpy(&scalar, left[r] + k, 4);
        const Sum a = scalar - Sum{};
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kQuantised) {
            sum[r][v] = dot4(sum[r][v], a, w[v]);
          } else {
            sum[r][v] += a * w[v];
          }
        }
      }
    }
  }
  if (sink) return sink->take(sum, row);
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * kNr + v * kLanes, sum[r][v]);
  }
}

template <class TileSink, bool kQuantised, size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{&tile<TileSink, kQuantised, I / kNrVectors + 1, I % kNrVectors + 1>...};
}

template <class TileSink = NoSink>
INLINE auto tile_for(bool quantised, Index rows, Index columns) {
  constexpr auto order = std::make_index_sequence<kMr * kNrVectors>{};
  static constexpr std::array tables{tile_table<TileSink, false>(order), tile_table<TileSink, true>(order)};
  return tables[quantised][(rows - 1) * kNrVectors + ceil_div(columns, kLanes) - 1];
}

// Multiplies `count` rows by up to kNr columns, and calls `finish(first_row, rows, sums)` for each finished
// tile, in order. `sums` is scratch for count * kNr floats.
template <class F, class TileSink = NoSink>
INLINE void multiply(bool quantised, const float* const* rows, Index count, const std::vector<Block>& blocks,
                     Panels right, Index columns, float* sums, F finish, const TileSink* sink = nullptr) {
  const Index panels = ceil_div(columns, kPanel);
  for (size_t b = 0; b < blocks.size(); ++b) {
    // At one frame, weights come straight from memory: the first tiles each fetch one panel of the next block.
    const bool last = b + 1 == blocks.size();
    const float* next = right.data + (last ? panels * right.stride : blocks[b + 1][0].right * kPanel);
    for (Index row = 0, t = 0; row < count; row += kMr, ++t) {
      const Index height = std::min(kMr, count - row);
      float* out = blocks.size() == 1 ? sums : sums + row * kNr;
      const float* ahead = t < panels ? next + t * right.stride : right.data;
      tile_for<TileSink>(quantised, height, columns)(rows, row, blocks[b], right, ahead, out, b > 0,
                                                     last ? sink : nullptr);
      if (last) finish(row, height, out);
    }
  }
}

// Copies a strided matrix of `words` rows into panels.
inline Panels pack_panels(float* to, Reals from, Index words, Index columns, Index row_stride, Index column_stride) {
  for (Index c = 0; c < columns; c += kPanel) {
    gather(to + c * words, kPanel, from + c * column_stride, words, std::min(kPanel, columns - c), row_stride,
           column_stride);
  }
  return {to, words * kPanel};
}

}  // namespace edge_tta
