"""What a model looks like from outside, whichever engine runs it. Shapes are per frame."""

import ctypes
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
MAX_SIDE = 4096  # of a model's input image


@dataclass(frozen=True)
class Input:
    """An `image` is uint8 (height, width, channels), normalised by the engine; a `tensor` is float32, used as it is."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["image", "tensor"] = "image"
    mean: tuple[float, ...] = ()  # of pixels scaled to [0, 1]
    std: tuple[float, ...] = ()
    resize: Literal["crop", "stretch", "letterbox"] = "crop"
    crop_fraction: float = 1.0  # share of the resized frame's side that the centre crop keeps
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: bool = True  # whether the filter widens as it shrinks, as Pillow's does and OpenCV's does not
    fill: int = 114  # the grey of a letterbox's bars
    region: tuple[int, int, int, int] | None = None  # the `crop` of a run: left, top, right, bottom in upright pixels
    value_range: tuple[float, float] | None = None  # the values shown as black and white, in data deeper than 8 bits

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * (1 if self.kind == "image" else 4)


@dataclass(frozen=True)
class Parameter:
    """A tensor that can be trained, under the name and in the shape that the source model gives it."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["scale", "shift", "weight", "bias", "token"]  # scale and shift are a norm layer's affine values
    layer: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_affine(self) -> bool:
        return self.kind in ("scale", "shift")


@dataclass(frozen=True)
class Layer:
    """A layer whose input is saved for the backward pass when it is trained."""

    name: str
    kind: Literal["batch_norm", "layer_norm", "group_norm", "conv", "linear"]
    channels: int
    input_size: int  # elements per frame
    has_statistics: bool = True  # false where a folded norm was put back as the identity, with nothing measured
    epsilon: float = 1e-5  # what a norm adds to the variance

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", ctypes.c_float(self.epsilon).value)  # as ONNX holds it, for either engine


@dataclass(frozen=True)
class ModelInfo:
    """Parameters and layers are listed in the order in which they run.

    `outputs` always has `logits`, the raw output whose meaning `task` names. A model that ends in a linear layer also
    has `features`, that layer's input. Other outputs keep the names that the model gives them.
    """

    name: str
    fingerprint: str  # ties a state file to its model
    inputs: tuple[Input, ...]
    outputs: Mapping[str, tuple[int, ...]]
    parameters: tuple[Parameter, ...]
    layers: tuple[Layer, ...]
    labels: tuple[str, ...]
    precision: Literal["fp32", "int8"] = "fp32"
    prepared: Mapping[str, Array] = field(default_factory=dict)  # made from calibration data; keys are "method/name"
    task: str = "classify"
    task_options: Mapping[str, Any] = field(default_factory=dict)  # JSON for the task, such as a detector's anchors

    @property
    def classes(self) -> int:
        return len(self.labels)

    @property
    def batch_norms(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.kind == "batch_norm")

    @property
    def statistics_spans(self) -> dict[str, slice]:
        """Where each batch norm's channels lie in the flat vectors of means and variances."""
        ends = itertools.accumulate(layer.channels for layer in self.batch_norms)
        return {each.name: slice(end - each.channels, end) for each, end in zip(self.batch_norms, ends, strict=True)}

    @property
    def affine(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.is_affine)

    @property
    def frame_bytes(self) -> int:
        return sum(spec.frame_bytes for spec in self.inputs)


def spans(parameters: tuple[Parameter, ...]) -> dict[str, slice]:
    """Where each parameter lies in the flat vector that holds them all, end to end."""
    found, start = {}, 0
    for parameter in parameters:
        found[parameter.name] = slice(start, start + parameter.size)
        start += parameter.size
    return found
