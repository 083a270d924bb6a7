// The product of two strided activations, as in attention.
//
// Operands that rest in bfloat16 are multiplied as 16-bit integers where that is faster. Each row of the left one and
// each column of the right one is scaled to its largest value, of which about twelve bits are kept.
#include "conv/gemm.h"
#include "core/thread_pool.h"
#include "kernels.h"

namespace edge_tta {

// Compared as integers, magnitudes keep their order, and NaN is the largest.
INLINE Ints magnitude(Vec v) { return (Ints)vabs(v); }

// NaN where `largest` is not finite, which rounding would hide.
INLINE Vec step_for(Ints largest, float top) {
  return largest < 0x7f800000 ? vmax((Vec)largest, splat(1e-15f)) / top : splat(NAN);
}

// Turns rows of floats, padded with zeros to whole vectors, into shorts where they lie.
static void shorten_rows(float* rows, Index count, Index pitch, Index depth, float top, float* steps) {
  for (Index r = 0; r < count; ++r) {
    Ints largest{};
    for (Index k = 0; k < depth; k += kLanes) largest = larger(largest, magnitude(load(rows + r * pitch + k)));
    steps[r] = step_for(fold_lanes(largest, [](Ints a, Ints b) { return larger(a, b); }), top)[0];
  }
  for (Index r = 0; r < count; ++r, rows += pitch) {
    const float inverse = 1 / steps[r];
    for (Index k = 0; k < depth; k += kLanes)
      store(rows + k / 2, to_split_shorts(load(rows + k) * inverse, kLaneOrder));
  }
}

// The same for the columns of panels, with the rows paired as `to_split_shorts` pairs them.
static void shorten_columns(float* panels, Index stride, Index columns, Index depth, float top, float* steps) {
  for (Index c = 0; c < columns; c += kLanes) {
    float* column = panels + c / kPanel * stride + c % kPanel;
    Ints largest{};
    for (Index k = 0; k < depth; ++k) largest = larger(largest, magnitude(load(column + k * kPanel)));
    store(steps + c, step_for(largest, top));
    const Vec inverse = 1.f / load(steps + c);
    const auto level = LAMBDA(Index k) {
      return k < depth ? (Words)nearest(load(column + k * kPanel) * inverse) : Words{};
    };
    for (Index k = 0; k < depth; k += 4) {
      const Words even = (level(k) & 0xffff) | level(k + 2) << 16, odd = (level(k + 1) & 0xffff) | level(k + 3) << 16;
      store(column + k / 2 * kPanel, even), store(column + (k / 2 + 1) * kPanel, odd);
    }
  }
}

struct MatmulPlan {
  Index depth, bands, band_rows, pitch;

  MatmulPlan(Index rows, Index depth)
      : depth(depth), bands(ceil_div(rows, 216)), band_rows(ceil_div(rows, bands)), pitch(round_up(depth, 16)) {}

  auto allocate(BumpAllocator& allocator) const {
    return std::tuple{allocator.take(band_rows * pitch), allocator.take(depth * kNr),
                      allocator.take(band_rows * kNr),   allocator.take<const float*>(band_rows),
                      allocator.take(band_rows),         allocator.take(kNr)};
  }
  Index scratch_floats() const {
    BumpAllocator counter;
    allocate(counter);
    return counter.used;
  }
};

// What `matmul` takes of each thread's scratch, where `a` has these last two axes.
Index matmul_scratch_bytes(Index rows, Index depth) {
  require(rows > 0 && depth > 0, "a shape is empty");
  return 4 * MatmulPlan(rows, depth).scratch_floats();
}

// out = factor * a @ b + c over the last two axes, for each position of the others.
Kernel matmul(Threads pool, Tensor out, Tensor a, Tensor b, Tensor c, float factor) {
  out.check("out", kReal, kWrite | kStrided);
  require(out.shape.size() >= 2, "out needs two axes or more");
  const Index outer_axes = out.shape.size() - 2, rows = out.shape[outer_axes], columns = out.shape.back();
  Shape shape = out.shape;
  shape.back() = -1;
  a.check("a", kReal, kStrided, shape);
  const Index depth = a.shape.back(), planes = out.size() / (rows * columns);
  shape[outer_axes] = depth, shape.back() = columns;
  b.check("b", kReal, kStrided, shape);
  c.check("c", kReal, kOptional | kStrided, out.shape);
  require(!c || c.strides == out.strides, "c must be laid out like out");
  bool overlaps = false;
  for (Index axis = 0; axis < outer_axes; ++axis) overlaps |= out.strides[axis] == 0 && out.shape[axis] > 1;
  const MatmulPlan plan(rows, depth);
  const Index bands = plan.bands, band_rows = plan.band_rows, pitch = plan.pitch;
  const Index serial = overlaps ? planes : 1;
  const bool shorts = kDot2BeatsFloats && a.type == kBf16 && b.type == kBf16 && std::min({rows, columns, depth}) >= 32;
  const std::vector<Block> blocks = blocks_of({{0, 0, shorts ? round_up(depth, 4) / 2 : depth}});
  const float top_level = top_short(blocks[0][0].words);
  return {[=] {
    pool->run(planes / serial * bands, plan.scratch_floats(), [&](Index task, float* scratch) {
      BumpAllocator allocator{scratch};
      const auto [left, right, sums, pointers, row_steps, column_steps] = plan.allocate(allocator);
      const Index first = task % bands * band_rows, height = std::min(band_rows, rows - first);
      const Index down = out.strides[outer_axes], across = out.strides.back();
      Prefetcher prefetcher;
      for (Index r = 0; r < height; ++r) pointers[r] = left + r * pitch;
      for (Index p = task / bands * serial; p < (task / bands + 1) * serial; ++p) {
        gather(left, pitch, a.reals() + (offset_of(a, outer_axes, p) + first * a.strides[outer_axes]), height, depth,
               a.strides[outer_axes], a.strides.back());
        if (shorts) shorten_rows(left, height, pitch, depth, top_level, row_steps);
        for (Index column = 0; column < columns; column += kNr) {
          const Index width = std::min(kNr, columns - column);
          const Index place = offset_of(out, outer_axes, p) + first * down + column * across;
          const Reals to = out.reals() + place, more = c.reals() + place;
          const Panels panels =
              pack_panels(right, b.reals() + (offset_of(b, outer_axes, p) + column * b.strides.back()), depth, width,
                          b.strides[outer_axes], b.strides.back());
          if (shorts) shorten_columns(right, panels.stride, width, depth, top_level, column_steps);
          const auto write = [=, by_row = row_steps, by_column = column_steps](Index top, Index count,
                                                                               const float* tile) {
            with_type(to, LAMBDA(Reals values) {
              for (Index r = top; r < top + count; ++r, tile += kNr) {
                const float gain = shorts ? factor * by_row[r] : factor;
                for_vectors(width, LAMBDA(Index i, Index n) {
                  const Vec v = load(tile + i) * (shorts ? gain * load(by_column + i) : splat(gain));
                  if (across == 1) return values.set(r * down + i, more ? v + more.get(r * down + i, n) : v, n);
                  for (Index lane = 0, at = r * down + i * across; lane < n; ++lane, at += across) {
                    values.put(at, v[lane] + (more ? more.at(at) : 0));
                  }
                });
              }
            });
          };
          multiply(shorts ? Word::kShorts : Word::kFloat, pointers, height, blocks, panels, width, sums, prefetcher,
                   write);
        }
      }
    });
  }};
}

}  // namespace edge_tta
