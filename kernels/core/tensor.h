// A view of a caller's array, the checks made on it, and the prepared call that every kernel returns.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/simd.h"

namespace edge_tta {

// Arguments are checked once, when the call is prepared. It can then be run any number of times.
struct Kernel {
  std::function<void()> run;
};

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// A batch is larger than the caches, so loops ask for their data this many elements early.
constexpr Index kFetchAhead = 4096;

// Values in float32, or in bfloat16 (the upper half of a float32, which keeps the range that gradients need).
struct Reals {
  void* data = nullptr;
  bool bf16 = false;

  explicit operator bool() const { return data; }
  Reals operator+(Index i) const { return {data ? static_cast<char*>(data) + i * (bf16 ? 2 : 4) : nullptr, bf16}; }

  INLINE Vec get(Index i, Index n = kLanes) const {
    if (bf16) return from_bf16(load<Shorts>(static_cast<uint16_t*>(data) + i, n), kLaneOrder);
    return load(static_cast<float*>(data) + i, n);
  }
  INLINE void set(Index i, Vec v, Index n = kLanes) const {
    if (bf16) return store(static_cast<uint16_t*>(data) + i, to_bf16(v, kLaneOrder), n);
    store(static_cast<float*>(data) + i, v, n);
  }
  // Sets the first `count` elements to the vectors `value(i, n)`, and prefetches those that lie `ahead` of them.
  template <class F>
  INLINE void fill(Index count, Index ahead, F value) const {
    Index i = 0;
    for (; bf16 && i + 2 * kLanes <= count; i += 2 * kLanes) {
      fetch(i + ahead), store_bf16(static_cast<uint16_t*>(data) + i, value(i, kLanes), value(i + kLanes, kLanes));
    }
    for (; i + kLanes <= count; i += kLanes) fetch(i + ahead), set(i, value(i, kLanes));
    if (i < count) set(i, value(i, count - i), count - i);
  }
  INLINE void fetch(Index i) const { __builtin_prefetch(static_cast<char*>(data) + (i << (bf16 ? 1 : 2)), 0, 2); }
  INLINE float at(Index i) const {
    if (!bf16) return static_cast<float*>(data)[i];
    const uint32_t bits = uint32_t(static_cast<uint16_t*>(data)[i]) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
  INLINE void put(Index i, float value) const {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (bf16) {
      static_cast<uint16_t*>(data)[i] = (bits + 0x8000) >> 16;
    } else {
      static_cast<float*>(data)[i] = value;
    }
  }
};

// Calls `body(values)` with the element type known to the compiler, so that loops in it do not ask.
template <class F>
INLINE void with_type(Reals values, F body) {
  values.bf16 ? body(Reals{values.data, true}) : body(Reals{values.data, false});
}

// Calls `body(i, n)` for each vector of a run, with `n` a constant in all but the last call.
template <class F>
INLINE void for_vectors(Index count, F body) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}
#define LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))

// Stores rows of `count` bytes, `pitch` apart. `levels(row, i, n)` gives each vector of them, as lanes in [0, 255].
template <class F>
INLINE void store_levels(uint8_t* to, Index rows, Index pitch, Index count, uint8_t flipped_bits, F levels) {
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    for (Index r = 0; r < rows; ++r) {
      const auto part = LAMBDA(Index v) { return levels(r, i + v * kLanes, kLanes); };
      store(to + r * pitch + i, Quads(narrow(part(0), part(1), part(2), part(3)) ^ flipped_bits));
    }
  }
  for_vectors(count - i, LAMBDA(Index j, Index n) {
    for (Index r = 0; r < rows; ++r)
      store(to + r * pitch + i + j, Bytes(narrow(levels(r, i + j, n)) ^ flipped_bits), n);
  });
}

// Channels-last frames whose pixels may lie apart, as those of a slice of a wider tensor do.
struct Pixels {
  Reals values;
  Index channels, pitch, frame_stride;

  Reals at(Index frame, Index pixel) const { return values + (frame * frame_stride + pixel * pitch); }
};

using Shape = std::vector<Index>;

enum Type { kFloat = 1, kBf16 = 2, kReal = kFloat | kBf16, kInt8 = 4, kByte = 8 };
enum Use { kRead = 0, kWrite = 1, kOptional = 2, kStrided = 4 };

struct Tensor {
  void* data = nullptr;
  int type = 0;
  bool writable = false;
  Shape shape, strides;  // strides count elements
  std::shared_ptr<void> owner;

  explicit operator bool() const { return bool(owner); }
  Reals reals() const { return {data, type == kBf16}; }
  float* floats() const { return static_cast<float*>(data); }
  uint8_t* bytes() const { return static_cast<uint8_t*>(data); }

  Pixels pixels() const {
    if (!*this) return {};
    return {reals(), shape[3], shape[2] > 1 ? strides[2] : shape[1] > 1 ? strides[1] : shape[3], strides[0]};
  }

  // For [frames, height, width, channels] that `pixels` can describe.
  void check_pixels(const char* name, int use, const Shape& wanted) const {
    check(name, kReal, use | kStrided, wanted);
    if (*this && ((shape[3] > 1 && strides[3] != 1) || (shape[1] > 1 && strides[1] != shape[2] * pixels().pitch))) {
      throw std::invalid_argument(std::string(name) + " is not evenly spaced");
    }
  }

  Index size() const {
    Index product = 1;
    for (Index extent : shape) product *= extent;
    return product;
  }

  // `wanted` is the shape, in which -1 matches any extent; an empty one matches any shape.
  void check(const char* name, int types, int use, const Shape& wanted = {}) const {
    const auto expect = [&](bool holds, const char* what) {
      if (!holds) throw std::invalid_argument(std::string(name) + what);
    };
    if (!*this) return expect(use & kOptional, " is required");
    expect(type & types, " has the wrong element type");
    expect(reinterpret_cast<uintptr_t>(data) % (type == kBf16 ? 2 : 4) == 0 || (type == kByte && (use & kStrided)),
           " is not aligned");
    expect(writable || !(use & kWrite), " is read-only");
    expect(size() > 0, " is empty");
    expect(wanted.empty() || wanted.size() == shape.size(), " has the wrong number of axes");
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      expect(wanted[axis] < 0 || wanted[axis] == shape[axis], " has the wrong shape");
    }
    Index step = 1;
    for (size_t axis = shape.size(); axis-- > 0 && !(use & kStrided); step *= shape[axis]) {
      expect(shape[axis] == 1 || strides[axis] == step, " is not contiguous");
    }
  }
};

// The element offset of the `index`-th position among a tensor's first `axes` axes.
inline Index offset_of(const Tensor& t, Index axes, Index index) {
  Index offset = 0;
  for (Index axis = axes; axis-- > 0; index /= t.shape[axis]) offset += index % t.shape[axis] * t.strides[axis];
  return offset;
}

// Copies a strided matrix into rows of floats. Each row is padded with zeros to whole vectors.
inline void gather(float* to, Index to_stride, Reals from, Index rows, Index columns, Index row_stride,
                   Index column_stride) {
  if (column_stride == 1) {
    for (Index r = 0; r < rows; ++r) {
      for_vectors(columns, LAMBDA(Index c, Index n) { store(to + r * to_stride + c, from.get(r * row_stride + c, n)); });
    }
  } else if (row_stride == 1) {
    for (Index c = 0; c < columns; c += kLanes) {
      for_vectors(rows, LAMBDA(Index r, Index n) {
        Vec block[kLanes];
        UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          block[i] = c + i < columns ? from.get((c + i) * column_stride + r, n) : Vec{};
        }
        transpose(block);
        UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          if (i < n) store(to + (r + i) * to_stride + c, block[i]);
        }
      });
    }
  } else {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < round_up(columns, kLanes); ++c) {
        to[r * to_stride + c] = c < columns ? from.at(r * row_stride + c * column_stride) : 0;
      }
    }
  }
}

}  // namespace edge_tta
