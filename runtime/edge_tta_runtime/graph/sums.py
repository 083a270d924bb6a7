"""Binds a `sum` op, whose terms carry all reshaping, joining, broadcasting, products and matrix products."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..info import Array
from ..native import kernels
from .ir import Op, View

_SHORT_AXIS = 8  # a vector is wasted on anything shorter


def _windows(flats: Sequence[Array], views: Sequence[View], frames: int, simplify: bool) -> list[Array]:
    """NumPy views with a frame axis. `simplify` orders and merges the axes, to give kernels long inner loops."""
    shapes = [[frames, *view.shape] for view in views]
    strides = [[flat.shape[1] * (len(flat) > 1), *view.strides] for flat, view in zip(flats, views, strict=True)]
    if simplify:
        axes = [(extent, *steps) for extent, *steps in zip(shapes[0], *strides, strict=True) if extent > 1]
        leader = 2 if any(axis[1] == 0 for axis in axes) else 1  # a sum follows its input's order
        merged: list[tuple[int, ...]] = []
        for extent, *steps in sorted(axes, key=lambda axis: -axis[leader]):
            if merged and all(outer == extent * inner for outer, inner in zip(merged[-1][1:], steps, strict=True)):
                extent *= merged.pop()[0]
            merged.append((extent, *steps))
        if len(merged) > 1 and merged[-1][0] < min(_SHORT_AXIS, merged[-2][0]):
            merged[-2:] = merged[:-3:-1]
        if len(merged) > 2 and merged[-2][0] < _SHORT_AXIS and all(axis[1] for axis in merged):
            merged[-3:-1] = sorted(merged[-3:-1], key=lambda axis: axis[0])  # each plane has a price, so make them tall
        if len(merged) == 1:  # one long run is cut into rows, which threads can share
            extent, *steps = merged[0]
            row = np.gcd(extent, 1024).item()
            if row >= 64:
                merged = [(extent // row, *(step * row for step in steps)), (row, *steps)]
        shape, *columns = zip(*[(1, *[0] * len(views))] * (3 - len(merged)), *merged, strict=True)
        shapes, strides = [list(shape)] * len(views), [list(column) for column in columns]
    return [
        np.ndarray(shape, flat.dtype, flat, view.offset * flat.itemsize, [step * flat.itemsize for step in steps])
        for flat, view, shape, steps in zip(flats, views, shapes, strides, strict=True)
    ]


def bind_sum(op: Op, flat: Callable[[str], Array], frames: int, pool: Any) -> Iterator[Callable[[], None]]:
    """`flat(name)` is (frames, size) for a buffer and (1, size) for anything that all frames share."""
    out, terms = flat(op.out), list(op.terms)
    size = out.shape[1]
    base = op.inputs.get("base")
    if base is not None and flat(base).ctypes.data == out.ctypes.data:
        base = op.out

    def step(target: View, a: View | None, b: View | None, c: View | None, factor: float, matmul: bool) -> Any:
        given = [view for view in (target._replace(name=op.out), a, b, c) if view is not None]
        windows = iter(_windows([flat(view.name) for view in given], given, frames, not matmul))
        operands: list[Any] = [None if view is None else next(windows) for view in (target, a, b, c)]
        if matmul and abs(target.strides[-1]) > abs(target.strides[-2]):  # (ab)' = b'a' writes along the rows
            operands = [None if operands[i] is None else operands[i].swapaxes(-1, -2) for i in (0, 2, 1, 3)]
        return (kernels.matmul if matmul else kernels.combine)(pool, *operands, factor)

    whole = View.of(op.out, [size])
    if base is None and op.attrs.get("disjoint"):
        yield from (step(target, a, b, None, factor, matmul) for target, a, b, factor, matmul in terms)
        return
    if base != op.out:
        target, a, b, factor, matmul = terms[0]
        if target.covers(size) and not (matmul and base):
            addend = target._replace(name=base) if base else None
            terms.pop(0)
            plain = terms and terms[0].b is None and terms[0].factor == 1 and terms[0].out == target
            if plain and not base and not matmul:
                addend = terms.pop(0).a
            yield step(target, a, b, addend, factor, matmul)
        else:
            yield step(whole, whole._replace(name=base) if base else None, None, None, 1.0, False)
    for target, a, b, factor, matmul in terms:
        yield step(target, a, b, target._replace(name=op.out), factor, matmul)
