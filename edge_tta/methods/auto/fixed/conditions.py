"""Knowing a view, and the condition that it is in, from one glance and with no picture to compare it with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..glance import SPREAD, Glance
from ..statistics import Weights

_SIGNS = 2 * 14 * 16 + 15 * 15
_STILL = 0.1  # the correlation of signs, half a window apart, from which a view is fixed
_SHOWN = 0.35  # the share of its usual likeness to a pattern from which a frame shows that view
_MEMORY = 128  # frames over which a pattern is averaged


class Descriptor(NamedTuple):
    """What is noted of each frame."""

    signature: Array  # in spreads between photographs
    signs: Array  # of the thumbnail's second differences, which neither a gain nor a smooth veil changes

    @classmethod
    def of(cls, seen: Glance) -> Descriptor:
        layout = seen.layout.reshape(16, 16)
        down, across = layout[1:] - layout[:-1], layout[:, 1:] - layout[:, :-1]
        bends = down[1:] - down[:-1], across[:, 1:] - across[:, :-1], across[1:] - across[:-1]
        return cls(seen.signature / SPREAD, np.sign(np.concatenate(bends, axis=None)))


def distance(first: Array, second: Array) -> float:
    """Between two signatures."""
    gap = first - second
    return math.sqrt(gap @ gap)


@dataclass(eq=False)
class FixedCondition:
    """One view under one light or weather, and what has been learnt for it."""

    signature: Array
    pattern: Array  # the mean of its frames' signs
    clear: Array  # the signature of the clear view that it was compared with
    weights: Weights | None = None  # None where the frozen model answers
    scores: tuple[float, float] = (0.0, 0.0)  # on held-out lessons: of the frozen model, and of `weights`
    frames: int = 0
    examined_at: int = 0  # the clear view's age when its last course ended
    is_clear: bool = False
    is_elsewhere: bool = False  # the clear view could not be found in it

    @classmethod
    def of(cls, recent: Sequence[Descriptor]) -> FixedCondition | None:
        """None unless the frames show one fixed view, in a condition that has settled."""
        signatures, signs = (np.array(part) for part in zip(*recent, strict=True))
        signature, half = signatures.mean(axis=0), len(recent) // 2
        condition = cls(signature, signs.mean(axis=0), signature, frames=len(recent))
        has_settled = np.sort(np.square(signatures - signature).sum(axis=1))[half] < 2**2
        has_settled &= distance(signatures[:half].mean(axis=0), signature) < 0.5
        has_no_cut = (signs[1:] * signs[:-1]).mean(axis=1).min() > _STILL
        is_still = has_no_cut and (signs[:half] * signs[-half:]).mean() > _STILL
        return condition if has_settled and is_still else None

    def shows(self, frame: Descriptor) -> bool:
        return bool(frame.signs @ self.pattern > _SHOWN * (self.pattern @ self.pattern))

    def note(self, frame: Descriptor) -> None:
        self.frames += 1
        self.pattern = self.pattern + (frame.signs - self.pattern) / min(self.frames, _MEMORY)
        if self.frames < _MEMORY // 2:  # no longer, or it would follow a slow change
            self.signature = self.signature + (frame.signature - self.signature) / self.frames

    def as_row(self) -> Array:
        figures = [*self.scores, self.frames, self.examined_at]
        return np.concatenate([self.signature, self.clear, figures, self.pattern])

    @classmethod
    def from_row(cls, row: Array) -> FixedCondition:
        if row.shape != (2 * len(SPREAD) + 4 + _SIGNS,):
            raise ValueError("a condition of its fixed view has the wrong shape")
        signature, clear, figures, pattern = np.split(row.astype(float), np.cumsum([len(SPREAD), len(SPREAD), 4]))
        before, after, frames, examined_at = figures.tolist()
        return cls(
            signature, pattern.astype(np.float32), clear, None, (before, after), max(int(frames), 1), int(examined_at)
        )
