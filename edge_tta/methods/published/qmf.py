"""QMF (Zhang et al., ICML 2023): each modality's logits count in proportion to its confidence. No gradients, no state.

The heads should have been trained for it, with the loss in `qmf_training.py`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from ...tasks import Task
from ..base import Method
from ..batches import completed

ENERGY_SCALE = 10
_LEAST_WEIGHT = 1e-3  # not zero, so that there is still an answer when every weight is clamped


def confidence(logits: Array) -> Array:
    """A modality's weight for each sample: its negative energy, scaled."""
    top = logits.max(axis=1, keepdims=True)
    return (top + np.log(np.exp(logits - top).sum(axis=1, keepdims=True))) / ENERGY_SCALE


def fuse(modalities: Iterable[Array], clamp: bool = False) -> Array:
    """A modality whose logits are not finite has no vote."""
    votes = []
    for logits in modalities:
        logits = np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, 0)
        votes.append(np.maximum(confidence(logits), _LEAST_WEIGHT if clamp else -math.inf) * logits)
    return np.sum(votes, axis=0)


class Qmf(Method):
    name = "qmf"

    @dataclass(frozen=True)
    class Options(Method.Options):
        clamp: bool = False  # keeps a negative weight from reversing a modality's vote

    @classmethod
    def suits(cls, task: Task, options: Any) -> bool:
        return task.softmax

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        heads = tuple(f"{spec.name}_logits" for spec in info.inputs)
        if len(heads) < 2:
            raise InputError(f"qmf is for models with several inputs, and {info.name} has one. Use auto")
        if any(info.outputs.get(head) != info.outputs["logits"] for head in heads):
            raise InputError(
                f"qmf needs each modality's own logits. Make the module return a dict with {' and '.join(heads)} "
                "beside logits, all of one shape, and run edge-tta export MODEL again"
            )
        return Needs("frozen", outputs=("logits", *heads))

    def __call__(self, inputs: Batch) -> Array:
        self.adapted = True
        outputs = self.engine.predict(completed(inputs, self.engine.info), self.values, self.statistics)
        # With one modality left there is nothing to outvote it, so its weight must not turn negative.
        return fuse((outputs[f"{name}_logits"] for name in inputs), self.options.clamp or len(inputs) == 1)

    def answer_incomplete(self, inputs: Batch) -> Array:
        return self(inputs)
