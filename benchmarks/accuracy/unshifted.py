"""How many answers `auto` changes on real footage as it is, and what it reports.

python -m benchmarks.accuracy.unshifted MODEL.etta CLIP... [--frames 600] [--shots 25] [--config least_gain=0]
"""

import argparse
import itertools
from pathlib import Path

import av

import edge_tta

from .adaptation import configured


def frames_of(clip, count, stride):
    with av.open(str(clip)) as video:
        for frame in itertools.islice(video.decode(video=0), 0, count, stride):
            yield frame.to_ndarray(format="rgb24")


def montage(streams, length):
    """The streams take turns, until all have ended."""
    while shots := [frame for stream in streams for frame in itertools.islice(stream, length)]:
        yield from shots


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--frames", type=int)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--shots", type=int, help="cut the clips together, in shots of so many frames")
    parser.add_argument(
        "--config", default="", metavar="KEY=VALUE,...", help="fields of auto's Config, for an ablation"
    )
    given = parser.parse_args()
    streams = {clip.name: frames_of(clip, given.frames, given.stride) for clip in given.clips}
    if given.shots:
        streams = {"montage": montage(streams.values(), given.shots)}
    for name, frames in streams.items():
        with edge_tta.load(given.bundle, configured(given.config), threads=1, compare=True) as adapter:
            for frame in frames:
                adapter(frame)
            report = adapter.report()
        counts = [f"{report[key]} {key}" for key in ("frames", "adapted_frames", "changed_frames", "updates")]
        events = [f"{event['frame']} {event['kind']}" for event in report["events"]]
        scores = [f"{value:.2f}" for key, value in report["gauges"].items() if key.startswith("rehearsal")]
        print(name, *counts, *events, *scores, sep=", ", flush=True)


if __name__ == "__main__":
    main()
