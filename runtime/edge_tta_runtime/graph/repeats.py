"""Links each convolution to those before it, so that it can tell which of its rows repeat, as a letterbox's bars do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..info import Array
from ..native import kernels
from .ir import Buffer, Op
from .ops import Kind
from .slices import input_roles


class _Known(NamedTuple):
    """A buffer's rows repeat wherever those of all its `sources` do."""

    rows: int
    sources: tuple[Any, ...]


def _both(parts: Sequence[_Known | None]) -> _Known | None:
    known = [part for part in parts if part]
    if len(known) < len(parts) or len({part.rows for part in known}) != 1:
        return None
    return _Known(known[0].rows, tuple(dict.fromkeys(source for part in known for source in part.sources)))


def link_repeats(ops: Sequence[Op], buffers: Mapping[str, Buffer], array: Callable[[str], Array]) -> dict[int, Any]:
    """A `kernels.Repeats`, by the op's identity, for each image and each convolution that its rows can be traced to."""
    known: dict[str, _Known | None] = {}
    links: dict[int, Any] = {}

    def whole_rows(op: Op, role: str, name: str, shape: Sequence[int]) -> bool:
        """Whether the rows that a convolution sees are the buffer's own, or some of their channels."""
        offset, channels, pitch = op.attrs.get("slices", {}).get(role) or (0, shape[2], shape[2])
        return bool(offset + channels <= pitch and shape[0] * shape[1] * pitch == buffers[name].size)

    def read(op: Op, roles: Sequence[str], shape: Sequence[int]) -> _Known | None:
        found = _both([known.get(op.inputs[role]) for role in roles])
        fits = found and found.rows == shape[0] and all(whole_rows(op, role, op.inputs[role], shape) for role in roles)
        return found if fits else None

    def written(op: Op) -> _Known | None:
        if op.kind == Kind.PIXELS:
            links[id(op)] = kernels.Repeats()
            return _Known(op.attrs["shape"][0], (links[id(op)],))
        if op.kind in (Kind.NORM, Kind.ACTIVATE):
            found = _both([known.get(op.inputs[role]) for role in ("x", "residual") if role in op.inputs])
            channels = op.attrs["shape"][1] if op.kind == Kind.NORM else 1
            return found if found and buffers[op.out].size % (found.rows * channels) == 0 else None
        if op.kind != Kind.CONV or op.attrs["transposed"] or array(op.inputs["weights"]).ndim == 2:
            return None
        shape = op.attrs["to"]
        x = read(op, input_roles(op), op.attrs["from"])
        residual = read(op, ["residual"], shape) if "residual" in op.inputs else _Known(shape[0], ())
        if not x or not residual:
            return None
        links[id(op)] = kernels.Repeats(x.sources, residual.sources)
        return _Known(shape[0], (links[id(op)],)) if whole_rows(op, "out", op.out, shape) else None

    for op in ops:
        found = written(op)
        for name in op.outputs.values():  # several ops may each write some of a buffer's channels
            known[name] = _both([known[name], found]) if name in known else found
    return links
