// The matrix product under convolutions and attention.
//
// Both operands are made of 4-byte words: one float, two 16-bit values or four 8-bit ones. The right operand lies in
// panels of 16 columns, word after word, so one layout serves every instruction set and weights are used where they are
// mapped.
#pragma once

#include "core/dot.h"
#include "core/tensor.h"

namespace edge_tta {

constexpr Index kPanel = 16;
constexpr Index kNrVectors = kLanes == 8 ? 2 : 4;
constexpr Index kNr = kNrVectors * kLanes;               // columns of a strip, and floats between rows of sums
constexpr Index kBlockWords = kLanes == 16 ? 128 : 256;  // so that a block of the right operand stays in the L1 cache
// Sums are handed on this many rows at a time, while they are in the L1 cache. The last group takes a short remainder.
constexpr Index kGroupRows = 24 * 64 / kNr, kMostGroupRows = kGroupRows * 3 / 2;
constexpr Index kPairingRows = 24;  // fewer do not repay `pair_words`

// What a word holds.
enum class Word { kFloat, kShorts, kBytes };

// A run of the sum: where it starts in each left row, at which word of a panel, and its length.
struct Run {
  Index left, right, words;
  Index paired = 0;  // leading words that `dot8` can take two at a time
};
using Block = std::vector<Run>;

struct Runs {
  const Run *first, *last;
  const Run* begin() const { return first; }
  const Run* end() const { return last; }
};

struct Panels {
  const float* data;
  Index stride;  // between panels
};

// Memory that will be needed soon. A tile fetches one cache line for each word that it sums.
struct Prefetcher {
  struct Span {
    const char *at, *end;
  };
  static constexpr Index kMostSpans = 6;
  Panels weights{};
  Index panels = 0;  // one for each of the next tiles; the spans come after them, last first
  Span spans[kMostSpans] = {};
  Index span_count = 0;

  void add(const void* at, const void* end) {
    if (span_count < kMostSpans) spans[span_count++] = {static_cast<const char*>(at), static_cast<const char*>(end)};
  }
};

// Joins the runs that continue each other, and deals them into blocks of about kBlockWords.
std::vector<Block> blocks_of(const std::vector<Run>& runs);

// Marks the words of a block in which these 8-bit weights cannot overflow `dot8`. `to` has room for a run a word.
Runs pair_words(Runs block, Panels right, Run* to);

// sums = rows @ right, for up to kNr columns. With `resume` it adds to the sums. Sums of bytes stay integers until
// `finish`. Sums of shorts become floats after each block, which must not overflow.
void gemm(Word word, const float* const* rows, Index count, Runs block, const Panels& right, Index columns, float* sums,
          bool resume, bool finish, Prefetcher& prefetcher);

// The scratch that `multiply` needs for its sums.
inline Index sum_floats(Index count, size_t blocks) {
  return (blocks == 1 ? std::min(count, kMostGroupRows) : count) * kNr;
}

// Multiplies `count` rows by up to kNr columns, and calls `sink(first_row, rows, sums)` for each group, in order.
template <class F>
INLINE void multiply(Word word, const float* const* rows, Index count, const std::vector<Block>& blocks, Panels right,
                     Index columns, float* sums, Prefetcher& prefetcher, F sink) {
  const Index panels = ceil_div(columns, kPanel);
  alignas(Run) char room[kHasDot8 ? 2 * kBlockWords * sizeof(Run) : 1];
  for (size_t b = 0; b < blocks.size(); ++b) {
    // At one frame, weights come straight from memory, so each block fetches the next.
    const bool last = b + 1 == blocks.size();
    prefetcher.weights = {right.data + (last ? panels * right.stride : blocks[b + 1][0].right * kPanel), right.stride};
    prefetcher.panels = panels;
    Runs block{blocks[b].data(), blocks[b].data() + blocks[b].size()};
    if (kHasDot8 && word == Word::kBytes && count >= kPairingRows)
      block = pair_words(block, right, reinterpret_cast<Run*>(room));
    for (Index row = 0, height; row < count; row += height) {
      height = count - row <= kMostGroupRows ? count - row : kGroupRows;
      float* out = blocks.size() == 1 ? sums : sums + row * kNr;
      gemm(word, rows + row, height, block, right, columns, out, b > 0, last, prefetcher);
      if (last) sink(row, height, out);
    }
  }
}

// Copies a strided matrix of `words` rows into panels.
Panels pack_panels(float* to, Reals from, Index words, Index columns, Index row_stride, Index column_stride);

}  // namespace edge_tta
