"""From whatever a caller passes as a frame to the batch that an engine takes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo
from edge_tta_runtime.sizes import MIB

from . import resizing
from .geometry import Fitted, Geometry

__all__ = ["Fitted", "Prepared", "as_batch", "convert", "count", "prepare", "region", "working_bytes"]


class Prepared(NamedTuple):
    batch: Batch
    geometries: list[Geometry]  # of each frame's first image input
    single: bool


class Converted(NamedTuple):
    """One input's part of `Prepared`."""

    array: Array
    geometries: list[Geometry]
    single: bool


def region(crop: Sequence[int]) -> tuple[int, int, int, int]:
    """A caller's `crop`, checked."""
    try:
        left, top, right, bottom = map(operator.index, crop)
    except (TypeError, ValueError):
        raise InputError(f"crop takes four whole numbers of pixels: left, top, right, bottom. Got {crop!r}") from None
    if not (0 <= left < right and 0 <= top < bottom):
        raise InputError(
            f"the crop {left},{top},{right},{bottom} is empty or starts outside the frame. "
            "Give its left, top, right and bottom, not its width and height"
        )
    return left, top, right, bottom


def count(frame: Any) -> int:
    """How many frames a caller's value holds."""
    if isinstance(frame, Fitted):
        return count(frame.pixels)
    if isinstance(frame, Mapping):
        return max(map(count, frame.values()), default=1)
    return len(frame) if isinstance(frame, list | tuple) or getattr(frame, "ndim", 0) == 4 else 1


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


def _whole(spec: Input) -> Geometry:
    rows, columns = (*spec.shape, 1)[:2]
    return Geometry.whole(columns, rows)


def _tensors(value: Any, spec: Input) -> Converted:
    array = _as_array(value)
    single = array.shape == spec.shape
    if not single and array.shape[1:] != spec.shape:
        raise InputError(f"the input {spec.name!r} takes shape {spec.shape}, or a batch of it, not {array.shape}")
    array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise InputError(f"the input {spec.name!r} holds NaN or infinity. Pass None for an input that is missing")
    batch = array[None] if single else array
    return Converted(batch, [_whole(spec)] * len(batch), single)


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


def _images(value: Any, spec: Input, bgr: bool) -> Converted:
    if hasattr(value, "getbands"):  # a PIL image, told without importing Pillow
        if 0 in value.size:
            raise InputError(f"the image is empty: its size is {value.size}")
        resizing.check_size(*value.size)
        return convert(resizing.fit_image(value, spec), spec)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple | int | float):
        return _gathered(value, spec, bgr)
    array, single = _checked_pixels(value, spec)
    if array.shape[1:] == spec.shape and not bgr and not spec.region:
        return Converted(np.ascontiguousarray(array), [_whole(spec)] * len(array), single)
    if len(array) == 1:
        return convert(resizing.fit_array(array[0], spec, bgr=bgr), spec)._replace(single=single)
    return _gathered(array, spec, bgr)


def _gathered(items: Any, spec: Input, bgr: bool) -> Converted:
    """Each item goes straight to its place, so that the batch is never held twice."""
    batch = np.empty((sum(map(count, items)), *spec.shape), np.uint8)
    geometries: list[Geometry] = []
    for item in items:
        part = convert(item, spec, bgr)
        batch[len(geometries) :][: len(part.array)] = part.array
        geometries += part.geometries
    return Converted(batch, geometries, False)


def _located(found: Converted, geometry: Geometry | list[Geometry] | None) -> Converted:
    if geometry is None:
        return found
    return found._replace(geometries=[geometry] * len(found.array) if isinstance(geometry, Geometry) else geometry)


def convert(value: Any, spec: Input, bgr: bool = False) -> Converted:
    if isinstance(value, Fitted):
        return _located(convert(value.pixels, replace(spec, region=None) if spec.region else spec), value.geometry)
    return _images(value, spec, bgr) if spec.kind == "image" else _tensors(value, spec)


def prepare(frame: Any, info: ModelInfo, bgr: bool = False, crop: tuple[int, int, int, int] | None = None) -> Prepared:
    """The batch may be a view of the caller's array.

    A model with several inputs takes a mapping by name. An input that is absent, or None, is left out.
    """
    names = [spec.name for spec in info.inputs]
    if isinstance(frame, Fitted) and isinstance(frame.pixels, Mapping):
        frame = {name: Fitted(value, frame.geometry) for name, value in frame.pixels.items() if value is not None}
    specs = [replace(spec, region=crop) for spec in info.inputs] if crop else info.inputs
    if len(specs) == 1 and not isinstance(frame, Mapping):
        array, geometries, single = convert(frame, specs[0], bgr)
        return Prepared({names[0]: array}, geometries, single)
    if not isinstance(frame, Mapping) or not set(frame) <= set(names):
        given = f"not {list(frame)}" if isinstance(frame, Mapping) else "so pass a dictionary with those keys"
        raise InputError(f"the model's inputs are {names}, {given}")
    given_specs = [spec for spec in specs if frame.get(spec.name) is not None]
    if not given_specs:
        raise InputError(f"every input is missing. Pass at least one of {names}")
    found = {spec.name: convert(frame[spec.name], spec, bgr) for spec in given_specs}
    counts = {name: len(part.array) for name, part in found.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the inputs hold different numbers of frames: {counts}")
    leading = min(given_specs, key=lambda spec: spec.kind != "image")
    batch = {name: part.array for name, part in found.items()}
    return Prepared(batch, found[leading.name].geometries, all(part.single for part in found.values()))


def as_batch(frame: Any, info: ModelInfo, bgr: bool = False) -> tuple[Batch, bool]:
    """`prepare`, for a caller that needs no geometry."""
    batch, _, single = prepare(frame, info, bgr)
    return batch, single
