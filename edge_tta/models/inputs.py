"""Describes a model's inputs, from its metadata and the caller's options."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import MAX_SIDE, Array, Input, ModelInfo

RESIZES = ("crop", "stretch", "letterbox")


def _image(name: str, size: Any = None, mean: Any = None, std: Any = None, channels: int = 0, **rest: Any) -> Input:
    missing = [f"--{key}" for key, value in {"size": size, "mean": mean, "std": std}.items() if value is None]
    if missing:
        raise InputError(
            f"the model does not say how to prepare its input {name!r}. Give {', '.join(missing)} as in training, "
            "such as --size 224 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
        )
    sides: Any = (size, size) if isinstance(size, numbers.Number) else tuple(size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and 0 < side <= MAX_SIDE for side in sides):
        raise InputError(f"the size {size!r} is impossible. Give a side, or a height and a width, from 1 to {MAX_SIDE}")
    mean, std = (tuple(float(value) for value in np.ravel(values)) for values in (mean, std))
    channels = channels or max(len(mean), len(std))
    mean, std = (values * channels if len(values) == 1 else values for values in (mean, std))
    if channels not in (1, 3) or len(mean) != channels or len(std) != channels:
        raise InputError(
            f"{name!r} needs 1 or 3 channels, with a mean and a std for each; it has {channels}, {mean}, {std}"
        )
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0 or max(map(abs, mean + std)) > 2:
        raise InputError(f"the mean {mean} and std {std} must describe pixels scaled to [0, 1]. Divide them by 255")
    return Input(name, (int(sides[0]), int(sides[1]), channels), "image", mean, std, **rest)


def _declared(name: str, shape: Sequence[int], options: dict[str, Any]) -> Input:
    """An input whose shape a file states, with 0 for an axis of any size."""
    if len(shape) == 4 and shape[1] in (1, 3):
        if all(shape[2:]):
            if np.any(np.not_equal(options.get("size", shape[2:]), shape[2:])):
                raise InputError(f"the file fixes the size of {name!r} at {shape[2]}x{shape[3]}. Leave out --size")
            options = {**options, "size": shape[2:]}
        return _image(name, **{**options, "channels": shape[1]})
    if len(shape) == 4 and shape[3] in (1, 3):  # only a .pt2 file: an ONNX file has been rearranged by now
        raise InputError(f"the input {name!r} has its channels last. Save the model as ONNX, or with channels first")
    if not all(shape[1:]):
        raise InputError(f"the input {name!r} has no fixed shape. Give it, as in --input {name}=tensor:1x8000")
    return Input(name, tuple(shape[1:]), "tensor")


def describe(
    inputs: Mapping[str, Any] | Sequence[Input] | None,
    declared: Mapping[str, Sequence[int]] | None = None,
    **options: Any,
) -> tuple[Input, ...]:
    """Each of `inputs` is an `Input`, the shape of a tensor, or an image's `size`, `mean` and `std` in a mapping."""
    if inputs is None and declared:
        return tuple(_declared(name, shape, options) for name, shape in declared.items())
    if inputs is None:
        return (_image("image", **options),)
    if not isinstance(inputs, Mapping):
        return tuple(inputs)
    found = []
    for name, entry in inputs.items():
        try:
            if isinstance(entry, Mapping):
                entry = _image(name, **{**options, **entry})
            found.append(entry if isinstance(entry, Input) else Input(name, tuple(map(int, entry)), "tensor"))
        except TypeError as error:
            raise InputError(
                f"cannot read the input {name!r}: {error}. Give a tensor's shape, or an image's size, mean and std"
            ) from error
    return tuple(found)


def _in_words(spec: Input) -> str:
    if spec.kind == "tensor":
        return f"a tensor of {'x'.join(map(str, spec.shape))}"
    rows, columns, channels = spec.shape
    mean, std = (",".join(f"{value:.4g}" for value in values) for values in (spec.mean, spec.std))
    margin = "" if spec.crop_fraction == 1 else f", keeping the central {spec.crop_fraction:.4g}"
    colours = "RGB" if channels == 3 else "grey"
    return f"{rows}x{columns} {colours}, resize {spec.resize} ({spec.interpolation}{margin}), mean {mean}, std {std}"


def summary(info: ModelInfo) -> str:
    """The task and the preprocessing, for the user to hold against how the model was trained."""
    shown = ", ".join(info.labels[:3]) + ", ..." * (info.classes > 3)
    task = f"task: {info.task}" + (f", {info.classes} label(s): {shown}" if info.labels else "")
    return "\n".join([task, *(f"input {spec.name!r}: {_in_words(spec)}" for spec in info.inputs)])


def examples(inputs: Sequence[Input], frames: int = 1) -> dict[str, Array]:
    """Seeded stand-ins for real inputs. Images are blotchy rather than pure noise, which few networks expect."""
    rng, found = np.random.default_rng(0), {}
    for spec in inputs:
        found[spec.name] = rng.standard_normal((frames, *spec.shape), np.float32)
        if spec.kind == "image":
            height, width, channels = spec.shape
            blotches = rng.uniform(48, 208, (frames, 6, 6, channels))
            blotches = blotches[:, np.arange(height) * 6 // height][:, :, np.arange(width) * 6 // width]
            found[spec.name] = (blotches + 16 * found[spec.name]).clip(0, 255).astype(np.uint8)
    return found


def normalised(inputs: Sequence[Input], batch: Mapping[str, Array]) -> list[Array]:
    """The inputs as the source model takes them: images as normalised floats, channels first."""
    return [
        np.ascontiguousarray(((batch[spec.name] / 255 - spec.mean) / spec.std).transpose(0, 3, 1, 2), np.float32)
        if spec.kind == "image"
        else batch[spec.name]
        for spec in inputs
    ]
