"""When a frame is restored."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from edge_tta_runtime.info import Array, Input, ModelInfo

from ..glance import Glance
from ..scenes import LONG_TAKE, is_leap
from .noise import Average, flicker
from .patches import SIDE
from .veil import Veil

BYTES_PER_VALUE = 22  # of a frame: the average and its change, the veil and the frame less that, and the results

_CLEAR_VIEW = "frames.clear_view"  # a small picture, and so saved only where frames are
_LEAST_SIDE = 64  # pixels
_SETTLING = 8  # frames that are averaged before the result is used
_LEAST_NOISE, _SHARE_OF_CONTRAST = 2.0, 0.12  # standard deviations; the first is in grey levels
_NOISE_EVERY, _VEIL_EVERY = 4, 8  # frames


class Restorer:
    @staticmethod
    def suits(info: ModelInfo) -> bool:
        return len(info.inputs) == 1 and info.inputs[0].kind == "image" and min(info.inputs[0].shape[:2]) >= _LEAST_SIDE

    def __init__(self, spec: Input) -> None:
        height, width, channels = spec.shape
        self._patches = channels, height // SIDE, width // SIDE
        self._veil = Veil()
        self._recent: deque[Glance] = deque(maxlen=3)
        self._frames = self._last_take = 0
        self._noise = 0.0
        self._average: Average | None = None

    def __call__(self, image: Array, seen: Glance) -> Array:
        """`image` itself where there is nothing to undo."""
        if seen.fault == "blank" or (self._recent and is_leap(self._recent[-1], seen)):
            self._frames, self._last_take, self._average = 0, self._frames, None
            self._veil.drop()
        self._recent.append(seen)
        self._frames += 1
        if self._frames < 3:
            return image
        if self._frames % _NOISE_EVERY == 3:
            noise = flicker(*(earlier.rows for earlier in self._recent))
            self._noise += (noise - self._noise) / (1 if self._frames == 3 else 3)
        least = max(_LEAST_NOISE, _SHARE_OF_CONTRAST * math.exp(seen.signature[0])) ** 2
        is_noisy = self._noise > (least / 2 if self._average else least)
        # Short takes are many scenes, from which statistics and steps are learnt instead.
        if not is_noisy or max(self._frames, self._last_take) < LONG_TAKE:
            self._average = None
        elif self._average is None:
            self._average = Average(image)
        else:
            averaged = self._average.add(image, self._noise)
            if self._average.frames > _SETTLING:
                image, is_noisy = averaged, False
        # Noise in the clear view would pass for detail that has since been lost.
        if self._frames % _VEIL_EVERY == 3 and (not is_noisy or self._veil.is_lifted):
            self._veil.review(image)
        return self._veil.lift(image)

    def state(self) -> dict[str, Array]:
        return {} if self._veil.clear is None else {_CLEAR_VIEW: self._veil.clear}

    def restore(self, state: Mapping[str, Array]) -> None:
        if _CLEAR_VIEW in state:
            self._veil.clear = state[_CLEAR_VIEW].reshape(self._patches).astype(np.float32)
