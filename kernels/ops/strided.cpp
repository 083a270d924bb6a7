// Kernels on strided views. Views carry all reshaping, slicing, joining, broadcasting and summing.
#include "core/thread_pool.h"
#include "kernels.h"

namespace edge_tta {

template <class T>
INLINE void copy_strided(T* __restrict to, Index to_step, const T* __restrict from, Index from_step, Index count) {
  _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

// Adds `factor` times the sum of the rows to `to`, as global pooling does.
static void pool_rows(Reals to, Reals rows, Index count, Index pitch, Index columns, float factor) {
  constexpr Index kTogether = 32;  // few enough to stay in the L1 cache from one vector of columns to the next
  with_type(rows, LAMBDA(Reals from) {
    for (Index first = 0; first < count; first += kTogether) {
      for_vectors(columns, LAMBDA(Index i, Index n) {
        Vec sum{};
        for (Index r = first; r < std::min(count, first + kTogether); ++r) sum += from.get(r * pitch + i, n);
        to.set(i, to.get(i, n) + factor * sum, n);
      });
    }
  });
}

// Copies rows, times `factor` and, as squeeze-and-excitation does, times one row of `gains` if that is given.
static void scale_rows(Reals out, Index out_pitch, Reals x, Index pitch, Reals gains, Index count, Index columns,
                       float factor) {
  with_type(out, LAMBDA(Reals to) {
    with_type(x, LAMBDA(Reals from) {
      for (Index r = 0; r < count; ++r) {
        for_vectors(columns, LAMBDA(Index i, Index n) {
          const Vec v = factor * from.get(r * pitch + i, n);
          to.set(r * out_pitch + i, gains ? v * gains.get(i, n) : v, n);
        });
      }
    });
  });
}

// out = factor * a * b + c, where a missing `a` is 0, `b` 1 and `c` 0. All have one shape, of three axes or more.
// With `c` the same view as `out`, axes along which it has no stride are summed.
Kernel combine(Threads pool, Tensor out, Tensor a, Tensor b, Tensor c, float factor) {
  out.check("out", kReal, kWrite | kStrided);
  require(out.shape.size() >= 3, "out needs three axes or more");
  for (const Tensor* t : {&a, &b, &c}) t->check("an operand", kReal, kOptional | kStrided, out.shape);
  const Index outer_axes = out.shape.size() - 2, rows = out.shape[outer_axes], columns = out.shape.back();
  const Index planes = out.size() / (rows * columns);
  const auto sums_along = [&](Index axis) { return out.strides[axis] == 0 && out.shape[axis] > 1; };
  // Two tasks must never add to one element.
  Index free_planes = 1;
  for (Index axis = 0; axis < outer_axes && !sums_along(axis); ++axis) free_planes *= out.shape[axis];
  const Index wanted = ceil_div(out.size(), 16384), plane_tasks = std::min(free_planes, wanted);
  const Index row_tasks = sums_along(outer_axes) ? 1 : std::min(rows, ceil_div(wanted, plane_tasks));
  const bool sums_row = sums_along(outer_axes + 1);
  bool vectors = out.strides.back() == 1 || sums_row;
  for (const Tensor* t : {&a, &b, &c}) vectors &= !*t || t->strides.back() == 0 || t->strides.back() == 1;
  const bool copies = !vectors && a.type == out.type && !b && !c && factor == 1;  // a shuffle or a transposition
  const bool along_rows = vectors && !sums_row && a && a.strides.back() == 1;
  const bool pools = along_rows && sums_along(outer_axes) && !b && c.data == out.data && c.strides == out.strides;
  const bool scales = along_rows && !c && (!b || (b.strides.back() == 1 && b.strides[outer_axes] == 0));
  require(!sums_row || (c && c.data == out.data), "a sum needs c to be out");
  return {[=] {
    struct Line {
      Reals at;
      Index down, across;
      INLINE Vec get(Index r, Index i, Index n) const {
        return across ? at.get(r * down + i, n) : splat(at.at(r * down));
      }
      INLINE float one(Index r, Index i) const { return at.at(r * down + i * across); }
    };
    pool->run(plane_tasks * row_tasks, 0, [&](Index task, float*) {
      const Index part = task / row_tasks, band = task % row_tasks, depth = planes / free_planes, count = columns;
      const float k = factor;
      for (Index p = free_planes * part / plane_tasks * depth; p < free_planes * (part + 1) / plane_tasks * depth;
           ++p) {
        const auto line = [&](const Tensor& t) {
          return t ? Line{t.reals() + offset_of(t, outer_axes, p), t.strides[outer_axes], t.strides.back()} : Line{};
        };
        const Line to = line(out), x = line(a), y = line(b), z = line(c);
        const Index first = rows * band / row_tasks, end = rows * (band + 1) / row_tasks;
        if (pools) {
          pool_rows(to.at, x.at, rows, x.down, count, k);
          continue;
        }
        if (scales) {
          scale_rows(to.at + first * to.down, to.down, x.at + first * x.down, x.down, y.at, end - first, count, k);
          continue;
        }
        for (Index r = first; r < end; ++r) {
          const auto product = LAMBDA(Index i, Index n) {
            return !x.at ? Vec{} : y.at ? k * x.get(r, i, n) * y.get(r, i, n) : k * x.get(r, i, n);
          };
          if (copies) {
            void *target = (to.at + r * to.down).data, *source = (x.at + r * x.down).data;
            to.at.bf16 ? copy_strided((uint16_t*)target, to.across, (uint16_t*)source, x.across, count)
                       : copy_strided((float*)target, to.across, (float*)source, x.across, count);
          } else if (!vectors) {
            for (Index i = 0; i < count; ++i) {
              const float value = !x.at ? 0 : y.at ? k * x.one(r, i) * y.one(r, i) : k * x.one(r, i);
              to.at.put(r * to.down + i * to.across, z.at ? value + z.one(r, i) : value);
            }
          } else if (sums_row) {
            Vec sum{};
            for_vectors(count, LAMBDA(Index i, Index n) { sum += first_lanes(product(i, n), n); });
            to.at.put(r * to.down, z.one(r, 0) + sum_lanes(sum));
          } else {
            for_vectors(count, LAMBDA(Index i, Index n) {
              to.at.set(r * to.down + i, z.at ? product(i, n) + z.get(r, i, n) : product(i, n), n);
            });
          }
        }
      }
    });
  }};
}

}  // namespace edge_tta
