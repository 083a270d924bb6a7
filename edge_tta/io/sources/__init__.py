"""Sources of frames: video files, cameras, network streams, pipes, images, audio and arrays."""

import os
from typing import Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from ...preprocess.geometry import Fitted
from ..redaction import redact_address
from .base import Frame, Reading, Source
from .files import AUDIO_SUFFIXES, Listing, list_files, suffix
from .folder import Folder, open_file

__all__ = ["Frame", "Reading", "Source", "list_files", "open_source", "read_fitted", "read_image", "read_mask"]


def read_fitted(path: str | os.PathLike[str], spec: Input) -> Fitted:
    """The image, upright and fitted to `spec`, with its geometry."""
    from . import images

    return images.read_fitted(path, spec)


def read_image(path: str | os.PathLike[str], spec: Input) -> Array:
    """The pixels of `read_fitted`: uint8 (height, width, channels)."""
    return read_fitted(path, spec).pixels


def read_mask(path: str | os.PathLike[str], spec: Input) -> Array:
    """An image of class numbers, fitted as `read_image` does its picture: int64 (height, width), -1 in the bars."""
    from . import images

    return images.read_mask(path, spec)


def _open_many(place: str, spec: Input, reading: Reading) -> Source:
    if spec.kind == "tensor":
        wanted = AUDIO_SUFFIXES | {".npy"}
        if listing := Listing(place, lambda path: "" if suffix(path) in wanted else "not a sound or an array"):
            from .tensors import Clips

            return Clips(place, listing, spec, reading)
        left_out = listing.left_out
    else:
        if not (folder := Folder(place, spec, reading)).is_empty:
            return folder
        left_out = folder.left_out
    if os.path.isdir(place) or left_out:
        kinds = "audio or .npy files" if spec.kind == "tensor" else "images or videos"
        others = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
        raise InputError(
            f"{'the folder ' * os.path.isdir(place)}{place} holds no {kinds}" + f" ({others})" * bool(others)
        )
    raise InputError(f"cannot find {redact_address(place)}: no file has that name or matches it. Check the path")


def open_source(place: str | os.PathLike[str], spec: Input, **options: Any) -> Source:
    """Open a file, folder, glob, camera (`0`, `/dev/video0`), address or `-`. `options` are the fields of `Reading`."""
    place, reading = os.fspath(place), Reading(**options)
    if place.isdecimal() and not os.path.exists(place):
        place = f"/dev/video{place}"
        if not os.path.exists(place):
            raise InputError(f"there is no camera {place}. `v4l2-ctl --list-devices` lists those that are plugged in")
    if place.startswith("file://") and os.path.exists(path := place.removeprefix("file://")):
        place = path
    is_stream = place == "-" or "://" in place
    if not is_stream and (os.path.isdir(place) or not os.path.exists(place)):
        return _open_many(place, spec, reading)
    if not is_stream and suffix(place) == ".npy":
        from .tensors import Rows

        return Rows(place, spec, reading)
    if spec.kind == "tensor":
        from .tensors import Audio

        return Audio(place, spec, reading)
    if not is_stream and os.path.isfile(place):
        return open_file(place, spec, reading)
    from .video import Video

    return Video(place, spec, reading)
