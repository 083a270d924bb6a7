"""Noticing that conditions have changed, from the signatures of keyframes."""

import math
from collections import deque

import numpy as np

from edge_tta_runtime.info import Array

_MEMORY = 128  # scenes
_PRIOR_SCENES = 4  # how many scenes the usual spread counts for, against the measured one
_LEAST_SPREAD = 0.5  # as a share of the usual
_SLACK, _NEAR = 1.0, 3.0  # standard errors
_RUN = 16


class Profile:
    """The mean and spread of signatures under one condition. A `weight` is the share of a scene that one counts for."""

    def __init__(self, usual_spread: Array) -> None:
        self.mean, self.var, self.scenes = 0 * usual_spread, usual_spread**2, 0.0
        self._least_var = _LEAST_SPREAD**2 * self.var

    def add(self, signature: Array, weight: float = 1.0) -> None:
        gap, is_first = signature - self.mean, not self.scenes
        self.scenes = min(self.scenes + weight, _MEMORY)
        if not is_first:
            # The first frames of the next condition come before the alarm, and must not stretch this one to fit them.
            reach = _NEAR * np.sqrt(self.var * (1 + 1 / max(self.scenes, 1)))
            gap = np.clip(gap, -reach, reach)
            rate = weight / (self.scenes + _PRIOR_SCENES)
            self.var = np.maximum(self.var + rate * (gap**2 - self.var), self._least_var)
        self.mean = self.mean + gap * (weight / self.scenes)

    def surprise(self, signature: Array, scenes: float = 1) -> Array:
        """How far the mean signature of some scenes lies from this one, in standard errors."""
        return (signature - self.mean) / np.sqrt(self.var * (1 / scenes + 1 / max(self.scenes, 1)))

    def misfit(self, signature: Array, scenes: float) -> float:
        """Minus the log likelihood of some scenes' mean signature, up to a constant; infinite if it is not near."""
        squares = self.surprise(signature, scenes) ** 2
        if squares.max() >= _NEAR**2 or squares.mean() >= 2.5:
            return math.inf
        return float((self.surprise(signature) ** 2 + np.log(self.var * (1 + 1 / max(self.scenes, 1)))).sum()) / 2


class Alarm:
    """A two-sided cumulative sum test on each entry of the signature."""

    def __init__(self, scenes: float = 0.0) -> None:
        self.scenes = scenes
        self.level = 0.0  # from 1 upwards, conditions have changed
        self._sums: Array | float = 0.0
        self._lengths: Array | int = 0  # of each sum's run above zero
        self._recent: deque[tuple[Array, float]] = deque(maxlen=_RUN)

    def add(self, profile: Profile, signature: Array, limit: float, weight: float = 1.0) -> None:
        """`limit` caps what one signature counts for: photographs have far more outliers than a normal law."""
        surprise = np.clip(profile.surprise(signature), -limit, limit)
        spread = min((float((surprise**2).mean()) - 1) / 1.2, limit)  # grows when scenes become more varied
        self._sums = np.maximum(self._sums + weight * (np.concatenate([surprise, -surprise, [spread]]) - _SLACK), 0)
        self._lengths = (self._lengths + 1) * (self._sums > 0)
        self._recent.append((signature, weight))
        self.scenes += weight
        # The longer a condition has lasted, the less likely it is to end now.
        self.level = float(self._sums.max()) / min(2 + math.log2(max(self.scenes, 2)), 7.5)

    def since_change(self) -> tuple[Array, float]:
        """The mean signature since the change, less the first, which may be of either side; and its scenes."""
        length = int(np.take(self._lengths, np.argmax(self._sums)))
        signatures, weights = zip(*list(self._recent)[-max(1, length - 1) :], strict=True)
        return np.mean(signatures, axis=0), max(1.0, sum(weights))
