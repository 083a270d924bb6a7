"""Number types: everything becomes float32, and a quantised file is refused."""

import re

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from edge_tta_runtime.errors import InputError

from .editing import attribute, fed, with_inner

_QUANTISED = re.compile(r".*uantize.*|QLinear.*|QGemm|QAttention|.*Integer.*|MatMul(NBits|Bnb4)")
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def refuse_quantised(graph: onnx.GraphProto, path: str) -> None:
    for node in graph.node:
        if _QUANTISED.fullmatch(node.op_type):
            raise InputError(
                f"{path} is already quantised (it has {node.op_type}), and its fixed ranges would not suit an adapted "
                "model. Export the float32 or float16 file that it was made from, with --precision int8"
            )


def _widen(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in _OTHER_FLOATS:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def to_float32(graph: onnx.GraphProto, path: str) -> bool:
    """Returns whether an input was uint8. It then takes the same values, 0 to 255, as floats."""
    takes_bytes = {value.name for value in fed(graph) if value.type.tensor_type.elem_type == TensorProto.UINT8}
    for part in with_inner(graph):
        part.ClearField("value_info")
        for tensor in part.initializer:
            _widen(tensor)
        for value in (*part.input, *part.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS or value.name in takes_bytes:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for each in (each for node in part.node for each in node.attribute):
            _widen(each.t)
            if each.name in ("to", "dtype") and each.i in _OTHER_FLOATS:
                each.i = TensorProto.FLOAT
    floats = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    for node in graph.node:  # some files keep float16 weights, and cast each as it is used
        if node.op_type == "Cast" and node.input[0] in floats and attribute(node, "to") == TensorProto.FLOAT:
            node.op_type = "Identity"
            node.ClearField("attribute")
    for value in fed(graph):
        if value.type.tensor_type.elem_type != TensorProto.FLOAT:
            kind = TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
            raise InputError(
                f"the input {value.name!r} of {path} is {kind}, and only floats and uint8 can be fed. "
                "Save the model without that input, or with it as float32"
            )
    return bool(takes_bytes)
