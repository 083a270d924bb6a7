"""Lessons: a clear frame, whose answer is known, beside the same frame as the camera would send it now."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..config import Config
from .imitation import Imitation
from .pictures import decoded, encoded, faded, mirrored, photograph
from .view import Keyframe

_HELD_OUT = 4  # one keyframe in this many is never trained on
_PHOTOGRAPHS = sorted((Path(__file__).parent / "photographs").glob("*.jpg"))
_SIZES = (0.6, 0.5, 0.4, 0.3, 0.25, 0.2)  # of those in a collage, as shares of the view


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

    def examples(self) -> Iterator[Array]:
        """A clear frame for each different answer."""
        return map(decoded, {each.answer: each.jpeg for each in self._taught}.values())

    def _any(self) -> Array:
        return decoded(self._taught[self._rng.choice(len(self._taught), p=self._shares)].jpeg)

    def plain(self) -> Lesson:
        clear = self._any()
        return Lesson(clear, self._imitation.shown(clear, self._rng))

    def varied(self, collages: float) -> Lesson:
        """Moved, perhaps mirrored, and made harder at random: a codec loses faint things that move."""
        rng, clear = self._rng, self._any()
        is_collage = rng.random() < collages
        clear = self._collage(clear) if is_collage else clear
        shifted = self._imitation.shown(clear, rng, self._config.hardens)
        if is_collage:
            # Where the shift has destroyed a stranger, the best that can be learnt is to find nothing at all.
            shifted = faded(shifted, clear, rng.random())
        step, is_mirrored = rng.integers(-8, 9, 2).tolist(), rng.integers(2)
        clear, shifted = (np.roll(mirrored(each) if is_mirrored else each, step, (0, 1)) for each in (clear, shifted))
        return Lesson(clear, decoded(encoded(shifted, int(rng.integers(30, 95)))) if self._config.hardens else shifted)

    def _collage(self, clear: Array) -> Array:
        """With things that were never in view."""
        rng, result, size = self._rng, clear.copy(), np.array(clear.shape[:2])
        for share in _SIZES:
            file = _PHOTOGRAPHS[rng.integers(len(_PHOTOGRAPHS))]
            part = photograph(file, size * share * rng.uniform(0.8, 1.1), clear.shape[2])
            row, column = rng.integers(size - part.shape[:2] + 1)
            result[row : row + len(part), column : column + part.shape[1]] = part
        return result
