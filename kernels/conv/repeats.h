// Rows of a frame that are all the same, as a letterbox's bars are.
//
// Where a window sees only such rows, its outputs repeat too, so a convolution computes one row and copies it. They are
// found anew in each frame, by exact comparison, so nothing in a picture can be missed.
#pragma once

#include "core/thread_pool.h"
#include "core/window.h"

namespace edge_tta {

struct Rows {
  Index first = 0, end = 0;
};

// Those of one image or of one convolution's output, in a batch of one frame.
class Repeats {
 public:
  using Sources = std::vector<std::shared_ptr<Repeats>>;

  // For a convolution: the repeats of all that its input, and its residual, were made from.
  Repeats(Sources x = {}, Sources residual = {}) : x_(std::move(x)), residual_(std::move(residual)) {}

  void find(const uint8_t* image, Index rows, Index row_bytes);
  void follow(const Window& window, Index out_rows);

  // What is left to compute of some rows, once those that will be copied are taken off their ends.
  Rows needed(Rows rows) const;

  // Fills the rest of each run from its first row.
  void copy(ThreadPool& pool, const Pixels& out, Index width) const;

 private:
  Sources x_, residual_;
  std::array<Rows, 2> runs_;  // near the top, and near the bottom
};

}  // namespace edge_tta
