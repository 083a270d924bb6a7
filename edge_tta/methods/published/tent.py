"""Tent (Wang et al., ICLR 2021): minimise the entropy of the predictions over the norm layers' affine values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.info import Array, ModelInfo

from ..batched import Descent


class Tent(Descent):
    name = "tent"

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        return replace(super().needs(info, options), piecewise=True)

    def adapt(self, inputs: Batch) -> Array:
        recording, gradient = self.in_pieces(inputs, lambda prediction: prediction.entropy_gradient(1.0))
        logits = recording.outputs["logits"]
        if gradient is not None:
            self.step(recording, gradient / logits[:, 0].size)
        return logits
