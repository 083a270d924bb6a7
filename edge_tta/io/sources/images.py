"""Image files, singly or as a stream."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import struct
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.sizes import MIB

from ...preprocess import resizing
from ...preprocess.geometry import Fitted, place
from .base import Frame, Reading, Source

# Pillow warns of sizes that `check_size` judges, and of odd metadata in pictures that are sound.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

_SURVEYED_HEADERS = 256  # read before the first frame; a larger image after these is reserved for when it comes
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # as Pillow holds them; other modes take 4
_WHOLE_COPIES = {"WEBP": 4.0, "AVIF": 3.0, "GIF": 2.0}  # decoders with full-size buffers of their own
_POSTED_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_ROWS_PER_STRIP = 278
_LIBRARY_BYTES = 2 * MIB
_SCALER_BYTES = 18 * MIB  # FFmpeg's libraries, which only small images are scaled with


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str], data: bytes | None = None) -> Iterator[Image.Image]:
    try:
        image = Image.open(path) if data is None else Image.open(io.BytesIO(data), formats=_POSTED_FORMATS)
        with contextlib.closing(image):
            resizing.check_size(*image.size, name=str(path))
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {resizing.MAX_PIXELS // 10**6} megapixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or cause}") from error


def _shrink(image: Image.Image, spec: Input) -> int:
    """Have a large JPEG decoded at a fraction of its size, but at least twice the model's. Returns the divisor."""
    full_width, side = image.width, int(2 * max(spec.shape[:2]) / spec.crop_fraction)
    is_large = image.width * image.height > resizing.STRIP_PIXELS
    drafted = image.draft(None, (side, side)) if is_large and not spec.region else None
    return round(full_width / drafted[1][2]) if drafted else 1


def _file_bytes(image: Any) -> int:
    return os.path.getsize(image.filename) if image.filename else len(image.fp.getvalue())


def _decoding_bytes(image: Any, full_size: tuple[int, int], spec: Input) -> int:
    pixels = image.width * image.height
    held = pixels * _PIXEL_BYTES.get(image.mode, 4) * _WHOLE_COPIES.get(image.format or "", 1.0)
    if image.format == "TIFF":
        if image.info.get("compression") != "raw":  # libtiff maps the file, and decodes it a strip at a time
            strip_rows = min(image.height, image.tag_v2.get(_ROWS_PER_STRIP, image.height))
            held += _file_bytes(image) + 8 * image.width * strip_rows + 2 * MIB
        held += 4 * pixels * (resizing.exif_orientation(image) > 1)  # Pillow turns a TIFF as it loads it
    elif image.format in ("WEBP", "AVIF"):
        held += 2 * _file_bytes(image) + 4 * MIB
    if image.info.get("progressive"):  # every coefficient is kept, in 16 bits, whatever the scale
        blocks = [across * down for _, across, down, _ in image.layer]
        held += 2 * (full_size[0] + 16) * (full_size[1] + 16) * sum(blocks) / max(blocks)
    scaled_side = max(
        place(*resizing.turned(full_size, resizing.exif_orientation(image) if spec.region else 1), spec).size
    )
    working = 10 * pixels if pixels <= resizing.STRIP_PIXELS else 4 * scaled_side * image.height + 2 * MIB
    return int(held + working + 8 * scaled_side * spec.shape[0]) + _LIBRARY_BYTES


def read_fitted(path: str | os.PathLike[str], spec: Input) -> Fitted:
    with _opened(path) as image:
        full_size = image.size
        return resizing.fit_image(image, spec, full_size, _shrink(image, spec))


def load_decoders() -> None:
    """Import now what `decode_image` may need, so that a plan counts it."""
    for name in ("av", *(f"PIL.{kind}ImagePlugin" for kind in ("Jpeg", "Png", "WebP", "Bmp", "Tiff"))):
        importlib.import_module(name)


def decode_image(data: bytes, spec: Input, reserve: Callable[[int], None], name: str = "the picture") -> Fitted:
    """An image file's content. `reserve` is told what decoding will hold, and may raise to refuse it."""
    with _opened(name, data) as image:
        full_size, shrunk = image.size, _shrink(image, spec)
        reserve(_decoding_bytes(image, full_size, spec))
        return resizing.fit_image(image, spec, full_size, shrunk)


def read_mask(path: str | os.PathLike[str], spec: Input) -> Array:
    """An image of class numbers, scaled and cropped as `read_image` does its picture: (height, width)."""
    with _opened(path) as image:
        classes = resizing.upright(np.asarray(image), resizing.exif_orientation(image))
    if classes.ndim == 3:
        if (classes[..., :3] != classes[..., :1]).any():
            raise InputError(f"{path} is in colour. A mask holds class numbers, in a greyscale or palette image")
        classes = classes[..., 0]
    placement = place(classes.shape[1], classes.shape[0], spec)
    classes, mask = classes[placement.region], np.full(spec.shape[:2], -1, np.int64)
    rows, columns = (
        ((np.arange(kept.start, kept.stop) + 0.5) * side / scaled).astype(int)
        for kept, side, scaled in zip(placement.kept, classes.shape, placement.size, strict=True)
    )
    mask[placement.target] = classes[np.ix_(rows, columns)]
    return mask


class Images(Source):
    """One frame for each file. A file that cannot be read is reported, and keeps its number."""

    def __init__(self, name: str, files: Sequence[str], spec: Input, reading: Reading) -> None:
        super().__init__(name, spec, reading)
        self.files = files
        self.total = len(range(0, len(files), reading.stride))
        self._started = False
        self._held_bytes = sum(len(path) + 64 for path in files)
        for path in files[: _SURVEYED_HEADERS * reading.stride : reading.stride]:
            with (
                contextlib.suppress(InputError) if len(files) > 1 else contextlib.nullcontext(),
                _opened(path) as image,
            ):
                self._prepare(image)

    def _prepare(self, image: Image.Image) -> tuple[tuple[int, int], int]:
        full_size, shrunk = image.size, _shrink(image, self.spec)
        size = _decoding_bytes(image, full_size, self.spec)
        size += 4 * self.reading.preview_side * image.height
        if shrunk == 1 and image.width * image.height <= resizing.STRIP_PIXELS and "av" not in sys.modules:
            if self._started:
                self._held_bytes += _SCALER_BYTES
                self.need(self.decoder_bytes + _SCALER_BYTES)
            importlib.import_module("av")  # before the start, this makes it part of what the process is measured at
        size += self._held_bytes
        if size > self.decoder_bytes:
            self.need(-(-size // MIB) * MIB)
        return full_size, shrunk

    def _read(self, number: int, path: str) -> Frame:
        with _opened(path) as image:
            full_size, shrunk = self._prepare(image)
            fitted, preview = resizing.fit_image(image, self.spec, full_size, shrunk), None
            if self.reading.preview_side:
                whole = self.preview_spec(*resizing.turned(full_size, resizing.exif_orientation(image)))
                preview = resizing.fit_image(image, whole, full_size, shrunk).pixels
        return Frame(number, None, fitted.pixels, path, preview, geometry=fitted.geometry)

    def __iter__(self) -> Iterator[Frame]:
        self._started = True
        for number in range(0, len(self.files), self.reading.stride):
            try:
                frame = self._read(number, self.files[number])
            except InputError as error:
                self.skipped += 1
                if self.skipped == self.total:
                    raise (
                        InputError(f"no image in {self.name} can be read: {error}") if self.total > 1 else error
                    ) from None
                self.event("damaged", f"skipped frame {number}: {error}")
            else:
                yield frame
