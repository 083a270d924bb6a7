// Activation functions and their derivatives.
#pragma once

#include "core/tensor.h"

namespace edge_tta {

INLINE Vec vexp(Vec x) {
  x = clamp(x, -87, 87);
  const Vec shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Vec whole = shifted - 12582912.f;
  const Vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  const Vec series =
      1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (Vec)(((Words)shifted + 127) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + vexp(-x)); }

// 2^t to within 0.2%, which is what rounding to bfloat16 loses anyway. A parabola fits 2^fraction.
INLINE Vec coarse_exp2(Vec t) {
#if defined(__AVX512F__)
  const Vec f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(1.0017248f + f * (0.6576363f + f * 0.3371894f), t);
#else
  t = clamp(t, -120, 120);
  const Vec shifted = t + (12582912.f + 127), f = t - (shifted - (12582912.f + 127));
  return (1.0004431f + f * (0.7034480f + f * 0.2384289f)) * (Vec)((Words)shifted << 23);
#endif
}

// The standard normal distribution function, by Abramowitz and Stegun 26.2.17, and the density that it needs.
INLINE Vec normal_cdf(Vec x, Vec& density) {
  density = 0.39894228f * vexp(-0.5f * x * x);
  const Vec t = 1.f / (1.f + 0.2316419f * vabs(x));
  const Vec tail =
      density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return x < 0.f ? tail : 1.f - tail;
}

enum class Function {
  kNone,
  kClip,
  kLeaky,
  kHardSigmoid,
  kHardSwish,
  kSigmoid,
  kSwish,
  kTanh,
  kGelu,
  kGeluTanh,
  kCoarseSwish,
  kCoarseGelu
};

template <Function kFunction>
struct ActivationFunction {
  float a, b;

  // The derivative takes two values only, so one bit for each element is all that the backward pass needs.
  static constexpr bool kTwoSlopes =
      kFunction == Function::kClip || kFunction == Function::kLeaky || kFunction == Function::kHardSigmoid;
  static constexpr bool kSmooth = !kTwoSlopes && kFunction != Function::kNone;

  // SiLU and GELU are x times a distribution function, and so ReLU less |x| times its tail. One over a power of a
  // cubic fits that tail, in fewer instructions than an exponential takes. The result is good to 0.001.
  INLINE Vec coarse(Vec x, Vec& slope) const {
    constexpr bool kSwish = kFunction == Function::kCoarseSwish;
    const Vec t = vabs(x);
    const Vec cubic = kSwish
                          ? 1.1881875f + t * (0.1541345f * a + t * (0.043787f * a * a + t * (0.0036108f * a * a * a)))
                          : 1.0900979f + t * (0.1167323f + t * (0.0317562f + t * 0.0195332f));
    const Vec square = cubic * cubic, fourth = square * square;
    const Vec tail = coarse_reciprocal(kSwish ? fourth : fourth * fourth);
    const Vec gain = kSwish ? splat(a) : 1.59576912f + 0.21406445f * (t * t);  // the second is of GELU's tanh form
    const Vec below = tail - t * (tail - tail * tail) * gain;
    slope = x < 0.f ? below : 1.f - below;
    return (Vec)larger((Ints)x, Ints{}) - t * tail;
  }

  INLINE uint32_t steep_bits(Vec x) const {
    if constexpr (kFunction == Function::kLeaky) return greater_bits(x, Vec{});
    if constexpr (kFunction == Function::kClip) return greater_bits(x, splat(a)) & greater_bits(splat(b), x);
    return greater_bits(a * x + b, Vec{}) & greater_bits(splat(1), a * x + b);
  }
  INLINE Vec apply_bits(uint32_t bits, Vec g) const {
    if constexpr (kFunction == Function::kLeaky) return select_bits(bits, g, a * g);
    return select_bits(bits, kFunction == Function::kClip ? g : a * g, Vec{});
  }

  // `slope` is set for smooth functions.
  INLINE Vec operator()(Vec x, Vec& slope) const {
    slope = splat(1);
    if constexpr (kFunction == Function::kClip) return clamp(x, a, b);
    if constexpr (kFunction == Function::kLeaky) return x > 0.f ? x : a * x;
    if constexpr (kFunction == Function::kHardSigmoid) return clamp(a * x + b, 0, 1);
    if constexpr (kFunction == Function::kHardSwish) {
      slope = x <= -3.f ? Vec{} : x < 3.f ? x * (1.f / 3) + 0.5f : slope;
      return x * clamp(x * (1.f / 6) + 0.5f, 0, 1);
    }
    if constexpr (kFunction == Function::kSigmoid) {
      const Vec s = sigmoid(x);
      slope = s * (1.f - s);
      return s;
    }
    if constexpr (kFunction == Function::kTanh) {
      const Vec t = 2.f * sigmoid(2.f * x) - 1.f;
      slope = 1.f - t * t;
      return t;
    }
    if constexpr (kFunction == Function::kSwish || kFunction == Function::kGeluTanh) {
      const float linear = kFunction == Function::kSwish ? a : 1.59576912f;
      const Vec cubic = kFunction == Function::kSwish ? Vec{} : 0.0713548163f * x * x;
      const Vec s = sigmoid(x * (linear + cubic));
      slope = s + x * s * (1.f - s) * (linear + 3.f * cubic);
      return x * s;
    }
    if constexpr (kFunction == Function::kCoarseSwish || kFunction == Function::kCoarseGelu) return coarse(x, slope);
    if constexpr (kFunction == Function::kGelu) {
      Vec density;
      const Vec cdf = normal_cdf(x, density);
      slope = cdf + x * density;
      return x * cdf;
    }
    return x;
  }
  INLINE Vec operator()(Vec x) const {
    Vec unused;
    return (*this)(x, unused);
  }
};

struct Activation {
  Function function = Function::kNone;
  float a, b;

  Activation(const std::string& name, float a, float b) : a(a), b(b) {
    const char* names[] = {"none",    "clip",  "leaky", "hard_sigmoid", "hard_swish",
                           "sigmoid", "swish", "tanh",  "gelu",         "gelu_tanh"};
    const auto found = std::find(std::begin(names), std::end(names), name);
    require(found != std::end(names), "unknown activation");
    function = Function(found - names);
  }

  // The form to use for results that are stored like these.
  Activation for_precision(Reals results) const {
    Activation chosen = *this;
    if (results.bf16 && function == Function::kSwish && a > 0) chosen.function = Function::kCoarseSwish;
    if (results.bf16 && (function == Function::kGelu || function == Function::kGeluTanh))
      chosen.function = Function::kCoarseGelu;
    return chosen;
  }

  // Calls `body` with the function as a type, so that inner loops are compiled for each one.
  template <int kIndex = 0, class F>
  INLINE void visit(F body) const {
    if (int(function) == kIndex) return body(ActivationFunction<Function(kIndex)>{a, b});
    if constexpr (Function(kIndex) != Function::kCoarseGelu) visit<kIndex + 1>(body);
  }

  bool has_two_slopes() const {
    bool answer = false;
    visit([&](auto function) { answer = function.kTwoSlopes; });
    return answer;
  }
  bool is_smooth() const { return function != Function::kNone && !has_two_slopes(); }
};

}  // namespace edge_tta
