#include "conv/epilogue.h"

#include "conv/gemm.h"

namespace edge_tta {
namespace {

// Each combination has a function of its own, so that its few values stay in registers. `kColumns` is 0 for any number.
template <bool kBf16, bool kAdds, bool kRanges, Index kColumns, class Function>
__attribute__((noinline)) void write_as(const Function function, const FoldedEpilogue& e, const Sums& s) {
  constexpr Index kBytes = kBf16 ? 2 : 4;
  char* const out = static_cast<char*>((e.out.at(s.frame, s.pixel) + s.channel).data);
  const Reals residual = e.residual.at(s.frame, s.pixel) + s.channel;
  const Index out_step = s.step * e.out.pitch * kBytes, out_ahead = s.ahead * e.out.pitch;
  const Index residual_step = s.step * e.residual.pitch, residual_ahead = s.ahead * e.residual.pitch;
  const Index rows = s.rows, columns = kColumns ? kColumns : s.columns, pitch = s.pitch;
  const float* __restrict sums = s.data, * __restrict factor = s.factor, * __restrict term = s.term;
  const float* column_sums = s.column_sums;
  const Range* ranges = s.ranges;
  const bool last = e.residual_last;
  const auto more = LAMBDA(Index r, Index c, Index n) {
    residual.fetch(r * residual_step + c + residual_ahead);
    return residual.get(r * residual_step + c, n);
  };
  for (Index r = 0; r < rows; ++r) {
    Reals{out + r * out_step, kBf16}.fill(columns, out_ahead, LAMBDA(Index c, Index n) {
      Vec v = load(sums + r * pitch + c);
      if (kRanges) v = (v - ranges[r].zero * load(column_sums + c)) * ranges[r].step;
      v = v * load(factor + c) + load(term + c);
      return !kAdds ? function(v) : last ? function(v) + more(r, c, n) : function(v + more(r, c, n));
    });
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
          constexpr bool kBf16 = decltype(bf16)::value, kAdds = decltype(adds)::value,
                         kRanges = decltype(ranges)::value;
          constexpr Index kUsual =
              kBf16 && kNr == kPanel ? kNr : 0;  // a strip so narrow that looping over it would cost
          sums.columns == kUsual ? write_as<kBf16, kAdds, kRanges, kUsual>(function, *this, sums)
                                 : write_as<kBf16, kAdds, kRanges, 0>(function, *this, sums);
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
