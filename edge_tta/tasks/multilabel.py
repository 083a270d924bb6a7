"""A yes or no for each class, each from its own sigmoid. A model with one logit is the case of one class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from ..preprocess.geometry import Geometry
from .base import Overlay, Task, rounded
from .prediction import Independent, Prediction, sigmoid
from .result import Result

THRESHOLD = 0.5


class Multilabel(Task):
    """`scores` has every class. `class_ids` and `labels` are those over the threshold, best first."""

    name = "multilabel"
    takes = ("threshold", "classes", "top_k")
    drops = ("sigmoid",)
    metric = "f1"
    has_entropy = self_taught = True

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        shape = info.outputs["logits"]
        if len(shape) != 1:
            raise InputError(f"multilabel needs one logit for each class, not the shape {shape}. Choose another --task")
        return shape[0]

    def result(self, logits: Array, geometry: Geometry) -> Result:
        scores, threshold = sigmoid(logits), self.settings.threshold
        ids = np.arange(len(scores)) if self.wanted is None else self.wanted
        ids = ids[scores[ids] > (THRESHOLD if threshold is None else threshold)]
        ids = ids[np.argsort(-scores[ids], kind="stable")[: self.settings.top_k]]
        return Result(
            confidence=float(np.maximum(scores, 1 - scores).min()),  # of the least sure of its decisions
            scores=scores,
            class_ids=ids,
            labels=[self.info.labels[index] for index in ids],
        )

    def record(self, result: Result) -> dict[str, Any]:
        return {"scores": [rounded(score) for score in result.scores], "labels": result.labels}

    def found(self, result: Result) -> Sequence[str]:
        return result.labels

    def differ(self, first: Result, second: Result) -> bool:
        return set(first.class_ids) != set(second.class_ids)

    def overlay(self, result: Result) -> Overlay:
        texts = [f"{result.scores[index]:.0%} {self.info.labels[index]}" for index in result.class_ids]
        return Overlay(", ".join(texts) or "none")

    def prediction(self, logits: Array) -> Prediction:
        return Independent(logits)

    def target(self, logits: Array) -> Array:
        return sigmoid(logits)

    def distillation(self, logits: Array, target: Array) -> tuple[float, Array]:
        return float((np.logaddexp(0, logits) - target * logits).sum()), sigmoid(logits) - target

    def agreement(self, logits: Array, target: Array) -> float:
        """The intersection over union of the two sets of labels."""
        ours, theirs = logits > 0, target > THRESHOLD
        return float((ours & theirs).sum() / (ours | theirs).sum()) if (ours | theirs).any() else 1.0
