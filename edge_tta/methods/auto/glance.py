"""A look at a few rows of a frame, with no network: what it shows, and under what conditions."""

import math
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.info import Array, Input, ModelInfo
from edge_tta_runtime.native import kernels

_CELLS = 16  # along each side of the layout
_ROWS = 48
_FLOOR = 0.1  # grey levels; keeps the logarithms of a flat picture finite
_DARK = 32  # grey levels; keeps dark or vivid scenes from being outliers
_BLANK = 0.5  # grey levels
_TENSOR_GAIN = 64  # one unit of a normalised tensor is about this many grey levels

# How much each entry of a signature varies between photographs taken under the same conditions.
SPREAD = np.array([0.35, 0.42, 0.3, 0.25, 0.22, 0.07, 0.25, 0.25])


class Glance(NamedTuple):
    layout: Array  # a thumbnail, scaled so that its dot product with another view of the scene is about 1
    signature: Array  # logarithms of contrast, detail, three slopes of the spectrum, blockiness, brightness, colour
    fault: str  # "blank" or "garbled", or empty for a picture


def _glance(frame: Array) -> Glance:
    is_image = frame.dtype == np.uint8
    if not is_image:
        plane = frame.reshape(-1, frame.shape[-1]) if frame.ndim > 1 else frame[None]
        frame = np.abs(plane[..., None]) * _TENSOR_GAIN
    height, width, _ = frame.shape
    rows = np.empty((min(_ROWS, max(1, height // _CELLS) * _CELLS), max(2, width // _CELLS) * _CELLS), np.float32)
    layout = np.empty(_CELLS**2, np.float32)
    bands, colour = kernels.glance(frame, rows, layout.reshape(_CELLS, _CELLS))
    layout -= layout.sum() / layout.size
    energy, area = float(layout @ layout) / layout.size, rows.size // layout.size
    # What sensor noise adds to the layout's energy: left in, it would make every noisy frame look like a new scene.
    noise = math.pi / 4 * bands[1] ** 2 / area
    smaller, fine, middle, coarse, contrast = (math.log(band + _FLOOR) for band in (*bands, math.sqrt(energy)))
    light = [math.log(level + _DARK) for level in colour]
    slopes = (coarse - contrast, middle - coarse, fine - middle)
    blockiness = min(max(smaller - fine, -1.2), -0.3)  # low where steps have flat runs between them
    signature = [contrast, middle, *slopes, blockiness, sum(light) / len(light), light[0] - light[-1]]
    fault = "blank" if energy < _BLANK**2 else "garbled" if energy < 1.3 * noise and is_image else ""
    layout /= math.sqrt(layout.size * max(energy - noise, energy / 4, 1e-9))
    return Glance(layout, np.array(signature), fault)


def picture(image: Array, spec: Input) -> tuple[slice, slice]:
    """The rows and columns of a model's input that lie between the bars of a letterbox."""
    if spec.kind != "image" or spec.resize != "letterbox":
        return slice(None), slice(None)

    def between_bars(lines: Array) -> slice:
        filled = (lines[:, :: -(-lines.shape[1] // 32), 0] != spec.fill).any(axis=1)
        return slice(int(filled.argmax()), len(filled) - int(filled[::-1].argmax()))

    rows = between_bars(image)
    return rows, between_bars(image[rows].swapaxes(0, 1))


def glance(frame: Batch, info: ModelInfo) -> Glance:
    """Of a batch of one frame. With several inputs, layouts and signatures are joined."""
    arrays = [(frame[spec.name][0], spec) for spec in info.inputs]
    parts = [_glance(array[picture(array, spec)] if spec.kind == "image" else array) for array, spec in arrays]
    if len(parts) == 1:
        return parts[0]
    # One input that is silent or dark leaves the others to learn from.
    sound = sum(not part.fault for part in parts)
    layout = np.concatenate([part.layout * (not part.fault) for part in parts]) / math.sqrt(max(sound, 1))
    return Glance(layout, np.concatenate([part.signature for part in parts]), "" if sound else parts[0].fault)
