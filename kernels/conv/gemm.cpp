// The microkernel: a tile of `mr` rows by up to `nr` columns, summed in registers.
#include "conv/gemm.h"

namespace edge_tta {
namespace {

constexpr Index kMostMr = 8;

// As many rows as leave registers for the operands. `dot8` holds two words of each, and two partial sums.
constexpr Index mr(Word word, Index vectors) {
  return std::min(kMostMr, (kHasDot8 && word == Word::kBytes ? kRegisters / 2 : kRegisters * 3 / 4) / vectors);
}

template <Word kWord, int kRows, int kVectors>
INLINE void tile(const float* const* rows, Runs block, Panels right, const float* ahead, float* sums, bool resume,
                 bool finish) {
  using Sum = std::conditional_t<kWord == Word::kFloat, Vec, Ints>;
  Sum sum[kRows][kVectors];
  const float* left[kRows];
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    left[r] = rows[r];
    UNROLL
    for (int v = 0; v < kVectors; ++v)
      sum[r][v] = resume && kWord != Word::kShorts ? load<Sum>(sums + r * kNr + v * kLanes) : Sum{};
  }
  const auto load_word = LAMBDA(const float* word, Sum* w) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      w[v] = load<Sum>(word + v * kLanes / kPanel * right.stride + v * kLanes % kPanel);
      if constexpr (kWord != Word::kFloat) w[v] = arrange_words(w[v]);
    }
  };
  for (const Run& run : block) {
    const float* word = right.data + run.right * kPanel;
    Index k = run.left;
    if constexpr (kWord == Word::kBytes && kHasDot8) {
      for (const Index end = k + run.paired; k < end; k += 2, word += 2 * kPanel, ahead += 2 * kPanel) {
        __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + kPanel, 0, 2);
        Sum w[kVectors], next[kVectors];
        load_word(word, w), load_word(word + kPanel, next);
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints a = broadcast_word(left[r] + k), b = broadcast_word(left[r] + k + 1);
          UNROLL
          for (int v = 0; v < kVectors; ++v) sum[r][v] = dot8(sum[r][v], a, w[v], b, next[v]);
        }
      }
    }
    for (const Index end = run.left + run.words; k < end; ++k, word += kPanel, ahead += kPanel) {
      __builtin_prefetch(ahead, 0, 2);
      Sum w[kVectors];
      load_word(word, w);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        if constexpr (kWord != Word::kFloat) {
          const Ints a = broadcast_word(left[r] + k);
          UNROLL
          for (int v = 0; v < kVectors; ++v)
            sum[r][v] = kWord == Word::kBytes ? dot4(sum[r][v], a, w[v]) : dot2(sum[r][v], a, w[v]);
        } else {
          const float a = left[r][k];
          UNROLL
          for (int v = 0; v < kVectors; ++v) sum[r][v] += a * w[v];
        }
      }
    }
  }
  const auto put = LAMBDA(auto type, bool adds) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = sums + r * kNr + v * kLanes;
        const auto total = convert<decltype(type)>(sum[r][v]);
        store(to, adds ? total + load<decltype(type)>(to) : total);
      }
    }
  };
  if (kWord == Word::kShorts && resume) return put(Vec{}, true);
  kWord == Word::kBytes && !finish ? put(Sum{}, false) : put(Vec{}, false);
}

INLINE const float* next_lines(Prefetcher& p, Index lines, const float* otherwise) {
  if (p.panels > 0) return --p.panels, std::exchange(p.weights.data, p.weights.data + p.weights.stride);
  if (p.span_count == 0) return otherwise;
  Prefetcher::Span& span = p.spans[p.span_count - 1];
  const char* at = std::exchange(span.at, span.at + 64 * lines);
  p.span_count -= span.at >= span.end;
  return reinterpret_cast<const float*>(at);
}

// So many tiles, one under another.
template <Word kWord, int kRows, int kVectors>
void tiles(Index count, const float* const* rows, Runs block, Index words, const Panels& panels, Prefetcher& prefetcher,
           float* sums, bool resume, bool finish) {
  const Panels right{panels.data, panels.stride};
  for (; count > 0; --count, rows += kRows, sums += kRows * kNr) {
    tile<kWord, kRows, kVectors>(rows, block, right, next_lines(prefetcher, words, right.data), sums, resume, finish);
  }
}

// By vectors, then by rows.
template <Word kWord, size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{&tiles<kWord, std::min<Index>(I % kMostMr + 1, mr(kWord, I / kMostMr + 1)), I / kMostMr + 1>...};
}

}  // namespace

void gemm(Word word, const float* const* rows, Index count, Runs block, const Panels& right, Index columns, float* sums,
          bool resume, bool finish, Prefetcher& prefetcher) {
  constexpr auto order = std::make_index_sequence<kMostMr * kNrVectors>{};
  static constexpr std::array tables{tile_table<Word::kFloat>(order), tile_table<Word::kShorts>(order),
                                     tile_table<Word::kBytes>(order)};
  const Index vectors = ceil_div(columns, kLanes), most = mr(word, vectors);
  const auto* by_height = &tables[int(word)][(vectors - 1) * kMostMr];
  Index words = 0;
  for (const Run& run : block) words += run.words;
  for (Index row = 0, height, repeats; row < count; row += repeats * height) {
    const Index left = count - row;  // the last two tiles share their rows evenly, since a low one runs slowly
    height = left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
    repeats = left >= 2 * most ? int(left) / int(most) - (int(left) % int(most) != 0) : 1;
    by_height[height - 1](repeats, rows + row, block, words, right, prefetcher, sums + row * kNr, resume, finish);
  }
}

Runs pair_words(Runs block, Panels right, Run* to) {
  Run* end = to;
  for (const Run& run : block) {
    const float* word = right.data + run.right * kPanel;
    const auto fits = LAMBDA(Index k) {
      bool all = true;
      for (Index c = k * kPanel; c < (k + 1) * kPanel; c += kLanes) {
        all &= fits_dot8(load<Ints>(word + c), load<Ints>(word + c + kPanel));
      }
      return all;
    };
    for (Index first = 0, k = 0; k < run.words; first = k) {
      while (k + 1 < run.words && fits(k)) k += 2;
      const Index paired = k - first;
      k = std::min(k + 1, run.words);
      *end++ = {run.left + first, run.right + first, k - first, paired};
    }
  }
  return {to, end};
}

std::vector<Block> blocks_of(const std::vector<Run>& runs) {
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

Panels pack_panels(float* to, Reals from, Index words, Index columns, Index row_stride, Index column_stride) {
  for (Index c = 0; c < columns; c += kPanel) {
    gather(to + c * words, kPanel, from + c * column_stride, words, std::min(kPanel, columns - c), row_stride,
           column_stride);
  }
  return {to, words * kPanel};
}

}  // namespace edge_tta
