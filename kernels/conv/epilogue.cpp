#include "conv/epilogue.h"

#include <cmath>

namespace edge_tta {
namespace {

// Four rows go through each stage together, which spreads the cost of asking which stages there are.
constexpr int kTogether = 4;

template <class F>
INLINE void each_row(F body) {
  UNROLL
  for (int i = 0; i < kTogether; ++i) body(i);
}

// The arguments are copies, which stores cannot change.
template <class Function>
__attribute__((noinline)) void write_as(const Function function, const FoldedEpilogue e, const Sums s) {
  const Index out_ahead = s.ahead * e.out.pitch, residual_ahead = s.ahead * e.residual.pitch;
  const bool adds_first = e.residual.values && !e.residual_last, adds_last = e.residual.values && e.residual_last;
  for (Index c = 0; c < s.columns; c += kLanes) {
    const Reals out = e.out.at(s.frame, 0) + (s.channel + c), residual = e.residual.at(s.frame, 0) + (s.channel + c);
    Vec factor = load(e.factor + s.channel + c), term = load(e.term + s.channel + c), column_sums{};
    if (s.ranges) column_sums = convert<Vec>(load<Ints>(s.column_sums + c));
    if (s.ranges && !s.by_row) factor *= s.ranges->step, term -= s.ranges->zero * column_sums * factor;
    const auto finish = LAMBDA(auto row, Index n) {
      Vec v[kTogether];
      const auto add = LAMBDA(bool bf16) {
        each_row(
            LAMBDA(int i) {
          const Reals from{residual.data, bf16};
          const Index at = s.pixels[row(i)] * e.residual.pitch;
          from.fetch(at + residual_ahead), v[i] += from.get(at, n);
        });
      };
      const auto put = LAMBDA(bool bf16) {
        each_row(
            LAMBDA(int i) {
          const Reals to{out.data, bf16};
          const Index at = s.pixels[row(i)] * e.out.pitch;
          to.fetch(at + out_ahead), to.set(at, v[i], n);
        });
      };
      each_row(LAMBDA(int i) { v[i] = load(s.data + row(i) * s.pitch + c); });
      if (s.ranges) each_row(LAMBDA(int i) { v[i] = convert<Vec>((Ints)v[i]); });
      if (s.by_row)
        each_row(LAMBDA(int i) { v[i] = (v[i] - s.ranges[row(i)].zero * column_sums) * s.ranges[row(i)].step; });
      each_row(LAMBDA(int i) { v[i] = v[i] * factor + term; });
      if (adds_first) residual.bf16 ? add(true) : add(false);
      each_row(LAMBDA(int i) { v[i] = function(v[i]); });
      if (adds_last) residual.bf16 ? add(true) : add(false);
      out.bf16 ? put(true) : put(false);
    };
    const Index n = s.columns - c, whole = n >= kLanes ? s.rows - kTogether + 1 : 0;
    Index r = 0;
    for (; r < whole; r += kTogether) finish(LAMBDA(int i) { return r + i; }, kLanes);
    // Repeating the last row is harmless even over its own residual, since all four are read before any is written.
    for (; r < s.rows; r += kTogether) finish(LAMBDA(int i) { return std::min(r + i, s.rows - 1); }, n);
  }
}

}  // namespace

void FoldedEpilogue::write(const Sums& sums) const {
  activation.visit(LAMBDA(auto function) { write_as(function, *this, sums); });
}

void Epilogue::check(const Tensor& out) const {
  const Shape channels{out.shape.back()};
  bias.check("bias", kFloat, kOptional, channels);
  for (const Tensor* t : {&scale, &shift, &mean, &var})
    t->check("a norm vector", kFloat, scale ? 0 : kOptional, channels);
  residual.check_pixels("residual", kOptional, out.shape);
}

FoldedEpilogue Epilogue::fold(ThreadPool& pool, const Tensor& out, const float* weight_scale) const {
  const Index channels = out.shape.back();
  float* __restrict factor = pool.shared(2 * channels + 2 * kLanes);
  float* __restrict term = factor + channels + kLanes;
  for (Index c = 0; c < channels; ++c) factor[c] = weight_scale ? weight_scale[c] : 1;
  for (Index c = 0; c < channels; ++c) term[c] = bias ? bias.floats()[c] : 0;
  const float *gamma = scale.floats(), *beta = shift.floats(), *mu = mean.floats(), *variance = var.floats();
  for (Index c = 0, count = scale ? channels : 0; c < count; ++c) {
    const float gain = gamma[c] / std::sqrt(variance[c] + eps);
    factor[c] *= gain;
    term[c] = (term[c] - mu[c]) * gain + beta[c];
  }
  return {out.pixels(), residual.pixels(), factor, term, activation.for_precision(out.reals()), residual_last};
}

}  // namespace edge_tta
