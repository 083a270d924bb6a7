// A clear picture as a camera would send it under a shift. Rehearsal makes one for every step.
#include <algorithm>

#include "core/tensor.h"
#include "kernels.h"

namespace edge_tta {

// out = gain * (blur(picture) @ colours) + veil, in levels or else in their squares, which are nearly linear light.
// The blur has the taps `down` and `across`, and repeats the edges. `gain` and `veil` are as wide as the picture, but
// may have fewer rows, which are interpolated. `grain`, if any, is added last, in levels, from an offset of 128.
Kernel imitate(Tensor picture, Tensor down, Tensor across, Tensor colours, Tensor gain, Tensor veil, bool squares,
               Tensor grain, Tensor out) {
  picture.check("picture", kByte, kRead, {-1, -1, -1});
  const Index height = picture.shape[0], channels = picture.shape[2], width = picture.shape[1] * channels;
  down.check("down", kFloat, kRead, {-1});
  across.check("across", kFloat, kRead, {-1});
  colours.check("colours", kFloat, kRead, {channels, channels});
  gain.check("gain", kFloat, kRead, {-1, picture.shape[1], channels});
  veil.check("veil", kFloat, kRead, gain.shape);
  grain.check("grain", kByte, kOptional, picture.shape);
  out.check("out", kByte, kWrite, picture.shape);
  require(down.size() % 2 && across.size() % 2, "a blur needs an odd number of taps");

  return {[=] {
    const Index tall = down.size(), wide = across.size(), margin = wide / 2 * channels, bands = 2 * channels - 1;
    const Index pitch = round_up(width, kLanes), rows = gain.shape[0];
    std::vector<float> column(pitch + 2 * margin), blurred(pitch + bands), mix(bands * pitch);
    // Channels are interleaved, so mixing them is a sum of shifted rows, with weights that repeat for every pixel.
    for (Index i = 0; i < width; ++i) {
      for (Index from = 0, to = i % channels; from < channels; ++from)
        mix[(from - to + channels - 1) * pitch + i] = colours.floats()[from * channels + to];
    }
    for (Index y = 0; y < height; ++y) {
      for_vectors(width, LAMBDA(Index i, Index n) {
        Vec sum{};
        for (Index tap = 0; tap < tall; ++tap) {
          const uint8_t* row = picture.bytes() + std::clamp<Index>(y + tap - tall / 2, 0, height - 1) * width;
          const Vec level = convert<Vec>(widen(load<Bytes>(row + i, n)));
          sum += down.floats()[tap] * (squares ? level * level : level);
        }
        store(&column[margin + i], sum, n);
      });
      for (Index i = 0; i < margin; ++i) {
        column[i] = column[margin + i % channels];
        column[margin + width + i] = column[margin + width - channels + i % channels];
      }
      for (Index i = 0; i < width; i += kLanes) {
        Vec sum{};
        for (Index tap = 0; tap < wide; ++tap) sum += across.floats()[tap] * load(&column[i + tap * channels]);
        store(&blurred[channels - 1 + i], sum);
      }
      const float place = std::clamp((y + 0.5f) * rows / height - 0.5f, 0.f, rows - 1.f), share = place - Index(place);
      const Index above = Index(place) * width, below = std::min(Index(place) + 1, rows - 1) * width;
      for_vectors(width, LAMBDA(Index i, Index n) {
        const auto between = LAMBDA(const float* grid) {
          return (1 - share) * load(grid + above + i, n) + share * load(grid + below + i, n);
        };
        Vec level{};
        for (Index band = 0; band < bands; ++band) level += load(&mix[band * pitch + i]) * load(&blurred[i + band]);
        level = vmax(level * between(gain.floats()) + between(veil.floats()), Vec{});
        level = vmin(squares ? vsqrt(level) : level, splat(255));
        if (grain) level += convert<Vec>(widen(load<Bytes>(grain.bytes() + y * width + i, n))) - 128;
        store(out.bytes() + y * width + i, narrow(nearest(clamp(level, 0, 255))), n);
      });
    }
  }};
}

}  // namespace edge_tta
