"""How the numbers after a candidate's box become class scores.

Each function takes those numbers for some rows of a frame, as an array of (rows, columns).
"""

import math

import numpy as np

from edge_tta_runtime.info import Array
from edge_tta_runtime.native import kernels
from edge_tta_runtime.screened import Screen

from ..prediction import Independent, Prediction, sigmoid

_NEARLY = 1e-9


def inside(p: Array) -> Array:
    """As near as its type can hold, with the logarithms of it and of its complement finite."""
    least = max(np.finfo(p.dtype).resolution, _NEARLY)
    return np.clip(p, least, 1 - least)


def _row_maxima(values: Array, gate: Array | None = None, bar: float = 0) -> Array:
    best = np.empty(len(values), np.float32)
    if len(values):
        kernels.row_maxima(values, gate, bar, best)
    return best


def _logit(p: float) -> float:
    return -math.inf if p <= 0 else math.inf if p >= 1 else math.log(p / (1 - p))


class Sigmoids:
    """A logit for each class, with a sigmoid of its own."""

    classes = slice(None)  # the columns that belong to kinds of object
    named = slice(None)  # those that have a class number and a name

    def over(self, values: Array, threshold: float) -> tuple[Array, Array]:
        """The rows whose best score is over the threshold, and those scores."""
        best = _row_maxima(values)
        rows = np.flatnonzero(best > _logit(threshold))
        return rows, sigmoid(best[rows])

    def screen(self, first: int, width: int, threshold: float) -> Screen | None:
        """What every row does that is over the threshold, where these numbers start at column `first`."""
        return Screen(first, width, _logit(threshold))

    def scores(self, values: Array) -> Array:
        """For every named class."""
        return sigmoid(values)

    def presence(self, values: Array, threshold: float) -> tuple[Array, Array]:
        """As `over`, for how sure a row is that it holds any object at all."""
        return self.over(values, threshold)

    def prediction(self, values: Array) -> Prediction:
        """Of a batch, with the columns on axis 1."""
        return Independent(values)

    def probabilities(self, values: Array) -> Array:
        """For every column, and never quite 0 or 1."""
        return inside(sigmoid(values))

    def to_logits(self, p: Array, gradient: Array) -> Array:
        """Carry a gradient with respect to each column's log-odds back to the raw values."""
        return gradient


class Objectness(Sigmoids):
    """A logit for whether there is an object, then one for each class. A score is the product of their sigmoids."""

    classes = named = slice(1, None)

    def over(self, values: Array, threshold: float) -> tuple[Array, Array]:
        best = _row_maxima(values[:, 1:], values[:, 0], _logit(threshold))
        rows = np.flatnonzero(best > _logit(threshold))
        scores = sigmoid(values[rows, 0]) * sigmoid(best[rows])
        return rows[scores > threshold], scores[scores > threshold]

    def screen(self, first: int, width: int, threshold: float) -> Screen | None:
        return super().screen(first, first + 1, threshold)

    def scores(self, values: Array) -> Array:
        return sigmoid(values[:, :1]) * sigmoid(values[:, 1:])

    def presence(self, values: Array, threshold: float) -> tuple[Array, Array]:
        return super().over(values[:, :1], threshold)


class Softmax(Sigmoids):
    """One softmax over the classes and the background, which is the first column or the last.

    A background that comes first is class 0, so that the others keep their library's numbers. Its score is always 0.
    """

    def __init__(self, background_first: bool) -> None:
        self._background = 0 if background_first else -1
        self.classes = slice(1, None) if background_first else slice(None, -1)
        self.named = slice(None) if background_first else self.classes

    def over(self, values: Array, threshold: float) -> tuple[Array, Array]:
        best = _row_maxima(self.scores(values))
        rows = np.flatnonzero(best > threshold)
        return rows, best[rows]

    def screen(self, first: int, width: int, threshold: float) -> Screen | None:
        return None

    def scores(self, values: Array) -> Array:
        with np.errstate(invalid="ignore"):  # a row that is not finite passes no threshold
            odds = values - _row_maxima(values)[:, None]
        odds /= np.exp(odds, out=odds).sum(axis=1, keepdims=True)
        odds[:, self._background] = 0
        return odds[:, self.named]

    def prediction(self, values: Array) -> Prediction:
        return Prediction(values)

    def probabilities(self, values: Array) -> Array:
        return inside(Prediction(values.astype(np.float64)).p)  # `to_logits` divides by the complement

    def to_logits(self, p: Array, gradient: Array) -> Array:
        slope = gradient / (1 - p)
        return slope - p * slope.sum(axis=1, keepdims=True)


SCORINGS = {
    "sigmoid": Sigmoids(),
    "objectness": Objectness(),
    "background first": Softmax(background_first=True),
    "background last": Softmax(background_first=False),
}
