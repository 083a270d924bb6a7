"""What a method's loss is written with. `Method.task.prediction` gives the right `Prediction` for any task."""

from __future__ import annotations

import math

from ..tasks.prediction import TINY, Prediction, mean_over

__all__ = ["TINY", "Prediction", "entropy_limit", "mean_over"]


def entropy_limit(classes: int, margin: float = 0.4) -> float:
    """The entropy under which a softmax counts as reliable."""
    return margin * math.log(classes)
