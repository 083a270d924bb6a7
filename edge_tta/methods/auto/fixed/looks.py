"""Knowing a view, and the condition that it is in, from one frame and with no picture to compare it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..glance import SPREAD, Glance
from ..statistics import Weights

CORNERS = 15 * 15
_CUT = 0.15  # the correlation between two frames' corners under which they show different views
_STILL = 0.3  # the mean likeness of frames to their pattern, from which the view is fixed
_TOLERANCE = 0.5  # in spreads between photographs: a smaller change of signature is not worth a look


class Trace(NamedTuple):
    """What is noted of each frame."""

    signature: Array
    corners: Array  # mixed differences of the thumbnail, of unit length; neither a gain nor a veil changes them much

    @classmethod
    def of(cls, seen: Glance) -> Trace:
        corners = np.diff(np.diff(seen.layout.reshape(16, 16), axis=0), axis=1).ravel()
        return cls(seen.signature, corners / (np.sqrt(corners @ corners) + 1e-9))

    def follows(self, earlier: Trace) -> bool:
        return bool(self.corners @ earlier.corners > _CUT)


@dataclass(eq=False)
class Look:
    """One view under one condition, and what has been learnt for it."""

    signature: Array
    tolerance: Array
    pattern: Array  # the signs of the view's corners
    least_likeness: float
    clear: Array  # the signature of the clear view that it was compared with
    weights: Weights | None = None  # None where the frozen model answers
    scores: tuple[float, float] = (0.0, 0.0)  # on held-out lessons: of the frozen model, and of `weights`
    is_clear: bool = False
    is_elsewhere: bool = False  # the clear view could not be found in it
    examined_at: int = 0  # the clear view's age when the last course ended
    frames: int = 0

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Look | None:
        """None unless the frames show a fixed view, in a condition that has settled."""
        signatures, corners = (np.array(part) for part in zip(*traces, strict=True))
        signature, pattern = np.median(signatures, axis=0), np.sign(corners.sum(axis=0))
        likeness = float((corners * pattern).sum(axis=1).mean()) / CORNERS**0.5
        # Things that pass through the view move its signature too. Steps between frames tell how much, despite a trend.
        tolerance = np.hypot(_TOLERANCE * SPREAD, 2 * np.median(np.abs(signatures[4:] - signatures[:-4]), axis=0))
        look = cls(signature, tolerance, pattern, min(likeness / 2, 0.25), signature)
        is_settled = look.distance(signatures[:4].mean(axis=0)) < 1
        return look if likeness > _STILL and is_settled else None

    def shows(self, trace: Trace) -> bool:
        return bool(trace.corners @ self.pattern > self.least_likeness * CORNERS**0.5)

    def distance(self, signature: Array) -> float:
        """Up to 1, it is the same condition."""
        gaps = (signature - self.signature) / self.tolerance
        return float(np.sqrt(gaps @ gaps))

    def reaches(self, signature: Array) -> bool:
        """Whether a signature is nearer to this than half way to the clear view's."""
        return self.distance(signature) < max(1, self.distance(self.clear) / 2)

    def as_row(self) -> Array:
        figures = [self.least_likeness, *self.scores, self.frames]
        return np.concatenate([self.signature, self.tolerance, self.clear, figures, self.pattern])

    @classmethod
    def from_row(cls, row: Array) -> Look:
        signature, tolerance, clear, figures, pattern = np.split(row, np.cumsum([len(SPREAD)] * 3 + [4]))
        if pattern.shape != (CORNERS,) or (tolerance <= 0).any():
            raise ValueError("a condition of its fixed view has the wrong shape")
        least_likeness, before, after, frames = figures.tolist()
        return cls(signature, tolerance, pattern, least_likeness, clear, None, (before, after), frames=int(frames))
