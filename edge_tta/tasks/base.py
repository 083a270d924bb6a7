"""What every task has in common."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.screened import Screen

from ..preprocess.geometry import Box, Geometry
from .prediction import Prediction
from .result import Result

_SAME = 0.9  # an agreement from which two answers count as one
KNOWN: dict[str, type[Task]] = {}  # every task that has been imported, by name


@dataclass(frozen=True)
class Settings:
    """How outputs become results. They never change what is learnt. None means the task's default."""

    threshold: float | None = None
    iou: float | None = None
    classes: Sequence[int | str] | str | int | None = None  # by number or by name
    top_k: int | None = None

    def __post_init__(self) -> None:
        for name in ("threshold", "iou"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise InputError(f"{name} must be a number from 0 to 1, not {value!r}")
        if self.top_k is not None and not (isinstance(self.top_k, int | np.integer) and self.top_k > 0):
            raise InputError(f"top_k must be a whole number of 1 or more, not {self.top_k!r}")


class Overlay(NamedTuple):
    """What to draw over a frame."""

    caption: str
    mask: Array | None = None  # class numbers, or floats to be shown as a heat map; it covers `geometry.window`
    boxes: Sequence[tuple[Box, int, str]] = ()  # in the frame's pixels, each with its class number and its text


def rounded(value: Any, digits: int = 6) -> float | None:
    """A number for a record. JSON has no NaN."""
    return round(float(value), digits) if math.isfinite(value) else None


class Task(ABC):
    """The meaning of a model's raw output, `logits`. A subclass needs only `result`; the rest suits any output.

    A model with several heads has them joined into that one array on export, so that methods need not know of them.
    Here `logits` is one frame's, except in `prediction`.
    """

    name: ClassVar[str]
    resize = "crop"  # for a model whose library does not say
    takes: ClassVar[tuple[str, ...]] = ()  # the fields of `Settings` that mean something
    drops: ClassVar[tuple[str, ...]] = ()  # final activations that export takes off, since the task applies its own
    metric: Any = "agreement"  # how `eval` scores it: a score's name, or its class
    softmax = False  # `logits` are scores of classes that exclude each other, on the first axis
    has_entropy = False  # `prediction` is defined
    self_taught = False  # a rise in `confidence` is evidence of better answers, so `auto` may learn without a teacher
    spatial = False  # answers belong to places in the frame, so an augmentation must not move pixels
    dense = False  # the answer is a picture, which `--masks` saves

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        KNOWN[cls.name] = cls

    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        self.info, self.settings, self.shape = info, settings, info.outputs["logits"]
        if self.count_classes(info) != len(info.labels):
            raise InputError(f"the class names of {info.name} do not match its output. Export it again")
        for field in fields(settings):
            if getattr(settings, field.name) is not None and field.name not in self.takes:
                raise InputError(f"{field.name} means nothing for {info.name}, whose task is {self.name}. Leave it out")
        self.wanted = None if settings.classes is None else self._class_ids(settings.classes)

    def _class_ids(self, classes: Sequence[int | str] | str | int) -> Array:
        labels, found = self.info.labels, set()
        for given in [classes] if isinstance(classes, str | numbers.Integral) else classes:  # type: ignore[union-attr]
            for name in map(str.strip, [str(given)] if given in labels else str(given).split(",")):
                named = {index for index, label in enumerate(labels) if label == name}
                if not named and not (name.isdecimal() and int(name) < len(labels)):
                    shown = ", ".join(labels[:8]) + ", ..." * (len(labels) > 8)
                    raise InputError(f"{self.info.name} has no class {name!r}. Give a number, or one of {shown}")
                found |= named or {int(name)}
        if not found:
            raise InputError("classes is empty. Name at least one, or leave it out")
        return np.array(sorted(found))

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        """How many class names the model needs. Raises `InputError` if its output does not suit this task."""
        return 0

    @property
    def screen(self) -> Screen | None:
        """The only rows of `logits` that `result` reads. With one, `result` must take `Screened` logits too."""
        return None

    @property
    def result_bytes(self) -> int:
        """The most that one frame's result takes: the caller's last is still alive while the next is made."""
        return 8 * math.prod(self.shape)

    @property
    def lone_result_bytes(self) -> int:
        """The same, for a caller that has dropped its last."""
        return max(self.result_bytes - 4 * math.prod(self.shape), 4 * math.prod(self.shape))

    @abstractmethod
    def result(self, logits: Array, geometry: Geometry) -> Result:
        """Decode one frame's answer. The adapter fills in `logits`, `adapted` and `geometry`."""

    def record(self, result: Result) -> dict[str, Any]:
        """The task's keys in a line of `edge-tta run`."""
        return {"output": np.asarray(result.output).tolist()}

    def found(self, result: Result) -> Sequence[str]:
        """The label of each thing that was found: what metrics count, and what MQTT reports a change of."""
        return [] if result.label is None else [result.label]

    def differ(self, first: Result, second: Result) -> bool:
        """Whether a user would call these two answers different."""
        return self.agreement(first.logits, self.target(second.logits)) < _SAME

    def overlay(self, result: Result) -> Overlay:
        return Overlay(", ".join(self.found(result)))

    def confidence(self, logits: Array) -> float:
        """How sure the answer is, from 0 to 1. It is 1 where answers do not say."""
        confidence = self.result(logits, Geometry.whole(1, 1)).confidence
        return 1.0 if confidence is None else float(confidence)

    def prediction(self, logits: Array) -> Prediction:
        """The entropy of a batch's answers and its gradient, for tasks that set `has_entropy`."""
        raise NotImplementedError

    def target(self, logits: Array) -> Array:
        """A teacher's answer, in as few bytes as `distillation` and `agreement` need."""
        return logits.copy()

    @property
    def target_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def distillation(self, logits: Array, target: Array) -> tuple[float, Array]:
        """A loss that is least where `logits` give the teacher's answer, and its gradient."""
        gap = logits - target
        return float(np.square(gap).mean()) / 2, gap / gap.size

    def agreement(self, logits: Array, target: Array) -> float:
        """How nearly `logits` give the teacher's answer: 1 for the same answer, 0 for an unrelated one."""
        size = float(np.linalg.norm(target.astype(np.float32)))
        return max(0.0, 1 - float(np.linalg.norm(logits - target)) / max(size, 1e-12))
