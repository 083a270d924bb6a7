"""Sets of scored boxes, and how they are decoded and compared."""

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array
from edge_tta_runtime.native import kernels
from edge_tta_runtime.screened import Screened

from .heads import Head
from .scoring import SCORINGS

THRESHOLD, IOU = 0.25, 0.45
MAX_BOXES = 300  # in a result, unless `top_k` says otherwise
MAX_CANDIDATES = 8192  # the best of those over the threshold, which go on to suppression
SAME_OBJECT = 0.5  # the intersection over union from which two boxes of a class count as one object
_CHUNK = 256  # rows that are read whole at a time, so that a threshold of zero needs little more memory than any other


class Boxes(NamedTuple):
    """Best first."""

    corners: Array
    scores: Array
    class_ids: Array
    rows: Array  # of the raw output

    def take(self, which: Array | np.bool_ | slice) -> Boxes:
        return Boxes(*(field[which] for field in self))

    def with_area(self) -> Boxes:
        return self.take((self.corners[:, 2:] > self.corners[:, :2]).all(axis=1))

    def suppressed(self, iou: float, most: int) -> Boxes:
        if not len(self.rows):
            return self
        kept = kernels.nms(np.ascontiguousarray(self.corners), self.class_ids.astype(np.float32), iou, most)
        return self.take(np.array(kept, np.intp))


def best(scores: Array, most: int) -> Array:
    """The places of the highest scores, best first, and in their own order where they are equal."""
    return np.argsort(-scores, kind="stable")[:most]


def working_bytes(rows: int, width: int) -> int:
    """The most that `decode` holds besides its input."""
    return 40 * rows + 256 * MAX_CANDIDATES + 48 * min(rows, _CHUNK) * width


def decode(
    head: Head,
    logits: Array | Screened,
    threshold: float = THRESHOLD,
    iou: float | None = None,
    most: int = MAX_BOXES,
    wanted: Array | None = None,
) -> Boxes:
    """One frame's boxes, in the input's pixels. `iou` of None is the head's own way; `wanted` lists classes."""
    numbers, logits = (logits.rows, logits.values) if isinstance(logits, Screened) else (np.arange(len(logits)), logits)
    scoring, values = SCORINGS[head.scoring], logits[:, head.box_values :]
    passed, tops = scoring.over(values, threshold)
    passed = passed[best(tops, len(tops))]
    rows, ids, scores = np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0, np.float32)
    for start in range(0, len(passed), _CHUNK):
        some = passed[start : start + _CHUNK]
        table = scoring.scores(values[some])
        if len(scores) == MAX_CANDIDATES and table.max() <= scores[-1]:
            break
        at, classes = np.nonzero(table > threshold) if head.every_class else (np.arange(len(some)), table.argmax(1))
        if wanted is not None:
            at, classes = (each[np.isin(classes, wanted)] for each in (at, classes))
        scores = np.concatenate([scores, table[at, classes]])
        order = best(scores, MAX_CANDIDATES)
        rows, ids, scores = np.append(rows, some[at])[order], np.append(ids, classes)[order], scores[order]
    corners = np.empty((len(rows), 4), np.float32)
    for start in range(0, len(rows), _CHUNK):
        some = rows[start : start + _CHUNK]
        corners[start : start + _CHUNK] = head.boxes(head.code(logits[some, : head.box_values]), numbers[some])
    return select(head, Boxes(corners, scores, ids, numbers[rows]), iou, most)


def select(head: Head, candidates: Boxes, iou: float | None = None, most: int = MAX_BOXES) -> Boxes:
    """The candidates that stand for an object each."""
    candidates = candidates.take(np.isfinite(candidates.corners).all(axis=1)).with_area()
    if iou is None and not head.nms:
        return candidates.take(slice(most))
    return candidates.suppressed(IOU if iou is None else iou, most)


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of every pair of boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = np.maximum(sides, 0).prod(axis=2)
    one, other = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (first, second))
    return shared / np.maximum(one[:, None] + other - shared, 1e-9)


def pairs(first: Array, first_ids: Array, second: Array, second_ids: Array) -> list[tuple[int, int]]:
    """Boxes of two sets that show the same object. Each of the first, in turn, takes the nearest that is still free."""
    overlap, found = overlaps(first, second) * (first_ids[:, None] == second_ids), []
    for index, line in enumerate(overlap if len(second) else ()):
        nearest = int(line.argmax())
        if line[nearest] >= SAME_OBJECT:
            found.append((index, nearest))
            overlap[:, nearest] = 0
    return found
