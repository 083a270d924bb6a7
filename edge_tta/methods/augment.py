"""The strong augmentation of RoTTA and SURGEON, on uint8 frames. One draw of settings serves a whole batch."""

import functools
import math
from collections.abc import Callable

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.info import Array, ModelInfo

from .. import tasks

Change = Callable[[Array], Array]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def working_bytes(info: ModelInfo) -> int:
    """Frames are changed one at a time, so this does not grow with the batch."""
    return 48 * info.frame_bytes


def _grey(image: Array) -> Array:
    return np.einsum("hwc,c->hw", image, _LUMA)[..., None] if image.shape[-1] == 3 else image


def _saturation(image: Array, factor: float) -> Array:
    return factor * image + (1 - factor) * _grey(image)


def _hue(image: Array, turns: float) -> Array:
    """A rotation about the grey axis."""
    if image.shape[-1] != 3:
        return image
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns) / math.sqrt(3)
    across = np.roll(image, 1, axis=-1) - np.roll(image, -1, axis=-1)
    return cos * image + sin * across + (1 - cos) / 3 * np.einsum("hwc->hw", image)[..., None]


def _colour_changes(rng: np.random.Generator) -> list[Change]:
    brightness, contrast, saturation, hue, gamma = rng.uniform(
        (0.6, 0.7, 0.5, -0.06, 0.7), (1.4, 1.3, 1.5, 0.06, 1.3)
    ).tolist()
    changes: list[Change] = [
        lambda image: brightness * image,
        lambda image: contrast * image + (1 - contrast) * _grey(image).mean(),
        lambda image: _saturation(image, saturation),
        lambda image: _hue(image, hue),
        lambda image: image**gamma,
    ]
    return [changes[index] for index in rng.permutation(len(changes))]


def _warp(height: int, width: int, rng: np.random.Generator) -> Change:
    """Rotate, shift, scale and perhaps flip, repeating the edge where the frame runs out."""
    angle, zoom, flip = math.radians(rng.uniform(-15, 15)), rng.uniform(0.9, 1.1), rng.choice((-1, 1))
    down, right = rng.uniform(-1 / 8, 1 / 8, 2) * (height, width)
    y, x = np.ogrid[:height, :width]
    y, x = (y - (height - 1) / 2 - down) / zoom, (flip * (x - (width - 1) / 2) - right) / zoom
    row = np.clip(y * math.cos(angle) - x * math.sin(angle) + (height - 1) / 2, 0, height - 1)
    column = np.clip(y * math.sin(angle) + x * math.cos(angle) + (width - 1) / 2, 0, width - 1)
    corners = []
    for near_row, row_weight in ((np.floor(row), 1 - row % 1), (np.ceil(row), row % 1)):
        for near_column, weight in ((np.floor(column), 1 - column % 1), (np.ceil(column), column % 1)):
            corners.append(((near_row * width + near_column).astype(np.int32), (row_weight * weight).astype("f")))

    def warp(image: Array) -> Array:
        pixels = image.reshape(height * width, -1)
        return functools.reduce(np.add, (pixels.take(index, axis=0) * weight[..., None] for index, weight in corners))

    return warp


def _blur(image: Array, sigma: float) -> Array:
    """Three taps are enough: at the widest sigma the next pair weighs a part in 2,000."""
    side = math.exp(-0.5 / sigma**2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
    rows = padded[1:-1] + side * (padded[:-2] + padded[2:])
    return (rows[:, 1:-1] + side * (rows[:, :-2] + rows[:, 2:])) / (1 + 2 * side) ** 2


def _changed(frames: Array, rng: np.random.Generator, moves: bool, grey_chance: float) -> Array:
    changes = _colour_changes(rng)
    if rng.random() < grey_chance:
        changes.append(functools.partial(_saturation, factor=0.0))
    if moves:
        changes.append(_warp(frames.shape[1], frames.shape[2], rng))
    changes.append(functools.partial(_blur, sigma=rng.uniform(0.001, 0.5)))
    changes.append(lambda image: image + 0.005 * rng.standard_normal(image.shape, np.float32))
    changed = np.empty_like(frames)
    for frame, out in zip(frames, changed, strict=True):
        image = frame.astype(np.float32) / 255
        for change in changes:
            image = np.clip(change(image), 0, 1)
        out[...] = np.rint(image * 255)
    return changed


def augmented(inputs: Batch, info: ModelInfo, rng: np.random.Generator, grey_chance: float = 0.0) -> dict[str, Array]:
    """Only images are changed. Where answers belong to places no pixel moves, so that they can be compared."""
    images = {spec.name for spec in info.inputs if spec.kind == "image"}
    return {
        name: _changed(frames, rng, not tasks.of(info).spatial, grey_chance) if name in images else frames
        for name, frames in inputs.items()
    }
