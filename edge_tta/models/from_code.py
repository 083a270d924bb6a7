"""Models that the caller builds: a module, or a function that returns one."""

import copy
import importlib
import os
import sys
from typing import Any

import torch

from edge_tta_runtime.errors import InputError

from . import checkpoints
from .found import Found, Weights


def _found(module: Any) -> Found:
    if not type(module).__module__.startswith("transformers."):
        return Found(module)
    from .from_hugging_face import task_of

    return Found(module, task=task_of(module))


def from_module(module: torch.nn.Module, weights: Weights) -> Found:
    return _found(module if weights is None else checkpoints.load(copy.deepcopy(module), weights))


def from_function(name: str, weights: Weights) -> Found:
    package, _, attribute = name.partition(":")
    before, sys.path = sys.path, [os.getcwd(), *sys.path]  # a console script does not look there by itself
    try:
        made = getattr(importlib.import_module(package), attribute)
        module = made if isinstance(made, torch.nn.Module) else made()  # it may import more from there
    finally:
        sys.path = before
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{name} returned a {type(module).__name__}. It must return a torch.nn.Module")
    return _found(checkpoints.load(module, weights))
