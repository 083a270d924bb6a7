"""Finds an ONNX graph's parameters, and picks those that are to be trainable."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import onnx

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Parameter

from ..models.onnx_files.editing import live_nodes
from ..models.onnx_files.norms import NORMS

_DEPTH = re.compile(r"(first|last):(\d+)(%?)")


def parameters(graph: onnx.GraphProto, learnt: Sequence[str] | None) -> list[Parameter]:
    """In running order. `learnt` names a module's parameters; in a file, any stored tensor of floats may be one."""
    stored = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    stored = {name: shape for name, shape in stored.items() if name not in ("mean", "var")}  # a bundle's own arrays
    moving = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    sources = {name: name for name in stored if learnt is None or name in learnt}
    found: dict[str, Parameter] = {}
    for node in live_nodes(graph):
        if node.op_type in ("Transpose", "Expand") and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        if not moving.intersection(node.input) or node.op_type in ("Shape", "Size"):
            continue
        moving.update(node.output)
        for position, name in enumerate(map(sources.get, node.input)):
            kind: Any = None
            if name is None:
                continue
            if node.op_type in NORMS:
                kind = {1: "scale", 2: "shift"}.get(position)
            elif node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
                kind = "bias" if position == 2 else "weight"
            elif name.endswith(".bias") or learnt is not None:
                kind = "bias" if name.endswith(".bias") else "token"
            if kind is not None:
                owner = node.input[1] if kind == "shift" and node.input[1] else name
                found.setdefault(name, Parameter(name, stored[name], kind, owner.rpartition(".")[0] or owner))
    # Tokens reach the activations through reshaping that is not followed above.
    rest = [name for name in learnt or () if name in stored and name not in found]
    return [
        *found.values(),
        *(Parameter(name, stored[name], "token", name.rpartition(".")[0] or name) for name in rest),
    ]


def matching(candidates: Sequence[Parameter], pattern: str) -> list[Parameter]:
    return [each for each in candidates if fnmatchcase(each.name, pattern) or fnmatchcase(each.name, f"{pattern}.*")]


def _picked(candidates: Sequence[Parameter], choice: str) -> Sequence[Parameter]:
    affine = [each for each in candidates if each.is_affine]
    if choice == "all":
        return candidates
    if choice.startswith("all:"):
        return matching(candidates, choice.removeprefix("all:"))
    depth = _DEPTH.fullmatch(choice)
    if depth is None:
        return matching(affine, choice)
    layers = list(dict.fromkeys(each.layer for each in affine))
    count = -(-len(layers) * int(depth[2]) // 100) if depth[3] else int(depth[2])
    kept = set((layers if depth[1] == "first" else layers[::-1])[:count])
    return [each for each in affine if each.layer in kept]


def select(
    candidates: Sequence[Parameter], choices: str | Sequence[str] | None, extra: Sequence[str]
) -> dict[str, Parameter]:
    """`choices` are the user's, and each must match. `extra` patterns are what prepared methods train besides."""
    affine = [each for each in candidates if each.is_affine]
    chosen = {each for pattern in extra for each in matching(candidates, pattern)}
    choices = [choices] if isinstance(choices, str) else choices
    if not choices:
        chosen.update(affine)
    for choice in (part.strip() for text in choices or () for part in text.split(",")):
        picked = _picked(candidates, choice)
        if not picked and affine:
            raise InputError(
                f"--trainable {choice!r} matches no norm layer; they run from {affine[0].layer!r} to "
                f"{affine[-1].layer!r}. Give a name, a pattern with *, last:N, last:N%, first:N, all or all:PATTERN"
            )
        chosen.update(picked)
    if not chosen:
        raise InputError(
            "the model has no norm layer, and no convolution with stored weights to put one after. "
            "Give --trainable all to adapt its weights"
        )
    return {each.name: each for each in candidates if each in chosen}
