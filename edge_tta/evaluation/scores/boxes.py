"""Average precision as COCO defines it: ten thresholds of IoU, 101 of recall, and 100 boxes of a class in a frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ...preprocess.geometry import Geometry
from ...tasks import Result, Task
from .. import box_labels
from ..box_labels.boxes import COUNTED, CROWD, IGNORED, Annotation, Truth
from .base import Labelled, Pooled, Score, ratio

_IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_BOXES = 100
_FALSE, _TRUE, _EXCUSED = range(3)


class Matches(NamedTuple):
    class_ids: Array
    scores: Array
    outcomes: Array  # of each detection, at each threshold of IoU
    wanted: Array  # the class of each box that was to be found


def _overlaps(boxes: Array, truth: Array, crowd: Array) -> Array:
    """Intersection over union, or for a crowd over the detection's own area."""
    sides = np.minimum(boxes[:, None, 2:], truth[:, 2:]) - np.maximum(boxes[:, None, :2], truth[:, :2])
    common = sides.clip(0).prod(axis=2)
    own, theirs = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (boxes, truth))
    return ratio(common, own[:, None] + np.where(crowd, 0, theirs - common))


def _outcomes(boxes: Array, truth: Array, kinds: Array) -> Array:
    """One class's detections, best first, each take the free box that they overlap most."""
    overlaps, counted = _overlaps(boxes, truth, kinds == CROWD), kinds == COUNTED
    outcomes = np.where(overlaps[:, ~counted].max(axis=1, initial=0)[:, None] >= _IOUS, _EXCUSED, _FALSE)
    overlaps = overlaps[:, counted][:, ::-1]  # of equals, COCO takes the last
    free = np.ones((len(_IOUS), overlaps.shape[1]), bool)
    for index in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _IOUS[0]):
        offered = overlaps[index] * free
        found = np.flatnonzero(offered.max(axis=1) >= _IOUS)
        outcomes[index, found] = _TRUE
        free[found, offered[found].argmax(axis=1)] = False
    return outcomes


def _average_precision(weights: Array, outcomes: Array, wanted: Array) -> Array:
    """Of ranked detections with these weights, (resamples, detections): (resamples, thresholds of IoU)."""
    seen, found = weights.cumsum(axis=1), np.zeros((len(weights), len(_IOUS)))
    for level, column in enumerate(outcomes.T):
        true, excused = np.flatnonzero(column == _TRUE), np.flatnonzero(column == _EXCUSED)
        hits = weights[:, true].cumsum(axis=1)
        spared = np.pad(weights[:, excused].cumsum(axis=1), [(0, 0), (1, 0)])[:, np.searchsorted(excused, true)]
        precision = np.maximum.accumulate(ratio(hits, seen[:, true] - spared)[:, ::-1], axis=1)[:, ::-1]
        recall = np.where(np.isclose(hits, wanted[:, None], 1e-9), 1, ratio(hits, wanted[:, None]))
        reached = np.searchsorted(_RECALLS, recall, "right") * (hits > 0)
        found[:, level] = (precision * np.diff(reached, prepend=0)).sum(axis=1) / len(_RECALLS)
    return 100 * found


class MeanAveragePrecision(Score):
    """The mean over the classes that have a labelled box. Detections of other classes count for nothing."""

    name = "map"
    measures: ClassVar = {"map": "mAP", "ap50": "AP50"}

    def __init__(self, task: Task, classes: Sequence[int] = ()) -> None:
        super().__init__(task, classes)
        # Precision is wanted at every recall, so outputs are decoded again with next to no threshold.
        threshold = 0.001 if "threshold" in task.takes else None
        self._decoder = type(task)(task.info, replace(task.settings, threshold=threshold))

    def read(self, data: Path, annotations: Path | None) -> Labelled | None:
        found = box_labels.read(data, annotations)
        if found is None:
            return super().read(data, None)
        labels = box_labels.numbered(found.labels, self.names, self.classes, annotations or data)
        return Labelled(found.frames, labels, found.continuous)

    def checked(self, labels: Any) -> list[Truth]:
        """Each frame's is an array with a row of left, top, right, bottom and class number for each box."""
        try:
            arrays = [np.array(rows, float).reshape(len(rows), 5) for rows in labels]
        except (TypeError, ValueError) as error:
            raise InputError("give each frame's boxes as rows of left, top, right, bottom and class") from error
        frames = [
            Annotation(None, [(row[4], row[:4], COUNTED, f"frame {index}") for row in rows.tolist()])
            for index, rows in enumerate(arrays)
        ]
        return box_labels.numbered(frames, self.names, self.classes, "the data")

    def truth(self, label: Truth, geometry: Geometry) -> Truth:
        """A box that lies mostly outside what the model is shown cannot be asked of it."""
        label = label.in_frame(geometry.width, geometry.height)
        frame = np.array([geometry.width, geometry.height] * 2)
        shown = _overlaps(label.boxes.clip(0, frame), np.array([geometry.visible]), np.array([True]))[:, 0] >= 0.5
        return label._replace(kinds=np.where(shown | (label.kinds != COUNTED), label.kinds, IGNORED))

    def stand_in(self, result: Result) -> Truth:
        kept = np.isin(result.class_ids, self.classes, invert=not self.classes)
        return Truth(result.boxes[kept].astype(float), result.class_ids[kept], np.full(kept.sum(), COUNTED))

    def tally(self, result: Result, truth: Truth) -> Matches:
        found = self._decoder.result(result.logits, result.geometry)
        return match(found.boxes, found.scores, found.class_ids, truth)

    def _by_class(self, tallies: Sequence[Matches]) -> Mapping[int, Callable[[Array], tuple[Array, Array]]]:
        """For each class, from weights of frames to its weight of labelled boxes and its AP at each threshold."""
        ids, scores, outcomes, wanted = (np.concatenate(parts) for parts in zip(*tallies, strict=True))
        frames = np.repeat(np.arange(len(tallies)), [len(each.scores) for each in tallies])
        wanted_frames = np.repeat(np.arange(len(tallies)), [len(each.wanted) for each in tallies])
        ranked = np.argsort(-scores, kind="stable")

        def of(number: int) -> Callable[[Array], tuple[Array, Array]]:
            own, holders = ranked[ids[ranked] == number], wanted_frames[wanted == number]

            def measure(weights: Array) -> tuple[Array, Array]:
                total = weights[:, holders].sum(axis=1)
                return total, _average_precision(weights[:, frames[own]], outcomes[own], total)

            return measure

        return {number: of(number) for number in np.unique(wanted).tolist()}

    def pooled(self, tallies: Sequence[Matches]) -> Pooled:
        classes = self._by_class(tallies).values()

        def mean(weights: Array) -> Array:
            sums, shares = np.zeros((len(weights), len(_IOUS))), np.zeros((len(weights), 1))
            for measure in classes:
                total, precision = measure(weights)
                # The rare classes in a model's own answers are mostly its mistakes, so there each box counts alike.
                share = (total > 0 if self.labelled else total)[:, None]
                sums, shares = sums + share * precision, shares + share
            return np.stack([sums.mean(axis=1), sums[:, 0]], axis=1) / np.where(shares > 0, shares, np.nan)

        return mean

    def details(self, tallies: Sequence[Matches]) -> dict[str, Any]:
        found = {number: measure(np.ones((1, len(tallies)))) for number, measure in self._by_class(tallies).items()}
        rows = [
            {"name": self.names[number], "count": int(total[0]), "map": float(ap.mean()), "ap50": float(ap[0, 0])}
            for number, (total, ap) in found.items()
        ]
        return {"classes": rows}


def match(boxes: Array, scores: Array, class_ids: Array, truth: Truth) -> Matches:
    """One frame's detections against its labels."""
    ranked, kept = np.argsort(-scores, kind="stable"), np.zeros(len(scores), bool)
    outcomes = np.zeros((len(scores), len(_IOUS)), np.int8)
    for number in np.unique(class_ids):
        own, theirs = ranked[class_ids[ranked] == number][:_MOST_BOXES], truth.class_ids == number
        kept[own] = True
        if theirs.any():
            outcomes[own] = _outcomes(boxes[own].astype(float), truth.boxes[theirs], truth.kinds[theirs])
    return Matches(class_ids[kept], scores[kept], outcomes[kept], truth.class_ids[truth.kinds == COUNTED])
