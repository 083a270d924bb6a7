"""The protocols that `auto` is tuned and accepted by: every stream order, in minutes on one core.

    python -m benchmarks.accuracy.adaptation LABELS.csv CACHE MODEL.etta... [--protocol tuning] [--streams video,still]

The streams are those of `edge-tta eval`, fed one frame at a time, with two savings. Shifted images and the frozen
model's logits are kept in CACHE. And all frames of a shot are answered from the shot's image, once for each set of
weights that is asked for, where `eval` would run every frame. The method still sees, and learns from, every frame,
with new noise in each. Of the frames that it restores, one in eight is run, and stands for the next seven.
"""

import argparse
import functools
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_tta.evaluation import scores, shifts
from edge_tta.evaluation.datasets import Dataset, Published
from edge_tta.evaluation.stream import CLEAN, USUAL, Stream, parse_conditions
from edge_tta.io import sources, tables
from edge_tta.session.adapter import Adapter
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Input

HELD_OUT = ("shot_noise:3", "motion_blur:3", "snow:3", "low_light:4", "elastic_transform:3", "colour_cast:5", CLEAN)
MILD = ("jpeg_compression:3", "brightness:3", "gaussian_noise:1", "defocus_blur:1", CLEAN)
SHIFTS = {"usual": USUAL, "held-out": HELD_OUT, "mild": MILD}
DOGS = range(151, 269)
# By stream: its order and classes, then (frames in a condition, laps) for tuning and for acceptance.
STREAMS = {
    "shuffled": ("shuffled", (), (640, 1), (3200, 1)),
    "video": ("video", (), (2560, 1), (2560, 3)),
    "dogs": ("video", DOGS, (2560, 1), (2560, 1)),
    "narrow": ("narrow", (), (2560, 1), (2560, 1)),
    "still": ("still", (), (600, 8), (600, 16)),
    "dirichlet": ("dirichlet", (), (640, 1), (1280, 1)),
    "gradual": ("gradual", (), (640, 1), (1280, 1)),
}


def shifted_sets(table, cache, info):
    spec = info.inputs[0]
    files, labels, _ = tables.read_dataset(table, info.labels)

    @functools.cache
    def pixels(name, severity):
        path = cache / f"{spec.shape[0]}-{name}-{severity:g}.npy"
        if not path.exists():
            if name == CLEAN:
                images = [sources.read_image(file, Input("", spec.shape, resize="stretch")) for file in files]
            else:
                images = [shifts.apply(name, image, severity, seed) for seed, image in enumerate(pixels(CLEAN, 0))]
            np.save(path, images)
        return np.asarray(np.load(path, mmap_mode="r"))

    def shifted(name, severity):
        severity = 0 if name == CLEAN else severity
        images = pixels(name, severity)
        return Dataset(f"{name}-{severity:g}", len(files), lambda item: {spec.name: images[item]}, np.array(labels))

    return Published(str(table), tuple(shifts.SHIFTS), functools.cache(shifted))


class Flickering(Stream):
    """Cached images, but for the shifts that are new in every frame of a shot."""

    def _frames(self, data, condition, shot, seed, first):
        if shot.frames == 1 or condition.shift == CLEAN or not shifts.SHIFTS[condition.shift].flickers:
            return super()._frames(data, condition, shot, seed, first)
        clean = self.data.shifted(CLEAN, 0)
        return Stream._frames(replace(self, data=clean, conditions=()), clean, condition, shot, seed, first)


class Thrifty:
    """A model, and then its engine, that answers a shot once and counts the passes that a real run would make."""

    def __init__(self, path, cache):
        self._inner, self._cache, self._name = Bundle(path), cache, path.stem
        self.cost, self.capabilities = self._inner.cost, self._inner.capabilities
        self._frozen, self._memo = {}, (None, None, None, None)
        self.frame, self.frames, self.passes = None, 0, 0.0

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def open(self, plan, threads):
        self._inner = self._inner.open(plan, threads)
        return self

    def _run(self, frame, values, statistics):
        inputs = {name: image[None] for name, image in frame.data.item(frame.item).items()}
        return self._inner.predict(inputs, values, statistics)["logits"]

    def frozen(self, frame):
        if frame.data.name not in self._frozen:
            path = self._cache / f"{self._name}-{frame.data.name}.npy"
            shape = (frame.data.size, self.info.classes)
            self._frozen[frame.data.name] = np.lib.format.open_memmap(
                path, "r+" if path.exists() else "w+", "f4", shape
            )
        row = np.asarray(self._frozen[frame.data.name][frame.item : frame.item + 1])
        if not row.any():
            row[:] = self._run(frame, self.source_values, self.source_statistics)
        return row.copy()

    def predict(self, inputs, values, statistics):
        self.passes += 1
        restored = not all(
            np.array_equal(inputs[name][0, ::16], seen[::16]) for name, seen in self.frame.inputs.items()
        )
        if not restored and values is self.source_values and statistics is self.source_statistics:
            return {"logits": self.frozen(self.frame)}
        shot = self.frame.data.name, self.frame.item, restored and 1 + self.frames // 8
        if shot != self._memo[0] or values is not self._memo[1] or statistics is not self._memo[2]:
            logits = (
                self._inner.predict(inputs, values, statistics)["logits"]
                if restored
                else self._run(self.frame, values, statistics)
            )
            self._memo = shot, values, statistics, logits
        return {"logits": self._memo[3]}

    def forward(self, inputs, *arguments, record=True, **keywords):
        self.passes += len(next(iter(inputs.values()))) * (3 if record else 1)
        return self._inner.forward(inputs, *arguments, record=record, **keywords)


def run(path, cache, stream, method, options):
    """`eata` is given whole batches of 64, as in its paper."""
    model, batch = Thrifty(path, cache), 64 if method == "eata" else 1
    tallies = [[{} for _ in stream.conditions] for _ in range(2)]
    with Adapter(model, method, threads=1, **options) as adapter:
        for frames in zip(*[iter(stream)] * batch, strict=False):
            model.frame, model.frames = frames[0], model.frames + 1
            inputs = {name: np.stack([frame.inputs[name] for frame in frames]) for name in frames[0].inputs}
            for frame, answer in zip(frames, adapter(inputs).class_id, strict=True):
                for side, given in zip(tallies, (answer, model.frozen(frame).argmax()), strict=True):
                    units, counts = side[frame.condition], scores.tally(given, frame.data.labels[frame.item], 0)
                    units[frame.unit] = units.get(frame.unit, 0) + counts
        report = adapter.report()
    result = scores.compare([condition.name for condition in stream.conditions], *tallies)
    costs = {"passes": model.passes / len(stream), "backward_share": report["backward_frames"] / len(stream)}
    return result | costs | {key: report[key] for key in ("events", "event_counts")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--protocol", choices=("tuning", "acceptance"), default="acceptance")
    parser.add_argument("--streams", default="shuffled,video,dogs,narrow,still", help=", ".join(STREAMS))
    parser.add_argument("--shifts", default="usual", help=f"{', '.join(SHIFTS)}, or a list as for eval")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--frames", type=int, help="in each condition, in place of the protocol's")
    parser.add_argument("--laps", type=int)
    parser.add_argument("--seed", type=int, help="[default: 0 for tuning, 1 for acceptance]")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for load")
    parser.add_argument("--json", type=Path, help="append each result to this file")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    accepting = given.protocol == "acceptance"
    for path in given.bundles:
        data = shifted_sets(given.table, given.cache, Bundle(path).info)
        conditions = parse_conditions(SHIFTS.get(given.shifts, [given.shifts]), None, data)
        for name in given.streams.split(","):
            order, classes, *lengths = STREAMS[name]
            frames, laps = given.frames or lengths[accepting][0], given.laps or lengths[accepting][1]
            seed = int(accepting) if given.seed is None else given.seed
            start = time.process_time()
            stream = Flickering(data, conditions, order, frames, laps, seed, classes=classes)
            result = run(path, given.cache, stream, given.method, dict(text.split("=") for text in given.set))
            low, high = result["gain_interval"]
            print(
                f"{path.stem:20} {name:9} {given.method} {result['score']:.1f}",
                f"{result['gain']:+.1f} ({low:+.1f}, {high:+.1f}) |",
                *(f"{part['name'][:5]} {part['score']:.0f} {part['gain']:+.1f}" for part in result["conditions"]),
                f"| {result['passes']:.2f} passes, {result['backward_share']:.0%} backward,",
                f"{result['event_counts']}, {time.process_time() - start:.0f} s",
                flush=True,
            )
            if given.json:
                labels = {"model": path.stem, "stream": name, "method": given.method, "shifts": given.shifts}
                with given.json.open("a") as file:
                    print(json.dumps(labels | {"frames": frames, "laps": laps, "set": given.set} | result), file=file)


if __name__ == "__main__":
    main()
