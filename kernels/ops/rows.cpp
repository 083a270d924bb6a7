// Layer norm and softmax, which work along the last axis of [frames, rows, channels].
#include "kernels.h"
#include "ops/norm.h"

namespace edge_tta {

template <class F>
INLINE float sum_row(Index count, F term) {
  Vec sum{};
  for_vectors(count, LAMBDA(Index i, Index n) { sum += first_lanes(term(i, n), n); });
  return sum_lanes(sum);
}

// `inverses` receives 1 / deviation for each row.
Kernel layer_norm(Threads pool, Tensor x, Tensor scale, Tensor shift, Tensor out, float eps, Tensor saved,
                  Tensor inverses, Storage storage) {
  x.check("x", kReal, kRead, {-1, -1, -1});
  out.check("out", kReal, kWrite, x.shape);
  const Chunks chunks(x);
  const Index channels = chunks.channels;
  for (const Tensor* t : {&scale, &shift}) t->check("scale or shift", kFloat, kRead, {channels});
  inverses.check("inverses", kFloat, kWrite | kOptional, {chunks.frames * chunks.rows});
  return {[=, kept = Store(chunks, storage, saved, kWrite | kOptional)] {
    const auto normalise = [&](const Chunk& chunk, float* u) {
      for (Index r = chunk.row; r < chunk.row + chunk.rows; ++r, u += channels) {
        const Reals from = x.reals() + r * channels;
        const float mean = sum_row(channels, LAMBDA(Index i, Index n) { return from.get(i, n); }) / channels;
        const float squares = sum_row(channels, LAMBDA(Index i, Index n) {
          from.fetch(i + kFetchAhead);
          const Vec d = from.get(i, n) - mean;
          return d * d;
        });
        const float inverse = 1 / std::sqrt(squares / channels + eps);
        for_vectors(channels, LAMBDA(Index i, Index n) { store(u + i, (from.get(i, n) - mean) * inverse); });
        if (inverses) inverses.floats()[r] = inverse;
      }
    };
    kept.prepare(*pool, normalise);
    chunks.each(*pool, 2, [&](const Chunk& chunk, float* u) {
      normalise(chunk, u);
      const Reals to = out.reals() + chunk.offset;
      const float *gamma = scale.floats(), *beta = shift.floats();
      for_channels(chunk.rows, channels,
          LAMBDA(Index i, Index c, Index n) {
        to.fetch(i + kFetchAhead), to.set(i, load(u + i) * load(gamma + c, n) + load(beta + c, n), n);
      });
      if (kept) kept.write(chunk, u, u + chunks.buffer_floats());
    });
  }};
}

// Adds to the gradients of the scale and shift; `out` receives the input's gradient plus `addend`.
Kernel layer_norm_backward(Threads pool, Tensor gradient, Tensor addend, Tensor scale, Tensor out,
                           Tensor scale_gradient, Tensor shift_gradient, Tensor saved, Tensor inverses,
                           Storage storage) {
  gradient.check("gradient", kReal, kRead, {-1, -1, -1});
  addend.check("addend", kReal, kOptional, gradient.shape);
  out.check("out", kReal, kWrite | kOptional, gradient.shape);
  const Chunks chunks(gradient);
  const Index channels = chunks.channels;
  scale.check("scale", kFloat, kRead, {channels});
  for (const Tensor* t : {&scale_gradient, &shift_gradient})
    t->check("a gradient", kFloat, kWrite | kOptional, {channels});
  inverses.check("inverses", kFloat, kRead, {chunks.frames * chunks.rows});
  return {[=, kept = Store(chunks, storage, saved, kRead), sums = ChannelSums(chunks)] {
    float* partial = pool->shared(sums.floats());
    sums.run(*pool, partial, 2, [&](const Chunk& chunk, float* first, float* second, float* u) {
      float* scaled = u + chunks.buffer_floats();
      kept.read(chunk, u, scaled);
      const float* gamma = scale.floats();
      for (Index r = chunk.row; r < chunk.row + chunk.rows; ++r, u += channels) {
        const Reals from = gradient.reals() + r * channels, to = out.reals() + r * channels,
                    more = addend.reals() + r * channels;
        Vec sum{}, product{};
        for_vectors(channels, LAMBDA(Index c, Index n) {
          from.fetch(c + kFetchAhead);
          const Vec g = from.get(c, n), v = load(u + c, n), h = g * load(gamma + c, n);
          store(first + c, load(first + c) + g), store(second + c, load(second + c) + g * v), store(scaled + c, h);
          sum += h, product += h * v;
        });
        const float mean = sum_lanes(sum) / channels, slope = sum_lanes(product) / channels,
                    inverse = inverses.floats()[r];
        for_vectors(to ? channels : 0, LAMBDA(Index c, Index n) {
          const Vec dx = (load(scaled + c) - mean - slope * load(u + c)) * inverse;
          to.fetch(c + kFetchAhead), to.set(c, more ? dx + more.get(c, n) : dx, n);
        });
      }
    });
    for (int which : {0, 1}) {
      const Tensor& target = which ? scale_gradient : shift_gradient;
      if (!target) continue;
      const std::vector<double> total = sums.total(partial, which, 0, chunks.frames);
      for (Index c = 0; c < channels; ++c) target.floats()[c] += total[c];
    }
  }};
}

Kernel softmax(Threads pool, Tensor x, Tensor out) {
  x.check("x", kReal, kRead, {-1, -1, -1});
  out.check("out", kReal, kWrite, x.shape);
  return {[=, chunks = Chunks(x)] {
    chunks.each(*pool, 2, [&](const Chunk& chunk, float* powers) {
      const Index channels = chunks.channels;
      // Each stage goes through all the rows, so that no row's work waits for its own reduction.
      float* by_row = powers + chunks.buffer_floats();
      with_type(x.reals() + chunk.offset, LAMBDA(Reals from) {
        for (Index r = 0; r < chunk.rows; ++r) {
          Vec largest = splat(-INFINITY);
          for_vectors(channels, LAMBDA(Index i, Index n) {
            const Vec v = from.get(r * channels + i, n);
            store(powers + r * channels + i, v), largest = vmax(first_lanes(v, n, largest), largest);
          });
          by_row[r] = max_lanes(largest);
        }
      });
      with_type(out.reals() + chunk.offset, LAMBDA(Reals to) {
        const Reals next = x.reals() + (chunk.offset + kFetchAhead);
        for (Index r = 0; r < chunk.rows; ++r) {
          const Index first = r * channels;
          const float top = by_row[r];
          by_row[r] = 1 / sum_row(channels, LAMBDA(Index i, Index n) {
                        next.fetch(first + i), to.fetch(first + i + kFetchAhead);
                        const Vec v = load(powers + first + i) - top,
                                  power = to.bf16 ? coarse_exp2(v * 1.44269504f) : vexp(v);
                        store(powers + first + i, power, n);
                        return power;
                      });
        }
        for (Index r = 0; r < chunk.rows; ++r) {
          const float inverse = by_row[r];
          for_vectors(channels, LAMBDA(Index i, Index n) {
            to.set(r * channels + i, load(powers + r * channels + i) * inverse, n);
          });
        }
      });
    });
  }};
}

// `y` is the softmax's output.
Kernel softmax_backward(Threads pool, Tensor gradient, Tensor y, Tensor out) {
  gradient.check("gradient", kReal, kRead, {-1, -1, -1});
  y.check("y", kReal, kRead, gradient.shape);
  out.check("out", kReal, kWrite, gradient.shape);
  return {[=, chunks = Chunks(y)] {
    chunks.each(*pool, 0, [&](const Chunk& chunk, float*) {
      for (Index at = chunk.offset; at < chunk.offset + chunk.size; at += chunks.channels) {
        const Reals g = gradient.reals() + at, p = y.reals() + at, to = out.reals() + at;
        const float mean = sum_row(chunks.channels, LAMBDA(Index i, Index n) { return g.get(i, n) * p.get(i, n); });
        for_vectors(chunks.channels, LAMBDA(Index i, Index n) { to.set(i, p.get(i, n) * (g.get(i, n) - mean), n); });
      }
    });
  }};
}

}  // namespace edge_tta
