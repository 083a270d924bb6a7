"""Rules for the operators that have weights: convolutions, matrix products and norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.graph import weights as layouts
from edge_tta_runtime.graph.ir import Term, View
from edge_tta_runtime.graph.ops import Kind

from .arithmetic import add, multiply
from .builder import Builder, Node, Rule, Tensor, Unsupported, Value, broadcast, laid_out, memory_order

UNMEASURED = "no statistics were measured"  # the doc string of a batch norm that was put back as the identity
_CHANNELS_LAST = (0, 2, 3, 1)
_POINTWISE = {"kernel": [1, 1], "stride": [1, 1], "dilation": [1, 1], "padding": [0, 0]}
_SMALL_WEIGHTS = 1 << 18  # on one pixel, such a layer costs nothing in float32; squeeze-and-excite needs its precision


def _frame(graph: Builder, x: Value) -> Tensor:
    """One channels-last image, with a one-dimensional signal as a column."""
    if x.shape[0] != 1 or x.ndim not in (3, 4):
        raise Unsupported
    x = graph.tensor(x)
    return graph.dense(x if x.ndim == 4 else graph.reshape(x, [*x.shape, 1]), _CHANNELS_LAST)


def _window(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """The window's attributes in two dimensions, and the size of the output."""
    rank, mode = len(sizes), node.attrs.get("auto_pad", b"NOTSET")
    strides, dilations = (node.attrs.get(key, [1] * rank) for key in ("strides", "dilations"))
    pads, extra = node.attrs.get("pads", [0] * 2 * rank), node.attrs.get("output_padding", [0] * rank)
    transposed, wanted = node.type == "ConvTranspose", node.attrs.get("output_shape")
    padding, outputs = [], []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span, before, total = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis], pads[axis] + pads[axis + rank]
        spread = (size - 1) * stride + span + extra[axis]  # of a transposed convolution, before its padding comes off
        if wanted or mode.startswith(b"SAME"):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            if transposed:
                total = spread - (wanted[axis - rank] if wanted else min(size * stride, spread))
            before = max(total // 2 if mode == b"SAME_UPPER" else total - total // 2, 0)
        count = (size + total - span) // stride + 1
        if transposed:
            count = spread - total
        elif node.attrs.get("ceil_mode") and (size + total - span) % stride and count * stride < size + before:
            count += 1
        padding.append(before)
        outputs.append(count)
    filler = [1] * (2 - rank)
    window = {"kernel": [*kernel, *filler], "stride": [*strides, *filler], "dilation": [*dilations, *filler]}
    return {**window, "padding": padding + [0] * (2 - rank)}, outputs


def _weighted(graph: Builder, x: Tensor, weights: Value, bias: Value, origin: str, out: View, **attrs: Any) -> Tensor:
    """A convolution op on the buffer of `x`, with weights in PyTorch's shape."""
    inputs, parameter = {"x": x.view.name}, graph.parameter(weights)
    if parameter is not None and graph.parameters[parameter].shape[:2] == weights.shape[:2]:
        inputs["parameter"], weights = parameter, graph.arrays[parameter]
    elif isinstance(weights, Tensor):
        raise Unsupported
    if bias is not None:
        inputs["bias"] = graph.vector(bias, attrs["to"][2])
    small = math.prod(attrs["to"][:2]) == 1 and weights.size < _SMALL_WEIGHTS
    stays_float = parameter or small or attrs["transposed"] or layouts.is_depthwise(weights.shape, attrs["groups"])
    if graph.int8 and not stays_float:
        weights, scale = layouts.quantise(weights)
        inputs["weight_scale"] = graph.constant(scale)
    inputs["weights"] = graph.constant(layouts.pack(weights, attrs["groups"], attrs["transposed"]))
    layer = graph.layer(origin, "linear" if weights.ndim == 2 else "conv", attrs["to"][2], x.view.size)
    return graph.emit(Kind.CONV, inputs, out, layer=layer, **attrs)


def slide(graph: Builder, node: Node, kernel: Sequence[int], channels: int) -> tuple[Tensor, View, dict[str, Any]]:
    x = _frame(graph, node.inputs[0])
    window, sizes = _window(node, node.inputs[0].shape[2:], kernel)
    out = laid_out([1, channels, *sizes], [0, *range(2, 2 + len(sizes)), 1])
    return x, out, {**window, "from": [*x.shape[2:], x.shape[1]], "to": [*[*sizes, 1][:2], channels]}


def _conv(graph: Builder, node: Node) -> Tensor:
    weights, groups, transposed = node.inputs[1], node.attrs.get("group", 1), node.type == "ConvTranspose"
    x, out, attrs = slide(graph, node, weights.shape[2:], weights.shape[1] * groups if transposed else weights.shape[0])
    return _weighted(
        graph, x, weights, node.input(2), node.origins[1], out, groups=groups, transposed=transposed, **attrs
    )


def _flipped(value: Value) -> Value:
    return value.transposed([1, 0]) if isinstance(value, Tensor) else value.T


def _product(graph: Builder, a: Value, b: Value, bias: Value, origin: str) -> Tensor:
    """`a @ b + bias`."""
    if isinstance(a, Tensor) and b.ndim == 2:
        x = graph.last(a, -1)
        rows, (inputs, outputs) = x.view.size // x.shape[-1], b.shape
        order = [*(axis for axis in memory_order(x.view) if axis != x.ndim - 1), x.ndim - 1]
        sizes = {"from": [rows, 1, inputs], "to": [rows, 1, outputs], "groups": 1, "transposed": False}
        fits = bias is not None and math.prod(bias.shape) == outputs == bias.shape[-1] and bias.ndim <= x.ndim
        fused = fits and (not isinstance(bias, Tensor) or graph.parameter(bias))
        try:
            out = laid_out([*x.shape[:-1], outputs], order)
            result = _weighted(graph, x, _flipped(b), bias if fused else None, origin, out, **sizes, **_POINTWISE)
            return result if fused or bias is None else add(graph, result, bias)
        except Unsupported:
            pass
    if min(a.ndim, b.ndim) < 2:
        raise Unsupported
    a, b = (graph.dense(x) if x.view.repeats else x for x in map(graph.tensor, (a, b)))
    outer = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = View.of("", [*outer, a.shape[-2], b.shape[-1]])
    left, right = (broadcast(x.view, [*outer, *x.shape[-2:]]) for x in (a, b))
    result = graph.sum(out, [Term(out, left, right, a.factor * b.factor, matmul=True)])
    return result if bias is None else add(graph, result, bias)


def _gemm(graph: Builder, node: Node) -> Tensor:
    a, b = (
        _flipped(x) if node.attrs.get(key) else x for x, key in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    bias, alpha, beta = node.input(2), node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    if not isinstance(a, Tensor) or (isinstance(bias, Tensor) and beta != 1):
        raise Unsupported
    bias = bias if bias is None or beta == 1 else bias * np.float32(beta)
    return _product(graph, multiply(graph, a, np.float32(alpha)), b, bias, node.origins[1])


def _affine(
    graph: Builder, node: Node, x: Tensor, kind: str, channels: int, origin: str
) -> tuple[dict[str, str], dict[str, Any]]:
    shift = np.zeros(channels, np.float32) if node.input(2) is None else node.inputs[2]
    inputs = {"x": x.view.name, "scale": graph.vector(node.inputs[1], channels), "shift": graph.vector(shift, channels)}
    attrs = {"shape": [x.view.size // channels, channels], "eps": node.attrs.get("epsilon", 1e-5)}
    details = {"epsilon": attrs["eps"], "has_statistics": node.proto.doc_string != UNMEASURED}
    return inputs, {**attrs, "layer": graph.layer(origin, kind, channels, x.view.size, **details)}


def _batch_norm(graph: Builder, node: Node) -> Tensor:
    x, mean, var = graph.last(node.inputs[0], 1), *node.inputs[3:]
    if node.attrs.get("training_mode") or isinstance(mean, Tensor) or isinstance(var, Tensor):
        raise Unsupported
    origin = node.origins[3 if node.origins[3].endswith(".running_mean") else 1]
    inputs, attrs = _affine(graph, node, x, "batch_norm", x.shape[1], origin)
    graph.statistics[attrs["layer"]] = mean, var
    return graph.emit(Kind.NORM, inputs, x.view, groups=0, **attrs)


def _group_norm(graph: Builder, node: Node) -> Tensor:
    x = graph.last(node.inputs[0], 1)
    if x.shape[0] != 1 or math.prod(node.inputs[1].shape) != x.shape[1]:
        raise Unsupported
    inputs, attrs = _affine(graph, node, x, "group_norm", x.shape[1], node.origins[1])
    return graph.emit(Kind.NORM, inputs, x.view, groups=node.attrs.get("num_groups", x.shape[1]), **attrs)


def _layer_norm(graph: Builder, node: Node) -> Tensor:
    axis = node.attrs.get("axis", -1) % node.inputs[0].ndim
    x = graph.last(node.inputs[0], -1) if axis == node.inputs[0].ndim - 1 else graph.contiguous(node.inputs[0])
    inputs, attrs = _affine(graph, node, x, "layer_norm", math.prod(x.shape[axis:]), node.origins[1])
    return graph.emit(Kind.LAYER_NORM, inputs, x.view, **attrs)


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv,
    "MatMul": lambda graph, node: _product(graph, node.input(0), node.input(1), node.input(2), node.origins[1]),
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
}
