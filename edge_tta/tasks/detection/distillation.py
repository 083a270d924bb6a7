"""A detector's answer as a teacher: kept in a few kilobytes, with a loss and a score against it.

A target lists the teacher's surest rows, each with its box and its likeliest classes. Of everything else it keeps only
a bound, and the student is corrected only where it goes over that. So the loss is zero for the teacher's own output.
"""

import numpy as np

from edge_tta_runtime.info import Array

from . import boxes
from .heads import Head
from .scoring import SCORINGS, Objectness, inside

_ROWS = 512
_CLASSES = 2
_FAINTEST = 0.01  # a row that is less sure of an object is background
_SCORED = 0.1  # the score from which a box counts towards `agreement`
_CLASS_WEIGHT = 0.5  # beside objectness

# A target's columns. An unused line has the row -1. The last line has, as its presence, the bound for all other rows.
_ROW, _PRESENCE, _BOUND = 0, 1, 2
_CODE, _IDS, _SHARES = slice(3, 7), slice(7, 7 + _CLASSES), slice(7 + _CLASSES, 7 + 2 * _CLASSES)
SHAPE = (_ROWS + 1, _SHARES.stop)


def target(head: Head, logits: Array) -> Array:
    scoring, values = SCORINGS[head.scoring], logits[:, head.box_values :]
    rows, presence = scoring.presence(values, _FAINTEST)
    order = boxes.best(presence, _ROWS + 1)
    table = np.zeros(SHAPE, np.float32)
    table[:, _ROW], table[-1, _PRESENCE] = -1, presence[order[-1]] if len(order) > _ROWS else _FAINTEST
    rows, presence = rows[order[:_ROWS]], presence[order[:_ROWS]]
    shares = scoring.probabilities(values[rows])[:, scoring.classes]
    ranked = np.argsort(-shares, axis=1)[:, np.minimum(np.arange(_CLASSES + 1), shares.shape[1] - 1)]
    shares, lines = np.take_along_axis(shares, ranked, axis=1), table[: len(rows)]
    lines[:, _ROW], lines[:, _PRESENCE], lines[:, _CODE] = rows, presence, head.code(logits[rows, : head.box_values])
    lines[:, _IDS], lines[:, _SHARES], lines[:, _BOUND] = ranked[:, :-1], shares[:, :-1], shares[:, -1]
    return table


def _lines(table: Array) -> tuple[Array, Array]:
    lines = table[table[:, _ROW] >= 0]
    return lines, lines[:, _ROW].astype(np.intp)


def _divergence(wanted: Array, p: Array) -> Array:
    """Between two coins, for each entry."""
    wanted = inside(wanted)
    return wanted * np.log(wanted / p) + (1 - wanted) * np.log((1 - wanted) / (1 - p))


def loss(head: Head, logits: Array, table: Array) -> tuple[float, Array]:
    """Scores are pulled to the teacher's everywhere, and boxes as far as the teacher sees an object in them."""
    scoring, first, (lines, rows) = SCORINGS[head.scoring], head.box_values, _lines(table)
    gated, presence, bound = isinstance(scoring, Objectness), lines[:, _PRESENCE], float(table[-1, _PRESENCE])
    scale, gradient = 1 / max(float(presence.sum()), 1), np.zeros(logits.shape, np.float32)

    def pull(rows: Array, p: Array, wanted: Array, weights: Array | float = 1) -> float:
        gradient[rows, first : first + p.shape[1]] = scale * scoring.to_logits(p, weights * (p - wanted))
        return float((weights * _divergence(wanted, p)).sum())

    box_losses, slopes = head.box_loss(logits[rows, :first], lines[:, _CODE])
    gradient[rows, :first] = scale * presence[:, None] * slopes
    total = float((presence * box_losses).sum())

    p = scoring.probabilities(logits[rows, first:])
    wanted, weights = p.copy(), np.ones_like(p)
    classes = wanted[:, scoring.classes]
    np.minimum(classes, lines[:, _BOUND, None], out=classes)
    np.put_along_axis(classes, lines[:, _IDS].astype(np.intp), lines[:, _SHARES], axis=1)
    if gated:  # classes mean nothing where there is no object
        wanted[:, 0], weights[:, 1:] = presence, _CLASS_WEIGHT * presence[:, None]
    total += pull(rows, p, wanted, weights)

    strays = np.setdiff1d(scoring.presence(logits[:, first:], bound)[0], rows, assume_unique=True)
    for start in range(0, len(strays), _ROWS):
        some = strays[start : start + _ROWS]
        p = scoring.probabilities(logits[some, first : first + 1 if gated else None])
        wanted, bounded = p.copy(), slice(None) if gated else scoring.classes
        wanted[:, bounded] = np.minimum(p[:, bounded], bound)
        total += pull(some, p, wanted)
    return scale * total, gradient


def _objects(head: Head, table: Array) -> boxes.Boxes:
    lines, rows = _lines(table)
    scores = lines[:, _SHARES][:, 0] * (lines[:, _PRESENCE] if head.scoring == "objectness" else 1)
    corners = head.boxes(lines[:, _CODE], rows).astype(np.float32)
    candidates = boxes.Boxes(corners, scores, lines[:, _IDS][:, 0].astype(np.intp), rows)
    return boxes.select(head, candidates.take(boxes.best(scores, int((scores > _SCORED).sum()))))


def agreement(head: Head, logits: Array, table: Array) -> float:
    """The Dice coefficient of the two sets of objects, each of which weighs as much as its score."""
    ours, theirs = _objects(head, target(head, logits)), _objects(head, table)
    paired = boxes.pairs(theirs.corners, theirs.class_ids, ours.corners, ours.class_ids)
    total = float(ours.scores.sum() + theirs.scores.sum())
    return (
        2 * float(sum(min(theirs.scores[one], ours.scores[other]) for one, other in paired)) / total if total else 1.0
    )
