"""How much of a fixed camera's frame is exactly as it was in the frame before, at a detector's size.

    python -m benchmarks.speed.unchanged VIDEO...

A feature can be used again only if nothing within its reach has changed. The reach grows with depth.
"""

import itertools
import sys
from pathlib import Path

import av
import cv2
import numpy as np

from .contenders import SIDE
from .tables import table

FRAMES, CELL, REACHES = 200, 8, (8, 32, 96)  # the last two are in pixels


def shares(path):
    with av.open(path) as clip:
        frames = (picture.to_ndarray(format="rgb24") for picture in itertools.islice(clip.decode(video=0), FRAMES))
        frames = (cv2.resize(frame, (SIDE, SIDE * len(frame) // frame.shape[1] // CELL * CELL)) for frame in frames)
        for before, now in itertools.pairwise(frames):
            changed = np.uint8((before != now).reshape(-1, CELL, SIDE // CELL, 3 * CELL).any(axis=(1, 3)))
            yield [1 - cv2.dilate(changed, np.ones((2 * reach // CELL + 1,) * 2)).mean() for reach in REACHES]


if __name__ == "__main__":
    rows = [[Path(path).name, *(f"{share:.0%}" for share in np.mean([*shares(path)], axis=0))] for path in sys.argv[1:]]
    print(table(["clip", *(f"unchanged within {reach} pixels" for reach in REACHES)], rows))
