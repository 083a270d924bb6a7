"""Rules for max pooling, and for unpooling by its indices.

Buffers hold real values only. So indices are never computed: each is one of a few constants, one for each tap of its
window, and a mask that is 1 at the winning tap chooses among them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_tta_runtime.graph.ir import Term, View
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.info import Array

from . import fallback
from .arithmetic import apply, multiply, subtract
from .builder import Builder, Node, Rule, Tensor, Unsupported, Value, broadcast, sliced
from .layers import slide
from .reductions import MAX_TAPS, maximum
from .shapes import concatenate, padded

_MAX_INDEXED_TAPS = 49  # each is weighted by a power of four, within float32's range
# These keep each element in its place in row-major order.
_IN_ORDER = ("Add", "Sub", "Mul", "Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Indices:
    candidates: list[Array]  # what they would be if each tap won
    mask: Tensor  # (taps, *pooled shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.candidates[0].shape


def _taps(view: View, pooled: tuple[int, ...], window: dict[str, Any]) -> View:
    """(kernel height, kernel width, *pooled)."""
    steps = view.strides[2:]
    within, between = ([a * b for a, b in zip(steps, window[key], strict=True)] for key in ("dilation", "stride"))
    return view._replace(shape=(*window["kernel"], *pooled), strides=(*within, *view.strides[:2], *between))


def _positions(view: View) -> Array:
    steps = zip(np.indices(view.shape, np.int64, sparse=True), view.strides, strict=True)
    return np.asarray(view.offset + sum(index * stride for index, stride in steps))


def _indices(graph: Builder, x: Tensor, pooled: tuple[int, ...], window: dict[str, Any]) -> Value:
    count = math.prod(window["kernel"])
    candidates = _positions(_taps(View.of("", x.shape), pooled, window)).reshape(count, *pooled)
    candidates = candidates - window["padding"][0] * x.shape[3] - window["padding"][1]  # a tap outside never wins
    if count == 1:
        return candidates[0]
    widths = [(0, 0), (0, 0)]
    for axis, (extent, before) in enumerate(zip(x.shape[2:], window["padding"], strict=True)):
        reach = (pooled[2 + axis] - 1) * window["stride"][axis] + (window["kernel"][axis] - 1) * window["dilation"][
            axis
        ]
        widths.append((before, max(reach + 1 - before - extent, 0)))
    x = padded(graph, x, widths, -math.inf) if np.any(widths) else x
    taps = graph.dense(Tensor(_taps(x.view, pooled, window)), [0, 1, 2, 4, 5, 3])
    taps = graph.reshape(taps, [count, *pooled])

    def is_largest(values: Tensor) -> Tensor:
        return apply(graph, subtract(graph, values, maximum(graph, values, [0])), "step")

    ranks = np.arange(count, 0, -1, dtype=np.float32).reshape(-1, 1, 1, 1, 1)  # of equal values, the first wins
    return Indices(list(candidates), is_largest(multiply(graph, is_largest(taps), ranks)))


def _pooled(graph: Builder, x: Tensor, out: View, attrs: dict[str, Any]) -> Tensor:
    if math.prod(attrs["kernel"]) > MAX_TAPS:  # along the rows, and then down the columns
        idle, middle = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0}, [attrs["from"][0], *attrs["to"][1:]]
        rows = {**attrs, "to": middle, **{key: [value, attrs[key][1]] for key, value in idle.items()}}
        x = graph.emit(Kind.MAX_POOL, {"x": x.view.name}, View.of("", middle), **rows)
        attrs = {**attrs, "from": middle, **{key: [attrs[key][0], value] for key, value in idle.items()}}
    return graph.emit(Kind.MAX_POOL, {"x": x.view.name}, out, **attrs)


def _max_pool(graph: Builder, node: Node) -> Value:
    kernel = node.attrs["kernel_shape"]
    x, out, attrs = slide(graph, node, kernel, node.inputs[0].shape[1])
    if max(kernel) > MAX_TAPS:
        raise Unsupported
    result = _pooled(graph, x, out, attrs)
    if not any(node.proto.output[1:]):
        return result
    if len(kernel) != 2 or math.prod(kernel) > _MAX_INDEXED_TAPS or node.attrs.get("storage_order"):
        raise Unsupported
    return [result, _indices(graph, x, out.shape, attrs)]


def _target(positions: Array) -> View:
    """The view that visits these positions, each once."""
    strides = [int(np.diff(positions, axis=axis).flat[0]) if n > 1 else 0 for axis, n in enumerate(positions.shape)]
    view = View("", int(positions.flat[0]), positions.shape, tuple(strides))
    if not np.array_equal(_positions(view), positions) or np.bincount(positions.ravel()).max() > 1:
        raise ValueError("its indices are not those of one max pool")
    return view


def _scatter(graph: Builder, indices: Indices, values: Value, size: int) -> Tensor:
    """Zeros, with each value at its index."""
    count, *pooled = indices.mask.shape
    positions = np.reshape(indices.candidates, indices.mask.shape)
    margin = max(0, -int(positions.min()))  # for the taps that lie outside
    out = View.of("", [margin + max(size, int(positions.max()) + 1)])
    targets = [_target(each[None] + margin) for each in positions]
    values = graph.reshape(graph.tensor(values), [1, *pooled])

    def terms(mask: Tensor, source: Tensor) -> list[Term]:
        return [
            Term(target, sliced(mask.view, 0, tap, 1), source.view, mask.factor * source.factor)
            for tap, target in enumerate(targets)
        ]

    mask, extra = indices.mask, []
    if np.bincount(positions.ravel() + margin).max() > 1:
        # Of overlapping windows that chose one place, the last writes it, and that is the one with the earliest tap.
        weights = 0.25 ** np.arange(count, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
        ones = Tensor(broadcast(graph.tensor(np.float32(1)).view, values.shape))
        claims = graph.sum(out, terms(multiply(graph, mask, weights), ones))
        seen = concatenate(graph, [Tensor(target._replace(name=claims.view.name)) for target in targets], 0)
        mask = multiply(graph, mask, apply(graph, subtract(graph, 2 * weights, seen), "step"))
        if graph.follows_autograd:  # which gives the gradient to the windows that were overwritten too
            nothing = subtract(graph, values, apply(graph, values, "detach"))
            extra = terms(subtract(graph, indices.mask, mask), nothing)
    return Tensor(sliced(graph.sum(out, [*terms(mask, values), *extra]).view, 0, margin, size))


def use_indices(graph: Builder, node: Node) -> Value:
    """Any node that reads a max pool's indices."""
    found = [value for value in node.inputs if isinstance(value, Indices)]
    indices, x = found[0], node.inputs[0]
    if node.type == "MaxUnpool":
        kernel = node.attrs["kernel_shape"]
        steps = zip(x.shape[2:], node.attrs.get("strides", [1] * len(kernel)), kernel, strict=True)
        shape = node.setting(2, "", [*x.shape[:2], *((extent - 1) * stride + side for extent, stride, side in steps)])
        return graph.reshape(_scatter(graph, indices, x, math.prod(shape)), shape)
    into_zeros = isinstance(x, np.ndarray) and x.ndim == 1 and not x.any()
    if node.type in ("ScatterND", "ScatterElements") and into_zeros:
        return _scatter(graph, indices, node.inputs[2], len(x))
    if node.type in _IN_ORDER and len(found) == 1 and not any(isinstance(value, Tensor) for value in node.inputs):
        position = next(index for index, value in enumerate(node.inputs) if value is indices)
        run = fallback.runner(graph, node, {position: indices.candidates[0]})
        candidates = [run({position: each})[0] for each in indices.candidates]
        if candidates[0].size == indices.candidates[0].size:
            return replace(indices, candidates=candidates)
    raise ValueError("it uses a max pool's indices for something other than unpooling")


RULES: dict[str, Rule] = {"MaxPool": _max_pool}
