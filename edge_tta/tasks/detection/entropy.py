"""How sure a detector is of its boxes: what Tent, EATA and SURGEON minimise."""

import math

import numpy as np

from edge_tta_runtime.info import Array

from ..prediction import Prediction, mean_over
from . import boxes
from .heads import Head
from .scoring import SCORINGS

SAMPLES = 100  # the boxes that a frame has room for


class BoxPrediction(Prediction):
    """A sample is one of the boxes that a frame gives with the default settings, so that each object counts once.

    Nearly all other rows are background, of which a detector is sure already. Gradients have the raw output's shape.
    """

    def __init__(self, head: Head, logits: Array) -> None:
        scoring, (frames, _, width) = SCORINGS[head.scoring], logits.shape
        self._shape, self._first = logits.shape, head.box_values
        self._rows, self.counted = np.zeros((frames, SAMPLES), np.intp), np.zeros((frames, SAMPLES), bool)
        values = np.zeros((frames, width - self._first, SAMPLES), np.float32)
        for index, frame in enumerate(logits):
            rows = np.unique(boxes.decode(head, frame, most=SAMPLES).rows)
            self._rows[index, : len(rows)], self.counted[index, : len(rows)] = rows, True
            values[index, :, : len(rows)] = frame[rows, self._first :].T
        self._scores = scoring.prediction(values)
        self.p = self._scores.p[:, scoring.named] * self.counted[:, None]
        self.entropy = self._scores.entropy * self.counted
        self.most_entropy = math.log(self.p.shape[1] + 1)

    def mean(self, weights: Array | None = None) -> Array:
        return super().mean(mean_over(self.counted) if weights is None else weights)

    def entropy_gradient(self, weights: Array | float | None = None) -> Array:
        slopes = self._scores.entropy_gradient(mean_over(self.counted) if weights is None else weights)
        gradient, (frames, places) = np.zeros(self._shape, np.float32), np.nonzero(self.counted)
        gradient[frames, self._rows[frames, places], self._first :] = slopes[frames, :, places]
        return gradient
