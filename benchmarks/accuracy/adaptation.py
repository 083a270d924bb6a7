"""A classifier's accuracy under `auto` on varied streams, in points over the frozen model.

    python -m benchmarks.accuracy.adaptation IMAGES CACHE MODEL.etta... --streams shuffled/usual/640 belt/usual/2400

`recordings.py` says how streams are named. They are fed one frame at a time, with two savings. The frames and the
frozen model's logits are kept in CACHE. And where an image is held for a shot, its first frame is answered for all,
once for each set of weights; the method still sees, and learns from, every frame. Published methods get batches of 64.
"""

import argparse
import ast
import itertools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_tta.methods.auto import Auto
from edge_tta.session.adapter import Adapter
from edge_tta_runtime.bundle import Bundle

from .recordings import Recording

PUBLISHED_BATCH = 64


class Thrifty:
    """A model, and then its engine, that answers a shot once and counts the frames that a real run would pass."""

    def __init__(self, path, recording):
        self._inner, self._recording = Bundle(path), recording
        self.cost, self.capabilities = self._inner.cost, self._inner.capabilities
        kept = recording.path.with_suffix(f".{path.stem}.npy")
        shape = int(recording.rows["frame"].max()) + 1, self.info.classes
        self._frozen = np.asarray(np.lib.format.open_memmap(kept, "r+" if kept.exists() else "w+", "f4", shape))
        self._memo = (None, None, None, None)
        self.shot, self.frames, self.passes = 0, None, 0

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def open(self, plan, threads):
        self._inner = self._inner.open(plan, threads)
        return self

    def _run(self, shot, values, statistics):
        inputs = {self.info.inputs[0].name: self._recording.frame(shot)[None]}
        return self._inner.predict(inputs, values, statistics)["logits"]

    def frozen(self, shot):
        if not self._frozen[shot].any():
            self._frozen[shot] = self._run(shot, self.source_values, self.source_statistics)
        return self._frozen[shot][None].copy()

    def predict(self, inputs, values, statistics):
        (frames,) = inputs.values()
        self.passes += len(frames)
        if len(frames) > 1 or not np.array_equal(frames[:, ::16], self.frames[:, ::16]):
            return self._inner.predict(inputs, values, statistics)
        if values is self.source_values and statistics is self.source_statistics:
            return {"logits": self.frozen(self.shot)}
        if self.shot != self._memo[0] or values is not self._memo[1] or statistics is not self._memo[2]:
            self._memo = self.shot, values, statistics, self._run(self.shot, values, statistics)
        return {"logits": self._memo[3]}

    def serve(self, *arguments):
        return self.predict(*arguments)["logits"]

    def forward(self, inputs, *arguments, **keywords):
        self.passes += len(next(iter(inputs.values())))
        return self._inner.forward(inputs, *arguments, **keywords)


def answers(path, recording, method, batch, options):
    """The method's and the frozen model's answer to each frame, and what the run reports."""
    model, given, adapted = Thrifty(path, recording), [], []
    with Adapter(model, method, threads=1, **options) as adapter:
        for rows, frames in recording.batches(batch):
            model.shot, model.frames = int(rows["shot"][0]), frames
            result = adapter(frames)
            given += list(result.class_id)
            adapted += list(result.adapted)
        frozen = [model.frozen(row["shot"]).argmax() if row["scored"] else -1 for row in recording.rows]
        report = adapter.report() | {"passes": model.passes, "adapted": np.array(adapted)}
        return np.array(given), np.array(frozen), report


def summary(rows, given, frozen, adapted):
    """Conditions count equally. The interval is from the paired differences of whole images or shots."""
    cells, gains, variances = [], [], []
    for name in dict.fromkeys(rows["condition"]):
        chosen = (rows["condition"] == name) & rows["scored"]
        ours, theirs = (100.0 * (side == rows["label"])[chosen] for side in (given, frozen))
        gains.append((theirs.mean(), (ours - theirs).mean()))
        variances.append(
            np.square(np.bincount(rows["unit"][chosen], ours - theirs - gains[-1][1])).sum() / len(ours) ** 2
        )
        changed = f", {(given != frozen)[chosen].mean():.1%} changed" * (name == "clean")
        cells.append(f"{name[:7]} {gains[-1][0]:.0f} {gains[-1][1]:+.1f} ({adapted[chosen].mean():.0%}{changed})")
    base, gain = np.mean(gains, axis=0)
    return f"{base:.1f} {gain:+.1f} ±{1.96 * sum(variances) ** 0.5 / len(gains):.1f} | " + " ".join(cells)


def configured(changes):
    """`auto` with some of its config changed, such as `pull=0,inherited=0`."""
    pairs = (change.split("=") for change in changes.split(",") if change)
    config = replace(Auto.config, **{key: ast.literal_eval(value) for key, value in pairs})
    return type("Auto", (Auto,), {"name": "auto", "screens": True, "config": config})


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, help="class folders, or a file,label CSV")
    parser.add_argument("cache", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--streams", nargs="+", required=True)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--config", nargs="+", default=[""], metavar="KEY=VALUE,...", help="a run for each")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as for load")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(arguments)
    given.cache.mkdir(parents=True, exist_ok=True)
    print("frozen, gain, 95% interval | by condition: frozen, gain (frames that the adapted model answered)")
    for path, name, changes in itertools.product(given.bundles, given.streams, given.config):
        recording = Recording(given.images, Bundle(path).info, name, given.seed, given.cache)
        method = configured(changes) if given.method == "auto" else given.method
        batch = 1 if given.method.lower().endswith("auto") else PUBLISHED_BATCH
        start, frames = time.process_time(), len(recording.rows)
        ours, frozen, report = answers(path, recording, method, batch, dict(text.split("=") for text in given.set))
        print(
            f"{path.stem} {name} {changes or given.method}: {summary(recording.rows, ours, frozen, report['adapted'])}",
            f"| a frame: {report['passes'] / frames:.2f} forward, {report['backward_frames'] / frames:.2f} backward |",
            *(f"{times} {kind}," for kind, times in report["event_counts"].items()),
            f"{time.process_time() - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
