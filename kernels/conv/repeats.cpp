#include "conv/repeats.h"

#include "kernels.h"

namespace edge_tta {

void Repeats::find(const uint8_t* image, Index rows, Index row_bytes) {
  const auto repeats = [&](Index r) {
    return !std::memcmp(image + r * row_bytes, image + (r - 1) * row_bytes, row_bytes);
  };
  Index top = 1, bottom = rows - 1;
  while (top < rows && repeats(top)) ++top;
  while (bottom > top && repeats(bottom)) --bottom;
  runs_ = {Rows{0, top}, Rows{std::max(top, bottom), rows}};
}

void Repeats::follow(const Window& window, Index out_rows) {
  const Index stride = window.stride[0], padding = window.padding[0];
  const Index reach = (window.kernel[0] - 1) * window.dilation[0] - padding;
  for (size_t side = 0; side < runs_.size(); ++side) {
    Rows& run = runs_[side] = {0, x_.empty() ? 0 : out_rows};
    const auto narrow_to = [&](Index first, Index end) { run = {std::max(run.first, first), std::min(run.end, end)}; };
    for (const auto& source : x_) {
      const Rows from = source->runs_[side];
      narrow_to(ceil_div(from.first + padding, stride), ceil_div(from.end - reach, stride));
    }
    for (const auto& source : residual_) narrow_to(source->runs_[side].first, source->runs_[side].end);
    if (run.end <= run.first) run = {};
  }
}

Rows Repeats::needed(Rows rows) const {
  for (const Rows& run : runs_) {
    if (rows.first > run.first) rows.first = std::max(rows.first, run.end);
    if (rows.end <= run.end) rows.end = std::min(rows.end, run.first + 1);
  }
  return rows;
}

void Repeats::copy(ThreadPool& pool, const Pixels& out, Index width) const {
  const Index sides = runs_.size(), parts = ceil_div(pool.threads(), sides);
  if (std::all_of(runs_.begin(), runs_.end(), [](Rows run) { return run.end - run.first < 2; })) return;
  const Index together = out.pitch == out.channels ? width : 1;
  const Index bytes = together * out.channels * (out.values.bf16 ? 2 : 4);
  pool.run(sides * parts, 0, [&](Index task, float*) {
    const Rows run = runs_[task / parts];
    for (Index row = run.first + 1 + task % parts; row < run.end; row += parts) {
      for (Index p = 0; p < width; p += together) {
        std::memcpy(out.at(0, row * width + p).data, out.at(0, run.first * width + p).data, bytes);
      }
    }
  });
}

// `x` is one frame of 8-bit pixels, as [1, rows, bytes of a row].
Kernel find_repeats(Tensor x, std::shared_ptr<Repeats> repeats) {
  x.check("x", kByte, kRead, {1, -1, -1});
  return {[=] { repeats->find(x.bytes(), x.shape[1], x.shape[2]); }};
}

}  // namespace edge_tta
