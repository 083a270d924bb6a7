"""From stored pixels of any size, orientation and layout to those that a model takes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.native import kernels

from . import depth
from .geometry import Fitted, Placement, place

MAX_SIDE = 32768
MAX_PIXELS = 1 << 27  # four times 8K

_STRIP_PIXELS = 1 << 16  # what must be converted before it is scaled is converted so much at a time
_STRIP_ROWS = 16  # the most that the kernel filters at once
_BACKGROUND = 255  # what shows through transparent pixels
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Axis = tuple[float, float, float, float]  # where the output starts and stops, and the bounds of what may be read
Rows = Callable[[int, int], Array]  # from a top and a bottom to uint8 (rows, columns, channels): grey, RGB or RGBA


class Planes(NamedTuple):
    """Pixels that the kernel reads where they lie."""

    arrays: Sequence[tuple[Array, int, int]]  # (rows, columns, channels), and the log2 of its subsampling along both
    matrix: Array  # a row for each channel and a last one of offsets; a column for each of red, green and blue
    shade: Callable[[Array], Array] | None = None  # where the matrix does not give the colours yet


class Showing(NamedTuple):
    """How a viewer shows stored pixels. The pairs are along x and y."""

    size: tuple[int, int]  # before it is turned
    orientation: int = 1  # as in EXIF
    pixel_aspect: float = 1.0
    origin: tuple[float, float] = (0, 0)  # of what is shown, in stored pixels
    scale: tuple[float, float] = (1, 1)  # stored pixels for each that is shown

    @property
    def shape(self) -> tuple[float, float]:
        """Its true width and height, upright."""
        return turned((self.size[0] * self.pixel_aspect, self.size[1]), self.orientation)


def check_size(width: int, height: int, name: str = "the frame") -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"{name} is {width}x{height}, over the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_PIXELS // 10**6} megapixels. Scale it down first"
        )


def turned(size: tuple[Any, Any], orientation: int) -> tuple[Any, Any]:
    """A (width, height) after an EXIF orientation is applied, or undone."""
    return size[::-1] if orientation > 4 else size


def _flips(orientation: int) -> tuple[bool, bool]:
    """Whether rows and columns run backwards, once the picture has been transposed."""
    return orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)


def upright(pixels: Array, orientation: int) -> Array:
    """A view with the EXIF orientation, 1 to 8, applied."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[tuple(slice(None, None, -1 if flip else 1) for flip in _flips(orientation))]


def working_bytes(width: int, height: int, spec: Input, by_rows: bool) -> int:
    """The most that fitting a picture holds besides its result, however it is turned."""
    side = max(spec.shape[:2])
    scratch = 4 * _STRIP_ROWS * max(4, spec.shape[2]) * (width + side) + 128 * (width + height)
    strip = 48 * max(_STRIP_PIXELS, _STRIP_ROWS * width)
    return scratch + by_rows * (strip + height * side * spec.shape[2])


@functools.lru_cache(16)
def _placed(showing: Showing, spec: Input) -> tuple[Placement, Axis, Axis]:
    orientation = showing.orientation
    aspect = 1 / showing.pixel_aspect if orientation > 4 else showing.pixel_aspect
    placement = place(*turned(showing.size, orientation), spec, aspect)
    geometry = placement.geometry
    spans = geometry.visible[1::2], geometry.visible[::2]
    edges = [
        (side - stop, side - start, side - region.stop, side - region.start)
        if flip
        else (start, stop, region.start, region.stop)
        for (start, stop), region, side, flip in zip(
            spans, placement.region, (geometry.height, geometry.width), _flips(orientation), strict=True
        )
    ]
    axes = []
    for shown, origin, scale in zip(
        turned((edges[0], edges[1]), orientation), showing.origin[::-1], showing.scale[::-1], strict=True
    ):
        start, stop, low, high = (origin + scale * edge for edge in shown)
        first, last = (math.ceil(edge - origin % 0.5) for edge in (low, high))  # a field's rows lie at quarters
        axes.append((start, stop, min(first, last - 1), last))
    return placement, axes[0], axes[1]


def _laid_out(showing: Showing, spec: Input) -> tuple[Fitted, Array, Axis, Axis]:
    """A blank input, the part of it that holds picture as that is stored, and the axes of its rows and columns."""
    (placement, rows, columns), undone = (
        _placed(showing, spec),
        {6: 8, 8: 6}.get(showing.orientation, showing.orientation),
    )
    pixels = np.full(spec.shape, spec.fill if spec.resize == "letterbox" else 0, np.uint8)
    return Fitted(pixels, placement.geometry), upright(pixels[placement.target], undone), rows, columns


def _luma(colours: Array) -> Array:
    return (colours * _LUMA).sum(-1, keepdims=True)


def _resample(planes: Planes, rows: Axis, columns: Axis, out: Array, spec: Input | None) -> None:
    """Without a `spec`, for axes that copy."""
    way = (spec.interpolation == "bicubic", spec.antialias) if spec else (False, False)
    is_greyed = out.shape[2] == 1 and planes.matrix.shape[1] == 3
    if planes.shade is None:
        matrix = _luma(planes.matrix) if is_greyed else planes.matrix
        kernels.resample(planes.arrays, rows, columns, matrix, out, *way)()
        return
    step, count = (rows[1] - rows[0]) / len(out), _strip_rows(4 * out.shape[1])
    for top in range(0, len(out), count):
        signal = np.empty((*out[top : top + count].shape[:2], 3), np.float32)
        strip = (rows[0] + top * step, rows[0] + (top + len(signal)) * step, *rows[2:])
        kernels.resample(planes.arrays, strip, columns, planes.matrix, signal, *way)()
        colours = planes.shade(signal)
        out[top : top + count] = _luma(colours) + 0.5 if is_greyed else colours


def _strip_rows(width: int) -> int:
    return max(1, _STRIP_PIXELS // width // _STRIP_ROWS) * _STRIP_ROWS


def _packed(pixels: Array, channels: int) -> Planes:
    """Grey is spread over all `channels`, and a fourth that is not wanted is passed over."""
    if channels in (1, 3):
        pixels, channels = pixels[..., :3], 3 if pixels.shape[2] > 1 else channels
    matrix = np.eye(pixels.shape[2] + 1, channels, dtype=np.float32)
    if pixels.shape[2] == 1:
        matrix[0], matrix[1] = 1, 0
    return Planes([(pixels, 0, 0)], matrix)


def converted(planes: Planes, top: int, bottom: int, width: int) -> Array:
    """Rows of a picture at their own size, as uint8."""
    out = np.empty((bottom - top, width, planes.matrix.shape[1]), np.uint8)
    _resample(planes, (top, bottom, top, bottom), (0, width, 0, width), out, None)
    return out


def fit_planes(planes: Planes, showing: Showing, spec: Input) -> Fitted:
    fitted, out, rows, columns = _laid_out(showing, spec)
    _resample(planes, rows, columns, out, spec)
    return fitted


def _alpha_span(pixels: Array) -> tuple[int, int]:
    if pixels.strides[1:] == (4, 1):  # several times as fast as a stride of four
        words = pixels.view("<u4")
        least = int(words.min()) >> 24
        return least, least if least == 255 else int(words.max()) >> 24
    return int(pixels[..., 3].min()), int(pixels[..., 3].max())


def _flattened(pixels: Array) -> Array:
    """RGBA over the background."""
    if pixels.shape[2] != 4 or _alpha_span(pixels)[0] == 255:
        return pixels
    alpha = pixels[..., 3:].astype(np.uint16)
    return ((pixels[..., :3] * alpha + (_BACKGROUND * (255 - alpha) + 127)) // 255).astype(np.uint8)


def fit_rows(read: Rows, showing: Showing, spec: Input) -> Fitted:
    """Each strip is narrowed as soon as it is read, so that the picture is never copied whole."""
    fitted, out, (start, stop, first, last), columns = _laid_out(showing, spec)
    narrow = np.empty((int(last - first), *out.shape[1:]), np.uint8)
    count = _strip_rows(math.ceil(showing.size[0] * showing.scale[0]))
    for top in range(0, len(narrow), count):
        part = narrow[top : top + count]
        strip = np.ascontiguousarray(read(int(first) + top, int(first) + top + len(part)))
        strip = _flattened(strip) if spec.shape[2] in (1, 3) else strip
        _resample(_packed(strip, spec.shape[2]), (0, len(part), 0, len(part)), columns, part, spec)
    rows, width = (start - first, stop - first, 0, len(narrow)), out.shape[1]
    _resample(_packed(narrow, spec.shape[2]), rows, (0, width, 0, width), out, spec)
    return fitted


def is_plain(pixels: Array) -> bool:
    """Whether the kernel can read the array where it lies: bytes, with those of a row close together."""
    spacing = [abs(stride) for stride, extent in zip(pixels.strides[1:], pixels.shape[1:], strict=True) if extent > 1]
    return pixels.dtype == np.uint8 and max(spacing, default=0) <= max(4, pixels.shape[2])


def fit_array(pixels: Array, spec: Input, bgr: bool = False, orientation: int = 1) -> Fitted:
    """`pixels` is (height, width, channels): grey, colour, colour with alpha, or as many as the model takes.

    Anything but uint8 needs the spec's `value_range`, and has no alpha.
    """
    showing, is_colour = Showing((pixels.shape[1], pixels.shape[0]), orientation), spec.shape[2] in (1, 3)
    if is_colour and pixels.shape[2] == 4 and _alpha_span(pixels) in ((0, 0), (255, 255)):
        pixels = pixels[..., :3]  # cameras pad their pixels with zeros, and no frame is wholly transparent
    if is_colour and bgr and pixels.shape[2] == 3:
        pixels, bgr = pixels[..., ::-1], False
    has_alpha = is_colour and pixels.shape[2] == 4
    if is_plain(pixels) and not has_alpha:
        return fit_planes(_packed(pixels, spec.shape[2]), showing, spec)

    def read(top: int, bottom: int) -> Array:
        strip = pixels[top:bottom, :, [2, 1, 0, 3]] if has_alpha and bgr else pixels[top:bottom]
        if strip.dtype == np.uint8:
            return strip
        assert spec.value_range is not None
        return depth.eight_bits(strip, spec.value_range)

    return fit_rows(read, showing, spec)
