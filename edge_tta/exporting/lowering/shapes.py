"""Rules for operators that only move values, or that mix them with fixed weights along each axis."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from edge_tta_runtime.graph.ir import Term, View
from edge_tta_runtime.info import Array

from .arithmetic import add
from .builder import Builder, Node, Rule, Tensor, Unsupported, Value, broadcast, laid_out, memory_order, sliced
from .fallback import runner

_BANDS = 8


def _reshape(graph: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    stand_in = np.broadcast_to(np.zeros((), bool), x.shape)
    if node.type == "Reshape":
        wanted = node.setting(1, "shape")
        shape = stand_in.reshape([extent or x.shape[axis] for axis, extent in enumerate(wanted)]).shape
    elif node.type == "Flatten":
        axis = node.attrs.get("axis", 1)
        shape = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    else:
        axes = node.setting(1, "axes")
        axes = None if axes is None else tuple(np.ravel(axes))
        shape = (stand_in.squeeze(axes) if node.type == "Squeeze" else np.expand_dims(stand_in, axes or ())).shape
    return graph.reshape(x, shape)


def _slice(graph: Builder, node: Node) -> Value:
    x, starts, ends = node.inputs[0], node.setting(1, "starts"), node.setting(2, "ends")
    axes, steps = node.setting(3, "axes", range(len(starts))), node.setting(4, "steps", [1] * len(starts))
    view = x.view
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        kept = range(view.shape[axis])[start:end:step]
        view = sliced(view, axis, kept.start, len(kept), step)
    return Tensor(view, x.factor) if view.size else np.zeros(view.shape, np.float32)


def _split(graph: Builder, node: Node) -> list[Value]:
    x, axis = node.inputs[0], node.attrs.get("axis", 0)
    sequence, extent = node.type == "SplitToSequence", x.shape[axis]
    sizes = node.setting(1, "split", 1 if sequence else -(-extent // len(node.proto.output)))
    sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)] if isinstance(sizes, int) else sizes
    parts = [Tensor(sliced(x.view, axis, sum(sizes[:index]), size), x.factor) for index, size in enumerate(sizes)]
    if sequence and node.input(1) is None and not node.attrs.get("keepdims", 1):
        parts = [graph.reshape(part, np.delete(part.shape, axis).tolist()) for part in parts]
    return [parts] if sequence else parts


def concatenate(graph: Builder, values: Sequence[Value], axis: int) -> Tensor:
    parts = [graph.tensor(value) for value in values if math.prod(value.shape)]
    if len(parts) == 1:
        return parts[0]
    leader = max(parts, key=lambda part: (part.view.name in graph.buffers, part.view.size))
    shape, order = list(leader.shape), memory_order(leader.view)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out, terms, start = laid_out(shape, order), [], 0
    for part in parts:
        terms.append(Term(sliced(out, axis, start, part.shape[axis]), part.view, None, part.factor))
        start += part.shape[axis]
    return graph.sum(out, terms, disjoint=True)


def _gather(graph: Builder, node: Node) -> Tensor:
    x, indices = node.inputs
    if isinstance(indices, Tensor):
        raise Unsupported
    axis = node.attrs.get("axis", 0) % x.ndim
    if indices.size == 1:
        picked = Tensor(sliced(x.view, axis, indices.item() % x.shape[axis], 1), x.factor)
    else:
        picked = along_axis(graph, x, axis, np.eye(x.shape[axis], dtype=np.float32)[indices.ravel()])
    return graph.reshape(picked, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_nd(graph: Builder, node: Node) -> Tensor:
    """Where the indices form a grid, as in PyTorch's adaptive pooling, each axis is gathered by itself."""
    x, indices = node.inputs
    if isinstance(indices, Tensor) or node.attrs.get("batch_dims"):
        raise Unsupported
    *grid, depth = indices.shape
    order: list[int] = []
    for axis in range(depth):
        index = indices[..., axis]
        varies = [other for other in range(len(grid)) if np.ptp(index, axis=other).any()]
        if set(varies) & set(order):
            raise Unsupported
        order += varies
        picks = index[tuple(slice(None) if other in varies else 0 for other in range(len(grid)))]
        x = along_axis(graph, x, axis, np.eye(x.shape[axis], dtype=np.float32)[np.ravel(picks)])
    extents, rest = [grid[axis] for axis in order], x.shape[depth:]
    constant = [axis for axis in range(len(grid)) if axis not in order]
    x = graph.reshape(x, [*extents, *[1] * len(constant), *rest])
    x = x.transposed([*np.argsort(order + constant).tolist(), *range(len(grid), x.ndim)])
    return Tensor(broadcast(x.view, [*grid, *rest]), x.factor)


def _pad(graph: Builder, node: Node) -> Tensor:
    x, pads = node.inputs[0], node.setting(1, "pads")
    axes = node.setting(3, "axes", range(x.ndim))
    if not any(pads):
        return x
    if node.attrs.get("mode", b"constant") != b"constant":
        return _separable(graph, node)
    widths = [(0, 0)] * x.ndim
    for index, axis in enumerate(axes):
        before, after = pads[index], pads[index + len(axes)]
        x = Tensor(sliced(x.view, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0)), x.factor)
        widths[axis] = max(before, 0), max(after, 0)
    return padded(graph, x, widths, np.ravel(node.setting(2, "value", 0))[0])


def padded(graph: Builder, x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    out = inner = laid_out(
        [extent + sum(width) for extent, width in zip(x.shape, widths, strict=True)], memory_order(x.view)
    )
    for axis, (before, _) in enumerate(widths):
        inner = sliced(inner, axis, before, x.shape[axis])
    core = np.zeros([extent if sum(width) else 1 for extent, width in zip(x.shape, widths, strict=True)], np.float32)
    border = np.pad(core, widths, constant_values=max(value, -1e30))
    return add(graph, graph.sum(out, [Term(inner, x.view, None, x.factor)]), border)


def _expand(graph: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return Tensor(broadcast(x.view, np.broadcast_shapes(x.shape, node.setting(1, "shape"))), x.factor)


def _depth_to_space(graph: Builder, node: Node) -> Tensor:
    x, side = node.inputs[0], node.attrs["blocksize"]
    frames, depth, height, width = x.shape
    channels = depth // side**2
    if node.attrs.get("mode") == b"CRD":
        x = graph.reshape(x, [frames, channels, side, side, height, width]).transposed([0, 1, 4, 2, 5, 3])
    else:
        x = graph.reshape(x, [frames, side, side, channels, height, width]).transposed([0, 3, 4, 1, 5, 2])
    return graph.reshape(graph.dense(x, [0, 2, 3, 4, 5, 1]), [frames, channels, height * side, width * side])


def _space_to_depth(graph: Builder, node: Node) -> Tensor:
    x, side = node.inputs[0], node.attrs["blocksize"]
    frames, channels, height, width = x.shape
    x = graph.reshape(x, [frames, channels, height // side, side, width // side, side]).transposed([0, 3, 5, 1, 2, 4])
    return graph.reshape(
        graph.dense(x, [0, 4, 5, 1, 2, 3]), [frames, channels * side**2, height // side, width // side]
    )


def _tile(graph: Builder, node: Node) -> Tensor:
    x, repeats = node.inputs[0], node.setting(1, "repeats")
    spaced = graph.reshape(x, [extent for own in x.shape for extent in (1, own)])
    view = broadcast(spaced.view, [extent for pair in zip(repeats, x.shape, strict=True) for extent in pair])
    return graph.reshape(Tensor(view, spaced.factor), np.multiply(repeats, x.shape).tolist())


def along_axis(graph: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    """Replaces an axis by `matrix @` that axis."""
    count, extent = matrix.shape
    if count == extent and np.allclose(matrix, np.eye(extent), atol=1e-6):
        return x
    x = graph.dense(x)
    order, shape = memory_order(x.view), [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    inner = x.view.strides[axis] if extent > 1 else x.view.size
    outer = x.view.size // (inner * extent)
    source, target = View.of(x.view.name, [outer, extent, inner]), View.of("", [outer, count, inner])
    weights = broadcast(View.of(graph.constant(matrix.astype(np.float32)), matrix.shape), [outer, count, extent])
    # Such matrices are mostly zeros around a diagonal, so each band of rows reads only the columns that it needs.
    terms, height = [], max(-(-count // _BANDS), 12)
    for top in range(0, count, height):
        rows, used = min(height, count - top), np.flatnonzero(matrix[top : top + height].any(axis=0))
        first, depth = (int(used[0]), int(used[-1] - used[0] + 1)) if used.size else (0, 1)
        band = sliced(sliced(weights, 1, top, rows), 2, first, depth)
        terms.append(Term(sliced(target, 1, top, rows), band, sliced(source, 1, first, depth), matmul=True))
    return graph.sum(laid_out(shape, order), terms, disjoint=True)


def _repeated(graph: Builder, x: Tensor, repeats: Mapping[int, int]) -> Tensor:
    """Nearest upsampling by whole factors is one copy."""
    pairs = [(extent, repeats.get(axis, 1)) for axis, extent in enumerate(x.shape)]
    spaced = graph.reshape(x, [side for extent in x.shape for side in (extent, 1)])
    source = broadcast(spaced.view, [side for pair in pairs for side in pair])
    out = laid_out(source.shape, [2 * axis + half for axis in memory_order(x.view) for half in range(2)])
    copy = graph.sum(out, [Term(out, source, None, spaced.factor)], disjoint=True)
    return graph.reshape(copy, [extent * count for extent, count in pairs])


def _separable(graph: Builder, node: Node) -> Tensor:
    """Resizing, average pooling and mirrored padding are one matrix for each spatial axis.

    The matrices are read off ONNX Runtime's own results, which covers every mode and rounding rule at once.
    """
    x = node.inputs[0]
    if x.ndim < 3 or any(isinstance(value, Tensor) for value in node.inputs[1:]):
        raise Unsupported
    run = runner(graph, node, {0: np.ones(x.shape, np.float32)})
    (flat,) = run({0: np.ones(x.shape, np.float32)})
    centre = [extent // 2 for extent in flat.shape[2:]]
    if flat.shape[:2] != x.shape[:2] or not flat[(0, 0, *centre)]:
        raise Unsupported
    matrices, planes = {}, math.prod(x.shape[:2])
    for axis in range(2, x.ndim):
        extent, columns = x.shape[axis], []
        for first in range(0, extent, planes):  # each channel carries one impulse
            impulses = np.eye(planes, extent, first, np.float32).reshape(
                planes, *[n if a == axis else 1 for a, n in enumerate(x.shape)][2:]
            )
            (response,) = run({0: np.broadcast_to(impulses, (planes, *x.shape[2:])).reshape(x.shape).copy()})
            line = [slice(None) if other == axis else at for other, at in enumerate(centre, 2)]
            columns.append(response.reshape(planes, *flat.shape[2:])[(slice(None), *line)])
        matrices[axis] = np.concatenate(columns)[:extent].T / (flat[(0, 0, *centre)] if axis > 2 else 1)
    expected = probe = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    for axis, matrix in matrices.items():
        expected = np.moveaxis(np.tensordot(matrix, expected, (1, axis)), 0, axis)
    if not np.allclose(run({0: probe})[0], expected, atol=1e-4):
        raise Unsupported
    repeats = {axis: len(matrix) // x.shape[axis] for axis, matrix in matrices.items()}
    if all(np.array_equal(matrices[axis], np.eye(x.shape[axis]).repeat(n, axis=0)) for axis, n in repeats.items()):
        return _repeated(graph, x, repeats)
    for axis, matrix in reversed(matrices.items()):
        x = along_axis(graph, x, axis, matrix)
    return x


def _cast(graph: Builder, node: Node) -> Tensor:
    if node.attrs["to"] != 1:
        raise Unsupported
    return node.inputs[0]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("AveragePool", "Resize", "Upsample"), _separable),
    "Transpose": lambda graph, node: node.inputs[0].transposed(
        node.attrs.get("perm", range(node.inputs[0].ndim)[::-1])
    ),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split,
    "Concat": lambda graph, node: concatenate(graph, node.inputs, node.attrs["axis"]),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Tile": _tile,
    "SpaceToDepth": _space_to_depth,
    "Expand": _expand,
    "DepthToSpace": _depth_to_space,
    "Cast": _cast,
}
