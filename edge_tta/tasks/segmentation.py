"""One class for each pixel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from ..preprocess.geometry import Geometry
from .base import Settings, Task
from .classification import Classification
from .prediction import Independent, Prediction, sigmoid
from .result import Result


def _best_of_planes(logits: Array) -> tuple[Array, Array]:
    """Each pixel's class and its probability. Going a class at a time spares a copy of the logits."""
    top = logits.max(axis=0)
    mask = np.zeros(top.shape, np.min_scalar_type(len(logits) - 1))
    total = np.zeros_like(top)
    for index in reversed(range(len(logits))):  # so that the first of equals wins, as in argmax
        gap = logits[index] - top
        np.copyto(mask, index, casting="unsafe", where=gap == 0)
        total += np.exp(gap, out=gap)
    return mask, 1 / total


def _two_or_more(logits: Array) -> Array:
    """A lone plane is the logit of the foreground against a background of zero."""
    return logits if len(logits) > 1 else np.concatenate([np.zeros_like(logits), logits])


class Segmentation(Classification):
    """`class_id` is the commonest class in the mask, and `confidence` the mean over its pixels."""

    name = "segment"
    resize = "stretch"
    takes = ()
    drops = ("softmax", "sigmoid")
    metric = "miou"
    spatial = dense = True

    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        super().__init__(info, settings)
        self.softmax = self.shape[0] > 1

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        shape = info.outputs["logits"]
        if len(shape) != 3:
            raise InputError(
                f"a segmenter gives (classes, height, width) for each frame, and this model gives {shape}. "
                "Choose another --task"
            )
        return max(2, shape[0])

    @property
    def result_bytes(self) -> int:
        return super().result_bytes + 24 * math.prod(self.shape[1:])  # a mask needs a few planes of its own

    def result(self, logits: Array, geometry: Geometry) -> Result:
        mask, confidences = _best_of_planes(_two_or_more(logits))
        commonest = int(np.bincount(mask.ravel()).argmax())
        return Result(commonest, self.info.labels[commonest], float(confidences.mean()), mask=mask)

    def _coverage(self, result: Result) -> dict[str, float]:
        shares = np.bincount(result.mask.ravel()) / result.mask.size
        return {self.info.labels[index]: round(float(shares[index]), 6) for index in np.flatnonzero(shares)}

    def record(self, result: Result) -> dict[str, Any]:
        return {**super().record(result), "coverage": self._coverage(result)}

    def found(self, result: Result) -> Sequence[str]:
        return list(self._coverage(result))

    def differ(self, first: Result, second: Result) -> bool:
        return Task.differ(self, first, second)

    def prediction(self, logits: Array) -> Prediction:
        return Prediction(logits) if self.softmax else Independent(logits)

    def target(self, logits: Array) -> Array:
        """Each pixel's class and its probability. The other classes are taken to share the rest evenly."""
        return np.stack(_best_of_planes(_two_or_more(logits))).astype(np.float16)

    @property
    def target_bytes(self) -> int:
        return 4 * math.prod(self.shape[1:])

    def distillation(self, logits: Array, target: Array) -> tuple[float, Array]:
        (mask, sure), classes = target.astype(np.float32), len(self.info.labels)
        teacher = np.where(np.arange(classes)[:, None, None] == mask, sure, (1 - sure) / (classes - 1))
        if self.softmax:
            return super().distillation(logits, teacher)
        loss = float((np.logaddexp(0, logits) - teacher[1] * logits).mean())
        return loss, (sigmoid(logits) - teacher[1]) / logits.size

    def agreement(self, logits: Array, target: Array) -> float:
        """The mean intersection over union of the two masks."""
        ours, theirs, classes = _two_or_more(logits).argmax(axis=0), target[0].astype(int), len(self.info.labels)
        both, first, second = (np.bincount(x.ravel(), minlength=classes) for x in (ours[ours == theirs], ours, theirs))
        union = first + second - both
        return float((both[union > 0] / union[union > 0]).mean())
