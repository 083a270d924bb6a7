// Dense and grouped convolution: checks the arguments and picks the algorithm.
#include "conv/convolution.h"

#include "conv/gemm.h"
#include "kernels.h"

namespace edge_tta {

static std::shared_ptr<Convolution> plan(const ConvShape& shape) {
  const auto winograd = plan_winograd(shape);
  return winograd ? winograd : plan_igemm(shape);
}

// The input is `parts` joined along their channels. They, the residual and `out` may be slices of wider arrays.
Kernel conv(Threads pool, std::vector<Tensor> parts, Tensor weights, Tensor weight_scale, Tensor out, Window window,
            bool transposed, Epilogue epilogue) {
  require(!parts.empty(), "x is required");
  Shape in{-1, -1, -1, 0};
  std::vector<Pixels> x;
  for (const Tensor& part : parts) {
    part.check_pixels("x", kRead, {in[0], in[1], in[2], -1});
    in = {part.shape[0], part.shape[1], part.shape[2], in[3] + part.shape[3]};
    x.push_back(part.pixels());
  }
  out.check_pixels("out", kWrite, {in[0], -1, -1, -1});
  weights.check("weights", kFloat | kInt8, kRead, {-1, -1, window.taps(), -1, -1});
  const bool quantised = weights.type == kInt8;
  const Index groups = weights.shape[0], per_word = quantised ? 4 : 1;
  require(in[3] % groups == 0 && out.shape[3] % groups == 0, "groups must divide the channels");
  weights.check(
      "weights", weights.type, kRead,
      {-1, ceil_div(out.shape[3] / groups, kPanel), -1, ceil_div(in[3] / groups, per_word), kPanel * per_word});
  weight_scale.check("weight_scale", kFloat, quantised ? kRead : kOptional, {(transposed ? in : out.shape)[3]});
  require(quantised || !weight_scale, "float weights take no scale");
  epilogue.check(out);
  require(groups == 1 || x.size() == 1, "a grouped convolution takes its input in one part");
  require(!epilogue.repeats || (in[0] == 1 && !transposed), "repeats are followed forwards, in one frame");
  const bool plain = x.size() == 1 && !x[0].values.bf16 && x[0].pitch == in[3];
  const auto algorithm = plan({in, out.shape, window, transposed, groups, quantised, Index(x.size()), plain});
  return {[=, owners = parts, repeats = epilogue.repeats ? epilogue.repeats : std::make_shared<Repeats>()] {
    repeats->follow(window, out.shape[1]);
    const float* scale = weight_scale.floats();
    algorithm->run(*pool, {x, weights.floats(), transposed ? scale : nullptr,
                           epilogue.fold(*pool, out, transposed ? nullptr : scale), *repeats});
    repeats->copy(*pool, out.pixels(), out.shape[2]);
  }};
}

// What `conv` takes of each thread's scratch, for channels-last shapes.
Index conv_scratch_bytes(Shape in, Shape out, Window window, bool transposed, Index groups, bool quantised, Index parts,
                         bool x_plain) {
  require(in.size() == 4 && out.size() == 4 && groups > 0, "a shape must have four axes");
  for (const Shape* shape : {&in, &out})
    require(*std::min_element(shape->begin(), shape->end()) > 0, "a shape is empty");
  return 4 * plan({in, out, window, transposed, groups, quantised, parts, x_plain})->scratch_floats();
}

}  // namespace edge_tta
