// What the norm kernels share.
#pragma once

#include "ops/pointwise.h"

namespace edge_tta {

// Calls `body(i, c, n)` for each vector of a chunk, where `c` is the channel of element `i`.
template <class F>
INLINE void for_channels(Index rows, Index channels, F body) {
  for (Index r = 0; r < rows; ++r) for_vectors(channels, LAMBDA(Index c, Index n) { body(r * channels + c, c, n); });
}

// Two sums for each frame and channel. The cut into parts is fixed, so results do not depend on the threads.
class ChannelSums {
 public:
  explicit ChannelSums(const Chunks& chunks)
      : chunks_(chunks),
        width_(round_up(chunks.channels, 16)),
        parts_(std::min(chunks.per_frame, std::max(ceil_div(16, chunks.frames), ceil_div(chunks.rows, 4096)))) {}

  Index floats() const { return 2 * width_ * parts_ * chunks_.frames; }

  // `add(chunk, first, second, scratch)` adds one chunk to the two rows of sums.
  template <class F>
  void run(ThreadPool& pool, float* partial, Index buffers, F add) const {
    pool.run(chunks_.frames * parts_, buffers * chunks_.buffer_floats(), [&](Index task, float* scratch) {
      float* sums = partial + 2 * width_ * task;
      std::fill_n(sums, 2 * width_, 0.f);
      const Index base = task / parts_ * chunks_.per_frame, part = task % parts_;
      for (Index i = chunks_.per_frame * part / parts_; i < chunks_.per_frame * (part + 1) / parts_; ++i) {
        add(chunks_[base + i], sums, sums + width_, scratch);
      }
    });
  }

  std::vector<double> total(const float* partial, int which, Index frame, Index frames) const {
    std::vector<double> sums(chunks_.channels);
    for (Index task = frame * parts_; task < (frame + frames) * parts_; ++task) {
      for (Index c = 0; c < chunks_.channels; ++c) sums[c] += partial[(2 * task + which) * width_ + c];
    }
    return sums;
  }

 private:
  Chunks chunks_;
  Index width_, parts_;
};

// What both directions of a norm layer share. With no groups it is a batch norm, whose statistics are
// `(1 - share) * prior + share * batch`. `moments` is [sets, 4, channels]: the measured mean and variance and those
// that were used, in one set for a batch norm and one for each frame for a group norm.
struct Norm {
  Tensor scale, shift, share, moments;
  Index groups;
  float eps;
  Activation activation;
  Tensor saved, mask;
  Storage storage;

  Index sets(const Chunks& chunks) const { return groups ? chunks.frames : 1; }

  void check(const Chunks& chunks, int use) const {
    require(groups >= 0 && (groups == 0 || chunks.channels % groups == 0), "groups must divide the channels");
    for (const Tensor* t : {&scale, &shift}) t->check("scale or shift", kFloat, kRead, {chunks.channels});
    share.check("share", kFloat, kOptional, {1});
    moments.check("moments", kFloat, use, {sets(chunks), 4, chunks.channels});
  }

  float batch_share(const Chunks& chunks) const {
    return groups ? 1 : share && chunks.frames * chunks.rows > 1 ? share.floats()[0] : 0;
  }
};

}  // namespace edge_tta
