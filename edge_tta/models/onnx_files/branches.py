"""Branches that no pixel can sway, such as PyTorch writes for `squeeze`, are replaced by the side that is taken."""

import copy

import onnx
from onnx import helper

from edge_tta_runtime.graph.segments import open_session

from .editing import attribute, extents, fed, hoist_constants, prune, reads, sort_nodes, stand_ins


def _settled(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Where the image may have any size, only a squeeze is sure to go the same way for all of them."""
    sized = all(all(extents(value)[1:]) for value in fed(graph))
    moving, found = {value.name for value in fed(graph)}, []
    for node in graph.node:
        if node.op_type == "If" and node.input[0] not in moving:
            kinds = {inner.op_type for each in node.attribute for inner in each.g.node}
            found += [node] * (sized or kinds <= {"Constant", "Squeeze", "Identity"})
        if moving.intersection(reads(node)) and node.op_type not in ("Shape", "Size"):
            moving.update(node.output)
    return found


def inline(model: onnx.ModelProto) -> None:
    graph = model.graph
    while nodes := _settled(graph):  # a branch may hold others
        probe, names = copy.deepcopy(model), list({node.input[0] for node in nodes})
        probe.graph.ClearField("output")
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        prune(probe.graph)
        try:
            truths = dict(zip(names, open_session(probe.SerializeToString()).run(None, stand_ins(graph)), strict=True))
        except Exception:  # ONNX Runtime's have no common base. Lowering will name the node that it cannot take
            return
        for node in nodes:
            taken = attribute(node, "then_branch" if truths[node.input[0]].all() else "else_branch")
            graph.initializer.extend(taken.initializer)
            graph.node.extend(taken.node)
            for inner, outer in zip(taken.output, node.output, strict=True):
                graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
            graph.node.remove(node)
        sort_nodes(graph)
        hoist_constants(graph)
