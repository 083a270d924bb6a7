"""Models that a file holds whole: ONNX, and torch.export's .pt2."""

from __future__ import annotations

from edge_tta_runtime.errors import InputError

from .found import Found


def from_onnx(path: str) -> Found:
    import onnx

    module = onnx.load(path)
    constants = {tensor.name for tensor in module.graph.initializer}
    values = [value for value in module.graph.input if value.name not in constants]
    shapes = {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values}
    if any(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in values):
        raise InputError(f"{path} has an input that is not float32. Save the model in float32, before quantising")
    if not shapes:
        raise InputError(f"{path} holds no ONNX model. Check the file")
    return Found(module, {"declared": shapes})


def from_pt2(path: str) -> Found:
    import torch

    from .quiet import quiet

    with quiet():
        module = torch.export.load(path)
    names = module.graph_signature.user_inputs
    examples = {node.name: node.meta["val"].shape for node in module.graph.nodes if node.name in names}
    shapes = {name: [size if isinstance(size, int) else 0 for size in shape] for name, shape in examples.items()}
    return Found(module, {"declared": shapes})
