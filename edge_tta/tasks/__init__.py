"""What a model's outputs mean. No code outside this package asks which task it is serving."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import ModelInfo

from ..plugins import imported
from .base import KNOWN, Overlay, Settings, Task
from .result import Result

__all__ = ["NAMES", "Overlay", "Result", "Settings", "Task", "assign", "find", "infer", "of"]

# Each is imported only when it is asked for, since imports count under the ceiling.
_BUILT_IN = {
    "classify": "classification",
    "multilabel": "multilabel",
    "segment": "segmentation",
    "detect": "detection",
    "regress": "regression",
}
NAMES = tuple(_BUILT_IN)


def find(task: str | type[Task]) -> type[Task]:
    """The class behind a task's name or a `package.module:Class` string. A class is checked and passed through."""
    found: object = task
    if isinstance(task, str):
        if task in _BUILT_IN:
            importlib.import_module(f"{__name__}.{_BUILT_IN[task]}")
        found = imported(task, "task") if ":" in task else KNOWN.get(task)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"there is no task {task!r}. Choose {', '.join(NAMES)}, or package.module:Class")
    return found


def of(info: ModelInfo, settings: Settings | None = None) -> Task:
    """The task that a model names. A file never chooses what code is imported: a user's task must be loaded already."""
    if info.task not in _BUILT_IN and info.task not in KNOWN:
        raise InputError(
            f"{info.name} was exported for the task {info.task!r:.80}, which is not one of edge-tta's own. "
            "Name its class with --task package.module:Class, or import the class before loading"
        )
    return find(info.task)(info, settings or Settings())


def infer(shape: tuple[int, ...], activation: str | None = None) -> str:
    """The task of an output of this shape, whose last operator is `activation`: `softmax`, `sigmoid` or neither."""
    if len(shape) in (1, 3) and shape[0] > 1 and activation != "sigmoid":
        return "classify" if len(shape) == 1 else "segment"
    if len(shape) == 1 and activation == "sigmoid":
        return "multilabel"
    choices = {
        1: "--task multilabel if it is the logit of a yes or no, or --task regress if it is a quantity",
        3: "--task segment if it is a mask, or --task regress if it is a map such as depth",
    }.get(len(shape), "--task regress to have it as it is, or --task package.module:Class to decode it yourself")
    raise InputError(f"the model's output has the shape {shape} for each frame, which is ambiguous. Give {choices}")


def assign(
    info: ModelInfo,
    task: str | type[Task] | None,
    labels: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> ModelInfo:
    """`info` with its task and class names, once they are known to suit its output."""
    kind = find(task or infer(info.outputs["logits"]))
    info = replace(info, task=kind.name, task_options=dict(options or {}))
    classes = kind.count_classes(info)
    if labels is not None and len(labels) != classes:
        raise InputError(f"the model has {classes} classes but there are {len(labels)} labels. Give one for each")
    return replace(info, labels=tuple(map(str, range(classes) if labels is None else labels)))
