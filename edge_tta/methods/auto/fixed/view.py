"""The clear view: a few frames of it that differ, which are all that rehearsal knows of right answers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array, Input

from ..glance import picture

_KEPT_BYTES, _FEWEST_KEPT, MOST_KEPT = 10 << 20, 8, 32
_SKETCH_SIDE = 48  # pixels that are compared along the shorter side
_OTHER_ANSWER = 255.0  # how far apart two frames count as when different things were found in them


class Window(NamedTuple):
    """Where the picture lies in the model's input, between the bars of a letterbox."""

    spec: Input
    rows: slice
    columns: slice

    @classmethod
    def of(cls, image: Array, spec: Input) -> Window:
        return cls(spec, *picture(image, spec))

    def picture(self, image: Array) -> Array:
        return image[self.rows, self.columns]

    def padded(self, picture: Array) -> Array:
        image = np.full(self.spec.shape, self.spec.fill, np.uint8)
        image[self.rows, self.columns] = picture
        return image


class Sample(NamedTuple):
    picture: Array
    found: frozenset[str]
    confidence: float


def kept_bytes(spec: Input) -> int:
    """The most that a `ClearView` holds."""
    return min(max(_KEPT_BYTES, _FEWEST_KEPT * spec.frame_bytes), MOST_KEPT * spec.frame_bytes)


class ClearView:
    """Keeps the frames that lie farthest apart, so that rare things stay and an empty hour takes one place."""

    def __init__(self, window: Window) -> None:
        self.window, self.samples = window, list[Sample]()
        self.frames = 0  # for which it has been seen
        self._gaps = np.full((MOST_KEPT, MOST_KEPT), math.inf)

    def offer(self, sample: Sample) -> None:
        step = max(1, min(sample.picture.shape[:2]) // _SKETCH_SIDE)
        sketch, gaps = sample.picture[::step, ::step].astype(np.float32), np.full(MOST_KEPT, math.inf)
        for index, other in enumerate(self.samples):
            gaps[index] = math.sqrt(np.square(sketch - other.picture[::step, ::step]).mean())
            gaps[index] += _OTHER_ANSWER * (other.found != sample.found)
        place = len(self.samples)
        if place == min(MOST_KEPT, kept_bytes(self.window.spec) // sample.picture.nbytes):
            place = int(self._gaps.min(axis=1).argmin())
            gaps[place] = math.inf
            if gaps.min() <= self._gaps.min():
                return
        self.samples[place : place + 1] = [sample]
        self._gaps[place], self._gaps[:, place] = gaps, gaps
