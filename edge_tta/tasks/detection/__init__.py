"""Boxes round the objects in a frame."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.screened import Screen, Screened

from ...preprocess.geometry import Geometry
from ..base import Overlay, Settings, Task, rounded
from ..prediction import Prediction
from ..result import Result
from . import boxes, distillation
from .entropy import BoxPrediction
from .heads import HEADS, Head
from .scoring import SCORINGS

__all__ = ["Detection", "Head"]


class Detection(Task):
    """`confidence` is the best box's score, or 0 where there is none. A subclass names a `head_class` of its own."""

    name = "detect"
    resize = "letterbox"
    takes = ("threshold", "iou", "classes", "top_k")
    metric = "map"
    has_entropy = spatial = True
    head_class: ClassVar[type[Head] | None] = None  # None leaves it to `task_options`

    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        super().__init__(info, settings)
        self.head = self._read_head(info)
        self._threshold = boxes.THRESHOLD if settings.threshold is None else settings.threshold
        self._most = min(settings.top_k or boxes.MAX_BOXES, boxes.MAX_CANDIDATES)

    @classmethod
    def _read_head(cls, info: ModelInfo) -> Head:
        shape, image = info.outputs["logits"], info.inputs[0]
        kind = cls.head_class or HEADS.get(str(info.task_options.get("head")))
        if kind is None:
            raise InputError(
                f"{info.name} does not end in a YOLO, SSD or DETR head that edge-tta knows. Give a decoder of your own "
                "with --task package.module:Class"
            )
        try:
            if len(shape) != 2 or image.kind != "image":
                raise ValueError("it must take an image, and give a row for each candidate")
            head = kind((image.shape[0], image.shape[1]), shape[0], info.task_options)
            if head.scoring not in SCORINGS:
                raise ValueError(f"its scoring must be one of {', '.join(map(repr, SCORINGS))}")
            if head.box_values < 1 or not range(head.box_values, shape[1])[SCORINGS[head.scoring].classes]:
                raise ValueError(f"{head.box_values} numbers for a box leave none for the classes")
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"the head {kind.__name__} cannot read {info.name}, whose output has the shape {shape}: {error}. "
                "Export it again, with the task that suits it"
            ) from error
        return head

    @classmethod
    def count_classes(cls, info: ModelInfo) -> int:
        head = cls._read_head(info)
        return len(range(head.box_values, info.outputs["logits"][1])[SCORINGS[head.scoring].named])

    @property
    def screen(self) -> Screen | None:
        if type(self).result is not Detection.result:
            return None
        # Methods decode at the default threshold, whatever the user's is.
        least = min(self._threshold, boxes.THRESHOLD)
        return SCORINGS[self.head.scoring].screen(self.head.box_values, self.shape[1], least)

    @property
    def result_bytes(self) -> int:
        softmax_bytes = 4 * math.prod(self.shape) * self.head.scoring.startswith("background")
        box_bytes = 1024 * self._most  # as arrays, as a record and as its text
        # Until its logits are read, a screened result holds the frame in their place.
        frame_bytes = 2 * max(self.info.frame_bytes - 4 * math.prod(self.shape), 0)
        return super().result_bytes + boxes.working_bytes(*self.shape) + softmax_bytes + box_bytes + frame_bytes

    def result(self, logits: Array | Screened, geometry: Geometry) -> Result:
        found = boxes.decode(self.head, logits, self._threshold, self.settings.iou, self._most, self.wanted)
        found = found._replace(corners=geometry.to_frame(found.corners, self.head.size)).with_area()
        return Result(
            confidence=float(found.scores.max(initial=0)),
            boxes=found.corners,
            scores=found.scores,
            class_ids=found.class_ids,
            labels=[self.info.labels[index] for index in found.class_ids],
        )

    def record(self, result: Result) -> dict[str, Any]:
        corners = result.boxes.astype(np.float64).round(2).tolist()
        return {
            "detections": [
                {"box": box, "class_id": int(index), "label": label, "confidence": rounded(score)}
                for box, index, label, score in zip(
                    corners, result.class_ids, result.labels, result.scores, strict=True
                )
            ]
        }

    def found(self, result: Result) -> Sequence[str]:
        return result.labels

    def differ(self, first: Result, second: Result) -> bool:
        """Whether either has an object that the other lacks."""
        paired = boxes.pairs(first.boxes, first.class_ids, second.boxes, second.class_ids)
        return not len(first.boxes) == len(second.boxes) == len(paired)

    def overlay(self, result: Result) -> Overlay:
        caption = ", ".join(f"{count} {label}" for label, count in Counter(result.labels).most_common())
        drawn = zip(result.boxes.tolist(), result.class_ids.tolist(), result.labels, result.scores, strict=True)
        texts = [(tuple(box), index, f"{label} {score:.0%}") for box, index, label, score in drawn]
        return Overlay(caption or "none", boxes=texts)

    def prediction(self, logits: Array) -> Prediction:
        return BoxPrediction(self.head, logits)

    def target(self, logits: Array) -> Array:
        return distillation.target(self.head, logits)

    @property
    def target_bytes(self) -> int:
        return 4 * math.prod(distillation.SHAPE)

    def distillation(self, logits: Array, target: Array) -> tuple[float, Array]:
        return distillation.loss(self.head, logits, target)

    def agreement(self, logits: Array, target: Array) -> float:
        return distillation.agreement(self.head, logits, target)
