"""Rules for comparisons and for choices between two values."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from edge_tta_runtime.graph.ops import Kind

from .arithmetic import add, apply, multiply, subtract
from .builder import Builder, Node, Rule, Tensor, Unsupported, Value
from .fallback import segment

_ONE = np.float32(1)


@dataclass(frozen=True)
class Booleans:
    """A tensor of booleans, held as real zeros and ones."""

    mask: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mask.shape


def _cast(graph: Builder, node: Node, x: Tensor, to: int) -> Tensor:
    return segment(graph, Node(helper.make_node("Cast", ["x"], ["y"], node.proto.name, to=to), [x], {}, []))[0]


def _compare(graph: Builder, node: Node) -> Booleans:
    a, b = node.inputs[::-1] if node.type in ("Greater", "LessOrEqual") else node.inputs
    mask = apply(graph, subtract(graph, a, b), "step")
    if node.type == "Equal":
        return Booleans(multiply(graph, mask, apply(graph, subtract(graph, b, a), "step")))
    return Booleans(mask if node.type.endswith("OrEqual") else subtract(graph, _ONE, mask))


def _blend(graph: Builder, mask: Tensor, a: Value, b: Value) -> Tensor:
    """A choice made at run time. That is exact as long as both branches are finite."""
    if not all(isinstance(x, Tensor) or (x.dtype == np.float32 and np.isfinite(x).all()) for x in (a, b)):
        raise Unsupported
    return add(graph, multiply(graph, a, mask), multiply(graph, b, subtract(graph, _ONE, mask)))


def _where(graph: Builder, node: Node) -> Tensor:
    condition, *choices = node.inputs
    if isinstance(condition, Tensor):
        return _blend(graph, _cast(graph, node, condition, TensorProto.FLOAT), *choices)
    if not condition.any() and choices[1].shape == np.broadcast_shapes(*(x.shape for x in node.inputs)):
        return choices[1]
    masks = condition, ~condition
    a, b = (
        multiply(graph, value, mask) if isinstance(value, Tensor) else np.where(mask, value, 0)
        for value, mask in zip(choices, masks, strict=True)
    )
    return add(graph, a, b)


def use(graph: Builder, node: Node) -> Value:
    """A node that reads a condition."""
    masks = [value.mask for value in node.inputs if isinstance(value, Booleans)]
    if node.type == "Where" and len(masks) == 1 and isinstance(node.inputs[0], Booleans):
        return _blend(graph, masks[0], *node.inputs[1:])
    if node.type == "Cast" and node.attrs["to"] in (TensorProto.FLOAT, TensorProto.BOOL):
        return masks[0] if node.attrs["to"] == TensorProto.FLOAT else node.inputs[0]
    if node.type == "Not":
        return Booleans(subtract(graph, _ONE, masks[0]))
    if node.type in ("And", "Or") and len(masks) == 2:
        both = multiply(graph, *masks)
        return Booleans(both if node.type == "And" else subtract(graph, add(graph, *masks), both))
    raise Unsupported


def as_booleans(graph: Builder, node: Node) -> list[Value]:
    """The node's inputs, as ONNX Runtime takes them."""
    return [_cast(graph, node, x.mask, TensorProto.BOOL) if isinstance(x, Booleans) else x for x in node.inputs]


def _is_nan(graph: Builder, node: Node) -> Value:
    """PyTorch guards masked attention against rows that are masked whole, which an image's never are."""
    if not any(op.kind == Kind.SOFTMAX and op.out == node.inputs[0].view.name for op in graph.ops):
        raise Unsupported
    return np.zeros(node.inputs[0].shape, bool)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _compare),
    "Where": _where,
    "IsNaN": _is_nan,
}
