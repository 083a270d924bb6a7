"""Where a model's input lies in the frame that it was made from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Geometry(NamedTuple):
    """All in pixels of the frame that the caller gave, upright, before any crop or resize."""

    width: int
    height: int
    window: Box  # what the model's whole input covers; it reaches past the picture where that was padded
    visible: Box  # the part of the window that holds picture

    @classmethod
    def whole(cls, width: int, height: int) -> Geometry:
        return cls(width, height, (0, 0, width, height), (0, 0, width, height))

    def _affine(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        left, top, right, bottom = self.window
        return np.array([(right - left) / shape[1], (bottom - top) / shape[0]] * 2), np.array([left, top] * 2)

    def to_frame(self, boxes: Array, shape: tuple[int, ...]) -> Array:
        """Boxes in pixels of an input of `shape` (rows, columns, ...) as boxes in the frame, cut to what was seen."""
        scale, offset = self._affine(shape)
        return np.clip(boxes * scale + offset, self.visible[:2] * 2, self.visible[2:] * 2).astype(np.float32)

    def to_input(self, boxes: Array, shape: tuple[int, ...]) -> Array:
        scale, offset = self._affine(shape)
        return ((boxes - offset) / scale).astype(np.float32)
