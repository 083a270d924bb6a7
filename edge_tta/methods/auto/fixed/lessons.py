"""Lessons: a clear frame, whose answer is known, beside the same frame as the camera would send it now."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..config import Config
from .imitation import Imitation
from .pictures import decoded, encoded, mirrored, resized
from .view import Keyframe

_HELD_OUT = 4  # one keyframe in this many is never trained on
_SCRAPS = 8


class Lesson(NamedTuple):
    clear: Array
    shifted: Array


class Lessons:
    def __init__(self, keyframes: Sequence[Keyframe], imitation: Imitation, config: Config, seed: int) -> None:
        self._imitation, self._config, self._seed, self._rng = imitation, config, seed, np.random.default_rng(seed)
        counts = Counter(each.answer for each in keyframes)
        # The only example of a rare class is needed for training.
        held = [index for index, each in enumerate(keyframes) if counts[each.answer] > 1][1::_HELD_OUT]
        spare = [index for index in range(len(keyframes)) if index not in held]
        held += spare[: max(len(keyframes) // 8 - len(held), not held)]
        self._held = [keyframes[index] for index in held]
        self._taught = [each for index, each in enumerate(keyframes) if index not in held]
        shares = np.array([counts[each.answer] ** -0.5 for each in self._taught])
        self._shares = shares / shares.sum()

    def held_out(self) -> Iterator[Lesson]:
        """The same every time, so that marks are paired."""
        rng = np.random.default_rng(self._seed)
        for keyframe in self._held:
            clear = decoded(keyframe.jpeg)
            yield Lesson(clear, self._imitation.shown(clear, rng))

    def _any(self) -> Array:
        return decoded(self._taught[self._rng.choice(len(self._taught), p=self._shares)].jpeg)

    def plain(self) -> Lesson:
        clear = self._any()
        return Lesson(clear, self._imitation.shown(clear, self._rng))

    def varied(self) -> Lesson:
        """Moved, perhaps mirrored, and made harder at random: a codec loses faint things that move."""
        rng, clear = self._rng, self._any()
        if rng.random() < self._config.collages:
            clear = self._collage(clear)
        pair = clear, self._imitation.shown(clear, rng, self._config.hardens)
        step, is_mirrored = rng.integers(-8, 9, 2), rng.integers(2)
        clear, shifted = (np.roll(mirrored(each) if is_mirrored else each, step, (0, 1)) for each in pair)
        return Lesson(clear, decoded(encoded(shifted, int(rng.integers(30, 95)))) if self._config.hardens else shifted)

    def _collage(self, clear: Array) -> Array:
        """With things that were never in view: scraps of it in other sizes and colours."""
        rng, result, size = self._rng, clear.copy(), np.array(clear.shape[:2])
        for largest in np.geomspace(0.7, 0.2, _SCRAPS):
            shape = (size * largest * rng.uniform(0.4, 1, 2)).astype(int)
            taken = np.maximum(shape / rng.uniform(1, 3), 2).astype(int)
            (top, left), (row, column) = rng.integers(size - taken + 1), rng.integers(size - shape + 1)
            scrap = clear[top : top + taken[0], left : left + taken[1]][
                :: rng.choice([-1, 1]), :, rng.permutation(clear.shape[2])
            ]
            result[row : row + shape[0], column : column + shape[1]] = resized(
                ~scrap if rng.integers(2) else scrap, shape
            )
        return result
