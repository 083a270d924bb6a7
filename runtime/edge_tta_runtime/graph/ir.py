"""The graph that a bundle holds. It describes one frame; the engine adds the frame axis.

A name is either a buffer (flat, one for each frame) or an array of the bundle (the same for all frames).
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .ops import Kind


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """A strided window on a buffer or an array, counted in elements."""

    name: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, name: str, shape: Sequence[int]) -> View:
        return cls(name, 0, tuple(shape), dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> bool:
        return any(stride == 0 and extent > 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def covers(self, size: int) -> bool:
        """Whether it visits each element of a buffer of this size exactly once."""
        return self.size == size and not self.repeats

    def transposed(self, order: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def same_walk(self, other: View) -> bool:
        """Whether both visit the same positions in the same order."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return (self.offset, self.shape) == (other.offset, other.shape) and all(n == 1 or a == b for n, a, b in steps)


class Term(NamedTuple):
    """`out += factor * a * b`, element by element or as a matrix product. The name of `out` is left empty."""

    out: View
    a: View
    b: View | None = None
    factor: float = 1.0
    matmul: bool = False


@dataclass
class Op:
    """`inputs` and `outputs` map roles to names. A `sum` has `terms`, which it adds to `base` or to zero."""

    kind: Kind
    inputs: dict[str, str]
    outputs: dict[str, str]
    attrs: dict[str, Any] = field(default_factory=dict)
    terms: tuple[Term, ...] = ()

    @property
    def out(self) -> str:
        return self.outputs["out"]

    @property
    def label(self) -> str:
        """Its layer; or, where it is no layer's, the buffer that it writes."""
        return self.attrs.get("layer") or next(iter(self.outputs.values()), "")

    @property
    def shape_text(self) -> str:
        def text(extents: Sequence[int]) -> str:
            return "x".join(map(str, extents))

        if "kernel" in self.attrs:
            return f"{text(self.attrs['from'])} to {text(self.attrs['to'])}, {text(self.attrs['kernel'])}"
        return text(self.attrs.get("shape") or (self.terms[0].out.shape if self.terms else []))

    def reads(self) -> Iterator[str]:
        yield from self.inputs.values()
        yield from (view.name for term in self.terms for view in (term.a, term.b) if view is not None)

    def copy(self) -> Op:
        return replace(self, inputs=dict(self.inputs), outputs=dict(self.outputs), attrs=dict(self.attrs))


class Buffer(NamedTuple):
    """`real` values may rest in 16 bits; any other type is a NumPy name, and is kept as it is."""

    size: int
    type: str = "real"


@dataclass
class Graph:
    """Ops in running order. `inputs` and `outputs` map the model's names to buffers."""

    buffers: dict[str, Buffer]
    ops: list[Op]
    inputs: dict[str, str]
    outputs: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        ops = [[op.kind, op.inputs, op.outputs, op.attrs, op.terms] for op in self.ops]
        return {"buffers": self.buffers, "ops": ops, "inputs": self.inputs, "outputs": self.outputs}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Graph:
        def view(name: str, offset: int, shape: list[int], strides: list[int]) -> View:
            return View(name, offset, tuple(shape), tuple(strides))

        def term(out: list[Any], a: list[Any], b: list[Any] | None, factor: float, matmul: bool) -> Term:
            return Term(view(*out), view(*a), view(*b) if b else None, factor, matmul)

        ops = [
            Op(Kind(kind), reads, writes, attrs, tuple(term(*each) for each in terms))
            for kind, reads, writes, attrs, terms in data["ops"]
        ]
        buffers = {name: Buffer(*entry) for name, entry in data["buffers"].items()}
        return cls(buffers, ops, dict(data["inputs"]), dict(data["outputs"]))


def leading_to(ops: Sequence[Op], wanted: Iterable[str]) -> list[Op]:
    """Only the ops that the wanted buffers depend on."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if needed.intersection(op.outputs.values()):
            needed.update(op.reads())
            kept.append(op)
    return kept[::-1]
