"""One class for each frame."""

from typing import Any, ClassVar

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from ..preprocess.geometry import Geometry
from .base import Overlay, Task, rounded
from .prediction import Prediction
from .result import Result


class Classification(Task):
    name = "classify"
    takes: ClassVar[tuple[str, ...]] = ("classes", "top_k")
    drops: ClassVar[tuple[str, ...]] = ("softmax",)
    metric = "accuracy"
    softmax = has_entropy = self_taught = True

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        shape = info.outputs["logits"]
        if len(shape) != 1 or shape[0] < 2:
            raise InputError(
                f"a classifier gives two logits or more for each frame, and this model gives the shape {shape}. "
                "Choose another --task"
            )
        return shape[0]

    def result(self, logits: Array, geometry: Geometry) -> Result:
        labels, wanted = self.info.labels, self.wanted
        best = int(logits.argmax() if wanted is None else wanted[logits[wanted].argmax()])
        odds = np.exp(logits - logits.max())
        total = float(odds.sum())
        if self.settings.top_k is None:
            return Result(best, labels[best], float(odds[best]) / total)
        ids = np.arange(len(logits)) if wanted is None else wanted
        ids = ids[np.argsort(-logits[ids], kind="stable")[: self.settings.top_k]]
        names, scores = [labels[index] for index in ids], odds[ids] / total
        return Result(best, labels[best], float(odds[best]) / total, scores=scores, class_ids=ids, labels=names)

    def record(self, result: Result) -> dict[str, Any]:
        record = {"class_id": result.class_id, "label": result.label, "confidence": rounded(result.confidence)}
        if result.class_ids is not None:
            record["top"] = [
                {"class_id": int(index), "label": label, "confidence": rounded(score)}
                for index, label, score in zip(result.class_ids, result.labels, result.scores, strict=True)
            ]
        return record

    def overlay(self, result: Result) -> Overlay:
        return Overlay(f"{result.confidence:.0%}  {result.label}", result.mask)

    def prediction(self, logits: Array) -> Prediction:
        return Prediction(logits)

    def target(self, logits: Array) -> Array:
        return Prediction(logits[None]).p[0].astype(np.float16)

    @property
    def target_bytes(self) -> int:
        return super().target_bytes // 2

    def distillation(self, logits: Array, target: Array) -> tuple[float, Array]:
        prediction, teacher = self.prediction(logits[None]), target[None].astype(np.float32)
        loss = float((teacher * (np.log(teacher + 1e-12) - prediction.log_p)).sum(axis=1).mean())
        return loss, prediction.cross_entropy_gradient(teacher)[0]

    def agreement(self, logits: Array, target: Array) -> float:
        """The probability that the two answers have in common."""
        return min(float(np.minimum(Prediction(logits[None]).p[0], target).sum()), 1.0)

    def differ(self, first: Result, second: Result) -> bool:
        return bool(first.class_id != second.class_id)
