"""Adds DPAL's shift tokens and lifting steps to a vision transformer. Needs PyTorch.

A block's shift token replaces the one before it, and attention does not care about order. So each block can take its
token on entry and drop it on exit, through hooks, and the model's own code and parameter names stay as they are.
The tokens are zero here, which barely moves the logits, so that the model still serves every other method.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_tta_runtime.errors import InputError


def _norms(module: nn.Module) -> list[nn.LayerNorm]:
    return [part for part in module.modules() if isinstance(part, nn.LayerNorm)]


def _blocks(model: nn.Module) -> list[nn.Module]:
    stacks = [list(part) for part in model.modules() if isinstance(part, nn.Sequential | nn.ModuleList)]
    stacks = [stack for stack in stacks if stack and all(len(_norms(block)) >= 2 for block in stack)]
    has_class_token = any(name.endswith(("cls_token", "class_token")) for name, _ in model.named_parameters())
    if len(stacks) != 1 or not has_class_token:
        raise InputError(
            f"dpal needs a vision transformer with a class token and one stack of blocks, and {type(model).__name__} "
            "is not one. Use sar or auto"
        )
    return stacks[0]


def _insert_token(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens = arguments[0]
    return torch.cat([block.shift_token.expand(tokens.shape[0], 1, -1), tokens], dim=1), *arguments[1:]


def _lift(block: nn.Module, arguments: Any, returned: Any) -> Any:
    tokens = returned if isinstance(returned, Tensor) else returned[0]
    if hasattr(block, "lift_hidden"):
        shift = functional.gelu(
            block.lift_output(functional.gelu(block.lift_hidden(tokens[:, :1]))) + block.lift_offset
        )
        vars(block)["predicted_shift"] = shift
    else:
        shift = functional.gelu(block.lift_offset)
    lifted = torch.cat([tokens[:, 1:2] - shift, tokens[:, 2:]], dim=1)
    return lifted if isinstance(returned, Tensor) else (lifted, *returned[1:])


def _return_shifts(model: nn.Module, arguments: Any, returned: Any) -> dict[str, Any]:
    shifts = [vars(part).pop("predicted_shift") for part in model.modules() if "predicted_shift" in vars(part)]
    outputs = dict(returned) if isinstance(returned, Mapping) else {"logits": returned}
    return {**outputs, "shifts": torch.cat(shifts, dim=1)}


def lifted(model: nn.Module, predictor: bool) -> nn.Module:
    """A copy with the same weights. With `predictor`, it also returns each block's predicted shift, as `shifts`."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        blocks = _blocks(model)
        width = _norms(blocks[0])[0].normalized_shape[0]
        for block in blocks:
            block.shift_token, block.lift_offset = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
            if predictor:
                block.lift_hidden, block.lift_output = nn.Linear(width, width), nn.Linear(width, width, bias=False)
                nn.init.zeros_(block.lift_output.weight)
            block.register_forward_pre_hook(_insert_token)
            block.register_forward_hook(_lift)
    if predictor:
        model.register_forward_hook(_return_shifts)
    return model
