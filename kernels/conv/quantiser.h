// Quantises a convolution's input to the range that it really has.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace edge_tta {

// value = (level - zero) * step
struct Range {
  float step, zero;
};

// Each group's channels are padded to whole words. With `kScaled`, each channel is first multiplied by its scale.
template <bool kScaled>
struct Quantiser {
  Reals frame;
  uint8_t* levels;
  const float* scale;
  Index groups, inputs;

  // `stretches(body)` calls `body(staged_pixel, input_pixel, pixels)` for all the pixels that share the range.
  template <class S>
  INLINE Range run(S stretches) const {
    Vec low{}, high{};
    Ints poison{};  // turns NaN if any value is not finite, which quantising would hide
    stretches(
        LAMBDA(Index to, Index from, Index pixels) {
      each(to, from, pixels, LAMBDA(uint8_t*, Vec v, Index) { low = vmin(v, low), high = vmax(v, high), poison |= (Ints)(v - v); });
    });
    const float below = max_lanes(-low), step = std::max((max_lanes(high) + below) * (1.f / kTopLevel), 1e-30f);
    if (greater_bits(splat(1), (Vec)poison) != kAllLanes || !std::isfinite(step)) return {NAN, 0};
    const float inverse = 1 / step, zero = int(below * inverse + 0.5f);
    stretches(
        LAMBDA(Index to, Index from, Index pixels) {
      each(to, from, pixels, LAMBDA(uint8_t * bytes, Vec v, Index n) {
        store(bytes, Bytes(narrow(convert<Ints>(vmin(v * inverse + (zero + 0.5f), splat(kTopLevel)))) ^ kLevelSign), n);
      });
    });
    return {step, zero - kLevelSign};
  }

  template <class F>
  INLINE void each(Index to, Index from, Index pixels, F body) const {
    const Index group_bytes = round_up(inputs, 4), channels = groups * inputs;
    uint8_t* bytes = levels + to * groups * group_bytes;
    const Reals values = frame + from * channels;
    if (!kScaled && inputs == group_bytes) {
      return for_vectors(pixels * channels, LAMBDA(Index i, Index n) {
        values.fetch(i + kFetchAhead);
        body(bytes + i, values.get(i, n), n);
      });
    }
    if (!kScaled && channels == 3 && groups == 1) {  // an image: several pixels to a vector
      return for_vectors(4 * pixels, LAMBDA(Index i, Index n) {
        const Index start = i / 4 * 3;
        body(bytes + i, expand(values.get(start, 3 * pixels - start), 0x7777 & kAllLanes), n);
      });
    }
    for (Index at = 0, group = 0; at < pixels * channels; at += inputs, bytes += group_bytes) {
      for_vectors(inputs, LAMBDA(Index i, Index n) {
        values.fetch(at + i + kFetchAhead);
        const Vec v = values.get(at + i, n);
        body(bytes + i, kScaled ? v * load(scale + group * inputs + i, n) : v, n);
      });
      if (++group == groups) group = 0;
    }
  }
};

}  // namespace edge_tta
