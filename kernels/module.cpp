// The Python module. It is built once for each instruction set, under the name in MODULE_NAME.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "conv/gemm.h"
#include "kernels.h"

namespace nb = nanobind;
using namespace edge_tta;

namespace nanobind::detail {
// Takes any array in main memory, or None, without ever copying it.
template <>
struct type_caster<Tensor> {
  NB_TYPE_CASTER(Tensor, const_name("numpy.ndarray | None"))

  template <class Array>
  bool take(handle source) {
    Array array;
    if (!try_cast(source, array, false)) return false;
    const auto type = array.dtype();
    value.type = type == dtype<float>()      ? kFloat
                 : type == dtype<uint16_t>() ? kBf16
                 : type == dtype<int8_t>()   ? kInt8
                 : type == dtype<uint8_t>()  ? kByte
                                             : 0;
    value.data = const_cast<void*>(static_cast<const void*>(array.data()));
    value.shape.assign(array.shape_ptr(), array.shape_ptr() + array.ndim());
    value.strides.assign(array.stride_ptr(), array.stride_ptr() + array.ndim());
    value.owner = std::make_shared<Array>(array);
    return true;
  }

  template <class Flags>
  bool from_python(handle source, Flags, cleanup_list*) noexcept {
    if (source.is_none()) return true;
    value.writable = take<ndarray<device::cpu>>(source);
    return value.writable || take<ndarray<ro, device::cpu>>(source);
  }
};
}  // namespace nanobind::detail

// Arguments are positional, in the order of the C++ function, and every one may be None.
template <class F, size_t... I>
static void define(nb::module_& m, const char* name, F function, std::index_sequence<I...>) {
  m.def(name, function, (void(I), nb::arg().none())...);
}
template <class R, class... A>
static void define(nb::module_& m, const char* name, R (*function)(Threads, A...)) {
  const auto checked = [function](Threads pool, A... arguments) {
    require(bool(pool), "a pool is required");
    return function(pool, arguments...);
  };
  define(m, name, checked, std::make_index_sequence<1 + sizeof...(A)>{});
}

#define MODULE(name, variable) NB_MODULE(name, variable)
MODULE(MODULE_NAME, m) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  nb::class_<ThreadPool>(m, "Pool").def(nb::init<int>());
  nb::class_<Kernel>(m, "Kernel")
      .def("__call__", [](const Kernel& k) { k.run(); }, nb::call_guard<nb::gil_scoped_release>());
  m.def("sequence", [](std::vector<Kernel> kernels) {
    return Kernel{[kernels = std::move(kernels)] {
      for (const Kernel& kernel : kernels) kernel.run();
    }};
  });
  nb::class_<Activation>(m, "Activation").def(nb::init<std::string, float, float>(), "name"_a, "a"_a = 0, "b"_a = 0);
  nb::class_<Storage>(m, "Storage").def(nb::init<int, double>()).def_prop_ro("sparse", &Storage::sparse);
  nb::class_<Window>(m, "Window").def(nb::init<Window::Pair, Window::Pair, Window::Pair, Window::Pair>());
  nb::class_<Repeats>(m, "Repeats").def(nb::init<>()).def(nb::init<Repeats::Sources, Repeats::Sources>());
  nb::class_<Epilogue>(m, "Epilogue")
      .def(
          nb::init<Tensor, Tensor, Tensor, Tensor, Tensor, float, Tensor, Activation, bool, std::shared_ptr<Repeats>>(),
          "bias"_a.none(), "scale"_a.none(), "shift"_a.none(), "mean"_a.none(), "var"_a.none(), "eps"_a,
          "residual"_a.none(), "activation"_a, "residual_last"_a = false, "repeats"_a = nb::none());
  nb::class_<Norm>(m, "Norm").def(
      nb::init<Tensor, Tensor, Tensor, Tensor, Index, float, Activation, Tensor, Tensor, Storage>(), "scale"_a,
      "shift"_a, "share"_a.none(), "moments"_a.none(), "groups"_a, "eps"_a, "activation"_a, "saved"_a.none(),
      "mask"_a.none(), "storage"_a);

  const auto chunks = [](std::array<Index, 3> shape) {
    require(std::min({shape[0], shape[1], shape[2]}) > 0, "the shape is empty");
    return Chunks(shape[0], shape[1], shape[2]);
  };
  m.def("saved_bytes",
        [=](std::array<Index, 3> shape, Storage storage) { return Store::bytes(chunks(shape), storage); });
  m.def("mask_bytes", [=](std::array<Index, 3> shape) { return chunks(shape).mask_bytes(); });
  m.def("matmul_scratch_bytes", matmul_scratch_bytes);
  m.def("chunk_scratch_bytes",
        [](Index channels) { return 4 * 2 * Chunks(1, kChunkElements, channels).buffer_floats(); });
  m.attr("PANEL") = kPanel;
  m.attr("CHUNK") = kChunkElements;
  m.def("glance", glance);
  define(m, "imitate", imitate, std::make_index_sequence<9>{});
  m.def("row_maxima", row_maxima, "scores"_a, "gate"_a.none(), "bar"_a, "best"_a);
  m.def("rows_reaching", rows_reaching);
  m.def("nms", nms);
  m.def("resample", resample);
  m.def("find_repeats", find_repeats);
  m.def("conv_scratch_bytes", conv_scratch_bytes);

#define KERNEL(name) define(m, #name, name)
  KERNEL(activate);
  KERNEL(activate_backward);
  KERNEL(combine);
  KERNEL(conv);
  KERNEL(depthwise);
  KERNEL(layer_norm);
  KERNEL(layer_norm_backward);
  KERNEL(matmul);
  KERNEL(max_pool);
  KERNEL(max_pool_backward);
  KERNEL(norm);
  KERNEL(norm_backward);
  KERNEL(pack);
  KERNEL(pixels);
  KERNEL(softmax);
  KERNEL(softmax_backward);
  KERNEL(transpose_weights);
  KERNEL(unpack);
  KERNEL(weight_gradient);
}
