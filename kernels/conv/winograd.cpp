// A 3x3 convolution in float32 with a quarter of the multiplications: Winograd's F(4x4, 3x3).
//
// Each 4x4 tile of the output comes from 36 matrix products. The weights are transformed as they are needed, a block
// at a time, so they stay where they are mapped and no larger copy of them exists.
#include "conv/convolution.h"
#include "conv/gemm.h"

namespace edge_tta {

class Winograd : public Convolution {
 public:
  static bool suits(const Shape& in, const Shape& out, const Window& window, Index groups) {
    const Window::Pair ones{1, 1};
    const Index per_frame = ceil_div(out[1], 4) * ceil_div(out[2], 4);
    const bool fits = window.kernel == Window::Pair{3, 3} && window.stride == ones && window.dilation == ones;
    return fits && groups == 1 && std::min(in[3], out[3]) >= 32 && out[0] * per_frame >= 12 &&
           10 * per_frame <= out[1] * out[2];
  }

  Winograd(const Shape& in, const Shape& out, const Window& window, bool transposed)
      : in_(in),
        out_(out),
        pass_(window.passes(transposed, out[1], out[2])[0]),
        across_(ceil_div(out[2], 4)),
        per_frame_(across_ * ceil_div(out[1], 4)),
        width_(round_up(in[3], 16)),
        most_tiles_(std::min(out[0] * per_frame_, std::clamp<Index>(kTileFloats / width_, 16, 54))) {}

  Index scratch_floats() const override {
    BumpAllocator counter;
    allocate(counter);
    return counter.used;
  }

  void run(ThreadPool& pool, const Operands& o) const override {
    const Index tiles = out_[0] * per_frame_, strips = ceil_div(out_[3], kNr);
    Index tasks = ceil_div(tiles, most_tiles_), splits = 1;
    // Cutting the tiles repeats the transform of the weights, and cutting the columns that of the input.
    if (tiles >= 24 * pool.threads()) {
      tasks = round_up(tasks, pool.threads());
    } else {
      splits = std::min(strips, ceil_div(pool.threads(), tasks));
    }
    pool.run(tasks * splits, scratch_floats(), [&](Index i, float* scratch) {
      BumpAllocator allocator{scratch};
      const Buffers b = allocate(allocator);
      const Index task = i / splits, part = i % splits;
      const Index first = tiles * task / tasks, count = tiles * (task + 1) / tasks - first;
      for (Index t = 0; t < count; ++t) spread_input(o.x[0], first + t, b.inputs + t * width_, b.zeros);
      for (Index strip = strips * part / splits; strip < strips * (part + 1) / splits; ++strip) {
        const Index column = strip * kNr, columns = std::min(kNr, out_[3] - column);
        multiply_points(o.weights + column * 9 * in_[3], columns, count, b);
        for (Index t = 0; t < count; ++t) {
          gather_output(b.sums + t * kNr, first + t, column, columns, o.epilogue);
        }
      }
    });
  }

 private:
  static constexpr Index kTileFloats = 8192;  // in each of the 36 transformed inputs
  static constexpr Index kDepth = 64;         // input channels in a block of transformed weights
  // The polynomials are evaluated at 0, +-a, +-b and infinity. These points round far less than 1 and 2 would.
  static constexpr float kA = 0.70710678f, kB = 1.41421356f, kAA = 0.5f, kBB = 2;
  static constexpr float kScales[6] = {1, -1 / 1.5f, -1 / 1.5f, 1 / 6.f, 1 / 6.f, 1};

  struct Buffers {
    float *inputs, *weights, *sums, *zeros;
    const float** rows;
  };

  // One line more than the data, so that the 36 points do not all fall in one set of the cache.
  Index input_stride() const { return most_tiles_ * width_ + 16; }
  Index sum_stride() const { return most_tiles_ * kNr + 16; }

  Buffers allocate(BumpAllocator& allocator) const {
    return {allocator.take(36 * input_stride()), allocator.take(6 * (kDepth + 1) * kNr),
            allocator.take(36 * sum_stride()), allocator.take(width_), allocator.take<const float*>(most_tiles_)};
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
  static INLINE std::array<Vec, 4> of_sums(const std::array<Vec, 6>& m) {
    const Vec even_a = m[1] + m[2], odd_a = kA * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = kB * (m[3] - m[4]);
    return {m[0] + even_a + even_b, odd_a + odd_b, kAA * even_a + kBB * even_b, kAA * odd_a + kBB * odd_b + m[5]};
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

  void spread_input(const Pixels& x, Index tile, float* to, float* zeros) const {
    const Index top = tile % per_frame_ / across_ * 4 + pass_.y.taps[0].offset;
    const Index left = tile % across_ * 4 + pass_.x.taps[0].offset, stride = input_stride(), ahead = 8 * x.pitch;
    std::fill_n(zeros, width_, 0.f);
    void* pixels[6][6];
    for (Index i = 0, y = top; i < 6; ++i, ++y) {
      for (Index j = 0, at = left; j < 6; ++j, ++at) {
        const bool inside = y >= 0 && y < in_[1] && at >= 0 && at < in_[2];
        pixels[i][j] = inside ? x.at(tile / per_frame_, y * in_[2] + at).data : zeros;
      }
    }
    const auto spread = LAMBDA(bool bf16) {
      for_vectors(in_[3], LAMBDA(Index c, Index n) {
        both_ways<6>(LAMBDA(const std::array<Vec, 6>& d) { return of_input(d); },
                     LAMBDA(int i, int j) {
                       const Reals pixel{pixels[i][j], bf16};
                       if (i >= 2 && j >= 2) pixel.fetch(c + ahead);  // the part that earlier tiles have not read
                       return pixel.get(c, n);
                     },
                     LAMBDA(int i, int j, Vec v) { store(to + (6 * i + j) * stride + c, v * (kScales[i] * kScales[j])); });
      });
    };
    x.values.bf16 ? spread(true) : spread(false);
  }

  // Row `kRow` of the 6x6 transformed weights, as six blocks of panels.
  template <int kRow>
  void spread_weights(const float* weights, Index columns, Index depth, float* to) const {
    Index taps[3][3];
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) taps[i][j] = (pass_.y.taps[i].index * 3 + pass_.x.taps[j].index) * in_[3] * kPanel;
    }
    for (Index column = 0; column < columns; column += kPanel) {
      const float* panel = weights + column * 9 * in_[3];
      for (Index k = 0; k < depth * kPanel; k += kLanes) {
        const auto down = LAMBDA(int j) {
          return of_weights(load(panel + taps[0][j] + k), load(panel + taps[1][j] + k),
                            load(panel + taps[2][j] + k))[kRow];
        };
        const auto row = of_weights(down(0), down(1), down(2));
        UNROLL
        for (int j = 0; j < 6; ++j) store(to + j * (kDepth + 1) * kNr + column * kDepth + k, row[j]);
      }
    }
  }

  void multiply_points(const float* weights, Index columns, Index count, const Buffers& b) const {
    static constexpr std::array spreads{&Winograd::spread_weights<0>, &Winograd::spread_weights<1>,
                                        &Winograd::spread_weights<2>, &Winograd::spread_weights<3>,
                                        &Winograd::spread_weights<4>, &Winograd::spread_weights<5>};
    for (Index t = 0; t < count; ++t) b.rows[t] = b.inputs + t * width_;
    const Index panels = ceil_div(columns, kPanel);
    for (Index k = 0; k < in_[3]; k += kDepth) {
      const Index depth = std::min(kDepth, in_[3] - k);
      for (Index point = 0; point < 36; ++point) {
        if (point % 6 == 0) (this->*spreads[point / 6])(weights + k * kPanel, columns, depth, b.weights);
        const Run run{point * input_stride() + k, 0, depth};
        const Panels right{b.weights + point % 6 * (kDepth + 1) * kNr, kDepth * kPanel};
        // Each point fetches one tap of one panel of the weights that come next.
        const Index next = k + depth < in_[3] ? k + depth : panels * 9 * in_[3];
        Prefetcher prefetcher{{weights + (point % (9 * panels) * in_[3] + next) * kPanel, 0}, 1};
        gemm(false, b.rows, count, {&run, &run + 1}, right, columns, b.sums + point * sum_stride(), k > 0, true,
             prefetcher);
      }
    }
  }

  void gather_output(const float* sums, Index tile, Index column, Index columns, const FoldedEpilogue& epilogue) const {
    const Index top = tile % per_frame_ / across_ * 4, left = tile % across_ * 4, stride = sum_stride();
    const Index height = std::min<Index>(4, out_[1] - top), width = std::min<Index>(4, out_[2] - left);
    alignas(64) float outputs[16 * kNr];
    for (Index c = 0; c < columns; c += kLanes) {
      both_ways<4>(
          LAMBDA(const std::array<Vec, 6>& m) { return of_sums(m); },
          LAMBDA(int i, int j) { return load(sums + (6 * i + j) * stride + c); },
          LAMBDA(int i, int j, Vec v) { store(outputs + (4 * i + j) * kNr + c, v); });
    }
    for (Index i = 0; i < height; ++i) {
      epilogue.write({outputs + 4 * i * kNr, kNr, width, column, columns, tile / per_frame_, (top + i) * out_[2] + left,
                      1, 8, epilogue.factor + column, epilogue.term + column});
    }
  }

  Shape in_, out_;
  Pass pass_;
  Index across_, per_frame_, width_, most_tiles_;  // the first two count tiles; the third is the padded channels
};

std::shared_ptr<Convolution> plan_winograd(const ConvShape& s) {
  if (s.quantised || s.parts > 1 || !Winograd::suits(s.in, s.out, s.window, s.groups)) return nullptr;
  return std::make_shared<Winograd>(s.in, s.out, s.window, s.transposed);
}

}  // namespace edge_tta
