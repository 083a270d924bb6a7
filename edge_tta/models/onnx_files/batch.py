"""A file that was saved for a fixed batch has that number among its constants. They are rewritten for one frame."""

import copy

import numpy as np
import onnx

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.graph.segments import open_session
from edge_tta_runtime.info import Array

from .editing import Editor, extents, fed, prune, stand_ins

_SHAPE_INPUTS = {"Reshape": [1], "Expand": [1], "Resize": [3]}
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Concat", "Where")


def _shape_for_one(shape: Array, frames: int) -> Array:
    """The batch is the first axis, the second of a sequence, or the outer part of an axis that it was merged into."""
    if not len(shape) or shape[0] <= 0:
        return shape
    holders = [*np.flatnonzero(shape[:2] == frames), *np.flatnonzero((shape > 0) & (shape % frames == 0))]
    return np.where(np.arange(len(shape)) == holders[0], shape // frames, shape) if holders else shape


def _fixed_operands(model: onnx.ModelProto, inputs: dict[str, Array]) -> list[tuple[onnx.NodeProto, int, Array]]:
    """The shapes and constants that meet the data, however they are computed: each with its reader and position."""
    graph, sized = model.graph, all(all(extents(value)) for value in fed(model.graph))
    moving, places = set(inputs), []
    for node in graph.node:
        if moving.intersection(node.input) and not (sized and node.op_type == "Shape"):
            moving.update(node.output)
            positions = range(len(node.input)) if node.op_type in _BROADCASTING else _SHAPE_INPUTS.get(node.op_type, ())
            places += [(node, at) for at in positions if any(node.input[at : at + 1]) and node.input[at] not in moving]
    probe, names = copy.deepcopy(model), list({node.input[at] for node, at in places})
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, open_session(probe.SerializeToString()).run(names, inputs), strict=False))
    return [(node, at, values[node.input[at]]) for node, at in places]


def _for_one(model: onnx.ModelProto, inputs: dict[str, Array], frames: int) -> onnx.ModelProto:
    single = copy.deepcopy(model)
    editor = Editor(single.graph)
    for node, position, value in _fixed_operands(single, inputs):
        if node.op_type in _SHAPE_INPUTS:
            node.input[position] = editor.store(node.input[position], _shape_for_one(value, frames))
        elif value.ndim > 1 and len(value) == frames and (value == value[0]).all():
            node.input[position] = editor.store(node.input[position], value[:1])
    for value in (*fed(single.graph), *single.graph.output):
        if extents(value)[:1] == [frames]:
            value.type.tensor_type.shape.dim[0].dim_value = 1
    prune(single.graph)
    return single


def _answers(model: onnx.ModelProto, inputs: dict[str, Array]) -> list[Array]:
    return [np.asarray(each[:1], float) for each in open_session(model.SerializeToString()).run(None, inputs)]


def to_one_frame(model: onnx.ModelProto, path: str) -> onnx.ModelProto:
    """Which constants hold the batch is a guess, so the result must answer as the file does."""
    shapes = {value.name: extents(value) for value in fed(model.graph)}
    frames = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    if frames <= 1:
        return model
    inputs = stand_ins(model.graph)
    try:
        single = _for_one(model, inputs, frames)
        found = _answers(single, {name: array[:1] for name, array in inputs.items()})
        for ours, theirs in zip(found, _answers(model, inputs), strict=True):
            if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > 1e-3 * np.linalg.norm(theirs):
                raise ValueError("its answers change")
    except Exception as error:  # ONNX Runtime's have no common base
        raise InputError(
            f"{path} was saved for {frames} frames at once, and does not work for one. Save it again with a batch of 1"
        ) from error
    return single
