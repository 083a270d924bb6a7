"""Checks a stored graph against the table of ops before any of it reaches a kernel.

All arithmetic is in Python's integers, so a stride that would wrap around in 64 bits is seen for what it is.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..info import Array
from .functions import FUNCTIONS
from .ir import Graph, Op, Term, View
from .ops import SPECS, Kind

_MAX_ELEMENTS = 1 << 31  # of a buffer, and so of any extent or stride
_MAX_VISITS = 1 << 36  # of a view, which may repeat elements
_MAX_WINDOW = 1 << 16
_MAX_AXES = 16
_REAL = ("real", "float32")
_TYPES = (
    *_REAL,
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float64",
)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _integers(count: int, least: int, most: int) -> Callable[[Any], bool]:
    return lambda values: len(values) == count and all(type(n) is int and least <= n <= most for n in values)


_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    "shape": _integers(2, 1, _MAX_ELEMENTS),
    **dict.fromkeys(("from", "to"), _integers(3, 1, _MAX_ELEMENTS)),
    **dict.fromkeys(("kernel", "stride", "dilation"), _integers(2, 1, _MAX_WINDOW)),
    "padding": _integers(2, -_MAX_WINDOW, _MAX_WINDOW),
    "groups": lambda value: type(value) is int and 0 <= value <= _MAX_ELEMENTS,
    **dict.fromkeys(("transposed", "disjoint"), lambda value: type(value) is bool),
    **dict.fromkeys(("layer", "type", "node"), lambda value: type(value) is str),
    "eps": lambda value: _is_number(value) and value >= 0,
    "activation": lambda value: 1 <= len(value) <= 3 and type(value[0]) is str and all(map(_is_number, value[1:])),
    "function": lambda value: len(value) == 2 and value[0] in FUNCTIONS and _is_number(value[1]),
}


def _check_names(given: Collection[str], listed: Collection[str], what: str) -> None:
    for name in listed:
        _require(name[-1] == "?" or name in given, f"it lacks the {what} {name!r}")
    for name in given:
        _require(name in listed or f"{name}?" in listed, f"it has the unknown {what} {name!r}")


def _check_view(view: View, size: int) -> None:
    _require(type(view.offset) is int and len(view.shape) == len(view.strides) <= _MAX_AXES, "a view is malformed")
    first = last = view.offset
    for extent, stride in zip(view.shape, view.strides, strict=True):
        sound = type(extent) is type(stride) is int and 0 < extent <= _MAX_ELEMENTS and abs(stride) <= _MAX_ELEMENTS
        _require(sound, "a view has an impossible extent or stride")
        first, last = first + min(stride, 0) * (extent - 1), last + max(stride, 0) * (extent - 1)
    _require(0 <= first <= last < size and view.size <= _MAX_VISITS, "a view reaches outside its buffer")


def _check_term(term: Term, out_size: int, sizes: Mapping[str, int]) -> None:
    out, a, b, factor, matmul = term
    _require(_is_number(factor) and type(matmul) is bool, "a term is malformed")
    _check_view(out, out_size)
    for view in filter(None, (a, b)):
        _require(view.name in sizes, f"a view of {view.name!r} comes before anything real is written there")
        _check_view(view, sizes[view.name])
    if not matmul:
        _require(out.shape == a.shape == (b or a).shape, "a term's views differ in shape")
        return
    *outer, rows, columns = out.shape
    agree = b and a.shape[:-1] == (*outer, rows) and b.shape == (*outer, a.shape[-1], columns)
    _require(agree, "a matrix product's shapes do not agree")


def _check_op(op: Op, graph: Graph, arrays: Mapping[str, Array], written: set[str], reals: Mapping[str, int]) -> None:
    """`reals` has the size of each array and written buffer that holds real values."""
    spec, inputs, attrs = SPECS[op.kind], op.inputs, op.attrs
    _require(spec.stored, "its kind cannot be stored")
    buffers = [role for role in inputs if role[0] == "x"] if op.kind is Kind.ONNX else spec.buffers
    _check_names(inputs, (*buffers, *spec.arrays), "input")
    _check_names(attrs, spec.attrs, "attribute")
    for key, value in attrs.items():
        _require(_ATTRIBUTES[key](value), f"its {key} is impossible")
    read = [name for role, name in inputs.items() if role in buffers or f"{role}?" in buffers]
    _require(written.issuperset(read), "it reads a buffer that nothing has written")
    _require(all(name in arrays or name in read for name in inputs.values()), "it reads an array that is missing")
    _require(op.outputs and written.isdisjoint(op.outputs.values()), "it writes no buffer of its own")
    _require(bool(op.terms) == (op.kind is Kind.SUM), "a sum, and only a sum, has terms")
    if op.kind is Kind.ONNX:  # ONNX Runtime checks the shapes
        return
    _check_names(op.outputs, ("out",), "output")
    size, kind = graph.buffers[op.out]
    _require(kind in _REAL and (op.kind is Kind.PIXELS or all(name in reals for name in read)), "it takes real values")
    expected = [math.prod(attrs.get(key) or attrs.get("shape") or [size]) for key in ("from", "to")]
    _require(all([graph.buffers[name].size, size] == expected for name in read), "its shapes do not fit its buffers")
    for term in op.terms:
        _check_term(term, size, reals)
    _require(not attrs.get("disjoint") or sum(term.out.size for term in op.terms) == size, "its terms leave gaps")


def verify(graph: Graph, arrays: Mapping[str, Array]) -> None:
    """Raises a ValueError that names the first faulty op. The kernels check the shapes of packed weights."""
    for name, (size, kind) in graph.buffers.items():
        sound = type(size) is int and 0 < size <= _MAX_ELEMENTS and kind in _TYPES and name not in arrays
        _require(sound, f"the buffer {name!r} is impossible")
    written: set[str] = set()
    reals = {name: array.size for name, array in arrays.items() if array.dtype.char == "f"}

    def write(names: Collection[str]) -> None:
        written.update(names)
        reals.update({name: graph.buffers[name].size for name in names if graph.buffers[name].type in _REAL})

    write(graph.inputs.values())
    for index, op in enumerate(graph.ops):
        try:
            _check_op(op, graph, arrays, written, reals)
        except ValueError as error:
            raise ValueError(f"op {index}, a {op.kind}: {error}") from None
        write(op.outputs.values())
    _require(written.issuperset(graph.outputs.values()), "an output is never written")
