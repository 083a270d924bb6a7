"""A file that was saved for a fixed batch has that number among its constants. They are rewritten for one frame."""

from __future__ import annotations

import copy

import numpy as np
import onnx

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.graph.segments import open_session
from edge_tta_runtime.info import Array

from ..quiet import quiet
from .editing import Editor, extents, fed, hoist_constants

_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Concat", "Where")
_ANY_SIDE = 224  # for trying a file whose images may have any size


def _shape_for_one(shape: Array, frames: int) -> Array:
    """The batch is the first axis, the second of a sequence, or the outer part of an axis that it was merged into."""
    if not len(shape) or shape[0] <= 0:
        return shape
    holders = [*np.flatnonzero(shape[:2] == frames), *np.flatnonzero((shape > 0) & (shape % frames == 0))]
    return np.where(np.arange(len(shape)) == holders[0], shape // frames, shape) if holders else shape


def _rewrite(graph: onnx.GraphProto, frames: int) -> None:
    editor, moving = Editor(graph), {value.name for value in fed(graph)}
    for node in editor.nodes:
        if not moving.intersection(node.input):
            continue
        moving.update(node.output)
        for position, name in enumerate(node.input):
            is_shape = _SHAPE_INPUTS.get(node.op_type) == position
            value = editor.constant(name) if is_shape or node.op_type in _BROADCASTING else None
            if value is not None and is_shape:
                node.input[position] = editor.store(name, _shape_for_one(value, frames))
            elif value is not None and value.ndim > 1 and len(value) == frames and (value == value[0]).all():
                node.input[position] = editor.store(name, value[:1])
    for value in (*fed(graph), *graph.output):
        if extents(value)[:1] == [frames]:
            value.type.tensor_type.shape.dim[0].dim_value = 1
    graph.ClearField("value_info")


def _answers(model: onnx.ModelProto, inputs: dict[str, Array]) -> list[Array]:
    return [np.asarray(each[:1], float) for each in open_session(model.SerializeToString()).run(None, inputs)]


def to_one_frame(model: onnx.ModelProto, path: str) -> onnx.ModelProto:
    """Which constants hold the batch is a guess, so the result must answer as the file does."""
    shapes = {value.name: extents(value) for value in fed(model.graph)}
    frames = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    if frames <= 1:
        return model
    import onnxscript.optimizer

    rng, single = np.random.default_rng(0), copy.deepcopy(model)
    inputs = {name: rng.random([n or _ANY_SIDE for n in shape], np.float32) for name, shape in shapes.items()}
    with quiet():
        onnxscript.optimizer.fold_constants(single, onnx_shape_inference=True)
    hoist_constants(single.graph)
    _rewrite(single.graph, frames)
    try:
        found = _answers(single, {name: array[:1] for name, array in inputs.items()})
        for ours, theirs in zip(found, _answers(model, inputs), strict=True):
            if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > 1e-3 * np.linalg.norm(theirs):
                raise ValueError("its answers change")
    except Exception as error:  # ONNX Runtime's have no common base
        raise InputError(
            f"{path} was saved for {frames} frames at once, and does not work for one. Save it again with a batch of 1"
        ) from error
    return single
