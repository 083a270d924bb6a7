"""How many of a classifier's answers `auto` changes on clean footage, where it should change none.

    python -m benchmarks.accuracy.real_clips CACHE --clips CLIP... --bundles MODEL.etta...

Each clip gets a new adapter, and a short one plays forwards and backwards. Then all of them are cut together into one
stream, in shots of 25 frames and of one frame. Decoded frames and frozen answers are kept in CACHE.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import edge_tta
from edge_tta.io.sources import open_source
from edge_tta.io.sources.reader import Reader

from .adaptation import configured

FRAMES, MONTAGE_FRAMES = 400, 1500


def kept(path, make):
    if not path.exists():
        np.save(path, make())
    return np.load(path, mmap_mode="r")


def footage(clip, frozen, bundle, cache):
    """The clip's frames, and the frozen model's answers."""
    spec = frozen.info.inputs[0]

    def decode():
        frames = [frame.pixels.copy() for frame in itertools.islice(Reader(open_source(str(clip), spec)), FRAMES)]
        return list(itertools.islice(itertools.cycle(frames + frames[-2:0:-1]), FRAMES))

    frames = kept(cache / f"{clip.stem}-{spec.shape[0]}-clean.npy", decode)
    return frames, kept(cache / f"{clip.stem}-{bundle.stem}-clean.npy", lambda: frozen(np.array(frames)).class_id)


def montage(clips, length):
    """Shots from all over the clips, in turn."""
    starts = np.random.default_rng(0).integers(FRAMES - length, size=MONTAGE_FRAMES // length)
    return [(shot % clips, start + frame) for shot, start in enumerate(starts) for frame in range(length)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--clips", type=Path, nargs="+", required=True)
    parser.add_argument("--bundles", type=Path, nargs="+", required=True)
    parser.add_argument("--config", nargs="+", default=[""], metavar="KEY=VALUE,...", help="a run for each")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    streams = {clip.stem: [(index, frame) for frame in range(FRAMES)] for index, clip in enumerate(given.clips)}
    streams |= {"cuts": montage(len(given.clips), 25), "mixed": montage(len(given.clips), 1)}
    print(f"{'answers changed, %':32}", *(f"{name:>7.7}" for name in streams))
    for bundle, changes in itertools.product(given.bundles, given.config):
        with edge_tta.load(bundle, "frozen", threads=1) as frozen:
            frames, answers = zip(*(footage(clip, frozen, bundle, given.cache) for clip in given.clips), strict=True)
        shares = []
        for stream in streams.values():
            with edge_tta.load(bundle, configured(changes), threads=1) as auto:
                shares.append(np.mean([auto(np.array(frames[c][f])).class_id != answers[c][f] for c, f in stream]))
        print(f"{bundle.stem + ' ' + changes:32.32}", *(f"{100 * share:7.1f}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
