"""How a task's answers are scored. `Task.metric` names one of these, or is a `Score` class of the user's own."""

import importlib
from collections.abc import Sequence

from edge_tta_runtime.errors import InputError

from ...tasks import Task
from .base import Score

# Imported when asked for: a user's task brings this package into `run`, where imports count under the ceiling.
_BUILT_IN = {
    "accuracy": ("classes", "Accuracy"),
    "f1": ("classes", "F1"),
    "miou": ("quantities", "MeanIoU"),
    "error": ("quantities", "AbsoluteError"),
    "map": ("boxes", "MeanAveragePrecision"),
    "agreement": ("base", "Agreement"),
}


def of(task: Task, classes: Sequence[int] = ()) -> Score:
    kind = task.metric
    if kind in _BUILT_IN:
        module, name = _BUILT_IN[kind]
        kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if not (isinstance(kind, type) and issubclass(kind, Score)):
        raise InputError(
            f"the task {task.name} has the metric {task.metric!r}. "
            f"Give it one of {', '.join(_BUILT_IN)}, or a subclass of edge_tta.evaluation.Score"
        )
    return kind(task, classes)
