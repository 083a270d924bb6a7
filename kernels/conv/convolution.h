// What the two algorithms for a dense or grouped convolution have in common.
#pragma once

#include "conv/epilogue.h"
#include "core/window.h"

namespace edge_tta {

// Shapes are [frames, height, width, channels].
struct ConvShape {
  Shape in, out;
  Window window;
  bool transposed;
  Index groups;
  bool quantised;
  Index parts;   // of the input
  bool x_plain;  // it is one contiguous array of float32
};

class Convolution {
 public:
  // The arrays that a run works on. `scale` is that of 8-bit weights, where it lies along the sum.
  struct Operands {
    const std::vector<Pixels>& x;
    const float *weights, *scale;
    FoldedEpilogue epilogue;
    const Repeats& repeats;  // tells which rows of the output may be left out
  };

  virtual ~Convolution() = default;
  virtual Index scratch_floats() const = 0;  // of each thread
  virtual void run(ThreadPool& pool, const Operands& operands) const = 0;
};

std::shared_ptr<Convolution> plan_igemm(const ConvShape& shape);

// Null where the shape does not suit it.
std::shared_ptr<Convolution> plan_winograd(const ConvShape& shape);

}  // namespace edge_tta
