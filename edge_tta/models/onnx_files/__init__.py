"""Brings any ordinary ONNX file to one form: float32, channels first, one frame, with its norms as single nodes."""

from typing import Any, NamedTuple

import onnx
import onnx.inliner
import onnx.version_converter

from edge_tta_runtime.errors import InputError

from . import batch, branches, layout, norms, precision
from .editing import Editor, extents, fed, hoist_constants, opset, prune, sort_nodes

__all__ = ["File", "normalise"]

_OLDEST_OPSET = 7  # that ONNX Runtime runs
_MOVES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze")
_IR_VERSIONS = 4, 10  # the first in which a weight need not be an input, and the last that every ONNX Runtime reads


class File(NamedTuple):
    proto: onnx.ModelProto
    preprocessing: dict[str, Any]  # keywords of `inputs.describe`


def _with_opset(model: onnx.ModelProto, version: int, path: str) -> onnx.ModelProto:
    if opset(model) >= version:
        return model
    try:
        newer = onnx.version_converter.convert_version(model, version)
    except Exception as error:  # its errors have no common base
        reason = str(error).strip().rpartition(": ")[2]
        raise InputError(
            f"{path} has opset {opset(model)}, and cannot be brought up to date ({reason}). "
            f"Save it again with opset {version} or later"
        ) from error
    hoist_constants(newer.graph)
    return newer


def _with_scores(model: onnx.ModelProto) -> onnx.ModelProto:
    """A file that gives only class numbers gains the scores that they were chosen by, as one more output."""
    graph, makers = model.graph, Editor(model.graph).makers
    name = graph.output[0].name
    while name in makers and makers[name].op_type in _MOVES:
        name = makers[name].input[0]
    has_floats = any(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for value in graph.output)
    if has_floats or name not in makers or makers[name].op_type != "ArgMax":
        return model
    graph.output.append(onnx.helper.make_tensor_value_info(makers[name].input[0], onnx.TensorProto.FLOAT, None))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def normalise(model: onnx.ModelProto, path: str) -> File:
    """`model` is used up. `path` is for messages."""
    if not fed(model.graph) or not model.graph.output or not opset(model):
        raise InputError(f"{path} holds no ONNX model. Check the file")
    sort_nodes(model.graph)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    precision.refuse_quantised(model.graph, path)
    model = _with_opset(model, _OLDEST_OPSET, path)
    model.ir_version = min(max(model.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1])
    hoist_constants(model.graph)
    takes_bytes = precision.to_float32(model.graph, path)
    branches.inline(model)
    model = _with_scores(model)
    model = batch.to_one_frame(model, path)
    model = _with_opset(model, norms.opset_needed(model.graph), path)
    norms.unshare(model.graph)
    norms.fuse(model.graph)
    layout.to_channels_first(model.graph)
    prune(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    onnx.helper.set_model_props(model, notes)
    pixels = {"mean": (0.0,), "std": (1 / 255,)} if takes_bytes else {}
    return File(model, {"declared": {value.name: extents(value) for value in fed(model.graph)}, **pixels})
