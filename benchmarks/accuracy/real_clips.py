"""How often `auto` and the frozen model agree with the clean answers on real clips, as a shift fades in.

    python -m benchmarks.accuracy.real_clips CACHE --clips CLIP... --bundles MODEL.etta...

Each clip and shift gets a new adapter. The first fifth of the frames is clean, the shift comes on over the next two,
and then it stays. A short clip plays forwards and backwards. Shifted frames and frozen answers are kept in CACHE.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import edge_tta
from edge_tta.evaluation import shifts
from edge_tta.io.sources import open_source
from edge_tta.io.sources.reader import Reader

FRAMES = 400
SHIFTS = "clean,fog:3,gaussian_noise:3,contrast:4,low_light:4"


def kept(path, make):
    if not path.exists():
        np.save(path, make())
    return np.load(path)


def footage(clip, spec, shift, cache):
    def decode():
        frames = [frame.pixels.copy() for frame in itertools.islice(Reader(open_source(str(clip), spec)), FRAMES)]
        return list(itertools.islice(itertools.cycle(frames + frames[-2:0:-1]), FRAMES))

    def fade():
        name, severity = shift.split(":")
        severities = np.interp(np.arange(FRAMES) / FRAMES, (0.2, 0.6), (0, float(severity)))
        pairs = enumerate(zip(footage(clip, spec, "clean", cache), severities, strict=True))
        return [shifts.apply(name, frame, level, 0, index) if level else frame for index, (frame, level) in pairs]

    return kept(cache / f"{clip.stem}-{spec.shape[0]}-{shift}.npy", decode if shift == "clean" else fade)


def agreement(bundle, clip, shift, cache):
    """Of the frozen model, then of `auto`, in percent."""
    with edge_tta.load(bundle, "frozen", threads=1) as frozen, edge_tta.load(bundle, threads=1) as auto:
        frames = {name: footage(clip, frozen.info.inputs[0], name, cache) for name in ("clean", shift)}
        clean, shifted = (
            kept(cache / f"{clip.stem}-{bundle.stem}-{name}.npy", lambda name=name: frozen(frames[name]).class_id)
            for name in ("clean", shift)
        )
        adapted = [result.class_id for result in auto.stream(frames[shift])]
    return 100 * np.mean([shifted == clean, adapted == clean], axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--clips", type=Path, nargs="+", required=True)
    parser.add_argument("--bundles", type=Path, nargs="+", required=True)
    parser.add_argument("--shifts", default=SHIFTS)
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    print(f"{'':36}", *(f"{clip.stem:>7.7}" for clip in given.clips), "| mean: frozen, auto")
    for bundle, shift in itertools.product(given.bundles, given.shifts.split(",")):
        scores = np.array([agreement(bundle, clip, shift, given.cache) for clip in given.clips])
        cells = (f"{frozen:3.0f}>{auto:<3.0f}" for frozen, auto in scores)
        print(f"{bundle.stem:18.18} {shift:17}", *cells, "| {:.1f}, {:.1f}".format(*scores.mean(axis=0)), flush=True)


if __name__ == "__main__":
    main()
