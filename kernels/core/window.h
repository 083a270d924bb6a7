// The geometry of a sliding window over channels-last frames, run forwards or transposed.
#pragma once

#include "core/tensor.h"

namespace edge_tta {

// One axis of a pass: outputs `first`, `first + out_step`, ..., of which the i-th reads `i * in_step + offset` for
// each tap's offset. Reads outside the input see padding.
struct Axis {
  struct Tap {
    Index offset, index;
  };
  Index first, out_step, count, in_step;
  std::vector<Tap> taps;  // by rising offset

  Index span() const { return taps.empty() ? 0 : taps.back().offset - taps.front().offset + 1; }
};

struct Pass {
  Axis y, x;
};

struct Window {
  using Pair = std::array<Index, 2>;
  Pair kernel, stride, dilation, padding;  // padding before the first row and column

  Window(Pair kernel, Pair stride, Pair dilation, Pair padding)
      : kernel(kernel), stride(stride), dilation(dilation), padding(padding) {
    for (int axis : {0, 1}) {
      for (Index size : {kernel[axis], stride[axis], dilation[axis], padding[axis] + 1}) {
        require(size >= 1 && size <= 1024, "window sizes must lie between 1 and 1024");
      }
    }
  }

  Index taps() const { return kernel[0] * kernel[1]; }

  // A transposed window with a stride falls into one pass for each phase of the output, each with some of the taps.
  std::vector<Pass> passes(bool transposed, Index out_height, Index out_width) const {
    std::vector<Pass> found;
    for (const Axis& y : axes(0, transposed, out_height)) {
      for (const Axis& x : axes(1, transposed, out_width)) found.push_back({y, x});
    }
    return found;
  }

 private:
  std::vector<Axis> axes(int axis, bool transposed, Index outputs) const {
    const Index step = stride[axis];
    if (!transposed) {
      Axis only{0, 1, outputs, step, {}};
      for (Index k = 0; k < kernel[axis]; ++k) only.taps.push_back({k * dilation[axis] - padding[axis], k});
      return {only};
    }
    std::vector<Axis> phases;
    for (Index phase = 0; phase < std::min(step, outputs); ++phase) {
      phases.push_back({phase, step, ceil_div(outputs - phase, step), 1, {}});
      for (Index k = kernel[axis]; k-- > 0;) {
        const Index reach = phase + padding[axis] - k * dilation[axis];
        if (reach % step == 0) phases.back().taps.push_back({reach / step, k});
      }
    }
    return phases;
  }
};

// A tap that lands inside the input: the pixel that it reads, and its number in the kernel.
struct Hit {
  Index pixel, tap;
};

// Calls `body(output_pixel, hits, count)` along row `i` of a pass. Pixels are numbered within a frame.
template <class F>
INLINE void for_row(const Pass& pass, Index i, const Window& window, const Shape& in, Index out_width, Hit* hits,
                    F body) {
  const Index out_row = (pass.y.first + i * pass.y.out_step) * out_width + pass.x.first;
  Index count = 0;
  bool was_inside = false;
  for (Index j = 0; j < pass.x.count; ++j) {
    const Index at = j * pass.x.in_step;
    const bool inside =
        !pass.x.taps.empty() && at + pass.x.taps.front().offset >= 0 && at + pass.x.taps.back().offset < in[2];
    if (inside && was_inside) {
      for (Index h = 0; h < count; ++h) hits[h].pixel += pass.x.in_step;
    } else {
      count = 0;
      for (const auto& dy : pass.y.taps) {
        for (const auto& dx : pass.x.taps) {
          const Index y = i * pass.y.in_step + dy.offset, x = at + dx.offset;
          if (y < 0 || y >= in[1] || x < 0 || x >= in[2]) continue;
          hits[count++] = {y * in[2] + x, dy.index * window.kernel[1] + dx.index};
        }
      }
    }
    was_inside = inside;
    body(out_row + j * pass.x.out_step, hits, count);
  }
}

}  // namespace edge_tta
