"""Leaves out the copies that join and split tensors, where a convolution can read or write the slices in place.

Such a convolution gets `attrs["slices"]`, by role. Its input may come in parts: `x`, `x1`, `x2` and so on.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..info import Array
from .ir import Buffer, Op, Term, View
from .ops import Kind


class Slice(NamedTuple):
    """Where a tensor's pixels lie in a buffer, in elements."""

    offset: int
    channels: int
    pitch: int


def sides(op: Op) -> tuple[Sequence[int], Sequence[int]]:
    """The height, width and channels of what a convolution reads, and of what it writes."""
    return (op.attrs["from"], op.attrs["to"]) if op.kind == Kind.CONV else (op.attrs["to"], op.attrs["from"])


def input_roles(op: Op) -> list[str]:
    return [role for role in op.inputs if role.startswith("x")]


def _convolves(op: Op) -> bool:
    return op.kind in (Kind.CONV, Kind.CONV_BACKWARD)


def _is_copy(term: Term) -> bool:
    return term.b is None and term.factor == 1


def _as_slice(dense: View, other: View, shape: Sequence[int]) -> Slice | None:
    """Where `other` puts what `dense` visits, if that is a range of channels at every pixel of a tensor of `shape`."""
    pixels, channels = shape[0] * shape[1], shape[2]
    axes: list[tuple[int, int, int]] = []  # extent, then both strides; innermost first, and merged where both allow
    for extent, step, other_step in sorted(
        zip(dense.shape, dense.strides, other.strides, strict=True), key=lambda a: a[1]
    ):
        if axes and (step, other_step) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = axes[-1][0] * extent, *axes[-1][1:]
        elif extent > 1:
            axes.append((extent, step, other_step))
    if axes == [(pixels * channels, 1, 1)]:
        return Slice(other.offset, channels, channels)
    if len(axes) == 2 and axes[0][1:] == (1, 1) and axes[1][:2] == (pixels, channels) and axes[1][2] > 0:
        return Slice(other.offset, axes[0][0], axes[1][2])
    return None


def _parts(copy: Op, shape: Sequence[int]) -> list[tuple[str, Slice]] | None:
    """The slices that a copy lays side by side, if together they are the whole of a tensor of `shape`."""
    parts, channel = [], 0
    for term in sorted(copy.terms, key=lambda term: term.out.offset):
        part = _as_slice(term.out, term.a, shape)
        if part is None or term.out.offset != channel:
            return None
        parts.append((term.a.name, part))
        channel += part.channels
    return parts if channel == shape[2] else None


def _redirect(op: Op, ends: dict[str, str], role: str, name: str, part: Slice) -> None:
    ends[role] = name
    op.attrs["slices"] = {**op.attrs.get("slices", {}), role: part}


def _read_in_place(copy: Op, readers: Sequence[Op], arrays: Mapping[str, Array]) -> bool:
    """Points every reader at the copy's sources, or none of them."""
    changes = []
    for op in readers:
        if not _convolves(op):
            return False
        packed = arrays[op.inputs["weights"]]
        for role in (role for role, name in op.inputs.items() if name == copy.out):
            if role in op.attrs.get("slices", {}) or not (parts := _parts(copy, sides(op)[role == "residual"])):
                return False
            # Winograd's method, which is worth more than the copy, takes its input whole.
            joins = role == "x" and len(packed) == 1 and (packed.dtype.kind == "i" or packed.shape[2:3] == (1,))
            if (len(parts) > 1 and not joins) or (role == "x" and packed.ndim == 2):
                return False
            changes += [(op, f"{role}{index or ''}", *part) for index, part in enumerate(parts)]
    for op, role, name, part in changes:
        _redirect(op, op.inputs, role, name, part)
    return True


def _write_in_place(writer: Op, term: Term, target: str, size: int) -> bool:
    """Makes the op that fills the term's source, a buffer of `size`, write to the term's place in `target`."""
    if not term.a.covers(size):
        return False
    if _convolves(writer) and (part := _as_slice(term.a, term.out, sides(writer)[1])):
        _redirect(writer, writer.outputs, "out", target, part)
        return True
    if writer.attrs.get("disjoint") and (part := _as_slice(term.a, term.out, (1, 1, size))):
        moved = (each._replace(out=each.out._replace(offset=each.out.offset + part.offset)) for each in writer.terms)
        writer.outputs["out"], writer.terms = target, tuple(moved)
        return True
    return False


def _add_in_place(writer: Op, term: Term, other: Term, target: str) -> bool:
    """Makes the convolution that fills one term's source add the other's, a slice, and write the sum to `target`."""
    if not _convolves(writer) or "residual" in writer.inputs or not term.out.same_walk(term.a):
        return False
    shape = sides(writer)[1]
    part = _as_slice(other.out, other.a, shape)
    if part is None or part.channels != shape[2] or not term.a.covers(math.prod(shape)):
        return False
    _redirect(writer, writer.inputs, "residual", other.a.name, part)
    writer.outputs["out"], writer.attrs["residual_last"] = target, True
    return True


class _Elision:
    def __init__(
        self, ops: Sequence[Op], buffers: Mapping[str, Buffer], arrays: Mapping[str, Array], kept: Collection[str]
    ) -> None:
        self.buffers, self.arrays, self.kept = buffers, arrays, kept
        self.writers = {name: op for op in ops for name in op.outputs.values()}
        self.readers: dict[str, list[Op]] = defaultdict(list)  # once for each read
        for op in ops:
            for name in op.reads():
                self.readers[name].append(op)

    def _writer(self, term: Term) -> Op | None:
        """The op that fills a copy's source, if nothing else reads that."""
        name = term.a.name
        alone = _is_copy(term) and name not in self.kept and len(self.readers[name]) == 1
        return self.writers.get(name) if alone else None

    def instead_of(self, op: Op) -> Op | None:
        """What is left to run of a `sum`."""
        plain = all(_is_copy(term) and term.a.name in self.buffers for term in op.terms)
        readers = list({id(reader): reader for reader in self.readers[op.out]}.values())
        private = op.out not in self.kept and self.writers[op.out] is op
        if plain and private and _read_in_place(op, readers, self.arrays):
            for term in op.terms:
                self.readers[term.a.name] += readers
            return None
        if op.attrs.get("disjoint"):
            op.terms = tuple(term for term in op.terms if not self._placed(term, op.out))
            return op if op.terms else None
        if plain and len(op.terms) == 2 and op.terms[0].out.size == self.buffers[op.out].size:
            for term, other in (op.terms, op.terms[::-1]):
                if (writer := self._writer(term)) and _add_in_place(writer, term, other, op.out):
                    return writer
        return op

    def _placed(self, term: Term, target: str) -> bool:
        writer = self._writer(term)
        return writer is not None and _write_in_place(writer, term, target, self.buffers[term.a.name].size)


def elide_copies(
    ops: Sequence[Op], buffers: Mapping[str, Buffer], arrays: Mapping[str, Array], kept: Collection[str]
) -> list[Op]:
    """The buffers in `kept` are read by the caller, and so must exist as they are."""
    ops = [op.copy() for op in ops]
    elision = _Elision(ops, buffers, arrays, kept)
    left: dict[int, Op] = {}  # by identity: a convolution that takes a sum's place leaves its own
    for op in reversed(ops):  # so that a join of joins has its final place by the time that the inner one is reached
        found = elision.instead_of(op) if op.kind == Kind.SUM and not op.inputs and op.out in buffers else op
        if found is not None:
            left.setdefault(id(found), found)
    return list(left.values())[::-1]
