// What follows a convolution in the same pass: bias, a batch norm with fixed statistics, a residual, an activation.
#pragma once

#include <cmath>

#include "ops/pointwise.h"

namespace edge_tta {

// An epilogue that is ready to run. All but a smooth or leaky activation is done on sums that are still in registers.
struct FoldedEpilogue {
  Reals out, residual;
  const float *factor, *term;
  Activation activation;

  // Calls `body(channels)`. Then `channels(c, n)` gives the `put(place, sum)` for `n` channels from `c`, where `place`
  // is the element of the output at which a pixel starts. `ahead` is the distance to an output soon to come.
  template <class F>
  INLINE void write(Index ahead, F body) const {
    const bool clips = activation.function == Function::kClip;
    const ActivationFunction<Function::kClip> clip{clips ? activation.a : -INFINITY, clips ? activation.b : INFINITY};
    const FoldedEpilogue self = *this;  // a copy that stores cannot change
    const auto as = LAMBDA(bool bf16, bool adds) {
      body(
          LAMBDA(Index c, Index n) {
        return [=, a = load(self.factor + c), b = load(self.term + c)](Index place, Vec sum)
                   __attribute__((always_inline)) {
                     const Reals to{self.out.data, bf16};
                     to.fetch(place + c + ahead);
                     Vec v = sum * a + b;
                     if (adds) self.residual.fetch(place + c + ahead), v += self.residual.get(place + c, n);
                     to.set(place + c, clip(v), n);
                   };
      });
    };
    residual ? as(out.bf16, true) : out.bf16 ? as(true, false) : as(false, false);
  }

  bool is_deferred() const { return activation.function != Function::kNone && activation.function != Function::kClip; }

  // Applies a smooth or leaky activation to outputs that `write` has just left in the cache.
  __attribute__((noinline)) void activate_deferred(Index place, Index count) const {
    activate_run(activation, out + place, {}, out + place, count, nullptr, nullptr);
  }
};

struct Epilogue {
  Tensor bias, scale, shift, mean, var;
  float eps;
  Tensor residual;
  Activation activation;

  void check(const Tensor& out) const {
    const Shape channels{out.shape.back()};
    bias.check("bias", kFloat, kOptional, channels);
    for (const Tensor* t : {&scale, &shift, &mean, &var})
      t->check("a norm vector", kFloat, scale ? 0 : kOptional, channels);
    residual.check("residual", kReal, kOptional, out.shape);
  }

  // Folds everything per channel into a factor and a term. It is redone on each run, so new values apply at once.
  FoldedEpilogue fold(ThreadPool& pool, const Tensor& out, const float* weight_scale) const {
    const Index channels = out.shape.back();
    float* __restrict factor = pool.shared(2 * channels + 2 * kLanes);
    float* __restrict term = factor + channels + kLanes;
    for (Index c = 0; c < channels; ++c) factor[c] = weight_scale ? weight_scale[c] : 1;
    for (Index c = 0; c < channels; ++c) term[c] = bias ? bias.floats()[c] : 0;
    const FoldedEpilogue finish{out.reals(), residual.reals(), factor, term, activation};
    if (!scale) return finish;
    const float *gamma = scale.floats(), *beta = shift.floats(), *mu = mean.floats(), *variance = var.floats();
    for (Index c = 0; c < channels; ++c) {
      const float gain = gamma[c] / std::sqrt(variance[c] + eps);
      factor[c] *= gain;
      term[c] = (term[c] - mu[c]) * gain + beta[c];
    }
    return finish;
  }
};

}  // namespace edge_tta
