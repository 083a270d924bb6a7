#include "conv/quantiser.h"

#include <cmath>

namespace edge_tta {
namespace {

// Calls `body(part, first_channel)`, with the part's element type known to the compiler.
template <class F>
INLINE void for_parts(const Quantiser& q, Index from, F body) {
  Index channel = 0;
  for (const Pixels& part : q.parts) {
    with_type(part.at(q.frame, from), LAMBDA(Reals values) { body(Pixels{values, part.channels, part.pitch, 0}, channel); });
    channel += part.channels;
  }
}

template <bool kScaled>
INLINE void measure(const Quantiser& q, Extent& extent, Index from, Index pixels) {
  SignedPairs high = extent.high;
  Pairs low = extent.low;
  Ints wide_high{};
  Words wide_low{};
  for_parts(q, from, LAMBDA(const Pixels part, Index channel) {
    const auto scan = LAMBDA(Index rows, Index count) {
      Index i = 0;
      for (; !kScaled && part.values.bf16 && i + 2 * kLanes <= count; i += 2 * kLanes) {
        for (Index p = 0; p < rows; ++p) {
          const Pairs v = load<Pairs>(static_cast<uint16_t*>(part.values.data) + p * part.pitch + i);
          high = larger(high, (SignedPairs)v), low = larger(low, v);
        }
      }
      for_vectors(count - i, LAMBDA(Index j, Index n) {
        const Vec scale = kScaled ? load(q.scale + channel + j, n) : splat(1);
        for (Index p = 0; p < rows; ++p) {
          const Vec v = part.values.get(p * part.pitch + i + j, n) * scale;
          wide_high = larger(wide_high, (Ints)v), wide_low = larger(wide_low, (Words)v);
        }
      });
    };
    pixels == 1 || (!kScaled && part.pitch == part.channels) ? scan(1, pixels * part.channels)
                                                             : scan(pixels, part.channels);
  });
  const auto round_out = LAMBDA(Words bits) {  // to bfloat16, with the sign that it has; NaN becomes infinity
    const Words magnitude = bits & 0x7fffffff;
    return (bits ^ magnitude) >> 16 | ((magnitude < 0x7f800000 ? magnitude : 0x7f800000) + 0xffff) >> 16;
  };
  extent = {larger(high, (SignedPairs)round_out((Words)wide_high)), larger(low, (Pairs)round_out(wide_low))};
}

// How far the values reach above zero, and how far below.
INLINE std::pair<float, float> reach_of(const Extent& extent) {
  // Both magnitudes go through one reduction: the largest value's in the upper halves, the other's in the lower.
  const Words high = (Words)extent.high, low = (Words)larger((SignedPairs)(extent.low ^ 0x8000), SignedPairs{});
  const Pairs both = larger((Pairs)((high & 0xffff0000) | low >> 16), (Pairs)(high << 16 | (low & 0xffff)));
  const Words bits = (Words)fold_lanes(both, [](Pairs a, Pairs b) { return larger(a, b); });
  return {((Vec)(bits & 0xffff0000))[0], ((Vec)(bits << 16))[0]};
}

INLINE Range range_of(const Extent& extent) {
  const auto [above, below] = reach_of(extent);
  if (!std::isfinite(above + below)) return {NAN, 0};
  const float step = std::max((above + below) * (1.f / kTopLevel), Range::kLeastStep);
  return {step, float(int(below / step + 0.5f) - kLevelSign)};
}

template <size_t... I>
INLINE Vec spread_pixels(Vec v, std::index_sequence<I...>) {
  return SHUFFLE(Ints, v, v, (I / 4 * 3 + I % 4 % 3)...);
}

template <bool kScaled>
INLINE void quantise(const Quantiser& q, Range range, Index to, Index from, Index pixels) {
  // The zero point is rounded, so an end of the range can lie half a level out. A hair less keeps it from rounding
  // over.
  const Vec inverse = splat((1 - 0x1p-12f) / range.step), zero = splat(range.zero + kLevelSign);
  const Index inputs = q.inputs, group_bytes = round_up(inputs, 4), pixel_bytes = q.groups * group_bytes;
  const float* scale = q.scale;
  uint8_t* levels = q.levels + to * pixel_bytes;
  for_parts(q, from, LAMBDA(const Pixels part, Index channel) {
    if (!kScaled && part.pitch == 3 && part.channels == 3 && pixel_bytes == 4 && q.parts.size() == 1) {  // an image
      return store_levels(levels, 1, 0, 4 * pixels, kLevelSign, LAMBDA(Index, Index i, Index) {
        const Index at = size_t(i) / 4 * 3;
        return nearest(spread_pixels(part.values.get(at, 3 * pixels - at), kLaneOrder) * inverse + zero);
      });
    }
    const auto write = LAMBDA(Index group, Index rows, Index count) {
      const Reals values = part.values + group * inputs;
      const float* scales = kScaled ? scale + channel + group * inputs : nullptr;
      store_levels(levels + group * group_bytes + channel, rows, pixel_bytes, count, kLevelSign, LAMBDA(Index p, Index i, Index n) {
                     const Vec v = values.get(p * part.pitch + i, n);
                     return nearest((kScaled ? v * load(scales + i, n) : v) * inverse + zero);
                   });
    };
    const bool padded = q.groups > 1 && inputs != group_bytes;
    const bool flat = !kScaled && part.pitch == part.channels && part.channels == pixel_bytes;
    if (flat || (pixels == 1 && !padded)) return write(0, 1, pixels * part.channels);
    for (Index group = 0; group < (padded ? q.groups : 1); ++group)
      write(group, pixels, padded ? inputs : part.channels);
  });
}

template <bool kScaled>
void quantise_each(const Quantiser q, Range* ranges, Index to, Index from, Index pixels) {
  constexpr Index kTogether = 8;  // so that their reductions and divisions overlap
  for (Index first = 0; first < pixels; first += kTogether) {
    const Index end = std::min(pixels, first + kTogether);
    for (Index p = first; p < end; ++p) {
      Extent extent;
      measure<kScaled>(q, extent, from + p, 1);
      ranges[p] = range_of(extent);
    }
    for (Index p = first; p < end; ++p) {
      if (ranges[p].is_empty()) {
        ranges[p].zero = 0;
      } else {
        quantise<kScaled>(q, ranges[p], to + p, from + p, 1);
      }
    }
  }
}

}  // namespace

void Quantiser::measure(Extent& extent, Index from, Index pixels) const {
  scale ? edge_tta::measure<true>(*this, extent, from, pixels) : edge_tta::measure<false>(*this, extent, from, pixels);
}

float Quantiser::largest_of(const Extent& extent) {
  const auto [above, below] = reach_of(extent);
  return std::isfinite(above + below) ? std::max({above, below, 1e-25f}) : NAN;
}

Range Quantiser::range_of(const Extent& extent) { return edge_tta::range_of(extent); }

void Quantiser::quantise(Range range, Index to, Index from, Index pixels) const {
  scale ? edge_tta::quantise<true>(*this, range, to, from, pixels)
        : edge_tta::quantise<false>(*this, range, to, from, pixels);
}

void Quantiser::quantise_each(Range* ranges, Index to, Index from, Index pixels) const {
  (scale ? edge_tta::quantise_each<true> : edge_tta::quantise_each<false>)(*this, ranges, to, from, pixels);
}

}  // namespace edge_tta
