"""The graph under construction, and the handful of ways in which lowering rules add to it.

A value is a NumPy constant, or a `Tensor`. Reshaping, transposing, slicing and scaling a tensor only change its view;
data moves when an op needs it in a particular order. That is how a channels-first graph comes to run channels-last.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from edge_tta_runtime.graph.ir import Buffer, Op, Term, View, dense_strides
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.info import Array, Layer, Parameter


class Tensor(NamedTuple):
    view: View
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    def transposed(self, order: Sequence[int]) -> Tensor:
        return Tensor(self.view.transposed(order), self.factor)


Value = Any  # a Tensor, a constant array, or None for an optional input that is absent


class Unsupported(Exception):
    """A rule does not cover this form of its operator, which is then left to ONNX Runtime."""


@dataclass
class Node:
    proto: onnx.NodeProto
    inputs: list[Value]
    attrs: dict[str, Any]
    origins: list[str]  # for each input, the name of the stored tensor that it comes from, or its own

    @property
    def type(self) -> str:
        return self.proto.op_type

    @property
    def place(self) -> str:
        """Its name, with the PyTorch module that it comes from if the exporter noted that."""
        notes = {entry.key.rpartition(".")[2]: entry.value for entry in self.proto.metadata_props}
        classes, names = (re.findall("'([^']*)'", notes.get(key, "")) for key in ("class_hierarchy", "name_scopes"))
        text = f"node {self.proto.name or self.proto.output[0]!r}"
        if len(classes) != len(names) or len(names) < 2:
            return text
        name = names[-2].partition(".")[2] if classes[0].endswith(".Traceable") else names[-2]
        return f"{text} of the {classes[-2].rpartition('.')[2]}" + f" {name!r}" * bool(name)

    def input(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else None

    def setting(self, index: int, attribute: str, default: Any = None) -> Any:
        """What early opsets give as an attribute and later ones as a constant input."""
        value = self.input(index)
        if isinstance(value, Tensor):
            raise Unsupported
        return self.attrs.get(attribute, default) if value is None else value.tolist()


Rule = Callable[["Builder", Node], Any]


def broadcast(view: View, shape: Sequence[int]) -> View:
    strides = [0] * (len(shape) - len(view.shape)) + [
        s * (n > 1) for n, s in zip(view.shape, view.strides, strict=True)
    ]
    return view._replace(shape=tuple(shape), strides=tuple(strides))


def memory_order(view: View) -> list[int]:
    """The view's axes, outermost in memory first."""
    return sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis] if view.shape[axis] > 1 else -math.inf)


def laid_out(shape: Sequence[int], order: Sequence[int]) -> View:
    """A view that fills a new buffer, with its axes in the given order in memory."""
    return View.of("", [shape[axis] for axis in order]).transposed(np.argsort(order).tolist())


def sliced(view: View, axis: int, start: int, count: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = count, strides[axis] * step
    return View(view.name, view.offset + start * view.strides[axis], tuple(shape), tuple(strides))


@dataclass
class Builder:
    opsets: Sequence[onnx.OperatorSetIdProto]
    int8: bool
    follows_autograd: bool = False  # where that differs from the true gradient, as a traced model must
    buffers: dict[str, Buffer] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    statistics: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    made: dict[View, tuple[list[Any], Tensor]] = field(default_factory=dict)  # result: (function, its input)
    _copies: dict[tuple[Tensor, tuple[int, ...]], Tensor] = field(default_factory=dict)
    _known: dict[tuple[Any, ...], str] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return max(each.version for each in self.opsets if each.domain in ("", "ai.onnx"))

    def buffer(self, size: int, type: str = "real") -> str:
        name = f"#{len(self.buffers)}"
        self.buffers[name] = Buffer(int(size), type)
        return name

    def constant(self, array: Array) -> str:
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes < 1 << 20 else (len(self.arrays),)
        name = self._known.setdefault(key, f"={len(self.arrays)}")
        self.arrays.setdefault(name, np.ascontiguousarray(array))
        return name

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return Tensor(View.of(self.constant(np.asarray(value, np.float32)), np.shape(value)))

    def parameter(self, value: Value) -> str | None:
        """The name of the parameter, if the value is all of one, in its own order."""
        if not isinstance(value, Tensor) or value.view.name not in self.parameters or value.factor != 1:
            return None
        whole = value.view.size == self.parameters[value.view.name].size
        return value.view.name if whole and value.view.same_walk(View.of("", value.shape)) else None

    def vector(self, value: Value, size: int) -> str:
        """The name of an array of `size` values, which a kernel reads in place."""
        if not isinstance(value, Tensor):
            return self.constant(np.broadcast_to(value.ravel(), size).astype(np.float32))
        name = self.parameter(value)
        if name is None or self.parameters[name].size != size:
            raise Unsupported
        return name

    def layer(self, origin: str, kind: Any, channels: int, input_size: int, **details: Any) -> str:
        """Declares a layer, named after the module that owns `origin`. A module that runs twice is two layers."""
        name = base = origin.rpartition(".")[0] or origin
        while name in self.layers:
            name = f"{base}#{len(self.layers)}"
        self.layers[name] = Layer(name, kind, int(channels), int(input_size), **details)
        return name

    def emit(self, kind: Kind, inputs: dict[str, str], view: View, **attrs: Any) -> Tensor:
        """Adds an op whose output fills a new buffer, and returns `view` on that buffer."""
        self.ops.append(Op(kind, inputs, {"out": self.buffer(view.size)}, attrs))
        return Tensor(view._replace(name=self.ops[-1].out))

    def sum(self, view: View, terms: Sequence[Term], disjoint: bool = False) -> Tensor:
        """`disjoint` promises that the terms write each element exactly once."""
        result = self.emit(Kind.SUM, {}, view, **({"disjoint": True} if disjoint else {}))
        self.ops[-1].terms = tuple(terms)
        return result

    def dense(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """The same values, filling a buffer with their axes in `order` (by default, in whichever order they are)."""
        x = self.tensor(value)
        order = tuple(memory_order(x.view) if order is None else order)
        target = laid_out(x.shape, order)
        buffer = self.buffers.get(x.view.name)
        if buffer and buffer.size == target.size and x.factor == 1 and x.view.same_walk(target):
            return Tensor(target._replace(name=x.view.name))
        if (x, order) not in self._copies:
            self._copies[x, order] = self.sum(target, [Term(target, x.view, None, x.factor)])
        return self._copies[x, order]

    def contiguous(self, value: Value) -> Tensor:
        return self.dense(value, range(value.ndim))

    def last(self, value: Value, axis: int) -> Tensor:
        """The same values in a buffer whose innermost axis is `axis`."""
        x, axis = self.tensor(value), axis % value.ndim
        return self.dense(x, [*(other for other in memory_order(x.view) if other != axis), axis])

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        # Axes that continue each other in memory form runs, and each new axis must lie within one run.
        runs: list[list[int]] = []
        for extent, stride in zip(x.shape, x.view.strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = [runs[-1][0] * extent, stride]
            elif extent > 1:
                runs.append([extent, stride])
        strides = []
        for extent in shape:
            if extent > 1 and runs[0][0] % extent:
                return Tensor(View(self.contiguous(x).view.name, 0, tuple(shape), dense_strides(shape)))
            if extent > 1:
                runs[0][0] //= extent
            strides.append(runs[0][0] * runs[0][1] if extent > 1 else 0)
            runs = runs[1:] if runs and runs[0][0] == 1 else runs
        return Tensor(View(x.view.name, x.view.offset, tuple(shape), tuple(strides)), x.factor)
