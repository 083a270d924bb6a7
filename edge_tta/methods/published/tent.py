"""Tent (Wang et al., ICLR 2021): minimise the entropy of the predictions over the norm layers' affine values."""

from dataclasses import replace
from typing import Any

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.info import Array, ModelInfo

from ...tasks import Task
from ..batched import Descent
from ..losses import Prediction


class Tent(Descent):
    name = "tent"

    @classmethod
    def suits(cls, task: Task, options: Any) -> bool:
        return task.has_entropy

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        return replace(super().needs(info, options), piecewise=True)

    def adapt(self, inputs: Batch) -> Array:
        samples = 0

        def summed_entropy(prediction: Prediction) -> Array | None:
            nonlocal samples
            samples += int(prediction.counted.sum())
            return prediction.entropy_gradient(prediction.counted) if prediction.counted.any() else None

        recording, gradient = self.in_pieces(inputs, summed_entropy)
        if gradient is not None:
            self.step(recording, gradient / samples)
        return recording.outputs["logits"]
