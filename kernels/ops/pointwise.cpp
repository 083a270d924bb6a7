// Element-wise kernels: activations, normalising pixels, and packing values for the backward pass.
#include "ops/pointwise.h"

#include "kernels.h"

namespace edge_tta {

// Slopes are saved around this value, since the store's codes are symmetric.
constexpr float kMidSlope = 0.5f;

void activate_run(const Activation& activation, Reals x, Reals residual, Reals out, Index count, uint32_t* mask,
                  float* slopes) {
  activation.for_precision(out).visit(
      LAMBDA(auto function) {
    const auto input = LAMBDA(Index i, Index n) {
      x.fetch(i + kFetchAhead), out.fetch(i + kFetchAhead);
      if (!residual) return x.get(i, n);
      residual.fetch(i + kFetchAhead);
      return x.get(i, n) + residual.get(i, n);
    };
    if (function.kTwoSlopes && mask) {
      write_mask(mask, count, LAMBDA(Index i, Index n) {
        const Vec v = input(i, n);
        out.set(i, function(v), n);
        return function.steep_bits(v);
      });
    } else if (function.kSmooth && slopes) {
      for_vectors(count, LAMBDA(Index i, Index n) {
        Vec slope;
        out.set(i, function(input(i, n), slope), n);
        store(slopes + i, slope - kMidSlope);
      });
    } else if (!residual && !x.bf16 && out.bf16) {  // a norm layer's usual case
      const Reals from{x.data, false}, to{out.data, true};
      to.fill(count, kFetchAhead, LAMBDA(Index i, Index n) { return function(from.get(i, n)); });
    } else {
      for_vectors(count, LAMBDA(Index i, Index n) { out.set(i, function(input(i, n)), n); });
    }
  });
}

void mask_run(const Activation& activation, Reals gradient, Reals out, Index count, const uint32_t* mask) {
  activation.visit(
      LAMBDA(auto function) {
    for_vectors(count, LAMBDA(Index i, Index n) {
      gradient.fetch(i + kFetchAhead);
      const Vec g = gradient.get(i, n);
      out.set(i, function.kTwoSlopes ? function.apply_bits(read_mask(mask, i), g) : g, n);
    });
  });
}

// A smooth activation saves its slope, which is bounded and so survives coarse codes better than its input would.
Kernel activate(Threads pool, Tensor x, Tensor residual, Tensor out, Activation activation, Tensor saved, Tensor mask,
                Storage storage) {
  x.check("x", kReal, kRead, {-1, -1, -1});
  residual.check("residual", kReal, kOptional, x.shape);
  out.check("out", kReal, kWrite, x.shape);
  require(!storage.sparse() && (activation.is_smooth() || !saved), "only smooth activations save values, all of them");
  const Chunks chunks(x);
  const Store slopes(chunks, storage, saved, kWrite | kOptional);
  return {[=, bits = Mask(chunks, activation, mask, kWrite | kOptional)] {
    chunks.each(*pool, 2, [&](const Chunk& c, float* values) {
      activate_run(activation, x.reals() + c.offset, residual.reals() + c.offset, out.reals() + c.offset, c.size,
                   bits.of(c), slopes ? values : nullptr);
      if (slopes) slopes.write(c, values, values + chunks.buffer_floats());
    });
  }};
}

Kernel activate_backward(Threads pool, Tensor gradient, Tensor out, Activation activation, Tensor saved, Tensor mask,
                         Storage storage) {
  gradient.check("gradient", kReal, kRead, {-1, -1, -1});
  out.check("out", kReal, kWrite, gradient.shape);
  const Chunks chunks(gradient);
  const Store slopes(chunks, storage, saved, activation.is_smooth() ? kRead : kOptional);
  return {[=, bits = Mask(chunks, activation, mask, kRead)] {
    chunks.each(*pool, 2, [&](const Chunk& c, float* values) {
      const Reals from = gradient.reals() + c.offset, to = out.reals() + c.offset;
      if (!slopes) return mask_run(activation, from, to, c.size, bits.of(c));
      slopes.read(c, values, values + chunks.buffer_floats());
      for_vectors(c.size, LAMBDA(Index i, Index n) { to.set(i, from.get(i, n) * (load(values + i) + kMidSlope), n); });
    });
  }};
}

// Normalises 8-bit pixels: out = x * factor + term, with a factor and a term for each element of a row.
Kernel pixels(Threads pool, Tensor x, Tensor factor, Tensor term, Tensor out) {
  x.check("x", kByte, kRead, {-1, -1, -1});
  out.check("out", kReal, kWrite, x.shape);
  for (const Tensor* t : {&factor, &term}) t->check("factor or term", kFloat, kRead, {x.shape[2]});
  return {[=, chunks = Chunks(x)] {
    chunks.each(*pool, 0, [&](const Chunk& c, float*) {
      const float *a = factor.floats(), *b = term.floats();
      for (Index at = c.offset; at < c.offset + c.size; at += chunks.channels) {
        const uint8_t* from = x.bytes() + at;
        const Reals to = out.reals() + at;
        for_vectors(chunks.channels, LAMBDA(Index i, Index n) {
          to.set(i, convert<Vec>(widen(load<Bytes>(from + i, n))) * load(a + i, n) + load(b + i, n), n);
        });
      }
    });
  }};
}

Kernel pack(Threads pool, Tensor x, Tensor saved, Storage storage) {
  x.check("x", kReal, kRead, {-1, -1, -1});
  const Chunks chunks(x);
  return {[=, store = Store(chunks, storage, saved, kWrite)] {
    const auto fill = [&](const Chunk& c, float* values) { gather(values, 0, x.reals() + c.offset, 1, c.size, 0, 1); };
    store.prepare(*pool, fill);
    chunks.each(*pool, 2, [&](const Chunk& chunk, float* values) {
      fill(chunk, values);
      store.write(chunk, values, values + chunks.buffer_floats());
    });
  }};
}

Kernel unpack(Threads pool, Tensor saved, Tensor out, Storage storage) {
  out.check("out", kReal, kWrite, {-1, -1, -1});
  const Chunks chunks(out);
  return {[=, store = Store(chunks, storage, saved, kRead)] {
    chunks.each(*pool, 2, [&](const Chunk& chunk, float* values) {
      store.read(chunk, values, values + chunks.buffer_floats());
      const Reals to = out.reals() + chunk.offset;
      for_vectors(chunk.size, LAMBDA(Index i, Index n) { to.set(i, load(values + i), n); });
    });
  }};
}

}  // namespace edge_tta
