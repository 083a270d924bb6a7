// Every function that Python can call. Each is described where it is defined.
#pragma once

#include <tuple>

#include "conv/epilogue.h"
#include "core/window.h"
#include "ops/norm.h"

namespace edge_tta {

// conv/convolution.cpp
Kernel conv(Threads pool, std::vector<Tensor> parts, Tensor weights, Tensor weight_scale, Tensor out, Window window,
            bool transposed, Epilogue epilogue);
Index conv_scratch_bytes(Shape in, Shape out, Window window, bool transposed, Index groups, bool quantised, Index parts,
                         bool x_plain);

// conv/dwconv.cpp
Kernel depthwise(Threads pool, Tensor x, Tensor weights, Tensor out, Window window, bool transposed, Epilogue epilogue);

// conv/repeats.cpp
Kernel find_repeats(Tensor x, std::shared_ptr<Repeats> repeats);

// conv/weights.cpp
Kernel transpose_weights(Threads pool, Tensor weights, Tensor out);
Kernel weight_gradient(Threads pool, Tensor x, Tensor gradient, Tensor out, Window window);

// ops/detection.cpp
void row_maxima(Tensor scores, Tensor gate, float bar, Tensor best);
std::vector<Index> rows_reaching(Tensor scores, float bar);
std::vector<Index> nms(Tensor boxes, Tensor classes, float iou, Index most);

// ops/glance.cpp
std::tuple<std::array<float, 4>, std::vector<float>> glance(Tensor frame, Tensor rows, Tensor layout);

// ops/imitate.cpp
Kernel imitate(Tensor picture, Tensor down, Tensor across, Tensor colours, Tensor gain, Tensor veil, bool squares,
               Tensor grain, Tensor out);

// ops/matmul.cpp
Index matmul_scratch_bytes(Index rows, Index depth);
Kernel matmul(Threads pool, Tensor out, Tensor a, Tensor b, Tensor c, float factor);

// ops/norm.cpp
Kernel norm(Threads pool, Tensor x, Tensor residual, Tensor out, Tensor mean, Tensor var, Norm layer);
Kernel norm_backward(Threads pool, Tensor gradient, Tensor addend, Tensor out, Tensor branch, Tensor scale_gradient,
                     Tensor shift_gradient, Norm layer);

// ops/pointwise.cpp
Kernel activate(Threads pool, Tensor x, Tensor residual, Tensor out, Activation activation, Tensor saved, Tensor mask,
                Storage storage);
Kernel activate_backward(Threads pool, Tensor gradient, Tensor out, Activation activation, Tensor saved, Tensor mask,
                         Storage storage);
Kernel pixels(Threads pool, Tensor x, Tensor factor, Tensor term, Tensor out);
Kernel pack(Threads pool, Tensor x, Tensor saved, Storage storage);
Kernel unpack(Threads pool, Tensor saved, Tensor out, Storage storage);

// ops/pooling.cpp
Kernel max_pool(Threads pool, Tensor x, Tensor out, Tensor winners, Window window);
Kernel max_pool_backward(Threads pool, Tensor gradient, Tensor winners, Tensor out, Window window);

// ops/resample.cpp
Kernel resample(std::vector<std::tuple<Tensor, int, int>> planes, std::array<double, 4> row_axis,
                std::array<double, 4> column_axis, Tensor matrix, Tensor out, bool cubic, bool antialias);

// ops/rows.cpp
Kernel layer_norm(Threads pool, Tensor x, Tensor scale, Tensor shift, Tensor out, float eps, Tensor saved,
                  Tensor inverses, Storage storage);
Kernel layer_norm_backward(Threads pool, Tensor gradient, Tensor addend, Tensor scale, Tensor out,
                           Tensor scale_gradient, Tensor shift_gradient, Tensor saved, Tensor inverses,
                           Storage storage);
Kernel softmax(Threads pool, Tensor x, Tensor out);
Kernel softmax_backward(Threads pool, Tensor gradient, Tensor y, Tensor out);

// ops/strided.cpp
Kernel combine(Threads pool, Tensor out, Tensor a, Tensor b, Tensor c, float factor);

}  // namespace edge_tta
