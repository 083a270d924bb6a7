// Quantises a convolution's input to the range that it really has.
#pragma once

#include "core/dot.h"
#include "core/tensor.h"

namespace edge_tta {

// value = (level - zero) * step. The step is NaN if any value is not finite, which quantising would hide.
struct Range {
  static constexpr float kLeastStep = 1e-30f;
  float step, zero;

  bool is_empty() const { return step == kLeastStep; }
};

// The largest and the most negative of some values, found from their bits: as signed integers the largest float is the
// largest, and as unsigned ones the most negative is. For bfloat16 that takes two instructions a register.
struct Extent {
  SignedPairs high{};
  Pairs low{};
};

// Works on stretches of one frame: `pixels` of them, from the input's pixel `from` to the staged pixel `to`.
struct Quantiser {
  const std::vector<Pixels>& parts;  // side by side, they make up the channels
  Index frame;
  const float* scale;    // if given, each channel is first multiplied by it
  Index groups, inputs;  // each group's channels are padded to whole words
  uint8_t* levels;

  void measure(Extent& extent, Index from, Index pixels) const;
  static float largest_of(const Extent& extent);  // magnitude; NaN if any value is not finite
  static Range range_of(const Extent& extent);
  void quantise(Range range, Index to, Index from, Index pixels) const;

  // Gives each pixel a range of its own, and writes no levels where that is empty.
  void quantise_each(Range* ranges, Index to, Index from, Index pixels) const;
};

}  // namespace edge_tta
