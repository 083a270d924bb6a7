"""From whatever a caller passes as a frame to the batch that an engine takes."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo
from edge_tta_runtime.sizes import MIB

from . import resizing, stills
from .depth import AmbiguousRange, Levels, value_range
from .geometry import Fitted, Geometry

__all__ = ["Fitted", "Prepared", "as_batch", "convert", "count", "prepare", "region", "value_range", "working_bytes"]

_USUAL_WORKING_BYTES = 2 * MIB  # enough for a 4K array; one figure for all such frames keeps the plan as it is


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
    except TypeError, ValueError:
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


def parts(frame: Any, size: int) -> Iterator[Any]:
    """A batch, `size` frames at a time. Anything whose inputs are not plainly batches of one length stays whole."""
    values = [value for value in frame.values() if value is not None] if isinstance(frame, Mapping) else [frame]
    total = count(frame)
    if total <= size or not all(_is_batch(value) and len(value) == total for value in values):
        yield frame
        return
    for start in range(0, total, size):
        if isinstance(frame, Mapping):
            yield {name: None if value is None else value[start : start + size] for name, value in frame.items()}
        else:
            yield frame[start : start + size]


def _is_batch(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], list | tuple | int | float)
    return getattr(value, "ndim", 0) == 4


def is_copied(frame: Any, specs: Sequence[Input], bgr: bool) -> bool:
    """Whether `prepare` makes new pixels, rather than handing on the caller's."""
    if isinstance(frame, Fitted):
        return False
    if isinstance(frame, Mapping):
        return any(is_copied(frame[spec.name], [spec], bgr) for spec in specs if frame.get(spec.name) is not None)
    spec = specs[0]
    if not isinstance(frame, np.ndarray) or frame.shape[-len(spec.shape) :] != spec.shape:
        return True
    is_image = spec.kind == "image"
    is_ready = frame.flags.c_contiguous and frame.dtype == (np.uint8 if is_image else np.float32)
    return not is_ready or (is_image and (bgr or spec.region is not None))


def is_lent(frame: Any, batch: Batch) -> bool:
    """Whether the batch that was prepared from it may be the caller's own memory. What a source has fitted is not."""
    if isinstance(frame, np.ndarray):
        return any(np.may_share_memory(frame, array) for array in batch.values())
    return not isinstance(frame, Fitted)


def _pictures(frame: Any) -> Iterator[Any]:
    if isinstance(frame, Mapping) or (isinstance(frame, list | tuple) and _is_batch(frame)):
        for item in frame.values() if isinstance(frame, Mapping) else frame:
            yield from _pictures(item)
    elif hasattr(frame, "getbands") or getattr(frame, "ndim", 0) >= 2:
        yield frame


def working_bytes(frame: Any, specs: Sequence[Input]) -> int:
    """The most that `prepare` adds to the process for this frame or batch, besides its result."""
    most = kept = 0
    for picture in _pictures(frame):
        if hasattr(picture, "getbands"):
            (width, height), by_rows = picture.size, True
            kept += 4 * width * height * bool(getattr(picture, "tile", None))  # Pillow has yet to load it, and keeps it
        else:
            height, width, channels = (*picture.shape[picture.ndim == 4 :], 1)[:3]
            is_direct = isinstance(picture, np.ndarray) and picture.size and channels != 4
            by_rows = not is_direct or not resizing.is_plain(
                np.atleast_3d(picture[0] if picture.ndim == 4 else picture)
            )
        for spec in specs:
            if spec.kind == "image" and (by_rows or spec.region or (height, width) != spec.shape[:2]):
                most = max(most, _USUAL_WORKING_BYTES, resizing.working_bytes(width, height, spec, by_rows))
    return -(-(most + kept) // MIB) * MIB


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
    if array.dtype != np.uint8 and spec.value_range is None:
        mend = "Say which of its values are black and white, with value_range=(LOW, HIGH) or --range LOW:HIGH"
        if array.dtype.kind == "f":
            mend = "Pass the pixels from 0 to 255, not floats: edge-tta normalises them itself"
            mend += ". If they are measurements, give value_range=(LOW, HIGH) or --range LOW:HIGH"
        raise AmbiguousRange(f"a frame must be uint8, and this one is {array.dtype.name}. {mend}")
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    accepted = (1, 3, 4)[: 2 + (array.dtype == np.uint8)] if spec.shape[2] in (1, 3) else spec.shape[2:]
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
        return convert(stills.fit(value, spec), spec)
    if isinstance(value, list | tuple) and _is_batch(value):
        return _gathered(value, spec, bgr)
    array, single = _checked_pixels(value, spec)
    if array.shape[1:] == spec.shape and array.dtype == np.uint8 and not bgr and not spec.region:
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


def check(value: Array, spec: Input) -> None:
    """Raises what `convert` would for an array of this shape and type."""
    (_checked_pixels if spec.kind == "image" else _tensors)(value, spec)


def viewed(spec: Input, crop: tuple[int, int, int, int] | None, value_range: Levels | None) -> Input:
    """A model's input, with what a run says of how pictures are read for it."""
    return (
        replace(spec, region=crop, value_range=value_range) if spec.kind == "image" and (crop or value_range) else spec
    )


def prepare(
    frame: Any,
    info: ModelInfo,
    bgr: bool = False,
    crop: tuple[int, int, int, int] | None = None,
    value_range: Levels | None = None,
) -> Prepared:
    """The batch may be a view of the caller's array.

    A model with several inputs takes a mapping by name. An input that is absent, or None, is left out.
    """
    names = [spec.name for spec in info.inputs]
    if isinstance(frame, Fitted) and isinstance(frame.pixels, Mapping):
        frame = {name: Fitted(value, frame.geometry) for name, value in frame.pixels.items() if value is not None}
    specs = [viewed(spec, crop, value_range) for spec in info.inputs]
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
