"""How many answers `auto` changes on real footage as it is, and what it reports.

python -m benchmarks.accuracy.unshifted MODEL.etta CLIP... [--frames 600]
"""

import argparse
import itertools
from pathlib import Path

import av

import edge_tta


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--frames", type=int)
    parser.add_argument("--stride", type=int, default=1)
    given = parser.parse_args()
    for clip in given.clips:
        with edge_tta.load(given.bundle, threads=1, compare=True) as adapter, av.open(str(clip)) as video:
            for frame in itertools.islice(video.decode(video=0), 0, given.frames, given.stride):
                adapter(frame.to_ndarray(format="rgb24"))
            report = adapter.report()
        counts = [f"{report[key]} {key}" for key in ("frames", "adapted_frames", "changed_frames", "updates")]
        events = [f"{event['frame']} {event['kind']}" for event in report["events"]]
        scores = [f"{value:.2f}" for key, value in report["gauges"].items() if key.startswith("rehearsal")]
        print(clip.name, *counts, *events, *scores, sep=", ", flush=True)


if __name__ == "__main__":
    main()
