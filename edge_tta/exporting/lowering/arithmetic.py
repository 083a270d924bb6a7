"""Rules for element-wise arithmetic and activations."""

import functools
import math
from typing import Any

import numpy as np

from edge_tta_runtime.graph.ir import Term, View
from edge_tta_runtime.graph.ops import Kind

from .builder import Builder, Node, Rule, Tensor, Unsupported, Value, broadcast, laid_out, memory_order

_NO_LIMIT = float(np.finfo(np.float32).max)


def activate(graph: Builder, x: Tensor, *activation: Any) -> Tensor:
    dense = graph.dense(x)
    result = graph.emit(Kind.ACTIVATE, {"x": dense.view.name}, dense.view, activation=list(activation))
    graph.made[result.view] = list(activation), x
    return result


def apply(graph: Builder, x: Tensor, function: str, constant: float = 1.0) -> Tensor:
    """One of the `math` op's functions."""
    dense = graph.dense(x)
    result = graph.emit(Kind.MATH, {"x": dense.view.name}, dense.view, function=[function, float(constant)])
    graph.made[result.view] = [function], x
    return result


def _input_of(graph: Builder, result: Tensor | None, *function: Any) -> Tensor | None:
    """What `result` was made from, if this function made it. Older files spell one activation out as several ops."""
    (name, *constants), source = graph.made.get(result.view, ([""], None)) if result else ([""], None)
    return source if name == function[0] and np.allclose(constants, function[1:]) else None


def _self_gated(graph: Builder, x: Tensor, gate: Tensor) -> Tensor | None:
    """`x * gate(x)` as one activation, where there is one."""
    plain, factor = Tensor(x.view), x.factor * gate.factor
    if (source := _input_of(graph, gate, "sigmoid")) and source.view == x.view:
        return Tensor(activate(graph, plain, "swish", source.factor).view, factor)
    if _input_of(graph, gate, "hard_sigmoid", 1 / 6, 0.5) == plain:
        return Tensor(activate(graph, plain, "hard_swish").view, factor)
    if (source := _input_of(graph, gate, "clip", 0, 6)) and source.factor == 1:
        shifted = _input_of(graph, source, "plus", 3)
        return Tensor(activate(graph, plain, "hard_swish").view, 6 * factor) if shifted == plain else None
    erf = _input_of(graph, gate, "plus", 1)
    source = _input_of(graph, erf, "erf") if erf and erf.factor == 1 else None
    if source and source.view == x.view and math.isclose(source.factor, 0.5**0.5, rel_tol=1e-3):
        return Tensor(activate(graph, plain, "gelu").view, 2 * factor)
    return None


def _aligned(graph: Builder, a: Value, b: Value) -> tuple[View, Tensor, Tensor]:
    """Both operands broadcast, and an output laid out like the larger one."""
    a, b = graph.tensor(a), graph.tensor(b)
    shape = np.broadcast_shapes(a.shape, b.shape)
    leader = max(a, b, key=lambda x: (x.view.size, x.view.name in graph.buffers))
    a, b, leader = (Tensor(broadcast(x.view, shape), x.factor) for x in (a, b, leader))
    return laid_out(shape, range(len(shape)) if leader.view.repeats else memory_order(leader.view)), a, b


def _is_scalar(value: Value, beside: Value) -> bool:
    return not isinstance(value, Tensor) and np.size(value) == 1 and np.ndim(value) <= beside.ndim


def add(graph: Builder, a: Value, b: Value) -> Tensor:
    for x, other in ((a, b), (b, a)):
        if not isinstance(other, Tensor) and not np.any(other) and np.broadcast_shapes(x.shape, other.shape) == x.shape:
            return x
    offsets = [(x, other) for x, other in ((a, b), (b, a)) if isinstance(x, Tensor) and _is_scalar(other, x)]
    out, a, b = _aligned(graph, a, b)
    sizes = [graph.buffers[x.view.name].size if x.view.name in graph.buffers else 0 for x in (a, b)]
    if sizes == [out.size] * 2 and all(x.factor == 1 and x.view.same_walk(out) for x in (a, b)):
        return graph.emit(Kind.ACTIVATE, {"x": a.view.name, "residual": b.view.name}, out)
    result = graph.sum(out, [Term(out, x.view, None, x.factor) for x in sorted((a, b), key=lambda x: x.factor == 1)])
    for x, offset in offsets:
        graph.made[result.view] = ["plus", offset.item()], x
    return result


def multiply(graph: Builder, a: Value, b: Value) -> Tensor:
    for x, other in ((a, b), (b, a)):
        if isinstance(x, Tensor) and _is_scalar(other, x):
            factor = x.factor * float(np.ravel(other)[0])
            return Tensor(x.view, 1.0 if math.isclose(factor, 1, rel_tol=1e-7) else factor)
        if isinstance(x, Tensor) and isinstance(other, Tensor) and (gated := _self_gated(graph, x, other)):
            return gated
    out, a, b = _aligned(graph, a, b)
    return graph.sum(out, [Term(out, a.view, b.view, a.factor * b.factor)])


def negated(value: Value) -> Value:
    return Tensor(value.view, -value.factor) if isinstance(value, Tensor) else -value


def subtract(graph: Builder, a: Value, b: Value) -> Tensor:
    return add(graph, a, negated(b))


def _divide(graph: Builder, node: Node) -> Tensor:
    a, b = node.inputs
    return multiply(graph, a, apply(graph, b, "power", -1) if isinstance(b, Tensor) else 1 / b)


def _power(graph: Builder, node: Node) -> Tensor:
    x, exponent = node.inputs
    if not _is_scalar(exponent, x):
        raise Unsupported
    return multiply(graph, x, x) if exponent == 2 else apply(graph, x, "power", exponent.item())


def _bound(graph: Builder, node: Node) -> Tensor:
    """Max or Min. Of two tensors, it is one of them plus the part of their difference that lies on one side of zero."""

    def beyond(x: Tensor, limit: float) -> Tensor:
        limit = float(np.clip(limit, -_NO_LIMIT, _NO_LIMIT))
        return activate(graph, x, "clip", *((limit, _NO_LIMIT) if node.type == "Max" else (-_NO_LIMIT, limit)))

    x, *others = sorted(node.inputs, key=lambda value: not isinstance(value, Tensor))
    for other in others:
        x = beyond(x, other.item()) if _is_scalar(other, x) else add(graph, x, beyond(subtract(graph, other, x), 0))
    return x


def _clip(graph: Builder, node: Node) -> Tensor:
    limits = np.clip([node.setting(1, "min", -_NO_LIMIT), node.setting(2, "max", _NO_LIMIT)], -_NO_LIMIT, _NO_LIMIT)
    return activate(graph, node.inputs[0], "clip", *limits.ravel().tolist())


def _prelu(graph: Builder, node: Node) -> Tensor:
    x, slope = node.inputs
    below = multiply(graph, activate(graph, x, "clip", -_NO_LIMIT, 0), slope)
    return add(graph, activate(graph, x, "clip", 0, _NO_LIMIT), below)


def _activation(function: str, **defaults: float) -> Rule:
    return lambda graph, node: activate(
        graph, node.inputs[0], function, *(node.attrs.get(key, value) for key, value in defaults.items())
    )


def _function(name: str, constant: float = 1.0) -> Rule:
    return lambda graph, node: apply(graph, node.inputs[0], name, node.attrs.get("alpha", constant))


RULES: dict[str, Rule] = {
    "Add": lambda graph, node: add(graph, *node.inputs),
    "Sum": lambda graph, node: functools.reduce(functools.partial(add, graph), map(graph.tensor, node.inputs)),
    "Sub": lambda graph, node: subtract(graph, *node.inputs),
    "Neg": lambda graph, node: negated(node.inputs[0]),
    "Mul": lambda graph, node: multiply(graph, *node.inputs),
    "Div": _divide,
    "Pow": _power,
    "Relu": _activation("clip", low=0, high=_NO_LIMIT),
    "LeakyRelu": _activation("leaky", alpha=0.01),
    "HardSigmoid": _activation("hard_sigmoid", alpha=0.2, beta=0.5),
    "HardSwish": _activation("hard_swish"),
    "Sigmoid": _activation("sigmoid"),
    "Swish": _activation("swish", alpha=1),
    "Tanh": _activation("tanh"),
    "Gelu": lambda graph, node: activate(
        graph, node.inputs[0], "gelu_tanh" if node.attrs.get("approximate") == b"tanh" else "gelu"
    ),
    "Clip": _clip,
    "Max": _bound,
    "Min": _bound,
    "PRelu": _prelu,
    "Abs": _activation("leaky", slope=-1),
    "Sqrt": _function("power", 0.5),
    "Reciprocal": _function("power", -1),
    **{name: _function(name.lower()) for name in ("Cos", "Elu", "Erf", "Exp", "Log", "Mish", "Sin", "Softplus")},
}
