"""Puts batch norms back into a graph from which they were folded away.

Each starts as the identity, and serving merges it into its convolution, so it changes no answer and costs no time.
"""

import contextlib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime.engine import Batch, Plan
from edge_tta_runtime.graph.engine import GraphModel
from edge_tta_runtime.info import Array

from ..models.onnx_files.editing import Editor, attribute
from ..models.onnx_files.norms import NORMS
from .lowering.layers import UNMEASURED

if TYPE_CHECKING:
    from .graphs import Traced

_EPSILON = 2.0**-17  # near the usual 1e-5, and exact beside 1 in float32
_CALIBRATION_FRAMES = 512
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax")
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Mish", "Gelu")
_ROLES = ("weight", "bias", "running_mean", "running_var")


def _was_folded(nodes: Sequence[onnx.NodeProto], readers: Mapping[str, set[str]]) -> bool:
    """Exporters fold only the norms that follow a `Conv`, so a file that has others is judged by its first layer."""
    if not any(node.op_type in NORMS for node in nodes):
        return True
    followers = [readers[node.output[0]] for node in nodes if node.op_type == "Conv"]
    return bool(followers) and {"BatchNormalization"} not in followers and not followers[0].isdisjoint(_ACTIVATIONS)


def _hidden_convolutions(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Leaves out the heads, whose statistics are the answers themselves, and layers that see one pooled pixel."""
    maps = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in nodes:
        if maps.intersection(node.input) and node.op_type not in (*_POOLS, "Shape"):
            maps.update(node.output)
    hidden: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in (*_CONVOLUTIONS, "Gemm", "MatMul") or hidden.intersection(node.output):
            hidden.update(node.input)
    found = [node for node in nodes if node.op_type in _CONVOLUTIONS and node.input[0] in maps]
    return [node for node in found if node.output[0] in hidden] or found


def _identity(mean: Array, var: Array) -> list[Array]:
    """The scale, shift, mean and variance of a batch norm that changes nothing."""
    return [each.astype(np.float32) for each in (np.sqrt(var + _EPSILON), mean, mean, var)]


def restore_norms(graph: onnx.GraphProto, *, only_if_none: bool = False) -> list[str]:
    """Returns the names of the new scales and shifts. The new layers have no statistics until `calibrated`."""
    editor = Editor(graph)
    nodes, readers = (
        editor.nodes,
        {name: {node.op_type for node in each if node} for name, each in editor.readers.items()},
    )
    if not _was_folded(nodes, readers) or (only_if_none and any(node.op_type in NORMS for node in nodes)):
        return []
    bare = [conv for conv in _hidden_convolutions(graph, nodes) if readers[conv.output[0]].isdisjoint(NORMS)]
    return add_norms(graph, {conv.output[0] for conv in bare if conv.input[1] in editor.stored})


def add_norms(graph: onnx.GraphProto, results: Collection[str]) -> list[str]:
    """Adds an identity after each convolution whose output is named. That name passes to the new layer's output."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    added: list[str] = []
    for place, conv in enumerate(list(graph.node), 1):
        if conv.output[0] not in results:
            continue
        weights, result = conv.input[1], conv.output[0]
        groups = attribute(conv, "group", 1)
        channels = shapes[weights][0] if conv.op_type == "Conv" else shapes[weights][1] * groups
        layer = f"{weights.removesuffix('.weight')}.norm"
        while f"{layer}.weight" in shapes:
            layer += "_"
        names = [f"{layer}.{role}" for role in _ROLES]
        shapes[names[0]] = [channels]
        arrays = _identity(np.zeros(channels), np.full(channels, 1 - _EPSILON))
        graph.initializer.extend(map(numpy_helper.from_array, arrays, names, strict=True))
        conv.output[0] = f"{layer}.input"
        norm = helper.make_node(
            "BatchNormalization", [conv.output[0], *names], [result], layer, UNMEASURED, epsilon=_EPSILON
        )
        graph.node.insert(place + len(added) // 2, norm)
        added += names[:2]
    return added


def _clean_moments(model: GraphModel, frames: Batch) -> tuple[Array, Array]:
    count = len(next(iter(frames.values())))
    picked = np.unique(np.linspace(0, count - 1, _CALIBRATION_FRAMES).astype(int))
    with contextlib.closing(model.open(Plan("statistics", 1, (), tuple(model.info.outputs)), 2)) as engine:
        source = engine.source_values, engine.source_statistics
        batches = ({name: array[index : index + 1] for name, array in frames.items()} for index in picked)
        measured = np.array([engine.forward(batch, *source, 0.0, record=False).measured for batch in batches], float)
    return measured[:, 0].mean(axis=0), measured[:, 1].mean(axis=0) + measured[:, 0].var(axis=0)


def calibrated(traced: Traced, model: GraphModel, frames: Batch) -> Traced:
    """Makes each restored layer an ordinary batch norm that is still the identity, from the moments of clean frames.

    `model` is `traced`, lowered. The graph is changed in place, and must be lowered again; where nothing was restored,
    `traced` itself is returned. Scales and shifts now mean something else, so the fingerprint gains a suffix.
    """
    if all(layer.has_statistics for layer in model.info.layers):
        return traced
    mean, var = _clean_moments(model, frames)
    graph, digest = traced.proto.graph, hashlib.sha256()
    stored = {tensor.name: tensor for tensor in graph.initializer}
    norms = {node.name: node for node in graph.node if node.doc_string == UNMEASURED}
    for layer, span in model.info.statistics_spans.items():
        if layer in norms:
            norms[layer].ClearField("doc_string")
            for name, array in zip(norms[layer].input[1:], _identity(mean[span], var[span]), strict=True):
                stored[name].CopyFrom(numpy_helper.from_array(array, name))
                digest.update(array.tobytes())
    fingerprint = f"{traced.info.fingerprint}-{digest.hexdigest()[:16]}"
    return traced._replace(info=replace(traced.info, fingerprint=fingerprint))
