"""From whatever a caller passes as a frame to the batch that an engine takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo
from edge_tta_runtime.sizes import MIB

from . import resizing
from .geometry import Geometry


def working_bytes(frame: Any, info: ModelInfo) -> int:
    """The most that `as_batch` adds to the process for this frame or batch, besides its result and importing `av`."""
    if isinstance(frame, Mapping | list | tuple):
        items = frame.values() if isinstance(frame, Mapping) else frame
        return max((working_bytes(item, info) for item in items), default=0)
    if hasattr(frame, "getbands"):
        size = 6 * MIB + 2048 * frame.height + (4 * frame.width * frame.height if getattr(frame, "tile", None) else 0)
    elif isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim >= 2 and frame.size:
        pixels = frame[0] if frame.ndim == 4 else frame
        if any(pixels.shape[:2] == spec.shape[:2] for spec in info.inputs):
            return 0
        size = 2 * MIB + (0 if resizing.has_plain_rows(pixels) else pixels.nbytes)
    else:
        return 0
    return size


def _as_array(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read a {type(value).__name__} as a frame ({error}). Pass a NumPy array") from error
    if array.dtype.kind not in "biuf":
        mend = "Did the camera fail to read?" if value is None else "Pass a NumPy array or a PIL image"
        raise InputError(f"a frame cannot be {'None' if value is None else f'a {type(value).__name__}'}. {mend}")
    if array.size == 0:
        raise InputError(f"the frame is empty: its shape is {array.shape}. Pass at least one frame with pixels in it")
    return array


def _tensors(value: Any, spec: Input) -> tuple[Array, bool]:
    array = _as_array(value)
    single = array.shape == spec.shape
    if not single and array.shape[1:] != spec.shape:
        raise InputError(f"the input {spec.name!r} takes shape {spec.shape}, or a batch of it, not {array.shape}")
    array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise InputError(f"the input {spec.name!r} holds NaN or infinity. Pass None for an input that is missing")
    return array[None] if single else array, single


def _checked_pixels(value: Any, spec: Input) -> tuple[Array, bool]:
    array = _as_array(value)
    if array.dtype != np.uint8:
        mend = "Convert it with frame.astype('uint8'), scaled to 0-255"
        if array.dtype.kind == "f":
            mend = "Pass the pixels from 0 to 255, not floats: edge-tta normalises them itself"
        raise InputError(f"a frame must be uint8, and this one is {array.dtype.name}. {mend}")
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    accepted = (1, 3, 4) if spec.shape[2] in (1, 3) else spec.shape[2:]
    if array.ndim not in (3, 4) or array.shape[-1] not in accepted:
        if array.ndim in (3, 4) and array.shape[-3] in accepted:
            raise InputError(f"the frame has channels first: {shape}. Move them last, with np.moveaxis(frame, -3, -1)")
        raise InputError(f"a frame is height x width x {spec.shape[2]}, or a batch of those. This has shape {shape}")
    resizing.check_size(array.shape[-2], array.shape[-3])
    return (array[None], True) if array.ndim == 3 else (array, False)


def _images(value: Any, spec: Input, bgr: bool) -> tuple[Array, bool]:
    if hasattr(value, "getbands"):  # a PIL image, told without importing Pillow
        if 0 in value.size:
            raise InputError(f"the image is empty: its size is {value.size}")
        resizing.check_size(*value.size)
        return resizing.fit_image(value, spec)[None], True
    if isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple | int | float):
        return np.concatenate([_images(item, spec, bgr)[0] for item in value]), False
    array, single = _checked_pixels(value, spec)
    if array.shape[1:] == spec.shape and not bgr:
        return np.ascontiguousarray(array), single
    if len(array) == 1:
        return resizing.fit_array(array[0], spec, bgr=bgr)[None], single
    batch = np.empty((len(array), *spec.shape), np.uint8)
    for index, pixels in enumerate(array):
        batch[index] = resizing.fit_array(pixels, spec, bgr=bgr)
    return batch, single


def convert(value: Any, spec: Input, bgr: bool = False) -> tuple[Array, bool]:
    """One input's part of `as_batch`."""
    return _images(value, spec, bgr) if spec.kind == "image" else _tensors(value, spec)


def as_batch(frame: Any, info: ModelInfo, bgr: bool = False) -> tuple[Batch, bool]:
    """The batch, and whether `frame` was a single frame. The batch may be a view of the caller's array.

    A model with several inputs takes a mapping by name. An input that is absent, or None, is left out.
    """
    if len(info.inputs) == 1 and not isinstance(frame, Mapping):
        array, single = convert(frame, info.inputs[0], bgr)
        return {info.inputs[0].name: array}, single
    names = [spec.name for spec in info.inputs]
    if not isinstance(frame, Mapping) or not set(frame) <= set(names):
        given = f"not {list(frame)}" if isinstance(frame, Mapping) else "so pass a dictionary with those keys"
        raise InputError(f"the model's inputs are {names}, {given}")
    found = {s.name: convert(frame[s.name], s, bgr) for s in info.inputs if frame.get(s.name) is not None}
    if not found:
        raise InputError(f"every input is missing. Pass at least one of {names}")
    counts = {name: len(array) for name, (array, _) in found.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the inputs hold different numbers of frames: {counts}")
    return {name: array for name, (array, _) in found.items()}, all(single for _, single in found.values())


class Prepared(NamedTuple):
    batch: Batch
    geometries: list[Geometry]  # of each frame's first image input
    single: bool


def region(crop: Sequence[int]) -> tuple[int, int, int, int]:
    left, top, right, bottom = map(int, crop)
    return left, top, right, bottom


def prepare(frame: Any, info: ModelInfo, bgr: bool = False, crop: tuple[int, int, int, int] | None = None) -> Prepared:
    batch, single = as_batch(frame, info, bgr)
    rows, columns = (*info.inputs[0].shape, 1)[:2]
    return Prepared(batch, [Geometry.whole(columns, rows)] * len(next(iter(batch.values()))), single)
