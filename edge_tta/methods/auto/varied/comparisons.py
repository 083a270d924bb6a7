"""Paired comparisons of the adapted model with the frozen one."""

import math
from collections import deque
from collections.abc import Hashable

import numpy as np

from edge_tta_runtime.info import Array

from .evidence import Verdict, effective_classes, even_classes

_MEMORY = 128  # comparisons
_ANSWERS, _CHECKS = 32, 8
_MOST_MARGIN = 2.0  # nats; one frame never counts for more


class Comparisons:
    """Keyframes that both models answered, before anything was learnt from them."""

    def __init__(self) -> None:
        self.count = 0.0
        self.margin = 0.0  # how much less uncertain the adapted model is, on average
        self._square = 0.0
        self._frozen: deque[Hashable] = deque(maxlen=_ANSWERS)
        self._adapted: deque[Hashable] = deque(maxlen=_ANSWERS)
        self.frozen_classes = self.adapted_classes = 1.0  # in effect, among the latest answers
        self.changed = 0.0  # the share of answers on which the two differ
        self.overturned = 0.0  # the frozen model's mean confidence in answers that the adapted one does not give
        self._checks: deque[bool] = deque(maxlen=_CHECKS)
        self._checked_at, self.has_collapsed = 0.0, False

    def add(self, frozen: Verdict, adapted: Verdict) -> None:
        if math.isnan(adapted.uncertainty):
            self.has_collapsed = True
            return
        margin = max(-_MOST_MARGIN, min(frozen.uncertainty - adapted.uncertainty, _MOST_MARGIN))
        self.count = min(self.count + 1, _MEMORY)
        # Later comparisons count for more, since the adapted model has learnt meanwhile.
        rate = 2 / (self.count + 1)
        self.margin += rate * (margin - self.margin)
        self._square += rate * (margin**2 - self._square)
        differ = frozen.difference(adapted)
        self.changed += rate * (differ - self.changed)
        self.overturned += rate * (differ * math.exp(-frozen.uncertainty) - self.overturned)
        self._frozen.append(frozen.found)
        self._adapted.append(adapted.found)
        self.frozen_classes, self.adapted_classes = map(effective_classes, (self._frozen, self._adapted))

    def suspects(self, adapted: Verdict, scenes: float) -> bool:
        """Whether this is the answer that the adapted model gives to most frames, in a scene not yet checked."""
        return scenes >= self._checked_at + 1 and self._adapted.count(adapted.found) >= _ANSWERS / 2

    def check(self, adapted: Verdict, unstepped: Verdict, scenes: float) -> None:
        """In a true run of one class, the model gives that class without its steps too. The frozen one may not."""
        self._checks.append(adapted.difference(unstepped) < 0.5)
        self._checked_at = scenes
        self.has_collapsed = len(self._checks) == _CHECKS and sum(self._checks) <= _CHECKS / 4

    def renew(self) -> None:
        """Something has gone wrong: let the next comparisons come sooner, and count for more."""
        self.count = min(self.count, _ANSWERS)

    @property
    def answers(self) -> int:
        return len(self._adapted)

    def error(self, scenes: float) -> float:
        """The standard error of `margin`, on the high side while comparisons or scenes are few."""
        count = max(min(self.count, scenes), 1)
        return math.sqrt((max(self._square - self.margin**2, 0) + 0.25 / count) / count)

    def regained_classes(self, classes: int, confidence: float) -> float:
        """In nats: how many more classes the adapted model tells apart, given the frozen one's mean `confidence`.

        Under a heavy shift the frozen model often gives a few wrong classes. If it is sure of them, they may be a true
        run, which a broken model scatters too, but not evenly. Between two classes the cases cannot be told apart.
        """
        least = max(self.frozen_classes, 0.45 * confidence * even_classes(self.answers, classes), 2)
        return max(math.log(self.adapted_classes / least), 0.0)

    def as_array(self) -> Array:
        return np.array([self.count, self.margin, self._square, self.changed, self.overturned])

    def resume(self, saved: Array) -> None:
        if not (np.abs(saved) <= _MEMORY).all() or saved[0] < 0:  # a count, and means of margins that were clipped
            raise ValueError("its comparisons are impossible")
        self.count, self.margin, self._square, self.changed, self.overturned = saved.tolist()
