// An activation with a residual before it, over a run of values: alone, or as the last step of another kernel.
#pragma once

#include "core/activation.h"
#include "core/store.h"

namespace edge_tta {

// Two-slope activations save one bit for each element here.
class Mask {
 public:
  Mask(const Chunks& chunks, const Activation& activation, const Tensor& buffer, int use)
      : buffer_(buffer), words_(chunks.mask_words()) {
    require(activation.has_two_slopes() || !buffer, "this activation takes no mask");
    buffer.check("mask", kByte, activation.has_two_slopes() ? use : kOptional, {chunks.mask_bytes()});
  }
  uint32_t* of(const Chunk& chunk) const {
    return buffer_ ? static_cast<uint32_t*>(buffer_.data) + chunk.index * words_ : nullptr;
  }

 private:
  Tensor buffer_;
  Index words_;
};

// out = activation(x + residual). Fills `mask` or `slopes` for the backward pass, where they are given.
void activate_run(const Activation& activation, Reals x, Reals residual, Reals out, Index count, uint32_t* mask,
                  float* slopes);

// Takes a gradient back through a two-slope activation, or through none.
void mask_run(const Activation& activation, Reals gradient, Reals out, Index count, const uint32_t* mask);

}  // namespace edge_tta
