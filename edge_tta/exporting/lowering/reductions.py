"""Rules for sums, means and maxima along axes, and for softmax."""

import math
from collections.abc import Collection

import numpy as np

from edge_tta_runtime.graph.ir import Term
from edge_tta_runtime.graph.ops import Kind

from .arithmetic import apply, negated, subtract
from .builder import Builder, Node, Rule, Tensor, Unsupported, broadcast, laid_out, memory_order

MAX_TAPS = 256  # of a max pool, which saves its winner in one byte


def total(graph: Builder, x: Tensor, axes: Collection[int], factor: float = 1.0, squares: bool = False) -> Tensor:
    out = laid_out([1 if axis in axes else extent for axis, extent in enumerate(x.shape)], memory_order(x.view))
    factor *= x.factor ** (1 + squares)
    return graph.sum(out, [Term(broadcast(out, x.shape), x.view, x.view if squares else None, factor)])


def maximum(graph: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    """Max pooling along one axis after another, in as many stages as the length of each needs."""
    for axis in sorted(axes):
        while (extent := x.shape[axis]) > 1:
            x = graph.dense(x)
            taps, inner = min(extent, MAX_TAPS), x.view.strides[axis]
            outer, count = x.view.size // (extent * inner), -(-extent // taps)
            out = laid_out([*x.shape[:axis], count, *x.shape[axis + 1 :]], memory_order(x.view))
            window = {"kernel": [1, taps], "stride": [1, taps], "dilation": [1, 1], "padding": [0, 0]}
            sizes = {"from": [outer, extent, inner], "to": [outer, count, inner]}
            x = graph.emit(Kind.MAX_POOL, {"x": x.view.name}, out, **window, **sizes)
    return x


def _reduce(graph: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    axes = range(2, x.ndim) if node.type.startswith("Global") else node.setting(1, "axes")
    if not axes and node.attrs.get("noop_with_empty_axes"):
        raise Unsupported
    axes = {axis % x.ndim for axis in axes or range(x.ndim)}
    if node.type in ("ReduceMax", "GlobalMaxPool"):
        result = maximum(graph, x, axes)
    elif node.type == "ReduceMin":
        result = negated(maximum(graph, negated(x), axes))
    elif node.type in ("ReduceMean", "GlobalAveragePool"):
        result = total(graph, x, axes, 1 / math.prod(x.shape[axis] for axis in axes))
    else:
        result = total(graph, x, axes, squares=node.type != "ReduceSum")
        result = apply(graph, result, "power", 0.5) if node.type == "ReduceL2" else result
    if node.attrs.get("keepdims", 1):
        return result
    return graph.reshape(result, np.delete(x.shape, list(axes)).tolist())


def _softmax(graph: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    axis, shape = node.attrs.get("axis", -1 if graph.opset >= 13 else 1) % x.ndim, x.shape
    if graph.opset < 13:  # it then ran over all the axes from this one on
        x = graph.reshape(x, [*shape[:axis], math.prod(shape[axis:])])
    if node.type == "LogSoftmax":  # the log of a softmax would be minus infinity wherever that underflows
        shifted = subtract(graph, x, maximum(graph, x, [axis]))
        result = subtract(graph, shifted, apply(graph, total(graph, apply(graph, shifted, "exp"), [axis]), "log"))
    else:
        view = graph.last(x, axis).view
        result = graph.emit(Kind.SOFTMAX, {"x": view.name}, view, shape=[view.size // x.shape[axis], x.shape[axis]])
    return result if result.shape == shape else graph.reshape(result, shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduce),
    **{f"Reduce{name}": _reduce for name in ("L2", "Max", "Mean", "Min", "Sum", "SumSquare")},
}
