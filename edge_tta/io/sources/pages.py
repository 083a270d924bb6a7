"""The pages and frames of the image files that Pillow decodes."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin, WebPImagePlugin  # noqa: F401 (or Pillow would import every plugin to find them)

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.sizes import MIB

from ...preprocess import colour, depth, resizing, stills
from ...preprocess.resizing import Rows, Showing
from .excerpt import edited, size_of
from .files import suffix
from .metadata import Trimming, trimming

# Pillow warns of sizes that `check_size` judges, and of odd metadata in pictures that are sound.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
FORMATS = (*COMMON_FORMATS, "GIF", "PPM", "JPEG2000", "QOI", "PCX", "ICO", "TGA")  # not EPS, which would run a program

_ANIMATED = ("GIF", "PNG", "WEBP")
_DRAFTED_PIXELS = 1 << 19
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # as Pillow holds them; other modes take 4
_OWN_PIXEL_BYTES = {"WEBP": 12, "GIF": 1, "JPEG2000": 20, "QOI": 8}  # decoders with full-size buffers of their own
_CANVAS_PIXEL_BYTES = 20  # an animation's: the last frame, what it is disposed to, the new one, and their blend
_SUBFILE_TYPE, _PLANAR, _ROWS_PER_STRIP, _BYTE_COUNTS, _MP_ENTRIES = 254, 284, 278, (279, 325), 0xB002
_THUMBNAIL_OR_MASK = 0b101
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_LIBRARY_BYTES = 2 * MIB


class Page(NamedTuple):
    """A picture that has not been decoded yet. It is of use until the next is asked for."""

    size: tuple[int, int]  # as it will be decoded
    held_bytes: int
    load: Callable[[], tuple[Rows, Showing]]
    time: float | None = None  # in an animation


def _shrink(image: Image.Image, spec: Input) -> int:
    """Have a large JPEG decoded at a fraction of its size, but at least twice the model's. Returns the divisor."""
    full_width, side = image.width, int(2 * max(spec.shape[:2]) / spec.crop_fraction)
    may_shrink = image.format in ("JPEG", "MPO") and image.width * image.height > _DRAFTED_PIXELS and not spec.region
    drafted = image.draft(None, (side, side)) if may_shrink else None
    return round(full_width / drafted[1][2]) if drafted else 1


def _decoding_bytes(image: Any, full_size: tuple[int, int], file: BinaryIO) -> int:
    pixels = image.width * image.height
    held = pixels * (_PIXEL_BYTES.get(image.mode, 4) + _OWN_PIXEL_BYTES.get(image.format, 0))
    if image.format == "TIFF":
        if image.info.get("compression") != "raw":  # libtiff maps a real file, and decodes it a strip at a time
            is_mapped = isinstance(getattr(file, "raw", None), io.FileIO)
            own_bytes = sum(int(np.sum(image.tag_v2.get(tag, 0))) for tag in _BYTE_COUNTS)
            strip_rows = min(image.height, image.tag_v2.get(_ROWS_PER_STRIP, image.height))
            held += ((is_mapped and own_bytes) or 2 * size_of(file)) + 8 * image.width * strip_rows + 2 * MIB
        held += 4 * pixels * (stills.orientation(image) > 1)  # Pillow turns a TIFF as it loads it
    elif image.format in ("WEBP", "JPEG2000"):
        held += 2 * size_of(file) + 4 * MIB
    if image.format in ("JPEG", "MPO") and image.info.get("progressive"):  # every coefficient is kept, in 16 bits
        blocks = [across * down for _, across, down, _ in image.layer]
        held += 2 * (full_size[0] + 16) * (full_size[1] + 16) * sum(blocks) // max(blocks)
    return held + _LIBRARY_BYTES


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0][3] if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _unpack_as(image: Any, raw_mode: str) -> None:
    """Have Pillow take other bytes of each pixel in the file than it would."""
    tiles = []
    for tile in image.tile:
        codec, box, offset, arguments = tile
        if codec == "ppm":  # that decoder would scale the values
            codec, arguments = "raw", ("", 0, 1)
        parts = codec, box, offset, raw_mode if isinstance(arguments, str) else (raw_mode, *arguments[1:])
        tiles.append(tile._make(parts) if hasattr(tile, "_make") else parts)
    image.tile = tiles


class _Pages:
    def __init__(self, file: BinaryIO, name: str, spec: Input, formats: tuple[str, ...]) -> None:
        self._notes: Trimming = trimming(file)
        self._file, self._name, self._spec, self._formats = edited(file, self._notes.edits), name, spec, formats
        self._image: Any = self._open()
        self._kind = self._image.format
        self._is_animation = self._kind in _ANIMATED and self._image.is_animated
        self._is_wide = False  # an earlier page filled its 16 bits

    def _open(self) -> Any:
        return Image.open(self._file, formats=self._formats)

    def _is_shown(self, number: int) -> bool:
        image = self._image
        if self._kind == "TIFF":
            return not image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK
        return number > 0 or not (self._is_animation and image.info.get("default_image"))

    def _numbers(self) -> Iterator[int]:
        if self._kind == "MPO":  # beside further views, these files hold thumbnails, gain maps and depth maps
            kinds = [entry["Attribute"]["MPType"] for entry in self._image.mpinfo[_MP_ENTRIES]]
            views = ("Multi-Frame", "Undefined") if suffix(self._name) == ".mpo" else "Multi-Frame"
            return (number for number, kind in enumerate(kinds) if not number or kind.startswith(views))
        return itertools.count() if self._is_animation or self._kind == "TIFF" else iter([0])

    def _unscaled(self, image: Any) -> float | None:
        """A PNM's largest value, if it has over 8 bits."""
        codec, _, _, arguments = image.tile[0] if self._kind == "PPM" else [""] * 4
        if not codec.startswith("ppm") or isinstance(arguments, str) or (arguments[-1] or 0) < 256:
            return None
        if codec == "ppm":
            _unpack_as(image, "I;16B" if image.mode == "I" else "RGB;16B")
        return float(arguments[-1] if codec == "ppm" else 65535)

    def _with_low_bytes(self, number: int, layout: str, order: str) -> Callable[[int, int], Array]:
        """Pillow keeps the high byte of 16-bit colour. Told the opposite order of bytes, it keeps the low one."""
        high, low = self._image, self._open()
        low.seek(number)
        self._unscaled(low)
        _unpack_as(low, "ARGB" if layout == "LA" else f"{layout};16{'L' if order == 'B' else 'B'}")
        channels = [0, 0, 0, 2] if layout == "LA" else slice(None)

        def read(top: int, bottom: int) -> Array:
            upper, lower = (np.asarray(part.crop((0, top, part.width, bottom))) for part in (high, low))
            return upper.astype(np.uint16) << 8 | lower[..., channels]

        low.load()
        return read

    def _levels(self, read: Callable[[int, int], Array], white: float | None) -> depth.Levels:
        stated = (0, white) if white and white < 65535 else None
        if levels := self._spec.value_range or stated or (self._is_wide and depth.SIXTEEN_BITS):
            return levels
        sample = stills.sample(read, self._image.size)
        # PNG has fewer bits scaled up to 16, but cameras also write them as they are.
        bits = self._notes.stated_bits or stills.tiff_bits(self._image)
        levels = depth.judged(sample, self._name, bits, may_be_scaled=self._kind == "PNG")
        self._is_wide = levels == depth.SIXTEEN_BITS and sample.min() < sample.max()
        return levels

    def _rows(self, number: int, white: float | None, deep_colour: re.Match[str] | None) -> Rows:
        image, tags = self._image, self._notes.tags
        read = self._with_low_bytes(number, *deep_colour.groups()) if deep_colour else partial(stills.values, image)
        image.load()
        if self._spec.shape[2] not in (1, 3) or not (deep_colour or stills.is_deep(image)):
            return stills.rows_of(image, self._spec)
        if deep_colour and (shade := colour.conversion(tags, 3, 16)[1]):
            return stills.shallow(read, lambda values: shade(values / np.float32(65535)))
        levels = self._levels(read, white)
        return stills.shallow(read, partial(depth.eight_bits, levels=levels), image.info.get("transparency"))

    def _page(self, number: int, time: float | None) -> Page:
        image = self._image
        resizing.check_size(image.width, image.height, self._name)
        full_size, shrunk = image.size, 1 if self._kind == "MPO" and self._has_views else _shrink(image, self._spec)
        white = self._unscaled(image)
        is_planar = self._kind == "TIFF" and image.tag_v2.get(_PLANAR) == 2
        deep_colour = None if self._is_animation or is_planar else _DEEP_COLOUR.fullmatch(_raw_mode(image))
        held_bytes = _decoding_bytes(image, full_size, self._file) * (2 if deep_colour else 1)
        if self._is_animation and self._kind != "WEBP":  # whatever the first frame's mode, later ones may have alpha
            held_bytes = _CANVAS_PIXEL_BYTES * image.width * image.height + _LIBRARY_BYTES

        def load() -> tuple[Rows, Showing]:
            rows = self._rows(number, white, deep_colour)
            size = full_size if shrunk > 1 else image.size
            return rows, Showing(size, stills.orientation(image), scale=(1 / shrunk, 1 / shrunk))

        return Page(image.size, held_bytes, load, time)

    def __iter__(self) -> Iterator[Page]:
        seconds, shown, image = 0.0, 0, self._image
        self._has_views = self._kind == "MPO" and len(list(self._numbers())) > 1
        for number in self._numbers():
            try:
                image.seek(number)
            except EOFError:
                break
            if self._is_shown(number):
                yield self._page(number, seconds if self._is_animation else None)
                if self._is_animation:
                    image.load()  # a WebP tells a frame's duration only then
                    seconds += (image.info.get("duration") or 100) / 1000
                shown += 1
        if not shown:
            raise InputError(f"{self._name} holds only a thumbnail that can be read. Convert it to JPEG or TIFF")


def pages(file: BinaryIO, name: str, spec: Input, formats: tuple[str, ...] = FORMATS) -> Iterator[Page]:
    return iter(_Pages(file, name, spec, formats))
