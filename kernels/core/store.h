// Saved activations: exact, quantised, or sparse (a bit mask, and the values of largest magnitude).
//
// A tensor is cut into chunks of whole rows that fit the L1 cache, so that the kernel that produces or needs the values
// codes them in the same pass. The buffer holds a header for each chunk, then the masks, then the codes.
#pragma once

#include <cmath>

#include "core/thread_pool.h"

namespace edge_tta {

constexpr Index kChunkElements = 2048;

class Chunks {
 public:
  struct Chunk {
    Index index, frame, row, rows, offset, size;  // the row is counted through all frames; the rest are elements
  };
  const Index frames, rows, channels, chunk_rows, per_frame;

  Chunks(Index frames, Index rows, Index channels)
      : frames(frames),
        rows(rows),
        channels(channels),
        chunk_rows(ceil_div(rows, ceil_div(rows, std::max<Index>(1, kChunkElements / channels)))),
        per_frame(ceil_div(rows, chunk_rows)) {}
  explicit Chunks(const Tensor& t) : Chunks(t.shape[0], t.shape[1], t.shape[2]) {}

  Index count() const { return frames * per_frame; }
  Index size() const { return frames * rows * channels; }
  Index buffer_floats() const { return round_up(chunk_rows * channels, 64) + 64; }
  Index mask_words() const { return ceil_div(chunk_rows * channels, 32); }
  Index mask_bytes() const { return 4 * count() * mask_words(); }

  Chunk operator[](Index index) const {
    const Index frame = index / per_frame, first = index % per_frame * chunk_rows;
    const Index height = std::min(chunk_rows, rows - first), row = frame * rows + first;
    return {index, frame, row, height, row * channels, height * channels};
  }

  // Runs `body(chunk, scratch)` on every chunk, with scratch for `buffers` chunks.
  template <class F>
  void each(ThreadPool& pool, Index buffers, F body) const {
    constexpr Index kTogether = 8;
    pool.run(ceil_div(count(), kTogether), buffers * buffer_floats(), [&](Index task, float* scratch) {
      for (Index i = task * kTogether; i < std::min(count(), (task + 1) * kTogether); ++i) body((*this)[i], scratch);
    });
  }
};
using Chunk = Chunks::Chunk;

// Calls `body(i, n)` like `for_vectors`, and gathers the bits that it returns into a mask.
template <class F>
INLINE void write_mask(uint32_t* mask, Index count, F body) {
  for (Index first = 0; first < count; first += 32) {
    uint32_t word = 0;
    if (first + 32 <= count) {
      UNROLL
      for (Index i = 0; i < 32; i += kLanes) word |= body(first + i, kLanes) << i;
    } else {
      for_vectors(count - first, LAMBDA(Index i, Index n) { word |= (body(first + i, n) & ((1u << n) - 1)) << i; });
    }
    mask[first / 32] = word;
  }
}
INLINE uint32_t read_mask(const uint32_t* mask, Index i) { return mask[size_t(i) / 32] >> size_t(i) % 32 & kAllLanes; }

struct Storage {
  int bits;
  double keep;

  Storage(int bits, double keep) : bits(bits), keep(keep) {
    require(bits == 32 || bits == 8 || bits == 4 || bits == 2, "bits must be 32, 8, 4 or 2");
    require(keep >= 0 && keep <= 1, "keep must lie between 0 and 1");
  }
  bool sparse() const { return keep * bits + 1 < bits; }  // otherwise keeping everything is smaller than the mask
};

class Store {
 public:
  static Index bytes(const Chunks& chunks, Storage storage) { return Store(chunks, storage).total_bytes(); }

  Store(const Chunks& chunks, Storage storage, const Tensor& buffer, int use) : Store(chunks, storage) {
    buffer.check("saved", kByte, use, {total_bytes()});
    buffer_ = buffer;
  }

  explicit operator bool() const { return bool(buffer_); }

  // Before sparse writes: finds the threshold and each chunk's place. `fill(chunk, values)` makes a chunk's values.
  template <class F>
  void prepare(ThreadPool& pool, F fill) const {
    if (!*this || !storage_.sparse()) return;
    std::vector<float> sample = draw_sample(fill);
    const bool whole = Index(sample.size()) == chunks_.size();
    double wanted = whole ? capacity() : 0.99 * storage_.keep * sample.size();
    // A threshold from a sample can let too many through; it is then raised, in the end to infinity.
    for (int round = 0;; ++round) {
      float threshold = INFINITY;
      if (wanted >= 1 && round < 6) {
        std::nth_element(sample.begin(), sample.begin() + Index(wanted), sample.end(), std::greater<>());
        threshold = sample[Index(wanted)];
      }
      chunks_.each(pool, 1, [&](const Chunk& chunk, float* values) {
        fill(chunk, values);
        uint32_t count = 0;
        write_mask(mask(chunk), chunk.size,
            LAMBDA(Index i, Index n) { return greater_bits(vabs(load(values + i, n)), splat(threshold)); });
        for (Index w = 0; w < ceil_div(chunk.size, 32); ++w) count += __builtin_popcount(mask(chunk)[w]);
        header(chunk.index) = {threshold, 0, 0, count};
      });
      Index kept = 0, words = 0;
      for (Index i = 0; i < chunks_.count(); ++i) {
        header(i).word = words;
        kept += header(i).count, words += code_words(header(i).count);
      }
      if (kept <= capacity()) return;
      wanted *= (0.98 - 0.1 * round) * capacity() / kept;
    }
  }

  // Overwrites `values`. Both they and `work` must be chunk buffers.
  void write(const Chunk& chunk, float* values, float* work) const {
    Header& h = header(chunk.index);
    if (storage_.sparse()) {
      const uint32_t* bits = mask(chunk);
      float* end = work;
      for (Index i = 0; i < chunk.size; i += kLanes) {
        store(end, compress(load(values + i), read_mask(bits, i)));
        end += __builtin_popcount(read_mask(bits, i));
      }
      std::swap(values, work);
    } else {
      h = {0, 0, uint32_t(chunk.index * code_words(chunks_.chunk_rows * chunks_.channels)), uint32_t(chunk.size)};
    }
    uint8_t* to = codes() + 4 * Index(h.word);
    if (storage_.bits == 32) return void(std::memcpy(to, values, 4 * h.count));
    if (h.count == 0) return;
    if (is_linear()) return write_linear(values, h, to);
    uint8_t* levels = reinterpret_cast<uint8_t*>(work);
    quantise(values, h, levels);
    // Equal stretches of the codes share the bytes, each in its own bits, which keeps both directions simple.
    const Index length = 4 * code_words(h.count);
    const int bits = storage_.bits;
    std::fill(levels + h.count, levels + length * (8 / bits), 0);
    for (Index i = 0; i < length; i += 4 * kLanes) {
      Words merged{};
      __builtin_prefetch(to + i + kFetchAhead, 0, 2);
      for (int part = 0; part < 8 / bits; ++part) merged |= load<Words>(levels + part * length + i) << part * bits;
      store(to + i, merged, (length - i) / 4);
    }
  }

  // Both `values` and `work` must be chunk buffers.
  void read(const Chunk& chunk, float* values, float* work) const {
    const Header h = header(chunk.index);
    const bool sparse = storage_.sparse();
    if (h.count > chunk.size || 4 * (h.word + code_words(h.count)) > code_bytes()) {
      return void(std::fill_n(values, chunk.size, NAN));  // this buffer was never written
    }
    const uint8_t* from = codes() + 4 * Index(h.word);
    float* kept = sparse ? work : values;
    if (storage_.bits == 32) {
      std::memcpy(kept, from, 4 * h.count);
    } else if (is_linear()) {
      for_vectors(h.count, LAMBDA(Index i, Index n) {
        __builtin_prefetch(from + i + kFetchAhead, 0, 2);
        store(kept + i, convert<Vec>(widen(load<Bytes>(from + i, n)) - 128) * h.step);
      });
    } else {
      const int bits = storage_.bits;
      const Index length = 4 * code_words(h.count);
      const float base = h.floor + centre() * h.step;
      for (int part = 0; part < 8 / bits; ++part) {
        for_vectors(length, LAMBDA(Index i, Index n) {
          __builtin_prefetch(from + i + kFetchAhead, 0, 2);
          const Ints code = widen(load<Bytes>(from + i, n)) >> part * bits;
          const Vec magnitude = base + convert<Vec>(code >> 1 & top_level()) * h.step;
          store(kept + part * length + i, (Words)magnitude | (Words)code << 31);
        });
      }
    }
    if (!sparse) return;
    const uint32_t* bits = mask(chunk);
    for (Index i = 0; i < chunk.size; i += kLanes) {
      store(values + i, expand(load(kept), read_mask(bits, i)));
      kept += __builtin_popcount(read_mask(bits, i));
    }
  }

 private:
  struct Header {
    float floor, step;  // of the magnitudes
    uint32_t word, count;
  };

  Store(const Chunks& chunks, Storage storage) : chunks_(chunks), storage_(storage) {}

  Index capacity() const { return Index(storage_.keep * chunks_.size()); }
  Index code_words(Index count) const { return ceil_div(count * storage_.bits, 32); }
  Index code_bytes() const {
    if (storage_.sparse()) return 4 * (code_words(capacity()) + chunks_.count());
    return 4 * chunks_.count() * code_words(chunks_.chunk_rows * chunks_.channels);
  }
  Index header_bytes() const { return sizeof(Header) * chunks_.count(); }
  Index total_bytes() const { return header_bytes() + (storage_.sparse() ? chunks_.mask_bytes() : 0) + code_bytes(); }
  Header& header(Index i) const { return reinterpret_cast<Header*>(buffer_.data)[i]; }
  uint32_t* mask(const Chunk& chunk) const {
    return reinterpret_cast<uint32_t*>(buffer_.bytes() + header_bytes()) + chunk.index * chunks_.mask_words();
  }
  uint8_t* codes() const { return buffer_.bytes() + total_bytes() - code_bytes(); }
  bool is_linear() const { return storage_.bits == 8 && !storage_.sparse(); }
  int top_level() const { return (1 << (storage_.bits - 1)) - 1; }
  float centre() const { return storage_.bits == 2 ? 0.5f : 0.f; }  // two magnitudes are too few to spend one on zero

  template <class F>
  std::vector<float> draw_sample(F fill) const {
    constexpr Index kWhole = 16384, kChunks = 64, kFromEach = 96;
    const Index taken = chunks_.size() <= kWhole ? chunks_.count() : std::min(kChunks, chunks_.count());
    std::vector<float> sample, values(chunks_.buffer_floats());
    uint64_t random = 1;
    for (Index s = 0; s < taken; ++s) {
      const auto next = [&](Index below) { return Index((random = random * 6364136223846793005u + 1) >> 33) % below; };
      const Index first = s * chunks_.count() / taken;
      const Chunk chunk = chunks_[first + next((s + 1) * chunks_.count() / taken - first)];
      fill(chunk, values.data());
      const bool all = chunks_.size() <= kWhole;
      for (Index i = 0; i < (all ? chunk.size : kFromEach * kChunks / taken); ++i) {
        const float value = values[all ? i : next(chunk.size)];
        sample.push_back(std::isnan(value) ? 0 : std::abs(value));
      }
    }
    return sample;
  }

  // With 8 bits and nothing pruned, a code is simply the nearest multiple of the step, plus 128.
  static void write_linear(const float* values, Header& h, uint8_t* to) {
    const Index count = h.count;
    Ints largest{};  // as integers, among which NaN is larger than any number
    for_vectors(count, LAMBDA(Index i, Index n) {
      __builtin_prefetch(to + i + kFetchAhead, 0, 2);
      largest = larger(largest, (Ints)vabs(load(values + i, n)));
    });
    const float step = ((Vec)fold_lanes(largest, [](Ints a, Ints b) { return larger(a, b); }))[0] / 127;
    const float inverse = step > 1e-30f ? 1 / step : 0;
    h.step = std::isfinite(step) ? step : NAN;
    store_levels(to, 1, 0, count, 0, LAMBDA(Index, Index i, Index) { return nearest(load(values + i) * inverse + 128.f); });
  }

  // A code is a level of the magnitude, above the sign bit.
  void quantise(float* values, Header& h, uint8_t* levels) const {
    const Index count = h.count;
    const float floor = h.floor, centre = this->centre(), top = top_level();
    Vec largest{}, squares{};
    for_vectors(count, LAMBDA(Index i, Index n) {
      const Vec excess = first_lanes(vabs(load(values + i)) - floor, n);
      largest = vmax(excess, largest), squares += excess * excess;
    });
    // Few levels are better spent on the bulk than on the outliers.
    const float rms = std::sqrt(sum_lanes(squares) / count);
    float step = max_lanes(largest) / (top + centre);
    if (storage_.bits < 8) step = std::min(step, (storage_.bits == 2 ? 1.f : 0.5f) * rms);
    const float inverse = step > 1e-30f ? 1 / step : 0;
    Vec energy{}, overlap{};
    for_vectors(count, LAMBDA(Index i, Index n) {
      const Vec v = first_lanes(load(values + i), n), magnitude = vabs(v);
      const Ints level = convert<Ints>(vmin(vmax((magnitude - floor) * inverse + (0.5f - centre), Vec{}), splat(top)));
      energy += v * v, overlap += magnitude * (floor + (convert<Vec>(level) + centre) * step);
      store(levels + i, narrow(level << 1 | (Ints)((Words)v >> 31)));
    });
    // Coarse codes shrink the values on average, which would bias every gradient; a gain undoes that.
    const float gain = storage_.bits < 8 && sum_lanes(overlap) > 0 ? sum_lanes(energy) / sum_lanes(overlap) : 1;
    h.floor = floor * gain, h.step = std::isnan(rms) ? NAN : step * gain;
  }

  Chunks chunks_;
  Storage storage_;
  Tensor buffer_;
};

}  // namespace edge_tta
