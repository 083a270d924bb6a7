"""Joins a model's outputs into one, for a task of the user's own that needs them all."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input

from .inputs import examples, normalised

Shapes = list[tuple[str, list[int]]]  # of each output, for one frame


def tensors(result: Any, name: str = "") -> dict[str, Any]:
    """Every tensor that a module returned, however it was nested."""
    if isinstance(result, Mapping):
        parts = {f"{name}.{key}" if name else str(key): value for key, value in result.items()}
    elif isinstance(result, tuple | list):
        parts = {f"{name}.{index}" if name else f"output{index}": value for index, value in enumerate(result)}
    else:
        return {name: result} if hasattr(result, "requires_grad") else {}
    return {key: tensor for part, value in parts.items() for key, tensor in tensors(value, part).items()}


def _rows(shapes: Shapes, as_table: bool) -> list[int]:
    """The axes that the joined output keeps, for one frame, before the one that it is joined on."""
    rows = {tuple(shape[:-1]) for _, shape in shapes}
    return list(*rows) if as_table and len(rows) == 1 else []


def _concatenate(rows: list[int], module: Any, given: Any, result: Any) -> Any:
    import torch

    return torch.cat([each.reshape(given[0].shape[0], *rows, -1).float() for each in tensors(result).values()], -1)


def _join_module(module: Any, inputs: Sequence[Input], as_table: bool) -> tuple[Any, Shapes]:
    """By a hook on a copy: a wrapper would change the parameters' names."""
    import torch

    example = tuple(map(torch.from_numpy, normalised(inputs, examples(inputs))))
    is_program = isinstance(module, torch.export.ExportedProgram)
    if is_program:
        own = module.module(check_guards=False)
        own._forward_pre_hooks.clear()  # they insist on the batch size that it was saved with
    else:
        own = copy.deepcopy(getattr(module, "_orig_mod", module)).to("cpu", torch.float32).eval()
    try:
        with torch.no_grad():
            shapes = [(name, list(each.shape[1:])) for name, each in tensors(own(*example)).items()]
    except Exception as error:
        raise InputError(f"the model fails on its input: {error}. Check --size and --input") from error
    join = functools.partial(_concatenate, _rows(shapes, as_table))
    if not is_program:
        own.register_forward_hook(join)
        return own, shapes
    shell = torch.nn.Module()  # a program's hooks are not traced
    vars(shell).update({key: vars(own)[key] for key in ("_modules", "_parameters", "_buffers")})
    shell.forward = lambda *given: join(own, given, own(*given))
    return torch.export.export(shell, example), shapes


def _join_graph(proto: Any, inputs: Sequence[Input], as_table: bool) -> tuple[Any, Shapes]:
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    others = {
        f"rename_{each}": False for each in ("nodes", "edges", "inputs", "initializers", "value_infos", "functions")
    }
    proto = onnx.compose.add_prefix(proto, "part.", **others)  # renames the outputs, which frees the name `logits`
    for value, spec in zip(proto.graph.input, inputs, strict=False):
        sizes = (1, *normalised([spec], examples([spec]))[0].shape[1:])
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, sizes))
    proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    graph, shapes, parts = proto.graph, [], []
    for value in graph.output:
        shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        shapes.append((value.name.removeprefix("part."), shape[1:] if shape[:1] in ([0], [1]) else shape))
        if not all(shapes[-1][1]):
            raise InputError(f"the output {shapes[-1][0]!r} has no fixed shape. Save the model without it")
        parts.append(f"{value.name}.row")
        graph.node.append(helper.make_node("Cast", [value.name], [f"{value.name}.float"], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node("Reshape", [f"{value.name}.float", "logits.shape"], parts[-1:]))
    rows = _rows(shapes, as_table)
    graph.initializer.append(numpy_helper.from_array(np.array([1, *rows, -1], np.int64), "logits.shape"))
    graph.node.append(helper.make_node("Concat", parts, ["logits"], axis=1 + len(rows)))
    width = sum(math.prod(shape) for _, shape in shapes) // math.prod(rows)
    graph.ClearField("output")
    graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, *rows, width]))
    return proto, shapes


def joined(model: Any, inputs: Sequence[Input], as_table: bool) -> tuple[Any, dict[str, Any]]:
    """The model with its outputs flattened and set end to end, and the task's options that say what they were.

    With `as_table`, outputs that each have a row for every candidate are set side by side instead.
    """
    own, shapes = (_join_graph if hasattr(model, "opset_import") else _join_module)(model, inputs, as_table)
    return (own, {"outputs": [list(each) for each in shapes]}) if len(shapes) > 1 else (model, {})
