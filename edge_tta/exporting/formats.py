"""Exports for other runtimes: ONNX files with what has been learnt among their weights, or as an input."""

import copy
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace

import onnx
import onnxscript.optimizer
from onnx import helper, numpy_helper

from edge_tta_runtime import container
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import ModelInfo, spans

from ..methods import preparation
from ..models.onnx_files.editing import Editor, extents, live_nodes
from ..models.opening import OpenedModel
from ..models.quiet import quiet
from ..session import state as state_files
from . import PathLike, checks, folded, live, trainable
from .graphs import Traced, final_activation, to_onnx
from .lowering import lower
from .lowering.layers import UNMEASURED

log = logging.getLogger("edge_tta")
OPSET = 18  # widely read by compilers, and by onnxruntime-training
IR_VERSION = 10


def batch_norms(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those with stored statistics, in running order."""
    stored = {tensor.name for tensor in graph.initializer}
    return [node for node in live_nodes(graph) if node.op_type == "BatchNormalization" and node.input[3] in stored]


def _whole(source: OpenedModel, traced: Traced) -> onnx.ModelProto:
    """The user's own file, with the decoding that a bundle does without, and with the same norms as the bundle."""
    if source.original is None:
        return traced.proto
    whole = copy.deepcopy(source.original)
    folded.add_norms(whole.graph, {node.output[0] for node in traced.proto.graph.node if node.doc_string == UNMEASURED})
    return whole


def _take_state(graph: onnx.GraphProto, traced: Traced, info: ModelInfo, path: PathLike) -> None:
    if container.Container(path, state_files.FORMAT).meta.get("fingerprint", "").startswith(f"{info.fingerprint}-"):
        raise InputError(
            f"{path} was learnt on a calibrated bundle, without which its values mean nothing. "
            "Export with --format onnx-live, and give that file and the bundle to `edge-tta fold`"
        )
    parameters, values, statistics = live.served(path, replace(info, parameters=tuple(traced.parameters)))
    editor = Editor(graph)
    for parameter, span in zip(parameters, spans(parameters).values(), strict=True):
        tensor = numpy_helper.from_array(values[span].reshape(parameter.shape), parameter.name)
        editor.stored[parameter.name].CopyFrom(tensor)
    for node, span in zip(batch_norms(traced.proto.graph), info.statistics_spans.values(), strict=True):
        # A layer that runs twice has adapted twice, so each node gets statistics of its own.
        names = [editor.store(f"{node.output[0]}.{key}", array[span]) for key, array in statistics._asdict().items()]
        editor.makers[node.output[0]].input[3:] = names


def _simplified(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With constants folded, and batch norms too where their values are fixed."""
    with quiet():
        simple = onnxscript.optimizer.optimize(proto)
    simple.ir_version = min(simple.ir_version, IR_VERSION)
    simple.ClearField("doc_string")
    for node in simple.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of the machine that exported it
    return simple


def _write(proto: onnx.ModelProto, traced: Traced, info: ModelInfo, path: PathLike) -> None:
    """With what a host must know to prepare frames and read answers, beside any metadata that the file had."""
    described: dict[str, object] = {"inputs": [asdict(spec) for spec in info.inputs], "labels": info.labels}
    if [value.name for value in proto.graph.output] == [value.name for value in traced.proto.graph.output]:
        described |= {"task": info.task, "task_options": info.task_options}
    notes = {entry.key: entry.value for entry in proto.metadata_props}
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in described.items()} | notes)
    with container.atomic_write(path) as file:
        file.write(proto.SerializeToString())
    log.info("wrote %s", os.fspath(path))


def write_onnx(source: OpenedModel, path: PathLike, prepare: Sequence[str], state: PathLike | None) -> None:
    traced = to_onnx(source, prepare, opset=OPSET)
    info = source.settle(lower(traced.proto, traced.info, {}).info, final_activation(traced.proto.graph))
    whole = _whole(source, traced)
    if state is not None:
        _take_state(whole.graph, traced, info, state)
    _write(_simplified(whole), traced, info, path)


def write_live(
    source: OpenedModel, path: PathLike, choices: str | Sequence[str] | None, prepare: Sequence[str]
) -> None:
    """For the bundle that is exported with the same `choices` and `prepare`."""
    traced = named = to_onnx(source, prepare, opset=OPSET)
    if traced.module is not None and any(node.op_type == "InstanceNormalization" for node in traced.proto.graph.node):
        named = to_onnx(source, prepare)  # a group norm is spelt out at this opset, which hides its scale and shift
    chosen = trainable.select(named.parameters, choices, preparation.extra_trainable(prepare))
    model = lower(traced.proto, traced.info, chosen)
    info = source.settle(model.info, final_activation(traced.proto.graph))
    nodes, shapes = batch_norms(traced.proto.graph), onnx.shape_inference.infer_shapes(traced.proto, data_prop=True)
    axes = {value.name: len(extents(value)) for value in (*shapes.graph.value_info, *shapes.graph.output)}
    norms = {node.output[0]: axes.get(node.output[0]) or 4 for node in nodes}
    others = {each.name for each in info.parameters} - {name for node in nodes for name in node.input}

    def made_live(proto: onnx.ModelProto) -> onnx.ModelProto:
        pieces = live.expose(proto.graph, norms, others)
        proto = proto if traced.module is None else _simplified(proto)
        live.join(proto, pieces, info.fingerprint)
        return proto

    whole = _whole(source, traced)
    result = made_live(traced.proto)
    checks.check_live(model, result)
    _write(result if whole is traced.proto else made_live(whole), traced, info, path)
