"""What a method's loss is written with. `Method.task.prediction` gives the right `Prediction` for any task."""

import math

from edge_tta_runtime.info import Array

from ..tasks.prediction import TINY, Prediction, mean_over

__all__ = ["TINY", "Prediction", "entropy_limit", "mean_over", "reliable"]


def entropy_limit(classes: int, margin: float = 0.4) -> float:
    """The entropy under which a softmax counts as reliable."""
    return margin * math.log(classes)


def reliable(prediction: Prediction, margin: float = 0.4) -> Array:
    """The samples whose entropy is under this share of an even guess's."""
    return prediction.counted & (prediction.entropy < margin * prediction.most_entropy)
