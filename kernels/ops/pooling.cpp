// Max pooling, and its gradient.
#include <cmath>

#include "core/thread_pool.h"
#include "core/window.h"
#include "kernels.h"

namespace edge_tta {

// Runs `body(input, output, hits, count)` for every output pixel; the first two are element offsets of the input's
// frame and of the pixel.
template <class F>
INLINE void for_pixels(ThreadPool& pool, const Window& window, const std::vector<Pass>& passes, const Shape& in,
                       const Shape& out, F body) {
  const Index rows = passes[0].y.count, channels = in[3];
  const Index together = ceil_div(8192, out[2] * channels), bands = ceil_div(rows, together);
  pool.run(in[0] * bands, 4 * window.taps(), [&](Index task, float* scratch) {
    const Index frame = task / bands, first = task % bands * together;
    const Index input = frame * in[1] * in[2] * channels, output = frame * out[1] * out[2];
    for (Index i = first; i < first + together; ++i) {
      for (const Pass& pass : passes) {
        if (i >= pass.y.count) continue;
        for_row(
            pass, i, window, in, out[2], reinterpret_cast<Hit*>(scratch),
            LAMBDA(Index pixel, const Hit* hits, Index count) { body(input, (output + pixel) * channels, hits, count); });
      }
    }
  });
}

// `winners` receives the tap that each output came from.
Kernel max_pool(Threads pool, Tensor x, Tensor out, Tensor winners, Window window) {
  x.check("x", kReal, kRead, {-1, -1, -1, -1});
  const Index channels = x.shape[3];
  out.check("out", kReal, kWrite, {x.shape[0], -1, -1, channels});
  winners.check("winners", kByte, kWrite | kOptional, {out.size()});
  require(window.taps() <= 256, "a pooling window may have at most 256 taps");
  return {[=, passes = window.passes(false, out.shape[1], out.shape[2])] {
    const Reals from = x.reals(), to = out.reals();
    uint8_t* taps = winners.bytes();
    for_pixels(*pool, window, passes, x.shape, out.shape, [=](Index input, Index output, const Hit* hits, Index count) {
      Index done = 0;
      with_type(from + input, LAMBDA(Reals values) {  // each maximum waits for the one before, so four are kept going
        for (; !taps && done + 4 * kLanes <= channels; done += 4 * kLanes) {
          Vec best[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
          for (Index h = 0; h < count; ++h) {
            UNROLL
            for (int v = 0; v < 4; ++v)
              best[v] = vmax(values.get(hits[h].pixel * channels + done + v * kLanes), best[v]);
          }
          UNROLL
          for (int v = 0; v < 4; ++v) to.set(output + done + v * kLanes, best[v]);
        }
      });
      for_vectors(channels - done, LAMBDA(Index c, Index n) {
        Vec best = splat(-INFINITY);
        Ints tap{};
        for (Index h = 0; h < count; ++h) {
          const Vec v = from.get(input + hits[h].pixel * channels + done + c, n);
          tap = v > best ? int32_t(hits[h].tap) - Ints{} : tap;
          best = vmax(v, best);
        }
        to.set(output + done + c, best, n);
        if (taps) store(taps + output + c, narrow(tap), n);
      });
    });
  }};
}

Kernel max_pool_backward(Threads pool, Tensor gradient, Tensor winners, Tensor out, Window window) {
  gradient.check("gradient", kReal, kRead, {-1, -1, -1, -1});
  const Index channels = gradient.shape[3];
  out.check("out", kReal, kWrite, {gradient.shape[0], -1, -1, channels});
  winners.check("winners", kByte, kRead, {gradient.size()});
  return {[=, passes = window.passes(true, out.shape[1], out.shape[2])] {
    const Reals from = gradient.reals(), to = out.reals();
    const uint8_t* taps = winners.bytes();
    for_pixels(*pool, window, passes, gradient.shape, out.shape,
               [=](Index input, Index output, const Hit* hits, Index count) {
                 for_vectors(channels, LAMBDA(Index c, Index n) {
                   Vec sum{};
                   for (Index h = 0; h < count; ++h) {
                     const Index at = input + hits[h].pixel * channels + c;
                     sum += widen(load<Bytes>(taps + at, n)) == int32_t(hits[h].tap) ? from.get(at, n) : Vec{};
                   }
                   to.set(output + c, sum, n);
                 });
               });
  }};
}

}  // namespace edge_tta
