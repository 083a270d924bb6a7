// What the backward pass does with a convolution's weights: turning them around, and finding their gradient.
#include "conv/gemm.h"
#include "core/thread_pool.h"
#include "core/window.h"
#include "kernels.h"

namespace edge_tta {

// Swaps the input and output channels of packed weights. It costs little beside a batch, and saves a second copy.
Kernel transpose_weights(Threads pool, Tensor weights, Tensor out) {
  weights.check("weights", kFloat | kInt8, kRead, {-1, -1, -1, -1, weights.type == kInt8 ? 64 : 16});
  const bool quantised = weights.type == kInt8;
  const Index per_panel = quantised ? 4 : 16;  // words that span a panel's channels
  const Index groups = weights.shape[0], panels = weights.shape[1], taps = weights.shape[2], words = weights.shape[3];
  const Index out_panels = ceil_div(words, per_panel);
  out.check("out", weights.type, kWrite, {groups, out_panels, taps, -1, weights.shape[4]});
  const Index out_words = out.shape[3];
  require(ceil_div(out_words, per_panel) == panels, "out has the wrong shape");
  return {[=] {
    pool->run(groups * panels, 0, [&](Index task, float*) {
      using Square = uint8_t __attribute__((vector_size(16)));  // four words of four channels
      const Index group = task / panels, first = task % panels * per_panel;
      const Index rows = std::min(per_panel, out_words - first);
      for (Index tap = 0; tap < taps; ++tap) {
        for (Index q = 0; q < out_panels; ++q) {
          float* from = weights.floats() + ((task * taps + tap) * words + q * per_panel) * kPanel;
          float* to = out.floats() + (((group * out_panels + q) * taps + tap) * out_words + first) * kPanel;
          const Index columns = std::min(per_panel, words - q * per_panel);
          if (columns < per_panel) std::fill_n(to, rows * kPanel, 0.f);
          if (!quantised) {
            gather(to, kPanel, {from}, rows, columns, 1, kPanel);
            continue;
          }
          for (Index r = 0; r < rows; ++r) {
            for (Index c = 0; c < columns; ++c) {
              Square square;
              std::memcpy(&square, from + c * kPanel + 4 * r, 16);
              square = SHUFFLE(Square, square, square, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
              std::memcpy(to + r * kPanel + 4 * c, &square, 16);
            }
          }
        }
      }
    });
  }};
}

// Adds the gradient of the weights to `out`, which is [outputs, inputs of a group, taps].
Kernel weight_gradient(Threads pool, Tensor x, Tensor gradient, Tensor out, Window window) {
  x.check("x", kReal, kRead, {-1, -1, -1, -1});
  gradient.check("gradient", kReal, kRead, {x.shape[0], -1, -1, -1});
  out.check("out", kFloat, kWrite, {gradient.shape[3], -1, window.taps()});
  const Index inputs = out.shape[1], groups = x.shape[3] / inputs, taps = window.taps();
  require(groups * inputs == x.shape[3] && gradient.shape[3] % groups == 0, "groups must divide the channels");
  const Index outputs = gradient.shape[3] / groups, pixels = gradient.size() / gradient.shape[3];
  // Where the input pixel under a tap starts, or -1 for padding.
  const auto source = [=](Index pixel, Index tap) -> Index {
    const Index row = pixel / gradient.shape[2], frame = row / gradient.shape[1];
    const Index y =
        row % gradient.shape[1] * window.stride[0] + tap / window.kernel[1] * window.dilation[0] - window.padding[0];
    const Index at =
        pixel % gradient.shape[2] * window.stride[1] + tap % window.kernel[1] * window.dilation[1] - window.padding[1];
    if (y < 0 || y >= x.shape[1] || at < 0 || at >= x.shape[2]) return -1;
    return ((frame * x.shape[1] + y) * x.shape[2] + at) * x.shape[3];
  };
  if (inputs == 1 && outputs == 1) {
    return {[=] {
      pool->run(taps, groups + kLanes, [&](Index tap, float* sums) {
        const Reals a = x.reals(), g = gradient.reals();
        std::fill_n(sums, groups + kLanes, 0.f);
        for (Index p = 0; p < pixels; ++p) {
          const Index from = source(p, tap);
          for_vectors(from < 0 ? 0 : groups, LAMBDA(Index c, Index n) {
            store(sums + c, load(sums + c) + a.get(from + c, n) * g.get(p * groups + c, n));
          });
        }
        for (Index c = 0; c < groups; ++c) out.floats()[c * taps + tap] += sums[c];
      });
    }};
  }
  constexpr Index kRows = 96, kColumns = 128, kDepth = 128;
  const Index row_blocks = ceil_div(inputs, kRows), column_blocks = ceil_div(outputs, kColumns);
  return {[=] {
    const Index floats = 2 * kRows * kDepth + kDepth * kColumns + kRows * kColumns + sum_floats(kRows, 1);
    pool->run(groups * row_blocks * column_blocks * taps, floats, [&](Index task, float* patches) {
      const Index tap = task % taps, column = task / taps % column_blocks * kColumns;
      const Index row = task / taps / column_blocks % row_blocks * kRows,
                  group = task / taps / column_blocks / row_blocks;
      const Index height = std::min(kRows, inputs - row), width = std::min(kColumns, outputs - column);
      float *left = patches + kRows * kDepth, *right = left + kRows * kDepth, *total = right + kDepth * kColumns;
      const float* rows[kRows];
      Prefetcher prefetcher;
      for (Index r = 0; r < height; ++r) rows[r] = left + r * kDepth;
      std::fill_n(total, kRows * kColumns, 0.f);
      for (Index first = 0; first < pixels; first += kDepth) {
        const Index depth = std::min(kDepth, pixels - first);
        for (Index p = 0; p < depth; ++p) {
          const Index from = source(first + p, tap);
          if (from < 0) std::fill_n(patches + p * kRows, height, 0.f);
          if (from >= 0) gather(patches + p * kRows, 0, x.reals() + (from + group * inputs + row), 1, height, 0, 1);
        }
        gather(left, kDepth, {patches}, height, depth, 1, kRows);
        const Reals g = gradient.reals() + (first * gradient.shape[3] + group * outputs + column);
        const Panels panels = pack_panels(right, g, depth, width, gradient.shape[3], 1);
        const std::vector<Block> blocks{{{0, 0, depth}}};
        for (Index c = 0; c < width; c += kNr) {
          const Index columns = std::min(kNr, width - c);
          multiply(Word::kFloat, rows, height, blocks, {panels.data + c * depth, panels.stride}, columns,
                   total + kRows * kColumns, prefetcher, [&](Index top, Index count, const float* sums) {
                     for (Index r = 0; r < count; ++r) {
                       float* to = total + (top + r) * kColumns + c;
                       for_vectors(columns,
                           LAMBDA(Index i, Index) { store(to + i, load(to + i) + load(sums + r * kNr + i)); });
                     }
                   });
        }
      }
      for (Index c = 0; c < width; ++c) {
        float* to = out.floats() + ((group * outputs + column + c) * inputs + row) * taps + tap;
        for (Index r = 0; r < height; ++r) to[r * taps] += total[r * kColumns + c];
      }
    });
  }};
}

}  // namespace edge_tta
