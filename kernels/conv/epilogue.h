// What follows a convolution in the same pass: bias, a batch norm with fixed statistics, a residual, an activation.
#pragma once

#include "conv/quantiser.h"
#include "conv/repeats.h"
#include "core/activation.h"
#include "core/thread_pool.h"

namespace edge_tta {

// Finished sums that are still in the L1 cache: a row for each of some evenly spaced pixels of one frame.
struct Sums {
  const float* data;
  Index pitch, rows, channel, columns;
  Index frame, pixel, step;
  Index ahead;                 // how many pixels on the next outputs lie
  const float *factor, *term;  // from `channel` on
  // Where each row of the input had a range of its own: those, and the weights' column sums.
  const Range* ranges = nullptr;
  const float* column_sums = nullptr;
};

// An epilogue that is ready to run.
struct FoldedEpilogue {
  Pixels out, residual;
  const float *factor, *term;
  Activation activation;
  bool residual_last;

  void write(const Sums& sums) const;
};

struct Epilogue {
  Tensor bias, scale, shift, mean, var;
  float eps;
  Tensor residual;
  Activation activation;
  bool residual_last;                // it is added after the activation, not before
  std::shared_ptr<Repeats> repeats;  // if given, rows that repeat are copied. Depthwise convolutions compute them all

  void check(const Tensor& out) const;

  // Folds everything per channel into a factor and a term. It is redone on each run, so new values apply at once.
  FoldedEpilogue fold(ThreadPool& pool, const Tensor& out, const float* weight_scale) const;
};

}  // namespace edge_tta
