"""The walk over an ONNX graph: constants are folded, and every other node goes to its rule or to ONNX Runtime."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.graph.engine import GraphModel
from edge_tta_runtime.graph.ir import Graph, Op, View, leading_to
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.info import Input, ModelInfo, Parameter

from ...models.onnx_files.editing import live_nodes
from . import arithmetic, conditions, fallback, layers, pooling, reductions, shapes
from .builder import Builder, Node, Tensor, Unsupported, Value, laid_out

_RULES = {**arithmetic.RULES, **conditions.RULES, **layers.RULES, **pooling.RULES, **reductions.RULES, **shapes.RULES}
FROM_MODULE, FROM_PROGRAM = "traced from a module", "traced from a .pt2 file"  # as a model's doc string


def way_round(model: onnx.ModelProto) -> str:
    """What to do about a model that cannot be exported. The owner of a file may not have the module."""
    if model.doc_string == FROM_MODULE:
        return "`edge_tta.wrap` adapts any PyTorch module whole, without export"
    return "Save the model again without that step, or give the PyTorch module that it was saved from"


def _shortcut(node: Node) -> list[Value] | None:
    """Operators that need no data, and the commonest ones on constants, for which a session would be slow."""
    x = node.input(0)
    if node.type in ("Identity", "Dropout"):
        return [x]
    if node.type == "Constant" and "value" in node.attrs:
        return [numpy_helper.to_array(node.attrs["value"])]
    if node.type == "Shape":
        return [np.array(x.shape[node.attrs.get("start") : node.attrs.get("end")], np.int64)]
    if node.type == "SequenceAt":
        return [x[node.inputs[1].item()]]
    if node.type == "CastLike" and isinstance(node.inputs[1], Tensor):
        return [x if isinstance(x, Tensor) else x.astype(np.float32)]
    if node.type == "CastLike" and isinstance(x, Tensor) and node.inputs[1].dtype == np.float32:
        return [x]
    if node.type == "Transpose" and not isinstance(x, Tensor):
        return [x.transpose(node.attrs.get("perm"))]
    return None


def _apply(graph: Builder, node: Node) -> list[Value]:
    if node.type != "Shape" and any(isinstance(value, pooling.Indices) for value in node.inputs):
        return [pooling.use_indices(graph, node)]
    if node.type != "Shape" and any(isinstance(value, conditions.Booleans) for value in node.inputs):
        with contextlib.suppress(Unsupported):
            return [conditions.use(graph, node)]
        node.inputs = conditions.as_booleans(graph, node)
    tensors = [value for value in node.inputs if isinstance(value, Tensor)]
    floats = all(fallback.is_float(graph, x) for x in tensors if node.type != "Where" or x is not node.inputs[0])
    results = _shortcut(node) if floats or node.type == "Shape" else None
    if results is not None:
        return results
    if not tensors:
        return fallback.fold(graph, node)
    if floats and node.type in _RULES and node.proto.domain in ("", "ai.onnx"):
        with contextlib.suppress(Unsupported):
            result = _RULES[node.type](graph, node)
            return result if isinstance(result, list) else [result]
    return list(fallback.segment(graph, node))


def _feed(graph: Builder, spec: Input) -> tuple[str, Tensor]:
    if spec.kind == "tensor":
        name = graph.buffer(spec.frame_bytes // 4)
        return name, Tensor(View.of(name, [1, *spec.shape]))
    (height, width, channels), name = spec.shape, graph.buffer(spec.frame_bytes, "uint8")
    mean, std = np.tile(spec.mean, width), np.tile(spec.std, width)
    rows = {"factor": 1 / (255 * std), "term": -mean / std}
    inputs = {"x": name, **{role: graph.constant(row.astype(np.float32)) for role, row in rows.items()}}
    view = laid_out([1, channels, height, width], [0, 2, 3, 1])
    return name, graph.emit(Kind.PIXELS, inputs, view, shape=[height, width * channels])


def _run_nodes(graph: Builder, model: onnx.ModelProto, values: dict[str, Value]) -> None:
    nodes = live_nodes(model.graph)
    readers: dict[str, list[onnx.NodeProto | None]] = {value.name: [None] for value in model.graph.output}
    for proto in nodes:
        for name in proto.input:
            readers.setdefault(name, []).append(proto)
    origins: dict[str, str] = {}
    for proto in nodes:
        names, outputs = list(proto.input), list(proto.output)
        if outputs[0] in values:
            continue
        follower = readers.get(outputs[0], [None])[0]
        if proto.op_type == "MatMul" and len(readers[outputs[0]]) == 1 and follower and follower.op_type == "Add":
            bias = next(name for name in follower.input if name != outputs[0])
            if (
                bias in values
                and values[bias].ndim == 1
                and isinstance(values[names[0]], Tensor)
                and values[names[1]].ndim == 2
            ):
                names, outputs = [*names, bias], list(follower.output)
        if proto.op_type == "MaxPool" and outputs[-1] not in readers:  # PyTorch asks for indices that nothing reads
            del proto.output[1:]
        attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        node = Node(
            proto,
            [values[name] if name else None for name in names],
            attrs,
            [origins.get(name, name) for name in names],
        )
        try:
            values.update(zip(filter(None, outputs), _apply(graph, node), strict=False))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"cannot export the operator {proto.op_type} ({node.place}) for one frame at a time: {reason}. "
                + way_round(model)
            ) from error
        result = values[outputs[0]]
        if names and (not isinstance(result, Tensor) or result.view.name in graph.parameters):
            origins[outputs[0]] = node.origins[0]


def _features(ops: Sequence[Op], logits: str) -> Op | None:
    head = next(op for op in ops if logits in op.outputs.values())
    return head if head.kind == Kind.CONV and head.attrs["from"][:2] == [1, 1] else None


def lower(model: onnx.ModelProto, info: ModelInfo, trainable: Mapping[str, Parameter]) -> GraphModel:
    """`info` gives the name, inputs and precision; what the graph itself tells is filled in.

    The model's first output is the logits, unless another has that name.
    """
    traced = model.doc_string in (FROM_MODULE, FROM_PROGRAM)
    graph = Builder(list(model.opset_import), info.precision == "int8", traced, parameters=dict(trainable))
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    fed = [value.name for value in model.graph.input if value.name not in values]
    if len(fed) != len(info.inputs):
        raise InputError(
            f"the model has the inputs {fed}, but {len(info.inputs)} were described. Give --input for each"
        )
    for name, parameter in trainable.items():
        graph.arrays[name], values[name] = values[name], Tensor(View.of(name, parameter.shape))
    inputs = {}
    for name, spec in zip(fed, info.inputs, strict=True):
        inputs[spec.name], values[name] = _feed(graph, spec)
    _run_nodes(graph, model, values)

    names = [value.name for value in model.graph.output]
    renamed = {} if "logits" in names else {names[0]: "logits"}
    outputs, shapes_ = {}, {}
    for name in names:
        x = values[name]
        if isinstance(x, Tensor) and x.ndim < 2:  # its last axis was squeezed away, or the frame's
            x = graph.reshape(x, [1, x.view.size])
        if not isinstance(x, Tensor) or x.shape[:1] != (1,) or not fallback.is_float(graph, x):
            raise InputError(
                f"the output {name!r} is not a float tensor with one row for each frame. Leave it out of the model"
            )
        name = renamed.get(name, name)
        outputs[name], shapes_[name] = graph.contiguous(x).view.name, x.shape[1:]
    if set(shapes_["logits"][1:]) == {1}:
        shapes_["logits"] = shapes_["logits"][:1]
    ops = leading_to(graph.ops, outputs.values())
    head = _features(ops, outputs["logits"])
    if head is not None and "features" not in outputs:
        outputs["features"], shapes_["features"] = head.inputs["x"], (head.attrs["from"][2],)

    read = dict.fromkeys(name for op in ops for name in op.reads())
    used = tuple(graph.layers[op.attrs["layer"]] for op in ops if "layer" in op.attrs)
    statistics = [graph.statistics[layer.name] for layer in used if layer.kind == "batch_norm"]
    arrays = {
        key: np.concatenate([np.zeros(0), *(pair[index] for pair in statistics)]).astype(np.float32)
        for index, key in enumerate(("mean", "var"))
    }
    # Arrays lie in the order in which a pass reads them; the originals of packed weights, which none does, come last.
    originals = {op.inputs.get("parameter") for op in ops}
    arrays.update(
        {name: graph.arrays[name] for name in sorted(read, key=originals.__contains__) if name in graph.arrays}
    )
    parameters = tuple(trainable[name] for name in read if name in trainable)
    buffers = {
        name: graph.buffers[name] for name in (*inputs.values(), *(name for op in ops for name in op.outputs.values()))
    }
    info = replace(info, outputs=shapes_, parameters=parameters, layers=used)
    return GraphModel(info, Graph(buffers, ops, inputs, outputs), arrays)
