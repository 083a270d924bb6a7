// A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).
//
// Each 4x4 tile of the output comes from 36 matrix products. The weights are transformed as they are needed, a block
// at a time, so they stay where they are mapped and no larger copy of them exists.
//
// With 8-bit weights both transformed operands are 16-bit integers, since the transform back magnifies their rounding
// about sixteen times. Each line of tiles is scaled to the largest value that it reads.
#include "conv/convolution.h"
#include "conv/gemm.h"

namespace edge_tta {

template <bool kQuantised>
class Winograd : public Convolution {
 public:
  explicit Winograd(const ConvShape& s)
      : in_(s.in),
        out_(s.out),
        pass_(s.window.passes(s.transposed, out_[1], out_[2])[0]),
        across_(ceil_div(out_[2], 4)),
        down_(ceil_div(out_[1], 4)),
        stored_words_(kQuantised ? ceil_div(in_[3], 4) : in_[3]),
        words_(kQuantised ? 2 * stored_words_ : in_[3]),
        width_(round_up(words_, 16)),
        most_tiles_(std::min(out_[0] * down_ * across_, std::clamp<Index>(kTileWords / width_, 16, 54))),
        top_level_(top_short(std::min(words_, kDepth))) {}

  Index scratch_floats() const override {
    BumpAllocator counter;
    allocate(counter);
    return counter.used;
  }

  void run(ThreadPool& pool, const Operands& o) const override {
    std::vector<Line> lines;
    for (Index frame = 0; frame < out_[0]; ++frame) {
      for (Index top = 0; top < out_[1]; top += 4) {
        const Rows rows = o.repeats.needed({top, std::min(top + 4, out_[1])});
        if (rows.first < rows.end) lines.push_back({frame, top});
      }
    }
    const Index tiles = lines.size() * across_, strips = ceil_div(out_[3], kNr);
    Index tasks = ceil_div(tiles, most_tiles_), splits = 1;
    // Cutting the tiles repeats the transform of the weights, and cutting the columns that of the input.
    if (tiles >= 24 * pool.threads() || strips == 1) {
      tasks = std::min(tiles, round_up(tasks, pool.threads()));
    } else {
      splits = std::min(strips, ceil_div(pool.threads(), tasks));
    }
    pool.run(tasks * splits, scratch_floats(), [&](Index i, float* scratch) {
      BumpAllocator allocator{scratch};
      const Buffers b = allocate(allocator);
      const Index task = i / splits, part = i % splits;
      const Index first = tiles * task / tasks, count = tiles * (task + 1) / tasks - first;
      std::fill_n(b.zeros, in_[3], 0.f);
      Stretch* end = b.stretches;
      for (Index t = 0; t < count; t += end++->count) {
        const Line& line = lines[(first + t) / across_];
        const Index column = (first + t) % across_;
        const float largest = !kQuantised ? 1 : t == 0 || column == 0 ? measure(o, line) : end[-1].largest;
        *end = {line, 4 * column, t, std::min({kStretch, across_ - column, count - t}), largest};
        spread_input(o, *end, b);
      }
      for (Index strip = strips * part / splits; strip < strips * (part + 1) / splits; ++strip) {
        const Index column = strip * kNr, columns = std::min(kNr, out_[3] - column);
        multiply_points(o.weights + column * 9 * stored_words_, columns, count, b);
        for (const Stretch* s = b.stretches; s < end; ++s) gather_output(*s, column, columns, b, o.epilogue);
      }
    });
  }

 private:
  static constexpr Index kTileWords = 8192;     // in each of the 36 transformed inputs
  static constexpr Index kDepth = 64;           // words in a block of transformed weights
  static constexpr Index kStretch = 256 / kNr;  // tiles whose outputs go through the epilogue together
  // The polynomials are evaluated at 0, +-a, +-b and infinity. These points round far less than 1 and 2 would.
  static constexpr float kA = 0.70710678f, kB = 1.41421356f, kAA = 0.5f, kBB = 2;
  static constexpr float kScales[6] = {1, -1 / 1.5f, -1 / 1.5f, 1 / 6.f, 1 / 6.f, 1};

  // The most that each point's transform can magnify inputs and weights. Integers are divided by it, to fit.
  static constexpr float kInputGains[6] = {4.5f, 3 + 3 * kA, 3 + 3 * kA, 1.5f + 1.5f * kB, 1.5f + 1.5f * kB, 4.5f};
  static constexpr float kGain = 1 + kA + kAA, kWeightGains[6] = {1, kGain, kGain, 2 * kGain, 2 * kGain, 1};

  struct Line {
    Index frame, top;
  };
  // Tiles side by side.
  struct Stretch {
    Line line;
    Index left, first, count;  // the second is within the task
    float largest;             // magnitude among the line's inputs
  };
  struct Buffers {
    float *inputs, *weights, *sums, *outputs, *zeros;
    const float** rows;
    Stretch* stretches;
  };

  // One line more than the data, so that the 36 points do not all fall in one set of the cache.
  Index input_stride() const { return most_tiles_ * width_ + 16; }
  Index sum_stride() const { return most_tiles_ * kNr + 16; }

  Buffers allocate(BumpAllocator& allocator) const {
    return {allocator.take(36 * input_stride()),
            allocator.take(6 * (kDepth + 1) * kNr),
            allocator.take(36 * sum_stride()),
            allocator.take(16 * kStretch * kNr),
            allocator.take(in_[3]),
            allocator.take<const float*>(most_tiles_),
            allocator.take<Stretch>(most_tiles_)};
  }

  static INLINE std::array<Vec, 6> of_input(const std::array<Vec, 6>& d) {
    const Vec even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
    const Vec even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
    return {d[0] + d[4] - (kAA + kBB) * d[2],
            even_a + kA * odd_a,
            even_a - kA * odd_a,
            even_b + kB * odd_b,
            even_b - kB * odd_b,
            d[1] + d[5] - (kAA + kBB) * d[3]};
  }
  static INLINE std::array<Vec, 6> of_weights(Vec g0, Vec g1, Vec g2) {
    const Vec even_a = g0 + kAA * g2, even_b = g0 + kBB * g2;
    return {g0, even_a + kA * g1, even_a - kA * g1, even_b + kB * g1, even_b - kB * g1, g2};
  }
  // The same, divided by kWeightGains. Here b is 2a, so both pairs of points have one odd part.
  static INLINE std::array<SignedPairs, 6> of_weights(SignedPairs g0, SignedPairs g1, SignedPairs g2) {
    const SignedPairs first = times(g0, 1 / kGain), odd = times(g1, kA / kGain), last = times(g2, 1 / kGain);
    const SignedPairs even_a = first + (last >> 1), even_b = (first >> 1) + last;
    return {g0, even_a + odd, even_a - odd, even_b + odd, even_b - odd, g2};
  }
  static constexpr float scale(int i) { return kScales[i] * (kQuantised ? kInputGains[i] * kWeightGains[i] : 1); }
  static INLINE std::array<Vec, 4> of_sums(const std::array<Vec, 6>& m) {
    constexpr float ends = scale(0), a = scale(1), b = scale(3);
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {ends * m[0] + a * even_a + b * even_b, a * kA * odd_a + b * kB * odd_b, a * kAA * even_a + b * kBB * even_b,
            ends * m[5] + a * kA * kAA * odd_a + b * kB * kBB * odd_b};
  }

  // Applies `transform` down the columns of the 6x6 values `get(i, j)`, then along the rows, for `put(i, j, value)`.
  template <int kOut, class T, class G, class P>
  static INLINE void both_ways(T transform, G get, P put) {
    std::array<Vec, kOut> half[6];
    UNROLL
    for (int j = 0; j < 6; ++j) half[j] = transform({get(0, j), get(1, j), get(2, j), get(3, j), get(4, j), get(5, j)});
    UNROLL
    for (int i = 0; i < kOut; ++i) {
      const auto row = transform({half[0][i], half[1][i], half[2][i], half[3][i], half[4][i], half[5][i]});
      UNROLL
      for (int j = 0; j < kOut; ++j) put(i, j, row[j]);
    }
  }

  float measure(const Operands& o, Line line) const {
    const Index top = line.top + pass_.y.taps[0].offset;
    const Index first = std::clamp<Index>(top, 0, in_[1]), end = std::clamp<Index>(top + 6, 0, in_[1]);
    Extent extent;
    Quantiser{o.x, line.frame, o.scale}.measure(extent, first * in_[2], (end - first) * in_[2]);
    return Quantiser::largest_of(extent);
  }

  void spread_input(const Operands& o, const Stretch& s, const Buffers& b) const {
    const Pixels& x = o.x[0];
    void* pixels[6][4 * kStretch + 2];
    for (Index i = 0, y = s.line.top + pass_.y.taps[0].offset; i < 6; ++i, ++y) {
      for (Index j = 0, at = s.left + pass_.x.taps[0].offset; j < 4 * s.count + 2; ++j, ++at) {
        const bool inside = y >= 0 && y < in_[1] && at >= 0 && at < in_[2];
        pixels[i][j] = inside ? x.at(s.line.frame, y * in_[2] + at).data : b.zeros;
      }
    }
    const Index stride = input_stride(), ahead = 8 * x.pitch, width = width_;
    const float inverse = top_level_ / s.largest, *scales = o.scale;
    float* inputs = b.inputs + s.first * width;
    with_type(x.values, LAMBDA(Reals values) {
      for (Index c = 0, channels = in_[3]; c < channels; c += kLanes) {
        const Vec factor = scales ? inverse * load(scales + c, channels - c) : splat(inverse);
        const auto spread = LAMBDA(Index t, Index n) {
          const auto get = LAMBDA(int i, int j) {
            const Reals pixel{pixels[i][4 * t + j], values.bf16};
            if (!kQuantised && i >= 2 && j >= 2) pixel.fetch(c + ahead);  // the part that earlier tiles have not read
            return pixel.get(c, n);
          };
          const auto put = LAMBDA(int i, int j, Vec v) {
            float* to = inputs + t * width + (6 * i + j) * stride;
            if (!kQuantised) return store(to + c, v);
            store(to + c / 2, to_split_shorts(v * (factor * (1 / (kInputGains[i] * kInputGains[j]))), kLaneOrder));
          };
          both_ways<6>(LAMBDA(const std::array<Vec, 6>& d) { return of_input(d); }, get, put);
        };
        for (Index t = 0; t < s.count; ++t) c + kLanes <= channels ? spread(t, kLanes) : spread(t, channels - c);
      }
    });
  }

  // Row `kRow` of the 6x6 transformed weights, as six blocks of panels. A word of bytes becomes two of shorts.
  template <int kRow>
  void spread_weights(const float* weights, Index columns, Index depth, float* to) const {
    constexpr Index kHalves = kQuantised ? 2 : 1;
    const float shrink = top_level_ / 32768;
    const Index tap_floats = stored_words_ * kPanel;
    Index taps[3][3];
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) taps[i][j] = (pass_.y.taps[i].index * 3 + pass_.x.taps[j].index) * tap_floats;
    }
    const auto spread = LAMBDA(const float* from, int half, float* into) {
      const auto tap = LAMBDA(int i, int j) {
        if constexpr (kQuantised) {
          const Pairs bytes = load<Pairs>(from + taps[i][j]);
          return (SignedPairs)(half ? bytes & 0xff00 : bytes << 8);
        } else {
          return load(from + taps[i][j]);
        }
      };
      const auto down = LAMBDA(int j) { return of_weights(tap(0, j), tap(1, j), tap(2, j))[kRow]; };
      auto row = of_weights(down(0), down(1), down(2));
      UNROLL
      for (int j = 0; j < 6; ++j) {
        if constexpr (kQuantised) row[j] = times(row[j], shrink);
        store(into + j * (kDepth + 1) * kNr, row[j]);
      }
    };
    for (Index column = 0; column < columns; column += kPanel, weights += 9 * tap_floats, to += kDepth * kPanel) {
      for (size_t k = 0; k < size_t(depth / kHalves * kPanel); k += kLanes) {
        UNROLL
        for (int half = 0; half < kHalves; ++half) {
          spread(weights + k, half, to + (k / kPanel * kHalves + half) * kPanel + k % kPanel);
        }
      }
    }
  }

  void multiply_points(const float* weights, Index columns, Index count, const Buffers& b) const {
    static constexpr std::array spreads{&Winograd::spread_weights<0>, &Winograd::spread_weights<1>,
                                        &Winograd::spread_weights<2>, &Winograd::spread_weights<3>,
                                        &Winograd::spread_weights<4>, &Winograd::spread_weights<5>};
    for (Index t = 0; t < count; ++t) b.rows[t] = b.inputs + t * width_;
    const Index panels = ceil_div(columns, kPanel), halves = words_ / stored_words_;
    for (Index k = 0; k < words_; k += kDepth) {
      const Index depth = std::min(kDepth, words_ - k);
      for (Index point = 0; point < 36; ++point) {
        if (point % 6 == 0) (this->*spreads[point / 6])(weights + k / halves * kPanel, columns, depth, b.weights);
        const Run run{point * input_stride() + k, 0, depth};
        const Panels right{b.weights + point % 6 * (kDepth + 1) * kNr, kDepth * kPanel};
        // Each point fetches one tap of one panel of the weights that come next.
        const Index next = k + depth < words_ ? (k + depth) / halves : panels * 9 * stored_words_;
        Prefetcher prefetcher{{weights + (point % (9 * panels) * stored_words_ + next) * kPanel, 0}, 1};
        gemm(kQuantised ? Word::kShorts : Word::kFloat, b.rows, count, {&run, &run + 1}, right, columns,
             b.sums + point * sum_stride(), k > 0, true, prefetcher);
      }
    }
  }

  void gather_output(const Stretch& s, Index column, Index columns, const Buffers& b,
                     const FoldedEpilogue& epilogue) const {
    constexpr Index kRowFloats = 4 * kStretch * kNr;
    const Index stride = sum_stride(), width = std::min(4 * s.count, out_[2] - s.left);
    // An input's level is top_level / largest, and a weight's 256 * shrink, which is top_level / 128.
    const float step = kQuantised ? s.largest * (128 / (top_level_ * top_level_)) : 1;
    alignas(64) float factor[kNr];
    for (Index c = 0; c < columns; c += kLanes) {
      store(factor + c, load(epilogue.factor + column + c) * step);
      const float* sums = b.sums + s.first * kNr + c;
      for (float *to = b.outputs + c, *end = to + 4 * s.count * kNr; to < end; to += 4 * kNr, sums += kNr) {
        both_ways<4>(
            LAMBDA(const std::array<Vec, 6>& m) { return of_sums(m); },
            LAMBDA(int i, int j) { return load(sums + (6 * i + j) * stride); },
            LAMBDA(int i, int j, Vec v) { store(to + i * kRowFloats + j * kNr, v); });
      }
    }
    for (Index i = 0, y = s.line.top; i < 4 && y < out_[1]; ++i, ++y) {
      epilogue.write({b.outputs + i * kRowFloats, kNr, width, column, columns, s.line.frame, y * out_[2] + s.left, 1,
                      4 * kStretch, factor, epilogue.term + column});
    }
  }

  Shape in_, out_;
  Pass pass_;
  Index across_, down_;                 // in tiles
  Index stored_words_, words_, width_;  // that hold the input's channels: in the weights, transformed, and padded
  Index most_tiles_;
  float top_level_;  // of either 16-bit operand, such that the sum over a block cannot overflow
};

std::shared_ptr<Convolution> plan_winograd(const ConvShape& s) {
  const Window::Pair ones{1, 1};
  const Window& window = s.window;
  const Index tiles = ceil_div(s.out[1], 4) * ceil_div(s.out[2], 4), channels = std::min(s.in[3], s.out[3]);
  const bool fits = window.kernel == Window::Pair{3, 3} && window.stride == ones && window.dilation == ones;
  if (!fits || s.groups > 1 || s.parts > 1 || 10 * tiles > s.out[1] * s.out[2]) return nullptr;
  if (!s.quantised) return channels >= 32 && s.out[0] * tiles >= 12 ? std::make_shared<Winograd<false>>(s) : nullptr;
  if constexpr (kDot2Speed > 0.25f) {  // otherwise a quarter of the products takes as long as all of them
    // The transforms cost most beside few channels, and that of the weights beside few tiles.
    const bool pays = kDot2Speed > 0.5f ? channels >= 32 && tiles >= 12 : channels >= 64 && tiles >= 25;
    if (pays) return std::make_shared<Winograd<true>>(s);
  }
  return nullptr;
}

}  // namespace edge_tta
