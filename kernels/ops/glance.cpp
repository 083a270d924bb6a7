// A look at a few rows of a frame, which comes before every answer and so must cost next to nothing.
#include <tuple>

#include "core/tensor.h"
#include "kernels.h"

namespace edge_tta {

// The mean size of the steps along a line; or, of each two steps in a row, the smaller.
template <bool kSmaller>
float mean_step(const float* line, Index count) {
  const Index steps = count - 1 - kSmaller;
  Vec total{};
  for_vectors(steps, LAMBDA(Index i, Index n) {
    const Vec middle = load(line + i + 1, n), step = vabs(middle - load(line + i, n));
    total += kSmaller ? vmin(step, vabs(load(line + i + 2, n) - middle)) : step;
  });
  return sum_lanes(total) / steps;
}

// Fills `rows` with evenly spaced rows of the frame's middle channel, and the square `layout` with their means over
// cells. Returns the mean steps (the smaller of two, then between 1, 4 and 16 pixels) and each channel's mean.
std::tuple<std::array<float, 4>, std::vector<float>> glance(Tensor frame, Tensor rows, Tensor layout) {
  frame.check("frame", kByte | kFloat, kRead | kStrided, {-1, -1, -1});
  rows.check("rows", kFloat, kWrite, {-1, -1});
  layout.check("layout", kFloat, kWrite, {16, 16});
  const Index height = frame.shape[0], channels = frame.shape[2], count = rows.shape[0], width = rows.shape[1];
  require(count % 16 == 0 && width % 16 == 0, "rows must hold whole cells");
  const Index across = std::max(frame.shape[1], width);  // a narrow frame is stretched
  std::vector<float> colour(channels);
  const auto sample = [&](const auto* data) {
    for (Index i = 0; i < count; ++i) {
      const auto* row = data + (2 * i + 1) * height / (2 * count) * frame.strides[0];
      const Index step = frame.strides[1], next = frame.strides[2];
      const auto pixel = [&](Index j) {
        return row + (across == frame.shape[1] ? j : j * frame.shape[1] / across) * step;
      };
      float* to = rows.floats() + i * width;
      for (Index j = 0; j < width; ++j) to[j] = pixel(j)[channels / 2 * next];
      for (Index j = 0; j < across && i % 4 == 0; j += across / 16) {
        for (Index c = 0; c < channels; ++c) colour[c] += float(pixel(j)[c * next]) / (4 * count);
      }
    }
  };
  frame.type == kByte ? sample(frame.bytes()) : sample(frame.floats());

  std::vector<float> line(std::max(width, count * width / 4));
  for (Index band = 0, tall = count / 16, wide = width / 16; band < 16; ++band) {
    for (Index j = 0; j < width; j += kLanes) {
      Vec sum{};
      for (Index i = band * tall; i < (band + 1) * tall; ++i) sum += load(rows.floats() + i * width + j);
      store(&line[j], sum);
    }
    for (Index cell = 0; cell < 16; ++cell) {
      Vec sum{};
      for_vectors(wide, LAMBDA(Index j, Index n) { sum += load(&line[cell * wide + j], n); });
      layout.floats()[band * 16 + cell] = sum_lanes(sum) / (tall * wide);
    }
  }

  // The rows are taken end to end: their seams are too few to matter.
  const float* from = rows.floats();
  Index length = count * width;
  std::array<float, 4> steps{mean_step<true>(from, length), mean_step<false>(from, length)};
  for (Index scale : {2, 3}) {
    length /= 4;
    for (Index i = 0; i < length; ++i)
      line[i] = (from[4 * i] + from[4 * i + 1] + from[4 * i + 2] + from[4 * i + 3]) / 4;
    steps[scale] = mean_step<false>(from = line.data(), length);
  }
  return {steps, colour};
}

}  // namespace edge_tta
