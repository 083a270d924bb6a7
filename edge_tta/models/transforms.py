"""Finds the preprocessing that does what a library's own transform does, by running it on test pictures.

Reading a transform's settings is not enough: each Hugging Face processor gives the same settings its own meaning.
"""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo

from ..preprocess import frames
from .inputs import RESIZES

_SIDE = 320  # of the flat test pictures
_RAMP = 247  # grey levels
_COLOUR_TOLERANCE = 1.0  # grey levels
_PICTURE_TOLERANCE = 3.0  # mean grey levels; each pixel by which a test picture is out of place adds about 4


def _refuse(what: str, options: str) -> InputError:
    return InputError(
        f"the model's own preprocessing {what}, which edge-tta cannot reproduce. "
        f"To run it on frames prepared differently, give {options}"
    )


def _distance(ours: Array, theirs: Array) -> float:
    """Libraries round a crop's corner differently, so the two may lie a pixel apart."""
    if ours.shape != theirs.shape:
        return math.inf
    rows, columns = ours.shape[:2]
    shifted = (ours[y : rows - 2 + y : 3, x : columns - 2 + x : 3] for y in range(3) for x in range(3))
    return min(float(abs(each - theirs[1:-1:3, 1:-1:3]).mean()) for each in shifted)


class Probe:
    """A transform from a PIL image to the floats that the model takes, channels first."""

    def __init__(self, transform: Callable[[Image.Image], Any], channels: int = 3) -> None:
        self._transform, self._mode, self.channels = transform, "RGB" if channels == 3 else "L", channels
        self._black, self._white = self._flat(0), self._flat(255)
        self.bgr = channels == 3 and bool(abs(self._flat((255, 0, 0))[0] - self._black[0]) < 1e-6)

    def _picture(self, pixels: Array) -> Image.Image:
        return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8)).convert(self._mode)

    def _run(self, pixels: Array) -> Array:
        try:
            output = np.asarray(self._transform(self._picture(pixels)), np.float64)
        except Exception as error:
            raise InputError(
                f"the model's own preprocessing fails on a picture: {error}. Check its settings"
            ) from error
        if output.ndim != 3 or len(output) != self.channels:
            raise InputError(f"the model takes an array of the shape {output.shape}, not a picture. Choose another")
        return output.transpose(1, 2, 0)

    def _flat(self, colour: Any) -> Array:
        output = self._run(np.full((_SIDE, _SIDE, 3), colour))
        return output[output.shape[0] // 2, output.shape[1] // 2]

    def _levels(self, output: Array) -> Array:
        """An output as RGB from 0 to 255 again."""
        return (255 * (output - self._black) / (self._white - self._black))[..., :: -1 if self.bgr else 1]

    def _normalisation(self) -> dict[str, Any] | None:
        colour = np.array([200, 120, 40] if self.channels == 3 else [120])
        if (self._white <= self._black).any() or abs(
            self._levels(self._flat(colour)) - colour
        ).max() > _COLOUR_TOLERANCE:
            return None
        std = 1 / (self._white - self._black)
        found = {"mean": -self._black * std + 0.0, "std": std}  # to six digits, as the library worked in float32
        return {key: [float(f"{x:.6g}") for x in values[:: -1 if self.bgr else 1]] for key, values in found.items()}

    def _crop_fraction(self, rows: int, columns: int) -> float:
        """From the slope of a ramp. Each row has an offset of its own, so that rounding averages out."""
        ramp = np.arange(2 * columns) * _RAMP / (2 * columns) + np.random.default_rng(0).uniform(0, 8, (2 * rows, 1))
        seen = self._levels(self._run(ramp[..., None]))
        middle = seen[rows // 4 : -rows // 4, columns // 4 : -columns // 4].mean(axis=(0, 2))
        slope = np.polyfit(np.arange(len(middle)), middle, 1)[0]
        scaled = round(_RAMP / np.clip(slope, _RAMP / (4 * columns), _RAMP / (0.6 * columns)))  # as bundles allow
        short = (round(columns / scaled, digits) for digits in range(1, 5))
        return next((each for each in short if each and math.floor(columns / each) == scaled), columns / (scaled + 0.5))

    def _geometry(self, size: tuple[int, int]) -> dict[str, Any] | None:
        """Tries each of our ways of resizing on a wide picture and a tall one."""
        rows, columns = size
        rng = np.random.default_rng(0)
        blotches = Image.fromarray(rng.integers(32, 224, (rows // 10 + 2, columns // 10 + 2, 3), np.uint8))
        shapes = (2 * columns + 5, 3 * rows // 2), (columns + 7, 3 * rows // 2)
        pictures = [np.asarray(blotches.resize(shape, Image.Resampling.BICUBIC)) for shape in shapes]
        theirs = [self._levels(self._run(picture)) for picture in pictures]
        fraction = self._crop_fraction(rows, columns)
        fixed = all(each.shape[:2] == size for each in theirs)
        if not fixed:  # it keeps a picture's own proportions, so only the filter is left to find
            pictures = [np.asarray(blotches.resize((3 * columns // 2, 3 * rows // 2), Image.Resampling.BICUBIC))]
            theirs = [self._levels(self._run(pictures[0]))]
        fill = int(np.clip(theirs[0][0, 0].mean().round(), 0, 255))  # of use only if that corner is padding
        base = Input("image", (rows, columns, self.channels), crop_fraction=fraction, fill=fill)

        def distance(way: dict[str, Any]) -> float:
            info = ModelInfo("", "", (replace(base, **way),), {}, (), (), ())
            ours = [frames.prepare(self._picture(picture), info).batch["image"][0] for picture in pictures]
            return max(map(_distance, ours, theirs, strict=True))

        ways = itertools.product(RESIZES, ("bilinear", "bicubic"))
        best = min(({"resize": resize, "interpolation": name} for resize, name in ways), key=distance)
        if distance(best) > _PICTURE_TOLERANCE:
            return None
        if not fixed:
            return {"interpolation": best["interpolation"]}
        padded = fraction > 1 or best["resize"] == "letterbox"
        return {**best, "crop_fraction": fraction, **({"fill": fill} if padded else {})}

    def preprocessing(self, given: Collection[str]) -> dict[str, Any]:
        """Keywords of `inputs.describe`. What cannot be matched is refused, unless its options are among `given`."""
        normalisation = self._normalisation()
        if normalisation is None:
            if not {"size", "mean", "std", "resize"} <= set(given):
                raise _refuse("does more to colours than scale and shift them", "--size, --mean, --std and --resize")
            return {}
        size, other = (self._run(np.zeros((side, side, 1))).shape[:2] for side in (_SIDE, 2 * _SIDE))
        if size != other:  # it does not resize
            return normalisation
        geometry = self._geometry(size)
        if geometry is None and "resize" not in given:
            raise _refuse("fits a picture to its input in a way of its own", "--resize")
        return {"size": size, **normalisation, **(geometry or {})}


def take_rgb(module: Any, spec: Input) -> None:
    """Makes a module that was trained on BGR take RGB, at no cost, by reordering its first convolution's weights."""
    import torch

    from .outputs import tensors

    picture = torch.randn(1, 3, *spec.shape[:2], generator=torch.Generator().manual_seed(0))
    first = next((part for part in module.modules() if isinstance(part, torch.nn.Conv2d)), None)
    with torch.no_grad():
        before = tensors(module.eval()(picture.flip(1)))
        if first is not None:
            first.weight.copy_(first.weight.flip(1))
        for name, after in tensors(module(picture)).items():
            if (after - before[name]).norm() > 1e-3 * before[name].norm():
                raise InputError(
                    "the model takes BGR, and does not begin with a convolution that could take RGB instead. "
                    "Give a function that builds it with the channels swapped, as package.module:function"
                )
