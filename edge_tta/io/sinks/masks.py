"""Segmentation masks as PNG files whose pixel values are class numbers."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array
from edge_tta_runtime.sizes import MIB

from .records import write_error

MASK_BYTES = 2 * MIB


def palette(classes: int) -> Array:
    """A colour for each class; neighbours are far apart in hue."""
    colours = [colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.85, 1 - index % 3 / 5) for index in range(classes)]
    return (255 * np.array(colours)).astype(np.uint8)


class Masks:
    def __init__(self, folder: str, classes: int, inputs: Sequence[str]) -> None:
        self._folder, self._palette = Path(folder), palette(min(classes, 256)).tobytes()
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(f"--masks takes a folder, and {folder} is a file")
        parents = {Path(path).parent for path in inputs if path.lower().endswith(".png")}
        if self._folder.resolve() in {parent.resolve() for parent in parents}:
            raise InputError(f"--masks {folder} holds input images, which could be overwritten. Choose another folder")

    def write(self, name: str, mask: Array) -> str:
        image, path = Image.fromarray(mask), self._folder / f"{name}.png"
        if mask.dtype == np.uint8:
            image.putpalette(self._palette)
        partial = self._folder / ".mask.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            image.save(partial, "PNG", compress_level=1)
            partial.replace(path)
        except OSError as error:
            raise write_error(str(path), error) from error
        return str(path)
