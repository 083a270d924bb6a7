"""A source as an ONNX graph, whichever form it came in."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from onnx import numpy_helper

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import ModelInfo, Parameter

from ..models.opening import OpenedModel
from . import folded, trainable

log = logging.getLogger("edge_tta")
_RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_FINAL_ACTIVATIONS = {"Softmax": "softmax", "LogSoftmax": "softmax", "Sigmoid": "sigmoid"}


class Traced(NamedTuple):
    proto: onnx.ModelProto
    module: Any  # a `tracing.Traceable`, or None for an ONNX file
    parameters: list[Parameter]
    info: ModelInfo  # all that is known before lowering


def _fingerprint(graph: onnx.GraphProto, parameters: Sequence[Parameter]) -> str:
    """Of the weights alone, so that a state file serves every export of one model."""
    digest, stored = hashlib.sha256(), {tensor.name: tensor for tensor in graph.initializer}
    for name in sorted(each.name for each in parameters):
        digest.update(name.encode() + numpy_helper.to_array(stored[name]).tobytes())
    return digest.hexdigest()


def logits_of(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    """The first output, unless another has that name."""
    return next((value for value in graph.output if value.name == "logits"), graph.output[0])


def _final_node(graph: onnx.GraphProto) -> onnx.NodeProto | None:
    makers, name = {node.output[0]: node for node in graph.node}, logits_of(graph).name
    while name in makers and makers[name].op_type in _RESHAPING:
        name = makers[name].input[0]
    return makers.get(name)


def final_activation(graph: onnx.GraphProto) -> str | None:
    """`softmax` or `sigmoid`, if the model ends in one, as those that were saved for deployment often do."""
    node = _final_node(graph)
    return None if node is None else _FINAL_ACTIVATIONS.get(node.op_type)


def drop_final_activation(graph: onnx.GraphProto) -> None:
    """Makes the graph give the logits before its final activation, if it has one."""
    node = _final_node(graph)
    if node is not None and node.op_type in _FINAL_ACTIVATIONS:
        node.op_type = "Identity"
        node.ClearField("attribute")


def _drop_integer_outputs(graph: onnx.GraphProto) -> None:
    """Such as the class id that some files give beside the scores."""
    floats = [value for value in graph.output if value.type.tensor_type.elem_type in (0, onnx.TensorProto.FLOAT)]
    for value in [value for value in graph.output if floats and value not in floats]:
        graph.output.remove(value)


def to_onnx(source: OpenedModel, prepare: Sequence[str], **options: Any) -> Traced:
    """`options` are those of `tracing.trace`."""
    module = learnt = None
    if isinstance(source.module, onnx.ModelProto):
        proto = source.module
        _drop_integer_outputs(proto.graph)
    else:
        from ..methods import preparation
        from .tracing import Traceable, trace

        log.info("tracing %s", source.name)
        module = Traceable(source.module)
        module.model = preparation.modify(module.model, prepare)
        proto = trace(module, source.inputs, **options)
        learnt = [name for name, _ in module.model.named_parameters(remove_duplicate=False)]
    if module is None and "dpal" in prepare:
        raise InputError("--prepare dpal changes the model's blocks, which an ONNX file has lost. Export the module")
    proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    if restored := folded.restore_norms(proto.graph, only_if_none=module is not None):
        log.info("its norms are folded away, so %d convolutions get a scale and a shift", len(restored) // 2)
    parameters = trainable.parameters(proto.graph, None if learnt is None else [*learnt, *restored])
    info = ModelInfo(source.name, _fingerprint(proto.graph, parameters), source.inputs, {}, (), (), ())
    return Traced(proto, module, parameters, info)
