"""The orders in which a dataset's items reach the camera."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

Rng = np.random.Generator

_SHOT_FRAMES = (8, 72)
_STILL_FRAMES = 300
_NARROW_CLASSES = 8
_DIRICHLET_CONCENTRATION = 0.1  # RoTTA's setting
_DIRICHLET_SLOTS = 100


class Shot(NamedTuple):
    """One item, held for some frames. `strength` is the share of the condition's severity that it is shown under."""

    item: int
    frames: int = 1
    strength: float = 1.0


def _draw(items: Array, count: int, rng: Rng) -> list[int]:
    """Every item comes once before any comes again."""
    return np.concatenate([rng.permutation(items) for _ in range(-(-count // len(items)))])[:count].tolist()


def _shuffled(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    return [Shot(item) for item in _draw(items, frames, rng)]


def _filmed(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    return [Shot(item) for item in np.resize(items, frames).tolist()]


def _held(items: Array, lengths: Array, frames: int, rng: Rng) -> list[Shot]:
    ends = np.unique(np.minimum(np.cumsum(lengths), frames))
    return list(map(Shot, _draw(items, len(ends), rng), np.diff(ends, prepend=0).tolist(), strict=True))


def _video(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    return _held(items, rng.integers(*_SHOT_FRAMES, frames, endpoint=True), frames, rng)


def _narrow(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    classes, counts = np.unique(labels, return_counts=True)
    commonest = classes[np.argsort(-counts, kind="stable")[: max(1, min(_NARROW_CLASSES, len(classes) // 4))]]
    return _video(items[np.isin(labels, commonest)], labels, frames, rng)


def _still(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    return _held(items, np.full(frames, _STILL_FRAMES), frames, rng)


def _dirichlet(items: Array, labels: Array, frames: int, rng: Rng) -> list[Shot]:
    """Each class is shared out among time slots by a Dirichlet draw, and comes in runs within a slot."""
    drawn = np.array(_draw(np.arange(len(items)), frames, rng))
    classes, class_of = np.unique(labels[drawn], return_inverse=True)
    slots, place = min(len(classes), _DIRICHLET_SLOTS), np.empty(frames)
    for index in range(len(classes)):
        members = np.flatnonzero(class_of == index)
        slot = rng.choice(slots, len(members), p=rng.dirichlet([_DIRICHLET_CONCENTRATION] * slots))
        place[members] = slot + rng.random(slots)[slot]
    return [Shot(item) for item in items[drawn[np.argsort(place, kind="stable")]].tolist()]


def faded(shots: list[Shot]) -> list[Shot]:
    """The shift comes on over the first two fifths of the shots, and clears over the last fifth."""
    strengths = np.interp((np.arange(len(shots)) + 0.5) / len(shots), (0, 0.4, 0.8, 1), (0, 1, 1, 0))
    return [shot._replace(strength=float(strength)) for shot, strength in zip(shots, strengths, strict=True)]


# Each takes the items to choose from, their labels, and the number of frames wanted.
ORDERS: dict[str, Callable[[Array, Array, int, Rng], list[Shot]]] = {
    "shuffled": _shuffled,
    "video": _video,
    "narrow": _narrow,
    "still": _still,
    "dirichlet": _dirichlet,
    "filmed": _filmed,
}
GRADUAL = "gradual"  # the dataset's usual order, `faded`
FIXED, BELT = CONTINUOUS = ("fixed", "belt")  # seen through the simulated camera, with clear spells between shifts
NAMES = (*ORDERS, GRADUAL, *CONTINUOUS)
