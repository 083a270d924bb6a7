"""From a picture of any size, orientation and pixel format to the pixels that a model takes."""

from __future__ import annotations

import mmap
import struct
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from .geometry import Fitted, Placement, place

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL.Image import Image

MAX_SIDE = 32768
MAX_PIXELS = 1 << 27  # four times 8K
STRIP_PIXELS = 1 << 19  # larger images are converted a strip at a time, never copied whole

_EXIF_ORIENTATION = 0x0112
_OVERREAD_BYTES = 64
_SWS_FLAGS = {"bilinear": 2, "bicubic": 4}
_SWS_FULL_CHROMA = 0x6000
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_scalers = threading.local()


def check_size(width: int, height: int, name: str = "the frame") -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"{name} is {width}x{height}, over the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_PIXELS // 10**6} megapixels. Scale it down first"
        )


def scaled_size(width: int, height: int, spec: Input) -> tuple[int, int]:
    rows, columns = place(width, height, spec).size
    return columns, rows


def turned(size: tuple[Any, Any], orientation: int) -> tuple[Any, Any]:
    """A (width, height) after an EXIF orientation is applied, or undone."""
    return size[::-1] if orientation > 4 else size


def upright(pixels: Array, orientation: int) -> Array:
    """A view with the EXIF orientation, 1 to 8, applied."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def crop_window(width: int, height: int, spec: Input) -> tuple[slice, slice]:
    """The rows and columns of a scaled picture that the model sees."""
    top, left = round((height - spec.shape[0]) / 2), round((width - spec.shape[1]) / 2)
    return slice(top, top + spec.shape[0]), slice(left, left + spec.shape[1])


def _finish(planes: list[Array], spec: Input, placement: Placement, orientation: int = 1) -> Fitted:
    pixels = np.full((*spec.shape[:2], len(planes)), spec.fill if spec.resize == "letterbox" else 0, np.uint8)
    for channel, plane in enumerate(planes):
        pixels[(*placement.target, channel)] = upright(plane, orientation)[placement.kept]
    if spec.shape[2] == 1 and len(planes) == 3:
        pixels = (pixels @ _LUMA + 0.5).astype(np.uint8)[..., None]
    return Fitted(pixels, placement.geometry)


def _scale(frame: VideoFrame, width: int, height: int, spec: Input) -> list[Array]:
    """Scale and convert in one pass. Planar output is three times as fast in libswscale as packed RGB."""
    scalers = _scalers.__dict__
    if spec.name not in scalers:  # one for each input and thread, so that its filter tables are built once
        from av.video.reformatter import VideoReformatter

        scalers[spec.name] = VideoReformatter()
    flags = _SWS_FLAGS[spec.interpolation] | _SWS_FULL_CHROMA
    scaled = scalers[spec.name].reformat(frame, width, height, "gbrp", interpolation=flags, threads=1)
    green, blue, red = (np.ndarray((height, width), np.uint8, p, 0, (p.line_size, 1)) for p in scaled.planes)
    return [red, green, blue]


def fit_video_frame(frame: VideoFrame, spec: Input, orientation: int = 1, pixel_aspect: float = 1.0) -> Fitted:
    if spec.region:
        return fit_array(frame.to_ndarray(format="rgb24"), spec, orientation, pixel_aspect=pixel_aspect)
    placement = _place(frame.width, frame.height, spec, orientation, pixel_aspect)
    return _finish(_scale(frame, *turned(placement.size[::-1], orientation), spec), spec, placement, orientation)


def _place(width: int, height: int, spec: Input, orientation: int, pixel_aspect: float = 1.0) -> Placement:
    return place(*turned((width, height), orientation), spec, 1 / pixel_aspect if orientation > 4 else pixel_aspect)


def has_plain_rows(pixels: Array) -> bool:
    """Whether libswscale can read the array where it lies."""
    if pixels.strides[0] <= 0 or not pixels[0].flags.c_contiguous:
        return False
    # It reads whole vectors, and so a little past the end of a row. The page after the last row may not exist.
    return pixels.shape[1] % 16 == 0 or -(pixels[-1].ctypes.data + pixels[-1].nbytes) % mmap.PAGESIZE >= _OVERREAD_BYTES


def fit_array(pixels: Array, spec: Input, orientation: int = 1, bgr: bool = False, pixel_aspect: float = 1.0) -> Fitted:
    """`pixels` is uint8 (height, width, channels): grey, colour, colour with alpha, or as many as the model takes."""
    placement = _place(pixels.shape[1], pixels.shape[0], spec, orientation, pixel_aspect)
    pixels, size = upright(pixels, orientation)[placement.region], placement.size[::-1]
    height, width, channels = pixels.shape
    colour = spec.shape[2] in (1, 3)
    if size == (width, height):
        order = range(channels) if not colour else (0, 0, 0) if channels == 1 else (2, 1, 0) if bgr else (0, 1, 2)
        return _finish([pixels[..., channel] for channel in order], spec, placement)

    from av import VideoFrame

    def scale(array: Array, layout: str) -> list[Array]:
        if not has_plain_rows(array):
            padded = np.empty((height + 1 + _OVERREAD_BYTES // width, *array.shape[1:]), np.uint8)
            padded[:height] = array
            array = padded[:height]
        return _scale(VideoFrame.from_numpy_buffer(array, layout), *size, spec)

    if not colour:
        planes = [scale(pixels[..., channel], "gray")[0] for channel in range(channels)]
    elif channels == 1:
        planes = scale(pixels[..., 0], "gray")
    else:
        if channels == 3 and pixels.strides[2] == -1:  # `frame[..., ::-1]` needs no copy
            pixels, bgr = pixels[..., ::-1], not bgr
        planes = scale(pixels, ("bgr" if bgr else "rgb") + ("24" if channels == 3 else "a"))
    return _finish(planes, spec, placement)


def exif_orientation(image: Image) -> int:
    try:
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
    except (SyntaxError, struct.error):  # broken metadata does not spoil the picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _rgb(image: Image) -> Image:
    from PIL.Image import fromarray

    if image.mode == "F":
        raise InputError("the image holds floats, whose range is unknown. Save it with 8 or 16 bits a channel")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values instead of scaling them
        image = fromarray(((np.asarray(image).astype(np.int32).clip(0, 65535) + 128) // 257).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def fit_image(image: Image, spec: Input, full_size: tuple[int, int] | None = None, shrunk: int = 1) -> Fitted:
    """Fit a Pillow image. A JPEG may have been decoded at `1 / shrunk` of its `full_size`."""
    from PIL import Image

    if spec.shape[2] not in (1, 3):
        if len(image.getbands()) != spec.shape[2]:
            raise InputError(f"the model takes {spec.shape[2]} channels, and the image has {len(image.getbands())}")
        return fit_array(np.asarray(image), spec, exif_orientation(image))
    image.load()
    orientation = exif_orientation(image)
    if shrunk == 1 and (spec.region or image.width * image.height <= STRIP_PIXELS):
        return fit_array(np.asarray(_rgb(image)), spec, orientation)
    full_width, full_height = full_size if full_size and shrunk > 1 else image.size
    placement = _place(full_width, full_height, spec, orientation)
    width, height = turned(placement.size[::-1], orientation)
    resample = Image.Resampling[spec.interpolation.upper()]
    narrow = Image.new("RGB", (width, image.height))
    rows = max(1, STRIP_PIXELS // 4 // image.width)
    for top in range(0, image.height, rows):
        strip = _rgb(image.crop((0, top, image.width, min(top + rows, image.height))))
        narrow.paste(strip.resize((width, strip.height), resample, (0, 0, full_width / shrunk, strip.height)), (0, top))
    scaled = np.asarray(narrow.resize((width, height), resample, (0, 0, width, full_height / shrunk)))
    return _finish([scaled[..., channel] for channel in range(3)], spec, placement, orientation)
