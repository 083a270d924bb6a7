"""Small steps on an ONNX graph that the transformations share."""

import graphlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime.info import Array

_ANY_SIDE = 224  # for trying a file whose images may have any size
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def fed(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The true inputs. Older files list their weights as inputs too."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def extents(value: onnx.ValueInfoProto) -> list[int]:
    """With 0 for an axis of any size."""
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def stand_ins(graph: onnx.GraphProto) -> dict[str, Array]:
    """Seeded inputs to try it on."""
    rng, shapes = np.random.default_rng(0), {value.name: extents(value) for value in fed(graph)}
    return {
        name: rng.random([n or (_ANY_SIDE if axis else 1) for axis, n in enumerate(shape)], np.float32)
        for name, shape in shapes.items()
    }


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def with_inner(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the branches and loop bodies within it."""
    yield graph
    for node in graph.node:
        for each in node.attribute:
            if each.HasField("g"):
                yield from with_inner(each.g)


def reads(node: onnx.NodeProto) -> list[str]:
    """A branch or a loop's body also reads values from outside, by name."""
    bodies = [inner for each in node.attribute if each.HasField("g") for inner in with_inner(each.g)]
    return [name for reader in (node, *(n for body in bodies for n in body.node)) for name in reader.input if name]


def live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that the outputs depend on, in running order."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Into running order, as the standard demands and float16 converters forget. An order that is sound is kept."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [makers[name] for name in reads(node) if name in makers] for index, node in enumerate(nodes)}
    if any(maker > index for index, each in needs.items() for maker in each):
        graph.node.extend(nodes[index] for index in graphlib.TopologicalSorter(needs).static_order())
        del graph.node[: len(nodes)]


def keep_only(entries: Any, wanted: Sequence[bool]) -> None:
    """Deletes from a repeated field in place, since building it again would copy every weight."""
    for index in reversed(range(len(entries))):
        if not wanted[index]:
            del entries[index]


def prune(graph: onnx.GraphProto) -> None:
    """Drops the nodes and weights that no output depends on, and the notes on shapes, which may be out of date."""
    inputs, nodes = {value.name for value in fed(graph)}, live_nodes(graph)
    needed = {*(value.name for value in graph.output), *(name for node in nodes for name in reads(node))}
    keep_only(graph.node, [not needed.isdisjoint(node.output) for node in graph.node])
    keep_only(graph.initializer, [tensor.name in needed for tensor in graph.initializer])
    keep_only(graph.input, [value.name in inputs for value in graph.input])
    graph.ClearField("value_info")


def hoist_constants(graph: onnx.GraphProto) -> None:
    """Makes an initializer of each Constant node."""
    for node in graph.node:
        key = node.attribute[0].name if node.op_type == "Constant" else None
        if key == "value" or key in _LITERALS:
            value = attribute(node, key)
            graph.initializer.append(
                value if key == "value" else numpy_helper.from_array(np.array(value, _LITERALS[key]))
            )
            graph.initializer[-1].name = node.output.pop()
    keep_only(graph.node, [bool(node.output) for node in graph.node])


class Editor:
    """Looks up a graph's constants, and who makes and reads each value, as they were when it was made."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, live_nodes(graph)
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto | None]] = {value.name: [None] for value in graph.output}
        for node in self.nodes:
            for name in reads(node):
                self.readers.setdefault(name, []).append(node)

    def source(self, name: str) -> str:
        """The value that `name` is a plain copy of."""
        while name in self.makers and self.makers[name].op_type == "Identity":
            name = self.makers[name].input[0]
        return name

    def constant(self, name: str) -> Array | None:
        tensor = self.stored.get(self.source(name))
        return None if tensor is None else numpy_helper.to_array(tensor)

    def store(self, name: str, array: Array) -> str:
        """Adds a constant, and returns its name: `name`, unless that is taken."""
        while name in self.stored or name in self.makers:
            name += "_"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        self.stored[name] = self.graph.initializer[-1]
        return name
