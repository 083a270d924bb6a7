"""Streams of labelled images that are made once and kept on disk, since shifting a frame costs as much as answering it.

A stream is named `ORDER/SHIFTS/FRAMES`, or `ORDER/SHIFTS/FRAMESxLAPS`. The orders are those of `edge-tta eval`, and:

    dogs           `video` of ImageNet's dogs
    runs           each class in turn
    line           shuffled, with 19 frames in 20 of the first class, as on a production line
    belt-shuffled  the frames of `belt`, shuffled within each spell
"""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_tta import tasks
from edge_tta.evaluation import scores
from edge_tta.evaluation.conditions import parse_conditions
from edge_tta.evaluation.datasets import Dataset, Opener
from edge_tta.evaluation.orders import CONTINUOUS
from edge_tta.evaluation.stream import ShiftedStream
from edge_tta_runtime.info import Array, ModelInfo

SHIFTS = {
    "held-out": "shot_noise:3,motion_blur:3,snow:3,low_light:4,elastic_transform:3,colour_cast:5,clean",
    "mild": "jpeg_compression:3,brightness:3,gaussian_noise:1,defocus_blur:1,clean",
}
_DOGS = range(151, 269)
_PASS_RATE = 0.95
_KEPT = 8  # frames of a shot, which are played to and fro for the rest of it
_ROW = np.dtype([("condition", "U32"), ("unit", int), ("label", int), ("scored", bool), ("shot", int), ("frame", int)])


def _arranged(data: Dataset, order: str, frames: int, seed: int) -> Dataset:
    rng, labels = np.random.default_rng(seed), np.asarray(data.labels)
    items = rng.permutation(data.size)
    if order == "runs":
        items = items[:frames][np.argsort(labels[items[:frames]], kind="stable")]
    else:
        passes, fails = (np.resize(items[(labels[items] == labels.min()) == side], frames) for side in (True, False))
        items = np.where(rng.random(frames) < _PASS_RATE, passes, fails)
    data, item = replace(data, size=len(items), labels=labels[items], geometry=None), data.item
    return replace(data, item=lambda place: item(int(items[place])))


def _stream(images: Path, info: ModelInfo, name: str, seed: int) -> ShiftedStream:
    order, shifts, length = name.split("/")
    frames, laps = map(int, f"{length}x1".split("x")[:2])
    data = Opener(scores.of(tasks.of(info)))(images)
    assert isinstance(data, Dataset)
    conditions = parse_conditions([SHIFTS.get(shifts, shifts)], None, data, order in CONTINUOUS)
    if order in ("runs", "line"):
        data, order = _arranged(data, order, frames, seed), "filmed"
    if order == "dogs":
        return ShiftedStream(data, conditions, "video", frames, laps, seed, classes=_DOGS)
    return ShiftedStream(data, conditions, order, frames, laps, seed)


class Recording:
    """`rows` says of each frame what it shows, where it is in the file, and where the first frame of its shot is."""

    def __init__(self, images: Path, info: ModelInfo, name: str, seed: int, cache: Path) -> None:
        self._spec, source = info.inputs[0], name.replace("belt-shuffled", "belt")
        described = images.resolve(), self._spec.shape, len(info.labels), source, seed
        self.path = cache / f"{hashlib.sha256(repr(described).encode()).hexdigest()[:12]}.frames"
        if not self.path.with_suffix(".npy").exists():
            self._record(_stream(images, info, source, seed))
        self.rows = np.load(self.path.with_suffix(".npy"))
        if source != name:
            spells = np.cumsum(self.rows["condition"] != np.roll(self.rows["condition"], 1))
            self.rows = self.rows[np.argsort(spells + np.random.default_rng(seed).random(len(spells)))]

    def _record(self, stream: ShiftedStream) -> None:
        rows = []
        with self.path.open("wb") as file:
            for _, shot in itertools.groupby(stream, lambda sample: (sample.condition, sample.item)):
                is_held, places = stream.order not in CONTINUOUS, []
                for index, sample in enumerate(shot):
                    if is_held and index >= _KEPT:
                        place = places[abs((index + _KEPT - 1) % (2 * _KEPT - 2) - _KEPT + 1)]
                    else:
                        places.append(place := file.tell() // self._spec.frame_bytes)
                        file.write(sample.inputs[self._spec.name].tobytes())
                    condition, label = stream.conditions[sample.condition].name, sample.data.labels[sample.item]
                    rows.append((condition, sample.unit, label, sample.scored, places[0] if is_held else place, place))
        np.save(self.path.with_suffix(".npy"), np.array(rows, _ROW))

    def frame(self, place: int) -> Array:
        size = self._spec.frame_bytes
        return np.fromfile(self.path, np.uint8, size, offset=place * size).reshape(self._spec.shape)

    def batches(self, size: int) -> Iterator[tuple[Array, Array]]:
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            yield rows, np.stack([self.frame(place) for place in rows["frame"].tolist()])
