"""Draws what a task says of a result over a picture of the frame."""

import colorsys
import functools
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edge_tta_runtime.info import Array
from edge_tta_runtime.sizes import MIB

from ...preprocess.geometry import Box, Geometry
from ...tasks import Overlay

UNIFONT_BYTES = 9 * MIB
# A colour for each class; neighbours are far apart in hue.
PALETTE = np.array([colorsys.hsv_to_rgb(n * 0.618034 % 1, 0.85, 255 - n % 3 * 51) for n in range(256)]).astype(np.uint8)
_HEAT = ((0, 120, 240, 255), (0, 30, 110, 255), (40, 130, 40, 160))  # red, green and blue, from lowest to highest
_LONGEST_TEXT = 80


@functools.cache
def _font(is_ascii: bool, size: int) -> Any:
    """Pillow's own font has little beyond ASCII. Unifont has every script, and is sharp at one size only."""
    return (
        ImageFont.load_default(size)
        if is_ascii
        else ImageFont.truetype(Path(__file__).parent / "fonts/unifont.woff", 16)
    )


@functools.lru_cache(64)
def _lettering(text: str, size: int) -> Image.Image:
    text = unicodedata.normalize("NFC", " ".join(text.split())[:_LONGEST_TEXT])
    font = _font(text.isascii(), size if text.isascii() else 0)
    letters = Image.new("L", (int(font.getlength(text)) + 1, sum(font.getmetrics())))
    ImageDraw.Draw(letters).text((0, 0), text, 255, font)
    return letters


def _on_canvas(box: Box, canvas: Image.Image, geometry: Geometry) -> tuple[int, int, int, int]:
    left, top, right, bottom = np.multiply(box, [canvas.width / geometry.width, canvas.height / geometry.height] * 2)
    return round(left), round(top), max(round(right), round(left) + 1), max(round(bottom), round(top) + 1)


def _colours(mask: Array) -> Array:
    if mask.dtype.kind != "f":
        return PALETTE[mask % len(PALETTE) if mask.itemsize > 1 else mask]
    levels = np.nan_to_num(mask, posinf=0, neginf=0)
    levels = (levels - levels.min()) / max(float(np.ptp(levels)), 1e-12)
    ramp = np.stack([np.interp(np.arange(256), np.linspace(0, 255, 4), channel) for channel in _HEAT], 1)
    return ramp.astype(np.uint8)[(255 * levels).astype(np.uint8)]


def _draw_mask(canvas: Image.Image, mask: Array, geometry: Geometry) -> None:
    """Over the part of the picture that the model saw."""
    left, top, right, bottom = seen = _on_canvas(geometry.visible, canvas, geometry)
    part = np.clip(geometry.to_input(np.array(geometry.visible), mask.shape), 0, mask.shape[::-1] * 2)
    colours = Image.fromarray(_colours(mask)).resize(
        (right - left, bottom - top), Image.Resampling.NEAREST, tuple(part)
    )
    canvas.paste(Image.blend(canvas.crop(seen), colours, 0.45), (left, top))


def draw(picture: Array, overlay: Overlay, geometry: Geometry, title: str = "") -> Image.Image:
    """`picture` is the whole frame, at any size."""
    canvas = Image.fromarray(picture)
    if overlay.mask is not None:
        _draw_mask(canvas, overlay.mask, geometry)
    pen = ImageDraw.Draw(canvas)
    for box, class_id, text in reversed(overlay.boxes):  # the best is drawn last, over the others
        colour, letters = tuple(PALETTE[class_id % len(PALETTE)].tolist()), _lettering(text, 12)
        left, top, right, bottom = _on_canvas(box, canvas, geometry)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=2)
        left, top = max(0, min(left, canvas.width - letters.width - 4)), max(0, top - letters.height)
        pen.rectangle((left, top, left + letters.width + 3, top + letters.height), colour)
        canvas.paste("black", (left + 2, top), letters)
    if caption := f"{title}{overlay.caption}".strip():
        letters = _lettering(caption, 18)
        pen.rectangle((0, 0, letters.width + 16, 30), "black")
        canvas.paste("white", (8, (30 - letters.height) // 2), letters)
    return canvas
