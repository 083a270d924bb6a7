// Dense and grouped convolution: checks the arguments and picks the algorithm.
#include "conv/convolution.h"

#include "conv/gemm.h"
#include "kernels.h"

namespace edge_tta {

static std::shared_ptr<Convolution> plan(const ConvShape& shape) {
  const auto winograd = plan_winograd(shape);
  return winograd ? winograd : plan_igemm(shape);
}

Kernel conv(Threads pool, Tensor x, Tensor weights, Tensor weight_scale, Tensor out, Window window, bool transposed,
            Epilogue epilogue) {
  x.check("x", kReal, kRead, {-1, -1, -1, -1});
  out.check("out", kReal, kWrite, {x.shape[0], -1, -1, -1});
  weights.check("weights", kFloat | kInt8, kRead, {-1, -1, window.taps(), -1, -1});
  const bool quantised = weights.type == kInt8;
  const Index groups = weights.shape[0], per_word = quantised ? 4 : 1;
  require(x.shape[3] % groups == 0 && out.shape[3] % groups == 0, "groups must divide the channels");
  weights.check(
      "weights", weights.type, kRead,
      {-1, ceil_div(out.shape[3] / groups, kPanel), -1, ceil_div(x.shape[3] / groups, per_word), kPanel * per_word});
  weight_scale.check("weight_scale", kFloat, quantised ? kRead : kOptional, {(transposed ? x : out).shape[3]});
  require(quantised || !weight_scale, "float weights take no scale");
  epilogue.check(out);
  const auto algorithm = plan({x.shape, out.shape, window, transposed, groups, quantised, x.type == kBf16});
  return {[=] {
    const float* scale = weight_scale.floats();
    algorithm->run(*pool, {x.reals(), weights.floats(), transposed ? scale : nullptr,
                           epilogue.fold(*pool, out, transposed ? nullptr : scale)});
  }};
}

// What `conv` takes of each thread's scratch, for channels-last shapes.
Index conv_scratch_bytes(Shape in, Shape out, Window window, bool transposed, Index groups, bool quantised,
                         bool x_bf16) {
  require(in.size() == 4 && out.size() == 4 && groups > 0, "a shape must have four axes");
  for (const Shape* shape : {&in, &out})
    require(*std::min_element(shape->begin(), shape->end()) > 0, "a shape is empty");
  return 4 * plan({in, out, window, transposed, groups, quantised, x_bf16})->scratch_floats();
}

}  // namespace edge_tta
