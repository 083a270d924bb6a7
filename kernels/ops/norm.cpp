// Batch and group norm on [frames, pixels, channels], fused with the residual, the activation and the saving.
#include "ops/norm.h"

#include "kernels.h"

namespace edge_tta {

// For each channel of a chunk, adds `a` to `first` and `a * b` to `second`, where `terms(row, c, n)` gives the pair.
template <class F>
INLINE void add_columns(Index rows, Index channels, float* first, float* second, F terms) {
  for_vectors(channels, LAMBDA(Index c, Index n) {
    Vec sums[2] = {}, products[2] = {};  // two of each, so that additions do not wait for one another
    const auto add = LAMBDA(Index r, int which) {
      const auto [a, b] = terms(r, c, n);
      sums[which] += a, products[which] += a * b;
    };
    for (Index r = 0; r + 1 < rows; r += 2) add(r, 0), add(r + 1, 1);
    if (rows % 2) add(rows - 1, 0);
    store(first + c, load(first + c) + (sums[0] + sums[1])),
        store(second + c, load(second + c) + (products[0] + products[1]));
  });
}

static void average_groups(std::vector<double>& values, Index groups) {
  const Index width = groups ? values.size() / groups : 0;
  for (Index g = 0; g < groups; ++g) {
    double sum = 0;
    for (Index c = 0; c < width; ++c) sum += values[g * width + c];
    std::fill_n(values.begin() + g * width, width, sum / width);
  }
}

// Without `share`, a batch norm takes its prior statistics as they are and measures nothing.
Kernel norm(Threads pool, Tensor x, Tensor residual, Tensor out, Tensor mean, Tensor var, Norm layer) {
  x.check("x", kReal, kRead, {-1, -1, -1});
  residual.check("residual", kReal, kOptional, x.shape);
  out.check("out", kReal, kWrite, x.shape);
  const Chunks chunks(x);
  const Index channels = chunks.channels, sets = layer.sets(chunks), width = round_up(channels, 16);
  const bool measures = layer.groups || layer.share;
  layer.check(chunks, kWrite | kOptional);
  for (const Tensor* t : {&mean, &var}) t->check("mean or var", kFloat, layer.groups ? kOptional : kRead, {channels});
  require(!(layer.saved && residual && layer.activation.is_smooth()), "a smooth activation cannot follow a residual");
  const Store saved(chunks, layer.storage, layer.saved, kWrite | kOptional);
  const Mask mask(chunks, layer.activation, layer.mask, kWrite | kOptional);
  return {[=, sums = ChannelSums(chunks)] {
    float* tables = pool->shared(3 * sets * width + sums.floats());  // for each set: mean, then 1 / deviation
    float *pivots = tables + 2 * sets * width, *partial = pivots + sets * width;
    const Reals input = x.reals();
    const Index frames = chunks.frames / sets;
    const float share = layer.batch_share(chunks);
    // Sums are taken around one of the values, so that a large mean does not swamp a small variance.
    for (Index s = 0; measures && s < sets; ++s) {
      gather(pivots + s * width, 0, input + (s * chunks.rows + chunks.rows / 2) * channels, 1, channels, 0, 1);
    }
    const auto measure = [&](const Chunk& chunk, float* first, float* second, float*) {
      const float* pivot = pivots + chunk.frame / frames * width;
      with_type(input + chunk.offset, [=, rows = chunk.rows](Reals from) __attribute__((always_inline)) {
        add_columns(rows, channels, first, second, LAMBDA(Index r, Index c, Index n) {
          from.fetch(kFetchAhead + c * rows + r * kLanes);
          const Vec d = from.get(r * channels + c, n) - load(pivot + c);
          return std::pair{d, d};
        });
      });
    };
    const auto settle = [&](bool measured) {
      for (Index s = 0; s < sets; ++s) {
        float *centre = tables + 2 * s * width, *inverse = centre + width;
        std::vector<double> mu, power;
        if (measured) {
          mu = sums.total(partial, 0, s * frames, frames), power = sums.total(partial, 1, s * frames, frames);
          const double weight = 1.0 / (frames * chunks.rows);
          for (Index c = 0; c < channels; ++c) {
            const double offset = mu[c] * weight;
            mu[c] = pivots[s * width + c] + offset, power[c] = power[c] * weight - offset * offset + mu[c] * mu[c];
          }
          average_groups(mu, layer.groups), average_groups(power, layer.groups);
        }
        for (Index c = 0; c < channels; ++c) {
          const float batch_mean = measured ? mu[c] : 0,
                      batch_var = measured ? std::max(power[c] - mu[c] * mu[c], 0.0) : 0;
          centre[c] = share == 1 ? batch_mean : (1 - share) * mean.floats()[c] + share * batch_mean;
          const float variance = share == 1 ? batch_var : (1 - share) * var.floats()[c] + share * batch_var;
          inverse[c] = 1 / std::sqrt(variance + layer.eps);
          if (!layer.moments) continue;
          float* row = layer.moments.floats() + 4 * s * channels + c;
          row[0] = batch_mean, row[channels] = batch_var, row[2 * channels] = centre[c], row[3 * channels] = variance;
        }
      }
    };
    const auto normalise = [&](const Chunk& chunk, float* u, float* y) {
      const float *centre = tables + 2 * (chunk.frame / frames) * width, *inverse = centre + width;
      const float *scale = layer.scale.floats(), *shift = layer.shift.floats();
      with_type(input + chunk.offset, [=, rows = chunk.rows](Reals from) __attribute__((always_inline)) {
        for_vectors(channels, LAMBDA(Index c, Index n) {
          const Vec mean = load(centre + c), gain = load(inverse + c), a = load(scale + c, n), b = load(shift + c, n);
          for (Index r = 0, i = c; r < rows; ++r, i += channels) {
            from.fetch(kFetchAhead + c * rows + r * kLanes);
            const Vec v = (from.get(i, n) - mean) * gain;
            store(u + i, v, n);
            if (y) store(y + i, v * a + b, n);
          }
        });
      });
    };
    const auto apply = [&](const Chunk& chunk, float* u) {
      float* y = u + chunks.buffer_floats();
      normalise(chunk, u, y);
      activate_run(layer.activation, {y}, residual.reals() + chunk.offset, out.reals() + chunk.offset, chunk.size,
                   mask.of(chunk), nullptr);
      if (saved) saved.write(chunk, u, y);
    };
    if (share != 0) sums.run(*pool, partial, 0, measure);
    settle(share != 0);
    saved.prepare(*pool, [&](const Chunk& chunk, float* u) { normalise(chunk, u, nullptr); });
    if (share != 0 || !measures) return chunks.each(*pool, 2, apply);
    // Where the batch has no share in the statistics, one pass both measures and normalises it.
    sums.run(*pool, partial, 2, [&](const Chunk& chunk, float* first, float* second, float* u) {
      measure(chunk, first, second, u), apply(chunk, u);
    });
    settle(true);
  }};
}

// Adds to the gradients of the scale and shift. `out` receives the input's gradient plus `addend`, and `branch` the
// residual's. Either of them may lie over `gradient`.
Kernel norm_backward(Threads pool, Tensor gradient, Tensor addend, Tensor out, Tensor branch, Tensor scale_gradient,
                     Tensor shift_gradient, Norm layer) {
  gradient.check("gradient", kReal, kRead, {-1, -1, -1});
  addend.check("addend", kReal, kOptional, gradient.shape);
  for (const Tensor* t : {&out, &branch}) t->check("out or branch", kReal, kWrite | kOptional, gradient.shape);
  const Chunks chunks(gradient);
  const Index channels = chunks.channels, sets = layer.sets(chunks), width = round_up(channels, 16);
  layer.check(chunks, kRead);
  for (const Tensor* t : {&scale_gradient, &shift_gradient})
    t->check("a gradient", kFloat, kWrite | kOptional, {channels});
  const Store saved(chunks, layer.storage, layer.saved, kRead);
  const Mask mask(chunks, layer.activation, layer.mask, kRead);
  return {[=, sums = ChannelSums(chunks), smooth = layer.activation.is_smooth()] {
    const float *scale = layer.scale.floats(), *shift = layer.shift.floats();
    // Leaves the normalised input in `u`, and the gradient before the activation in `g`.
    const auto restore = [&](const Chunk& chunk, float* u, float* g) {
      const Reals from = gradient.reals() + chunk.offset;
      saved.read(chunk, u, g);
      if (!smooth) return mask_run(layer.activation, from, {g}, chunk.size, mask.of(chunk));
      layer.activation.for_precision(from).visit(
          LAMBDA(auto function) {
        if constexpr (function.kSmooth) {
          with_type(from, [=, rows = chunk.rows](Reals upstream) __attribute__((always_inline)) {
            for_vectors(channels, LAMBDA(Index c, Index n) {
              const Vec a = load(scale + c, n), b = load(shift + c, n);
              for (Index r = 0, i = c; r < rows; ++r, i += channels) {
                Vec slope;
                upstream.fetch(kFetchAhead + c * rows + r * kLanes);
                function(load(u + i) * a + b, slope);
                store(g + i, upstream.get(i, n) * slope, n);
              }
            });
          });
        }
      });
    };
    float* tables = pool->shared(3 * sets * width + sums.floats());  // for each set: dx = a * g + b * u + c
    float* partial = tables + 3 * sets * width;
    const Index frames = chunks.frames / sets;
    const double weight = layer.batch_share(chunks) / double(frames * chunks.rows);
    const auto inverse_of = [&](Index s, Index c) {
      return 1 / std::sqrt(layer.moments.floats()[(4 * s + 3) * channels + c] + layer.eps);
    };
    std::fill_n(tables, 3 * sets * width, 0.f);
    for (Index s = 0; s < sets; ++s) {
      for (Index c = 0; c < channels; ++c) tables[3 * s * width + c] = scale[c] * inverse_of(s, c);
    }
    const auto write = [&](const Chunk& chunk, const float* u, const float* g) {
      const Reals to = out.reals() + chunk.offset, side = branch.reals() + chunk.offset,
                  more = addend.reals() + chunk.offset;
      const float *a = tables + 3 * (chunk.frame / frames) * width, *b = a + width, *term = b + width;
      const auto dx = [=](Index i, Index c) __attribute__((always_inline)) {
        return load(a + c) * load(g + i) + (load(b + c) * load(u + i) + load(term + c));
      };
      if (to.bf16 && !more && !side) {
        for (Index i = 0, end = chunk.size, length = channels; i < end; i += length) {
          Reals{static_cast<uint16_t*>(to.data) + i, true}.fill(length, kFetchAhead, LAMBDA(Index c, Index) { return dx(i + c, c); });
        }
        return;
      }
      for_channels(chunk.rows, channels, LAMBDA(Index i, Index c, Index n) {
        to.fetch(i + kFetchAhead);
        const Vec v = more ? dx(i, c) + more.get(i, n) : dx(i, c);
        if (side) side.set(i, load(g + i), n);
        if (to) to.set(i, v, n);
      });
    };
    // Where the batch has no share in the statistics, the input's gradient does not depend on the sums.
    const bool writes = out || branch, one_pass = weight == 0;
    sums.run(*pool, partial, 2, [&](const Chunk& chunk, float* first, float* second, float* u) {
      float* g = u + chunks.buffer_floats();
      restore(chunk, u, g);
      add_columns(chunk.rows, channels, first, second, LAMBDA(Index r, Index c, Index n) {
        return std::pair{load(g + r * channels + c, n), load(u + r * channels + c, n)};
      });
      if (writes && one_pass) write(chunk, u, g);
    });
    for (Index s = 0; s < sets; ++s) {
      std::vector<double> sum = sums.total(partial, 0, s * frames, frames),
                          product = sums.total(partial, 1, s * frames, frames);
      for (Index c = 0; c < channels; ++c) {
        if (shift_gradient) shift_gradient.floats()[c] += sum[c];
        if (scale_gradient) scale_gradient.floats()[c] += product[c];
        sum[c] *= weight * scale[c], product[c] *= weight * scale[c];
      }
      average_groups(sum, layer.groups), average_groups(product, layer.groups);
      const float* moments = layer.moments.floats() + 4 * s * channels;
      float* table = tables + 3 * s * width;
      for (Index c = 0; c < channels; ++c) {
        const float inverse = inverse_of(s, c);
        const float gap =
            (moments[2 * channels + c] - moments[c]) * inverse;  // the batch's variance is about its own mean
        table[width + c] = -inverse * product[c];
        table[2 * width + c] = -inverse * (sum[c] + product[c] * gap);
      }
    }
    if (!writes || one_pass) return;
    chunks.each(*pool, 2, [&](const Chunk& chunk, float* u) {
      float* g = u + chunks.buffer_floats();
      restore(chunk, u, g), write(chunk, u, g);
    });
  }};
}

}  // namespace edge_tta
