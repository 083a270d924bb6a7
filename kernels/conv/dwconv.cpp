// Depthwise convolution, forwards and transposed. Weights are [taps, channels] in both directions.
//
// Several neighbouring outputs are summed at once, so that each input and each weight is loaded once for all of them.
#include "conv/epilogue.h"
#include "core/window.h"
#include "kernels.h"

namespace edge_tta {

class Depthwise {
 public:
  Depthwise(const Shape& in, const Shape& out, const Window& window, bool transposed)
      : in_(in),
        out_(out),
        width_(round_up(in[3], kLanes)),
        most_rows_(std::clamp<Index>(2048 / width_ / kPixels, 1, 8) * kPixels) {
    for (const Pass& pass : window.passes(transposed, out[1], out[2])) {
      phases_.push_back({pass, strokes_of(pass, window)});
      most_strokes_ = std::max<Index>(most_strokes_, phases_.back().strokes.size());
    }
  }

  void run(ThreadPool& pool, Reals x, const float* weights, const FoldedEpilogue& epilogue) const {
    const Index rows = phases_[0].pass.y.count;
    const Index together = ceil_div(8192, out_[2] * out_[3]), bands = ceil_div(rows, together);
    BumpAllocator counter;
    allocate(counter);
    pool.run(in_[0] * bands, counter.used, [&](Index task, float* scratch) {
      BumpAllocator allocator{scratch};
      const Buffers b = allocate(allocator);
      std::fill_n(b.zeros, width_, 0.f);
      for (Index i = task % bands * together; i < (task % bands + 1) * together; ++i) {
        for (const Phase& phase : phases_) {
          if (i < phase.pass.y.count) row(phase, task / bands, i, x, weights, epilogue, b);
        }
      }
    });
  }

 private:
  static constexpr Index kPixels = 7, kCachedElements = 1 << 18, kLongest = 3,
                         kMostInputs = 2 * (kPixels - 1) + kLongest;

  // Taps that lie side by side, and so share their inputs. Output `p` and tap `t` read input `p * step + t`.
  struct Stroke {
    Index y, x, length, step, spacing;  // where its first input lies; `spacing` is in pixels, between its inputs
    Index weights[kLongest];            // offsets

    Index inputs() const { return (kPixels - 1) * step + length; }
  };
  struct Phase {
    Pass pass;
    std::vector<Stroke> strokes;
  };
  struct Reading {
    const Stroke* stroke;
    void* inputs[kMostInputs];
  };
  struct Buffers {
    float *zeros, *sums;
    Reading* readings;
  };

  Buffers allocate(BumpAllocator& allocator) const {
    return {allocator.take(width_), allocator.take(most_rows_ * width_), allocator.take<Reading>(most_strokes_)};
  }

  std::vector<Stroke> strokes_of(const Pass& pass, const Window& window) const {
    std::vector<Stroke> strokes;
    const auto& taps = pass.x.taps;
    const Index count = taps.size(), step = pass.x.in_step;
    for (const auto& dy : pass.y.taps) {
      for (Index first = 0, length; first < count; first += length) {
        length = step <= 2 && pass.x.span() == count ? std::min(kLongest, count - first) : 1;
        Stroke stroke{dy.offset, taps[first].offset, length, length > 1 ? step : 1, length > 1 ? 1 : step};
        for (Index t = 0; t < length; ++t)
          stroke.weights[t] = (dy.index * window.kernel[1] + taps[first + t].index) * in_[3];
        strokes.push_back(stroke);
      }
    }
    return strokes;
  }

  template <int kLength, int kStep, bool kBf16>
  static INLINE void add(const Reading& reading, const float* weights, Index at, Index n, Vec (&sums)[kPixels]) {
    Vec w[kLength];
    UNROLL
    for (int t = 0; t < kLength; ++t) w[t] = load(weights + reading.stroke->weights[t], n);
    UNROLL
    for (int i = 0; i < (kPixels - 1) * kStep + kLength; ++i) {
      const Vec v = Reals{reading.inputs[i], kBf16}.get(at, n);
      UNROLL
      for (int t = 0; t < kLength; ++t) {
        if (i >= t && (i - t) % kStep == 0 && (i - t) / kStep < kPixels) sums[(i - t) / kStep] += v * w[t];
      }
    }
  }

  // Up to kPixels outputs in a row.
  struct Stretch {
    const Reading *readings, *end;
    Index moved;  // how many elements past the listed inputs they read
    Reals soon;   // where the input is larger than the caches, this many lines of the next row are fetched
    Index lines;
  };

  template <bool kBf16>
  __attribute__((noinline)) void sum(const Stretch s, const float* weights, float* to) const {
    const Index width = width_;
    for_vectors(in_[3], LAMBDA(Index c, Index n) {
      Vec sums[kPixels] = {};
      for (Index line = 0; line < s.lines; ++line) s.soon.fetch(c * s.lines + line * kLanes);
      for (const Reading* r = s.readings; r < s.end; ++r) {
        switch (r->stroke->length * 10 + r->stroke->step) {
          case 31:
            add<3, 1, kBf16>(*r, weights + c, s.moved + c, n, sums);
            break;
          case 32:
            add<3, 2, kBf16>(*r, weights + c, s.moved + c, n, sums);
            break;
          case 21:
            add<2, 1, kBf16>(*r, weights + c, s.moved + c, n, sums);
            break;
          case 22:
            add<2, 2, kBf16>(*r, weights + c, s.moved + c, n, sums);
            break;
          default:
            add<1, 1, kBf16>(*r, weights + c, s.moved + c, n, sums);
        }
      }
      UNROLL
      for (int p = 0; p < kPixels; ++p) store(to + p * width + c, sums[p]);
    });
  }

  void row(const Phase& phase, Index frame, Index i, Reals x, const float* weights, const FoldedEpilogue& epilogue,
           const Buffers& b) const {
    const Axis &down = phase.pass.y, &across = phase.pass.x;
    const Index channels = in_[3], first = (down.first + i * down.out_step) * out_[2] + across.first;
    Index written = 0;
    Index count = 0, listed = -1;  // the second: where the readings were listed, if none of them is padding
    for (Index j = 0; j < across.count; j += kPixels) {
      const Index left = j * across.in_step;
      const bool inside = !across.taps.empty() && left + across.taps.front().offset >= 0 &&
                          left + (kPixels - 1) * across.in_step + across.taps.back().offset < in_[2];
      if (!inside || listed < 0) {
        count = 0, listed = inside ? left : -1;
        for (const Stroke& stroke : phase.strokes) {
          const Index y = i * down.in_step + stroke.y;
          if (y < 0 || y >= in_[1]) continue;
          const Reals line = x + (frame * in_[1] + y) * in_[2] * channels;
          Reading& reading = b.readings[count++];
          reading.stroke = &stroke;
          for (Index k = 0, at = left + stroke.x; k < stroke.inputs(); ++k, at += stroke.spacing) {
            reading.inputs[k] = at >= 0 && at < in_[2] ? (line + at * channels).data : b.zeros;
          }
        }
      }
      const Index below = frame * in_[1] + i * down.in_step + (down.taps.empty() ? 0 : down.taps.back().offset) + 1;
      const Stretch stretch{
          b.readings, b.readings + count, inside ? (left - listed) * channels : 0,
          x + (below * in_[2] + left * down.in_step) * channels,
          in_[0] * in_[1] * in_[2] * channels > kCachedElements ? kPixels * across.in_step * down.in_step : 0};
      float* to = b.sums + (j - written) * width_;
      x.bf16 ? sum<true>(stretch, weights, to) : sum<false>(stretch, weights, to);
      const Index rows = std::min(j + kPixels, across.count) - written, step = across.out_step;
      if (rows < most_rows_ && j + kPixels < across.count) continue;
      epilogue.write({b.sums, width_, rows, 0, channels, frame, first + written * step, step, rows * step,
                      epilogue.factor, epilogue.term});
      written += rows;
    }
  }

  Shape in_, out_;
  Index width_, most_rows_, most_strokes_ = 0;
  std::vector<Phase> phases_;
};

Kernel depthwise(Threads pool, Tensor x, Tensor weights, Tensor out, Window window, bool transposed,
                 Epilogue epilogue) {
  x.check("x", kReal, kRead, {-1, -1, -1, -1});
  out.check_pixels("out", kWrite, {x.shape[0], -1, -1, x.shape[3]});
  weights.check("weights", kFloat, kRead, {window.taps(), x.shape[3]});
  epilogue.check(out);
  return {[=, c = Depthwise(x.shape, out.shape, window, transposed)] {
    c.run(*pool, x.reals(), weights.floats(), epilogue.fold(*pool, out, nullptr));
  }};
}

}  // namespace edge_tta
