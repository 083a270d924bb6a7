"""ONNX files whose adapted values are an input (see `edge_tta_runtime.live`), and folding values into them.

This needs the `onnx` package alone, so a device without PyTorch can fold.
"""

import json
import math
import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime import container
from edge_tta_runtime.engine import Statistics
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo, Parameter
from edge_tta_runtime.live import INPUT

from ..models.onnx_files.editing import Editor, keep_only, opset, prune
from ..models.onnx_files.norms import fold_into_convolutions
from ..session import state as state_files
from ..session.adapted_state import AdaptedState

Pieces = Mapping[str, Sequence[int]]  # the names and shapes of what the vector is cut into, in its order
_NOTE = "live"  # the key of the metadata that has the pieces and the model's fingerprint


def _float(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def expose(graph: onnx.GraphProto, norms: Mapping[str, int], others: Collection[str]) -> Pieces:
    """Makes a graph input of each piece. `norms` has the output of each batch norm, with its number of axes."""
    editor = Editor(graph)
    gains, offsets = {}, {}
    for result, axes in norms.items():
        node = editor.makers[result]
        gain, offset, product = (f"{result}.{part}" for part in ("gain", "offset", "product"))
        gains[gain] = offsets[offset] = [*editor.stored[node.input[3]].dims, *[1] * (axes - 2)]
        first = helper.make_node("Mul", [node.input[0], gain], [product])
        node.CopyFrom(helper.make_node("Add", [product, offset], [result]))
        graph.node.insert(list(graph.node).index(node), first)
    pieces = {**gains, **offsets, **{name: list(editor.stored[name].dims) for name in sorted(others)}}
    keep_only(graph.initializer, [tensor.name not in pieces for tensor in graph.initializer])
    graph.input.extend(map(_float, pieces, pieces.values(), strict=True))
    prune(graph)
    return pieces


def join(model: onnx.ModelProto, pieces: Pieces, fingerprint: str) -> None:
    """Feeds all the pieces from one input."""
    graph, editor = model.graph, Editor(model.graph)
    if INPUT in {*editor.makers, *editor.stored, *editor.readers}:
        raise InputError(f"the model already has a value named {INPUT!r}. Save it again with another name for that")
    sizes, flat = [math.prod(shape) for shape in pieces.values()], [f"{name}.flat" for name in pieces]
    if opset(model) < 13:
        nodes = [helper.make_node("Split", [INPUT], flat, split=sizes)]
    else:
        nodes = [helper.make_node("Split", [INPUT, editor.store(f"{INPUT}.sizes", np.array(sizes, np.int64))], flat)]
    for source, (name, shape) in zip(flat, pieces.items(), strict=True):
        nodes.append(
            helper.make_node("Reshape", [source, editor.store(f"{name}.shape", np.array(shape, np.int64))], [name])
        )
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    keep_only(graph.input, [value.name not in pieces for value in graph.input])
    graph.input.append(_float(INPUT, [sum(sizes)]))
    model.metadata_props.add(key=_NOTE, value=json.dumps({"fingerprint": fingerprint, "pieces": pieces}))


def served(path: str | os.PathLike[str], info: ModelInfo) -> tuple[tuple[Parameter, ...], Array, Statistics]:
    """What was being served when a state file was saved, by whichever method: the parameters, values and statistics."""
    arrays, details = state_files.load(path, info, state_files.method_of(path))
    try:
        parameters = AdaptedState.named(arrays, details["parameters"], info).parameters
        return parameters, arrays["values"], Statistics(arrays["mean"], arrays["var"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the state in {path} does not suit this model ({error!r}). Export it as for the run that saved the state"
        ) from error


def _open(path: str | os.PathLike[str]) -> tuple[onnx.ModelProto, str, Pieces]:
    try:
        model = onnx.load(path, format="protobuf")
        notes = {entry.key: entry.value for entry in model.metadata_props}
        note = json.loads(notes[_NOTE])
        return model, note["fingerprint"], dict(note["pieces"])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error
    except Exception as error:  # protobuf's have no useful base
        raise InputError(
            f"{path} has no input for values. Make it with `edge-tta export --format onnx-live`"
        ) from error


def fold(live: str | os.PathLike[str], info: ModelInfo, values: Array, path: str | os.PathLike[str]) -> None:
    """Writes the file `live` with `values`, which were learnt on the model of `info`, among its weights."""
    model, fingerprint, pieces = _open(live)
    sizes = [math.prod(shape) for shape in pieces.values()]
    if fingerprint != info.fingerprint.partition("-")[0] or values.shape != (sum(sizes),):
        raise InputError(
            f"{live} and the bundle of {info.name} do not belong together. "
            "Export both from the same model, with the same --trainable and --prepare"
        )
    graph = model.graph
    keep_only(graph.node, [pieces.keys().isdisjoint(node.output) for node in graph.node])
    keep_only(graph.input, [value.name != INPUT for value in graph.input])
    keep_only(model.metadata_props, [entry.key != _NOTE for entry in model.metadata_props])
    for (name, shape), piece in zip(pieces.items(), np.split(values, np.cumsum(sizes)[:-1]), strict=True):
        graph.initializer.append(numpy_helper.from_array(piece.reshape(shape), name))
    fold_into_convolutions(graph)
    prune(graph)
    with container.atomic_write(path) as file:
        file.write(model.SerializeToString())
