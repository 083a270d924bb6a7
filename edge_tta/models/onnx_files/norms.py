"""Norm layers that older exporters spell out as arithmetic become single nodes, so that they can adapt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from edge_tta_runtime.info import Array

from .editing import Editor, attribute

NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")
# A pattern is a variable's name, or (label, operator, *patterns of its first inputs). Labels are bound to nodes.
Pattern = Any
_CENTRED = ("", "Sub", "x", ("mean", "ReduceMean", "x"))
_DEVIATION = ("", "Sqrt", ("", "Add", ("variance", "ReduceMean", ("", "Pow", _CENTRED, "two")), "epsilon"))
_LAYER_NORM = ("", "Add", ("", "Mul", ("", "Div", _CENTRED, _DEVIATION), "scale"), "shift")
_GROUPS = ("", "Reshape", ("norm", "InstanceNormalization", ("", "Reshape", "x", "shape"), "ones", "zeros"))
_GROUP_NORM = ("", "Add", ("", "Mul", _GROUPS, "scale"), "shift")
_BY_CHANNEL = {"Mul": np.multiply, "Add": np.add, "Sub": np.subtract}


def unshare(graph: onnx.GraphProto) -> None:
    """Some exporters store equal tensors once, and name the others through Identity. Each must adapt by itself."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            graph.initializer.append(stored[node.input[0]])
            stored[node.output[0]] = graph.initializer[-1]
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    norms = [node for node in graph.node if node.op_type in NORMS]
    roles = {name: position for node in norms[::-1] for position, name in reversed(list(enumerate(node.input)))}
    for node in norms:  # or name it twice, as a scale of ones and as a variance of ones
        for position, name in enumerate(node.input):
            if name in stored and roles[name] != position:
                graph.initializer.append(stored[name])
                node.input[position] = graph.initializer[-1].name = f"{node.output[0]}.{position}"


def _match(editor: Editor, pattern: Pattern, name: str, bound: dict[str, Any]) -> dict[str, Any] | None:
    name = editor.source(name)
    if isinstance(pattern, str):
        return {**bound, pattern: name} if bound.get(pattern, name) == name else None
    label, operator, *parts = pattern
    node = editor.makers.get(name)
    if node is None or node.op_type != operator:
        return None
    for inputs in (node.input, node.input[::-1])[: 1 + (operator in ("Add", "Mul"))]:
        found: dict[str, Any] | None = {**bound, label: node}
        for part, source in zip(parts, inputs, strict=False):
            found = found and _match(editor, part, source, found)
        if found:
            return found
    return None


def _matches(editor: Editor, pattern: Pattern) -> Iterator[tuple[onnx.NodeProto, dict[str, Any]]]:
    for node in editor.nodes:
        if node.op_type == pattern[1] and (found := _match(editor, pattern, node.output[0], {})):
            yield node, found


def _axes(editor: Editor, node: onnx.NodeProto) -> list[int]:
    axes = editor.constant(node.input[1]) if len(node.input) > 1 else attribute(node, "axes")
    return [] if axes is None or not attribute(node, "keepdims", 1) else list(axes)


def _layer_norms(editor: Editor) -> Iterator[tuple[onnx.NodeProto, onnx.NodeProto]]:
    for node, found in _matches(editor, _LAYER_NORM):
        two, epsilon, scale, shift = (editor.constant(found[key]) for key in ("two", "epsilon", "scale", "shift"))
        axes = [_axes(editor, found[key]) for key in ("mean", "variance")]
        if two is None or epsilon is None or scale is None or shift is None:
            continue
        if shift.shape == scale.shape == (scale.size,) and axes == [[-1], [-1]] and two.ravel().tolist() == [2]:
            inputs = [found[key] for key in ("x", "scale", "shift")]
            yield node, helper.make_node("LayerNormalization", inputs, node.output, epsilon=epsilon.item())


def _group_norms(editor: Editor) -> Iterator[tuple[onnx.NodeProto, onnx.NodeProto]]:
    for node, found in _matches(editor, _GROUP_NORM):
        shape, ones, zeros = (editor.constant(found[key]) for key in ("shape", "ones", "zeros"))
        names = [found[key] for key in ("scale", "shift")]
        # The exporter may have left the step that stands them on end, for broadcasting.
        names = [editor.makers[name].input[0] if name in editor.makers else name for name in names]
        scale, shift = map(editor.constant, names)
        if shape is None or ones is None or zeros is None or scale is None or shift is None:
            continue
        if shape[1:].tolist() == [len(ones), -1] and (ones == 1).all() and not zeros.any() and scale.size == shift.size:
            vectors = [editor.store(name, array.ravel()) for name, array in zip(names, (scale, shift), strict=True)]
            options = {"num_groups": len(ones), "epsilon": attribute(found["norm"], "epsilon", 1e-5)}
            yield node, helper.make_node("GroupNormalization", [found["x"], *vectors], node.output, **options)


def _absorb(editor: Editor, conv: onnx.NodeProto, operator: str, other: Array | None, axis: int) -> bool:
    """Makes the convolution apply `operator` with `other`, if that varies along `axis`, the channels', alone."""
    weights = editor.constant(conv.input[1])
    if weights is None or other is None or other.ndim > weights.ndim:
        return False
    bias = editor.constant(conv.input[2]) if any(conv.input[2:]) else np.zeros(len(weights), np.float32)
    extent = (*[1] * (weights.ndim - other.ndim), *other.shape)[axis]
    if bias is None or other.size != extent or extent not in (1, len(weights)):
        return False
    if operator == "Mul":
        conv.input[1] = editor.store(conv.input[1], weights * other.reshape(-1, *[1] * (weights.ndim - 1)))
    conv.input[2:] = [editor.store(f"{conv.input[1]}.bias", _BY_CHANNEL[operator](bias, other.ravel()))]
    return True


def fold_into_convolutions(graph: onnx.GraphProto) -> None:
    """A frozen batch norm is left as a product and a sum by channel, which would each cost a pass over the data."""
    editor = Editor(graph)
    for conv in (node for node in editor.nodes if node.op_type == "Conv"):
        last, axis = conv, 1
        while len(readers := editor.readers.get(last.output[0], [])) == 1 and (node := readers[0]) is not None:
            comes_first = node.input[0] == last.output[0]
            if node.op_type == "Transpose" and attribute(node, "perm"):
                last, axis = node, attribute(node, "perm").index(axis)
            elif node.op_type not in _BY_CHANNEL or (node.op_type == "Sub" and not comes_first):
                break
            elif _absorb(editor, conv, node.op_type, editor.constant(node.input[comes_first]), axis):
                last.output[0] = node.output.pop()
            else:
                break


def opset_needed(graph: onnx.GraphProto) -> int:
    """The first that has the nodes that `fuse` would make."""
    editor = Editor(graph)
    return 21 if any(_matches(editor, _GROUP_NORM)) else 17 if any(_matches(editor, _LAYER_NORM)) else 0


def fuse(graph: onnx.GraphProto) -> None:
    """What is replaced stays in the graph until it is pruned."""
    editor = Editor(graph)
    for node, norm in [*_layer_norms(editor), *_group_norms(editor)]:
        norm.name = node.name
        node.CopyFrom(norm)
    fold_into_convolutions(graph)
