"""What is left to ONNX Runtime: folding constants now, and running operators without a kernel on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime.graph.ir import Op, View
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.graph.segments import open_session
from edge_tta_runtime.info import Array

from .builder import Builder, Node, Tensor, Value

_IR_VERSION = 10  # the newest that the oldest supported ONNX Runtime reads


def _dtype(graph: Builder, x: Tensor) -> np.dtype:
    kind = graph.buffers[x.view.name].type if x.view.name in graph.buffers else "real"
    return np.dtype("float32" if kind == "real" else kind)


def is_float(graph: Builder, x: Tensor) -> bool:
    return _dtype(graph, x) == np.float32


def _value_info(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _model(graph: Builder, node: Node, fed: dict[int, Array], results: Sequence[Array] = ()) -> bytes:
    """The node alone, under neutral names so that equal nodes share a session. Inputs not in `fed` are built in."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    for label in ("name", "metadata_props", "doc_string"):
        proto.ClearField(label)
    proto.input[:] = [f"x{index}" if value is not None else "" for index, value in enumerate(node.inputs)]
    proto.output[:] = [f"y{index}" if name else "" for index, name in enumerate(proto.output)]
    names = [name for name in proto.output if name]
    outputs = list(map(_value_info, names, results, strict=False)) or [onnx.ValueInfoProto(name=name) for name in names]
    fixed = [(index, value) for index, value in enumerate(node.inputs) if value is not None and index not in fed]
    body = helper.make_graph(
        [proto],
        "segment",
        [_value_info(f"x{index}", array) for index, array in fed.items()],
        outputs,
        [numpy_helper.from_array(value, f"x{index}") for index, value in fixed],
    )
    return helper.make_model(body, opset_imports=graph.opsets, ir_version=_IR_VERSION).SerializeToString()


def runner(graph: Builder, node: Node, fed: dict[int, Array]) -> Callable[[dict[int, Array]], list[Value]]:
    """Runs the node on arrays like those in `fed`."""
    session = open_session(_model(graph, node, fed))
    return lambda arrays: session.run(None, {f"x{index}": array for index, array in arrays.items()})


def fold(graph: Builder, node: Node) -> list[Value]:
    return runner(graph, node, {})({})


def segment(graph: Builder, node: Node) -> list[Tensor]:
    """Any operator whose results have fixed shapes. No gradient can pass through it."""
    tensors = {index: graph.contiguous(value) for index, value in enumerate(node.inputs) if isinstance(value, Tensor)}
    fed = {index: np.ones(x.shape, _dtype(graph, x)) for index, x in tensors.items()}
    results = runner(graph, node, fed)(fed)
    inputs = {"model": graph.constant(np.frombuffer(_model(graph, node, fed, results), np.uint8))}
    inputs.update({f"x{index}": x.view.name for index, x in tensors.items()})
    names = [graph.buffer(y.size, "real" if y.dtype == np.float32 else y.dtype.name) for y in results]
    outputs = {f"y{index}": name for index, name in enumerate(names)}
    graph.ops.append(Op(Kind.ONNX, inputs, outputs, {"type": node.type, "node": node.place}))
    return [Tensor(View.of(name, y.shape)) for name, y in zip(names, results, strict=True)]
