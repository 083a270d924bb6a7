"""Batch-norm layers use the statistics of the test batch (Nado et al. 2020; Schneider et al. 2020). No gradients."""

from typing import Any

from edge_tta_runtime.engine import Needs
from edge_tta_runtime.info import ModelInfo

from ..batched import Batched, unprepared


class Norm(Batched):
    name = "norm"

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        if info.batch_norms and not any(layer.has_statistics for layer in info.batch_norms):
            raise unprepared(info, cls.name, "the statistics that were folded away", "--calibrate CLEAR_IMAGES")
        return super().needs(info, options)
