"""From a PyTorch module to an ONNX graph with its norm layers intact."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxscript import opset18 as op

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input
from edge_tta_runtime.pytorch.frozen import thaw
from edge_tta_runtime.pytorch.network import named_outputs

from ..models.inputs import examples, normalised
from ..models.quiet import quiet
from .lowering.walk import FROM_MODULE, FROM_PROGRAM

_OPSET = 21  # the first with a per-channel GroupNormalization


class Traceable(torch.nn.Module):
    """A copy of the module in evaluation mode, which shares its weights and returns a plain tuple."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        if isinstance(module, torch.export.ExportedProgram):
            self.model = module.module(check_guards=False)
            self.model._forward_pre_hooks.clear()  # they insist on the batch size that it was saved with
            return
        module = getattr(module, "_orig_mod", module)  # not compiled
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError("a TorchScript module cannot be exported. Give the original torch.nn.Module")
        shared = {}
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            data = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
            shared[id(tensor)] = torch.nn.Parameter(data, False) if isinstance(tensor, torch.nn.Parameter) else data
        self.model = copy.deepcopy(module, shared)
        self.eval()
        thaw(self.model)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(named_outputs(self.model(*inputs)).values())


def _adaptive_max_pool(x: Any, sizes: Sequence[int]) -> tuple[Any, Any]:
    """The exporter has none for uneven windows. A short window repeats its last element, and there are no indices."""
    for axis, extent, count in zip((-2, -1), x.shape[-2:], sizes, strict=True):
        starts, ends = np.arange(count) * extent // count, -(-np.arange(1, count + 1) * extent // count)
        windows = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        gathered = op.Gather(x, op.Constant(value=numpy_helper.from_array(windows)), axis=axis)
        x = op.ReduceMax(gathered, [axis], keepdims=0)
    return x, op.Constant(value_int=0)


def trace(
    module: Traceable, inputs: Sequence[Input], *, any_batch: bool = False, opset: int = _OPSET
) -> onnx.ModelProto:
    arguments = tuple(map(torch.from_numpy, normalised(inputs, examples(inputs, 2 if any_batch else 1))))
    try:
        with torch.no_grad():
            names = list(named_outputs(module.model(*arguments)))
    except InputError:
        raise
    except Exception as error:
        shapes = ", ".join("x".join(map(str, argument.shape)) for argument in arguments)
        raise InputError(
            f"the model fails on an input of {shapes}: {error}. Check --size and --input; a .pt2 file must take a "
            "batch of one"
        ) from error
    try:
        with quiet():
            program = torch.onnx.export(
                module,
                arguments,
                dynamo=True,
                optimize=False,  # it would fold the batch norms away
                opset_version=opset,
                dynamic_shapes=(tuple({0: "frames"} for _ in inputs),) if any_batch else None,
                custom_translation_table={torch.ops.aten.adaptive_max_pool2d.default: _adaptive_max_pool},
                verbose=False,
            )
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot trace this model: {reason}. `edge_tta.wrap` runs any module without export"
        ) from error
    # Values take the model's names only once the exporter's own, such as `split`, are out of their way.
    graph = program.model.graph
    for value in (value for node in graph for value in node.outputs):
        value.name = f"{value.name}:0"
    for value in list(graph.initializers.values()):
        value.name = value.name.removeprefix("model.")
    for value, name in zip([*graph.inputs, *graph.outputs], [*(spec.name for spec in inputs), *names], strict=True):
        value.name = name
    proto = program.model_proto
    proto.doc_string = FROM_PROGRAM if isinstance(module.model, torch.fx.GraphModule) else FROM_MODULE
    return proto
