"""Where a model's input lies in the frame that it was made from."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

MAX_ASPECT = 64  # a centre crop of a longer sliver would show next to nothing of it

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


@dataclass(frozen=True)
class Fitted:
    """Pixels that have the model's size already, so that they are not cropped, scaled or reordered again.

    `pixels` is a frame, a batch or a mapping of input names to either.
    """

    pixels: Any
    geometry: Any = None  # one `Geometry` for all, or a list with one for each frame


class Placement(NamedTuple):
    """How a frame becomes an input: its `region` is scaled to `size`, and of that `kept` is put at `target`."""

    geometry: Geometry
    region: tuple[slice, slice]  # rows and columns, as are the others
    size: tuple[int, int]
    kept: tuple[slice, slice]
    target: tuple[slice, slice]


def _scaled_size(height: float, width: float, spec: Input) -> tuple[int, int]:
    """As timm has it, and for a letterbox as Ultralytics has it."""
    rows, columns = spec.shape[:2]
    if (round(height), round(width)) == (rows, columns):
        return rows, columns
    rows, columns = math.floor(rows / spec.crop_fraction), math.floor(columns / spec.crop_fraction)
    if spec.resize == "stretch":
        return rows, columns
    if spec.resize == "letterbox":
        ratio = min(rows / height, columns / width)
        return max(1, round(height * ratio)), max(1, round(width * ratio))
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(f"a frame of {width:.0f}x{height:.0f} is over {MAX_ASPECT} times as long as wide. Crop it")
    if rows != columns:
        ratio = min(height / rows, width / columns)
        return round(height / ratio), round(width / ratio)
    return (rows, int(rows * width / height)) if width > height else (int(rows * height / width), rows)


def _centred(start: int, stop: int, scaled: int, wanted: int) -> tuple[slice, slice, tuple[float, ...]]:
    """Along one axis: what is kept, where it goes, and where the input and its picture end in the frame."""
    cut, bar, count = max(0, round((scaled - wanted) / 2)), max(0, (wanted - scaled) // 2), min(scaled, wanted)
    edges = tuple(start + at * (stop - start) / scaled for at in (cut - bar, cut - bar + wanted, cut, cut + count))
    return slice(cut, cut + count), slice(bar, bar + count), edges


def place(width: int, height: int, spec: Input, pixel_aspect: float = 1.0) -> Placement:
    """For an upright frame whose pixels are `pixel_aspect` times as wide as high."""
    left, top, right, bottom = spec.region or (0, 0, width, height)
    if right > width or bottom > height:
        raise InputError(
            f"the crop {left},{top},{right},{bottom} reaches outside the frame, which is {width}x{height}. "
            "Give its left, top, right and bottom in pixels of the upright frame"
        )
    size = _scaled_size(bottom - top, (right - left) * pixel_aspect, spec)
    rows, to_rows, y = _centred(top, bottom, size[0], spec.shape[0])
    columns, to_columns, x = _centred(left, right, size[1], spec.shape[1])
    geometry = Geometry(width, height, (x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]))
    return Placement(geometry, (slice(top, bottom), slice(left, right)), size, (rows, columns), (to_rows, to_columns))
