"""Weights from a state dict or a training checkpoint."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edge_tta_runtime.errors import InputError

from .found import Weights

_HEAD = re.compile(r"(module\.|_orig_mod\.)*(fc|heads?|classifier)(\.(fc|head|\d+|low_classifier))?\.bias")


def _read_weights(weights: str | os.PathLike[str]) -> Mapping[str, Any]:
    import safetensors.torch
    import torch

    try:
        if Path(weights).suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(weights)
        else:
            state = torch.load(weights, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{weights} is not a file of plain tensors. Save the model's state_dict() with torch.save or safetensors"
        ) from error
    except Exception as error:
        raise InputError(f"cannot read the weights {weights}: {error}. Give a state dict") from error
    if not isinstance(state, Mapping):
        raise InputError(f"{weights} holds a {type(state).__name__}. Give a state dict")
    for key in ("state_dict", "model_state_dict", "model"):  # training checkpoints nest it
        state = state[key] if isinstance(state.get(key), Mapping) else state
    return state


def classes_in(weights: Weights) -> dict[str, int]:
    """The keyword that gives a library model the head that was fine-tuned, whose size is that of its last bias."""
    state = {} if weights is None else _read_weights(weights)
    heads = [name for name in state if _HEAD.fullmatch(name)]
    return {"num_classes": len(state[max(heads)])} if heads else {}


def load(module: Any, weights: Weights) -> Any:
    if weights is None:
        return module
    state = _read_weights(weights)
    for prefix in ("module.", "_orig_mod."):  # added by DataParallel and torch.compile
        if not any(name.startswith(prefix) for name in module.state_dict()):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"{weights} does not fit this model. Check that they belong together. {error}") from error
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]
    unexpected = [name for name in unexpected if not name.startswith("aux")]  # heads used only in training
    if missing or unexpected:
        problem = f"lacks {missing[0]!r}" if missing else f"has {unexpected[0]!r}, which the model does not"
        raise InputError(f"{weights} {problem}. Check that the weights belong to this model")
    return module
