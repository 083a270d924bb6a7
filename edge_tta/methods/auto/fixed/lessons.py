"""Lessons: a clear frame, whose answer is known, beside the same frame as the camera would send it now."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ..config import Config
from .imitation import Imitation
from .pictures import decoded, faded, mirrored, photograph
from .view import Keyframe

_HELD_OUT = 4  # one keyframe in this many is never trained on
_PHOTOGRAPHS = sorted((Path(__file__).parent / "photographs").glob("*.jpg"))
_SIZES = (0.6, 0.4, 0.25)  # of those in a collage, as shares of the view


class Lesson(NamedTuple):
    clear: Array
    shifted: Array
    key: Hashable = None  # of a clear frame that will come again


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

    def held(self) -> Iterator[Array]:
        """The clear frames that are never trained on."""
        return (decoded(keyframe.jpeg) for keyframe in self._held)

    def held_out(self) -> Iterator[Lesson]:
        """Their lessons: the same every time, so that marks are paired."""
        rng = np.random.default_rng(self._seed)
        return (Lesson(clear, self._imitation.shown(clear, rng)) for clear in self.held())

    def examples(self) -> Iterator[Array]:
        """A clear frame for each different answer."""
        return map(decoded, {each.answer: each.jpeg for each in self._taught}.values())

    def _place(self) -> int:
        return int(self._rng.choice(len(self._taught), p=self._shares))

    def plain(self) -> Lesson:
        clear = decoded(self._taught[self._place()].jpeg)
        return Lesson(clear, self._imitation.shown(clear, self._rng))

    def varied(self, collages: float, mirrors: bool) -> Lesson:
        """That share of them are collages. With `mirrors`, half are mirrored."""
        rng, place = self._rng, self._place()
        clear, is_collage = decoded(self._taught[place].jpeg), rng.random() < collages
        clear = self._collage(clear) if is_collage else clear
        shifted = self._imitation.shown(clear, rng, self._config.hardens, self._config.stirs)
        if is_collage:
            # Where the shift has destroyed a stranger, the best that can be learnt is to find nothing at all.
            shifted = faded(shifted, clear, rng.random())
        if is_mirrored := bool(mirrors and rng.integers(2)):
            clear, shifted = mirrored(clear), mirrored(shifted)
        return Lesson(clear, shifted, None if is_collage else (place, is_mirrored))

    def _collage(self, clear: Array) -> Array:
        """With things that were never in view."""
        rng, result, size = self._rng, clear.copy(), np.array(clear.shape[:2])
        for share in _SIZES:
            file = _PHOTOGRAPHS[rng.integers(len(_PHOTOGRAPHS))]
            part = photograph(file, size * share * rng.uniform(0.8, 1.1), clear.shape[2])
            row, column = rng.integers(size - part.shape[:2] + 1)
            result[row : row + len(part), column : column + part.shape[1]] = part
        return result
