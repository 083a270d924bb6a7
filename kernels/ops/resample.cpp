// Crops, scales and converts the colours of a picture in one pass, reading its planes where they lie.
//
// Output rows are made `kLanes` at a time. They are filtered vertically along the source's rows and then transposed, so
// that each lane holds one of them, and the horizontal filter and the colour matrix work on whole vectors too.
#include <cmath>
#include <tuple>

#include "core/tensor.h"
#include "kernels.h"

namespace edge_tta {
namespace {

constexpr Index kLongestRun = 1 << 20;

// The source pixels that each output pixel sums along one axis, and their weights.
class Taps {
 public:
  // Filters are as in Pillow. Without `antialias` they are not widened when shrinking, as in OpenCV.
  Taps(std::array<double, 4> axis, Index count, bool cubic, bool antialias) {
    const auto [start, stop, low, high] = axis;
    require(0 <= low && low < high && high < INT32_MAX, "an axis has no pixels to read");
    require(low - 1 <= start && start < stop && stop <= high + 1, "an axis leaves its bounds");
    const double step = (stop - start) / count, scale = antialias ? std::max(1.0, step) : 1;
    const double reach = (cubic ? 2 : 1) * scale, inverse = 1 / scale;
    for (Index i = 0; i < count; ++i) {
      const double centre = std::clamp(start + (i + 0.5) * step, low, high);
      const auto weight = [&](Index at) {
        const double x = std::abs(at + 0.5 - centre) * inverse;
        if (!cubic) return std::max(0.0, 1 - x);
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
      };
      Index from = std::max(low, centre - reach + 0.5), to = std::min(std::ceil(high), centre + reach + 0.5);
      while (to - from > 1 && weight(from) == 0) ++from;
      while (to - from > 1 && weight(to - 1) == 0) --to;
      float total = 0;
      for (Index at = from; at < to; ++at) total += weights_.emplace_back(weight(at));
      for (Index at = offsets_.back(); at < Index(weights_.size()); ++at) weights_[at] /= total;
      finish(from, to);
    }
  }

  // For a plane in which each sample stands for 2^shift pixels, as if it had been repeated so often.
  Taps(const Taps& full, int shift) {
    require(0 <= shift && shift <= 2, "a plane is subsampled too far");
    for (Index i = 0; i < Index(full.firsts_.size()); ++i) {
      const Index first = full.first(i), from = first >> shift, to = ((first + full.count(i) - 1) >> shift) + 1;
      weights_.resize(weights_.size() + to - from);
      float* merged = &weights_[offsets_.back()];
      for (Index k = 0; k < full.count(i); ++k) merged[((first + k) >> shift) - from] += full.weights(i)[k];
      finish(from, to);
    }
  }

  Index first(Index i) const { return firsts_[i]; }
  Index count(Index i) const { return offsets_[i + 1] - offsets_[i]; }
  const float* weights(Index i) const { return &weights_[offsets_[i]]; }

  Index begin = INT64_MAX, end = 0;  // of all the pixels that are read

 private:
  void finish(Index from, Index to) {
    firsts_.push_back(from);
    offsets_.push_back(weights_.size());
    begin = std::min(begin, from);
    end = std::max(end, to);
  }

  std::vector<Index> firsts_, offsets_{0};
  std::vector<float> weights_;
};

INLINE Vec values(const uint8_t* from, Index n) { return convert<Vec>(widen(load<Bytes>(from, n))); }
INLINE Vec values(const uint16_t* from, Index n) { return convert<Vec>(convert<Ints>(load<Shorts>(from, n))); }

// The elements of a row that are read form one run in memory, whatever the order and spacing of its channels.
struct Plane {
  Plane(Tensor pixels_, Taps rows_, Taps columns_)
      : pixels(pixels_), rows(std::move(rows_)), columns(std::move(columns_)) {
    require(rows.end <= pixels.shape[0] && columns.end <= pixels.shape[1], "an axis leaves its plane");
    const Index left = columns.begin * pixels.strides[1], right = (columns.end - 1) * pixels.strides[1];
    const Index across = (pixels.shape[2] - 1) * pixels.strides[2];
    origin = std::min(left, right) + std::min<Index>(across, 0);
    length = std::abs(right - left) + std::abs(across) + 1;
    require(length <= kLongestRun, "a plane's pixels lie too far apart");
  }

  // Filters the run for one output row, into vectors that lie `kSpacing` apart.
  template <class T, Index kSpacing>
  INLINE void filter_row(Index row, Index taps, Vec* to) const {
    const Index stride = pixels.strides[0], count = length;
    const T* from = static_cast<const T*>(pixels.data) + rows.first(row) * stride + origin;
    const float* weights = rows.weights(row);
    const Index ahead = taps * stride;  // rows that come next
    Index i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes, to += 4 * kSpacing) {
      Vec sums[4] = {};
      for (Index k = 0; k < taps; ++k) {
        __builtin_prefetch(from + k * stride + i + ahead);
        UNROLL
        for (Index j = 0; j < 4; ++j) sums[j] += weights[k] * values(from + k * stride + i + j * kLanes, kLanes);
      }
      UNROLL
      for (Index j = 0; j < 4; ++j) to[j * kSpacing] = sums[j];
    }
    for (; i < count; i += kLanes, to += kSpacing) {
      Vec sum{};
      for (Index k = 0; k < taps; ++k) sum += weights[k] * values(from + k * stride + i, count - i);
      *to = sum;
    }
  }

  // Element `i` of the run, for output row `top + lane`, ends in `line[i][lane]`.
  template <class T>
  void filter_rows(Index top, Index lanes, Vec* line) const {
    for (Index lane = 0; lane < kLanes; ++lane) {
      const Index row = top + std::min(lane, lanes - 1);
      filter_row<T, kLanes>(row, lane < lanes ? rows.count(row) : 0, line + lane);
    }
    for (Index i = 0; i < length; i += kLanes) transpose(*reinterpret_cast<Vec(*)[kLanes]>(line + i));
  }

  // Adds each channel, times its column of the matrix, to the `outputs` channels of `width` pixels.
  void filter_columns(const Vec* line, const float* matrix, Index outputs, Index width, Vec* result) const {
    const Index step = pixels.strides[1];
    for (Index x = 0; x < width; ++x) {
      const float* weights = columns.weights(x);
      for (Index channel = 0, taps = columns.count(x); channel < pixels.shape[2]; ++channel) {
        const Vec* from = line + (columns.first(x) * step + channel * pixels.strides[2] - origin);
        Vec sum{};
        for (Index k = 0; k < taps; ++k) sum += weights[k] * from[k * step];
        for (Index c = 0; c < outputs; ++c) result[x * outputs + c] += matrix[channel * outputs + c] * sum;
      }
    }
  }

  Tensor pixels;
  Taps rows, columns;
  Index origin, length;
};

INLINE void put(float* to, Vec v, Index n) { store(to, v, n); }
INLINE void put(uint8_t* to, Vec v, Index n) {
  store(to, narrow(convert<Ints>(vmin(vmax(v + 0.5f, Vec{}), splat(255)))), n);
}

template <class T>
void write_rows(Vec* result, const Tensor& out, Index top, Index lanes) {
  const Index width = out.shape[1], channels = out.shape[2];
  T* to = static_cast<T*>(out.data) + top * out.strides[0];
  if (out.strides[1] == channels && (channels == 1 || out.strides[2] == 1)) {
    for_vectors(width * channels, LAMBDA(Index i, Index n) {
      transpose(*reinterpret_cast<Vec(*)[kLanes]>(result + i));
      for (Index lane = 0; lane < lanes; ++lane) put(to + lane * out.strides[0] + i, result[i + lane], n);
    });
    return;
  }
  for (Index x = 0; x < width; ++x) {
    for (Index c = 0; c < channels; ++c) {
      T column[kLanes];
      put(column, result[x * channels + c], kLanes);
      for (Index lane = 0; lane < lanes; ++lane) {
        to[lane * out.strides[0] + x * out.strides[1] + c * out.strides[2]] = column[lane];
      }
    }
  }
}

// Whether it is packed RGB or BGR on its way to packed RGB, with two taps at most along a row.
bool is_plain_rgb(const Plane& plane, const Tensor& matrix, const Tensor& out) {
  const Tensor& in = plane.pixels;
  bool plain = in.type == kByte && in.shape[2] == 3 && in.strides[1] >= 3 && std::abs(in.strides[2]) == 1;
  plain &= out.type == kByte && out.shape[2] == 3 && out.strides[1] == 3 && out.strides[2] == 1;
  for (Index i = 0; plain && i < 12; ++i) plain = matrix.floats()[i] == (i % 4 == 0);
  for (Index x = 0; plain && x < out.shape[1]; ++x) plain = plane.columns.count(x) <= 2;
  return plain;
}

// Drops every fourth byte of four pixels.
INLINE void put_rgb(uint8_t* to, const uint8_t* fours, bool reversed, Index bytes) {
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  const Sixteen v = load<Sixteen>(fours);
  const Sixteen rgb = reversed ? SHUFFLE(Sixteen, v, v, 2, 1, 0, 6, 5, 4, 10, 9, 8, 14, 13, 12, 0, 0, 0, 0)
                               : SHUFFLE(Sixteen, v, v, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
  bytes >= 16 ? std::memcpy(to, &rgb, 16) : std::memcpy(to, &rgb, std::min<Index>(bytes, 12));
}

// That case, which is a detector's, needs no transposing: each pixel takes four lanes, and a row stays in the L1 cache.
void resample_plain_rgb(const Plane& plane, const Tensor& out) {
  constexpr Index kPixels = kLanes / 4;
  const Index width = out.shape[1], step = plane.pixels.strides[1];
  const bool reversed = plane.pixels.strides[2] < 0;
  std::vector<Vec> line(ceil_div(plane.length + step, kLanes) + 1);
  std::vector<const float*> firsts(round_up(width, kLanes));
  std::vector<uint8_t> pixels(4 * firsts.size());
  std::vector<float> shares(4 * firsts.size());  // of the second tap
  for (Index x = 0; x < Index(firsts.size()); ++x) {
    const Index column = std::min(x, width - 1);
    firsts[x] = reinterpret_cast<float*>(line.data()) + (plane.columns.first(column) - plane.columns.begin) * step;
    std::fill_n(&shares[4 * x], 4, 1 - plane.columns.weights(column)[0]);
  }
  const float *const *first = firsts.data(), *share = shares.data();
  uint8_t* fours = pixels.data();
  for (Index row = 0; row < out.shape[0]; ++row) {
    plane.filter_row<uint8_t, 1>(row, plane.rows.count(row), line.data());
    uint8_t* to = out.bytes() + row * out.strides[0];
    for (Index x = 0; x < width; x += kLanes) {
      const auto part = LAMBDA(Index at) {
        const Vec left = load_fours(first + at, 0), right = load_fours(first + at, step);
        return convert<Ints>(vmin(vmax(left + load(share + 4 * at) * (right - left) + 0.5f, Vec{}), splat(255)));
      };
      store(fours + 4 * x, narrow(part(x), part(x + kPixels), part(x + 2 * kPixels), part(x + 3 * kPixels)));
    }
    for (Index x = 0; x < width; x += 4) put_rgb(to + 3 * x, fours + 4 * x, reversed, 3 * (width - x));
  }
}

}  // namespace

// Each plane is (rows, columns, channels) of 8- or 16-bit integers, with the log2 of its subsampling along both.
// An axis says where the output starts and stops in the picture, and the bounds of what may be read.
// `matrix` has a row for each channel of the planes and a last one of offsets, and a column for each channel of `out`.
Kernel resample(std::vector<std::tuple<Tensor, int, int>> given, std::array<double, 4> row_axis,
                std::array<double, 4> column_axis, Tensor matrix, Tensor out, bool cubic, bool antialias) {
  out.check("out", kByte | kFloat, kWrite | kStrided, {-1, -1, -1});
  const Index height = out.shape[0], width = out.shape[1], outputs = out.shape[2];
  const Taps rows(row_axis, height, cubic, antialias), columns(column_axis, width, cubic, antialias);
  std::vector<Plane> planes;
  Index inputs = 0, length = 0;
  for (const auto& [pixels, row_shift, column_shift] : given) {
    pixels.check("plane", kByte | kBf16, kRead | kStrided, {-1, -1, -1});  // uint16 is what bf16 travels as
    planes.emplace_back(pixels, Taps(rows, row_shift), Taps(columns, column_shift));
    inputs += pixels.shape[2];
    length = std::max(length, round_up(planes.back().length, kLanes));
  }
  matrix.check("matrix", kFloat, kRead, {inputs + 1, outputs});
  return {[=, planes = std::move(planes)] {
    if (planes.size() == 1 && is_plain_rgb(planes[0], matrix, out)) return resample_plain_rgb(planes[0], out);
    const std::unique_ptr<Vec[]> line(new Vec[length]), result(new Vec[round_up(width * outputs, kLanes)]());
    for (Index top = 0; top < height; top += kLanes) {
      const Index lanes = std::min(kLanes, height - top);
      const float *factors = matrix.floats(), *offsets = factors + inputs * outputs;
      for (Index x = 0; x < width; ++x) {
        for (Index c = 0; c < outputs; ++c) result[x * outputs + c] = splat(offsets[c]);
      }
      for (const Plane& plane : planes) {
        plane.pixels.type == kByte ? plane.filter_rows<uint8_t>(top, lanes, line.get())
                                   : plane.filter_rows<uint16_t>(top, lanes, line.get());
        plane.filter_columns(line.get(), factors, outputs, width, result.get());
        factors += plane.pixels.shape[2] * outputs;
      }
      (out.type == kByte ? write_rows<uint8_t> : write_rows<float>)(result.get(), out, top, lanes);
    }
  }};
}

}  // namespace edge_tta
