"""Pillow's images. They are read a strip at a time, and never copied whole."""

import struct
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from . import depth, resizing
from .geometry import Fitted
from .resizing import Rows, Showing

if TYPE_CHECKING:
    from PIL.Image import Image

_EXIF_ORIENTATION = 0x0112
_BITS_PER_SAMPLE, _MAX_SAMPLE_VALUES = 258, (281, 341)


def orientation(image: Image) -> int:
    try:
        found = image.getexif().get(_EXIF_ORIENTATION, 1)
    except SyntaxError, struct.error:  # broken metadata does not spoil the picture
        return 1
    return int(found) if found in range(1, 9) else 1


def is_deep(image: Image) -> bool:
    return image.mode[0] in "IF"


def tiff_bits(image: Image) -> int | None:
    """A largest value counts only if it is that of a depth: many writers put the picture's own maximum there."""
    tags = getattr(image, "tag_v2", {})
    stored, *whites = (np.max(tags.get(tag, 0)) for tag in (_BITS_PER_SAMPLE, *_MAX_SAMPLE_VALUES))
    return next((bits for bits in range(8, 16) if bits == stored or 2**bits - 1 in whites), None)


def values(image: Image, top: int, bottom: int) -> Array:
    """Rows as (rows, columns, channels): grey, RGB or RGBA, or the numbers of a deep image."""
    strip = image.crop((0, top, image.width, bottom))
    if not is_deep(image):
        is_clear = image.has_transparency_data
        mode = "RGBA" if is_clear else "L" if image.mode in ("1", "L") else "RGB"
        strip = strip.convert("LA") if image.mode == "La" else strip
        strip = strip if strip.mode == mode else strip.convert(mode)
    return np.atleast_3d(np.asarray(strip))


def sample(read: Callable[[int, int], Array], size: tuple[int, int]) -> Array:
    columns, rows = map(depth.sampling_step, size)
    return np.concatenate([read(top, top + 1)[:, ::columns, :3].copy() for top in range(0, size[1], rows)])


def shallow(read: Callable[[int, int], Array], shade: Callable[[Array], Array], clear: object = None) -> Rows:
    """Deep rows, brought to 8 bits by `shade`. A fourth channel is alpha; pixels equal to `clear` are transparent."""

    def rows(top: int, bottom: int) -> Array:
        deep = read(top, bottom)
        colours = shade(deep[..., :3])
        if clear is not None:
            alpha = np.where((deep[..., :3] == clear).all(2, keepdims=True), 0, 255).astype(np.uint8)
        elif deep.shape[2] == 4:
            alpha = depth.eight_bits(deep[..., 3:], depth.SIXTEEN_BITS)
        else:
            return colours
        return np.concatenate([np.broadcast_to(colours, (*alpha.shape[:2], 3)), alpha], 2)

    return rows


def rows_of(image: Image, spec: Input) -> Rows:
    if spec.shape[2] not in (1, 3):
        if len(image.getbands()) != spec.shape[2]:
            raise InputError(f"the model takes {spec.shape[2]} channels, and the image has {len(image.getbands())}")
        return lambda top, bottom: np.asarray(image.crop((0, top, image.width, bottom)))

    read = partial(values, image)
    if not is_deep(image):
        return read
    levels = spec.value_range or depth.judged(sample(read, image.size), "the image", tiff_bits(image))
    return shallow(read, partial(depth.eight_bits, levels=levels), image.info.get("transparency"))


def fit(image: Image, spec: Input) -> Fitted:
    image.load()
    return resizing.fit_rows(rows_of(image, spec), Showing(image.size, orientation(image)), spec)
