"""Numbers as the model gives them: a vector, or a dense map such as depth."""

from typing import Any

import numpy as np

from edge_tta_runtime.info import Array, ModelInfo

from ..preprocess.geometry import Geometry
from .base import Overlay, Settings, Task, rounded
from .result import Result


class Regression(Task):
    name = "regress"
    metric = "error"

    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        super().__init__(info, settings)
        self.spatial = True  # a vector may well hold coordinates
        self.dense = len(self.shape) > 1
        self.resize = "stretch" if self.dense else "crop"

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        """A vector's entries can be named."""
        shape = info.outputs["logits"]
        return shape[0] if len(shape) == 1 else 0

    def result(self, logits: Array, geometry: Geometry) -> Result:
        return Result(output=logits)

    def record(self, result: Result) -> dict[str, Any]:
        """A map is too large for a line, so its range stands for it, and `--masks` saves it."""
        output = result.output
        if self.dense:
            return {"min": rounded(output.min()), "mean": rounded(output.mean()), "max": rounded(output.max())}
        return {"output": [float(f"{value:.7g}") if np.isfinite(value) else None for value in output]}

    def overlay(self, result: Result) -> Overlay:
        output = result.output
        if self.dense:
            return Overlay(f"{output.min():.4g} to {output.max():.4g}", output.reshape(-1, *output.shape[-2:])[0])
        return Overlay("  ".join(f"{value:.4g}" for value in output[:8]))
