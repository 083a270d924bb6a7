#include "conv/epilogue.h"

namespace edge_tta {
namespace {

// Each combination has a function of its own, so that its few values stay in registers.
template <bool kBf16, bool kAdds, bool kRanges, class Function>
__attribute__((noinline)) void write_as(const Function function, const FoldedEpilogue& e, const Sums& s) {
  Reals out{(e.out.at(s.frame, s.pixel) + s.channel).data, kBf16},
      residual = e.residual.at(s.frame, s.pixel) + s.channel;
  const Index out_step = s.step * e.out.pitch, out_ahead = s.ahead * e.out.pitch;
  const Index residual_step = s.step * e.residual.pitch, residual_ahead = s.ahead * e.residual.pitch;
  const Index columns = s.columns, pitch = s.pitch;
  const float *factor = s.factor, *term = s.term, *column_sums = s.column_sums;
  const Range* ranges = s.ranges;
  const bool last = e.residual_last;
  for (const float *sums = s.data, *end = sums + s.rows * pitch; sums < end; sums += pitch) {
    const Range range = kRanges ? *ranges++ : Range{};
    for_vectors(columns, LAMBDA(Index c, Index n) {
      Vec v = load(sums + c);
      if (kRanges) v = (v - range.zero * load(column_sums + c)) * range.step;
      v = v * load(factor + c) + load(term + c);
      if (kAdds) {
        residual.fetch(c + residual_ahead);
        const Vec more = residual.get(c, n);
        v = function(last ? v : v + more);
        if (last) v += more;
      } else {
        v = function(v);
      }
      out.fetch(c + out_ahead), out.set(c, v, n);
    });
    out.data = static_cast<char*>(out.data) + out_step * (kBf16 ? 2 : 4);
    if (kAdds) residual = residual + residual_step;
  }
}

template <class F>
INLINE void with_constant(bool value, F body) {
  value ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace

void FoldedEpilogue::write(const Sums& sums) const {
  activation.visit(
      LAMBDA(auto function) {
    with_constant(out.values.bf16, LAMBDA(auto bf16) {
      with_constant(bool(residual.values), LAMBDA(auto adds) {
        with_constant(sums.ranges, LAMBDA(auto ranges) {
          write_as<decltype(bf16)::value, decltype(adds)::value, decltype(ranges)::value>(function, *this, sums);
        });
      });
    });
  });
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
  float *factor = pool.shared(2 * channels + 2 * kLanes), *term = factor + channels + kLanes;
  for_vectors(channels, LAMBDA(Index c, Index n) {
    const auto of = LAMBDA(const Tensor& t) { return t ? load(t.floats() + c, n) : Vec{}; };
    const Vec gain = scale ? first_lanes(of(scale) / vsqrt(of(var) + eps), n) : splat(1);
    store(factor + c, weight_scale ? gain * load(weight_scale + c, n) : gain);
    store(term + c, scale ? (of(bias) - of(mean)) * gain + of(shift) : of(bias));
  });
  return {out.pixels(), residual.pixels(), factor, term, activation.for_precision(out.reals()), residual_last};
}

}  // namespace edge_tta
