"""Telling scenes apart, so that a thousand frames of one view count as one sample."""

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..config import Config
from ..glance import Glance

KNOWN = 64  # scenes that are known again
_SAME_MASK, _STILL, _SAME, _UNRELATED = 0.95, 0.9, 0.8, 0.3  # likeness of layouts
_LEAP = 0.15  # the loss of likeness times the signature's mean square step; movement makes less, and a cut more
_MOVED = 0.6  # in spreads of the signature
_AVERAGED = 16  # frames or keyframes
_PAUSE = 48  # frames between keyframes of a scene that holds still


class Novelty(NamedTuple):
    is_cut: bool
    is_new: bool  # false if it was taken for the sake of time alone
    has_jumped: bool  # the scene is the same as a frame ago, and yet it looks quite different
    still_frames: int  # since the last new one
    variation: float  # the share of the picture that differs between keyframes; the rest stays put


def _likeness(correlation: Array | float, variation: float) -> float:
    """Of the parts of two layouts that vary."""
    return 1 - (1 - float(correlation)) / variation


class Watcher:
    """Picks keyframes: those that have moved on from the last one, or come long after it."""

    def __init__(self, spread: Array, config: Config, is_dense: bool = False) -> None:
        self._spread, self._config = spread, config
        self._same = _SAME_MASK if is_dense else _SAME
        self._previous: Glance | None = None
        self._keyframe: Glance | None = None
        self._shared: Array | float = 0.0  # what keyframes have in common: a belt's rails, a lamp, a bank of fog
        self._variation = 1.0
        self._motion = 0.35  # the share of recent frames that were partly like the one before
        self._still = 0

    def __call__(self, seen: Glance) -> Novelty | None:
        previous, last, self._previous = self._previous, self._keyframe, seen
        if previous is None or last is None:
            self._keyframe = seen
            return Novelty(True, True, False, 0, 1.0)
        likeness = _likeness(seen.layout @ previous.layout, self._variation)
        step = float(np.square((seen.signature - previous.signature) / self._spread).mean())
        # In steady movement, fine texture makes some frames look unrelated to their neighbours. Those are no cuts.
        is_calm = self._motion < self._config.steady_motion
        self._motion += ((_UNRELATED < likeness < _STILL) - self._motion) / _AVERAGED
        is_cut = is_calm and (likeness < _UNRELATED or (likeness < _SAME and (1 - likeness) * step > _LEAP))
        has_moved = (np.abs(seen.signature - last.signature) > _MOVED * self._spread).any()
        is_new = bool(is_cut or has_moved or _likeness(seen.layout @ last.layout, self._variation) < self._same)
        self._still = 0 if is_new else self._still + 1
        if self._still % _PAUSE:
            return None
        self._keyframe = seen
        if is_new:
            self._shared = self._shared + (seen.layout - self._shared) / _AVERAGED
            self._variation = max(1 - float(np.square(self._shared).sum()), self._config.least_variation)
        return Novelty(is_cut, is_new, is_calm and likeness >= _SAME and step > 1, self._still, self._variation)


class Scenes:
    """The layouts of the latest scenes."""

    def __init__(self) -> None:
        self._count = 0
        self._layouts = np.zeros((0, 0), np.float32)

    def add(self, layout: Array, variation: float) -> bool:
        """Whether it is new."""
        if not self._count:
            self._layouts = np.zeros((KNOWN, len(layout)), np.float32)
        elif _likeness(np.einsum("sc,c->s", self._layouts[: self._count], layout).max(), variation) >= _SAME:
            return False
        self._layouts[self._count % KNOWN] = layout
        self._count += 1
        return True
