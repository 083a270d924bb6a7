"""Does `auto` drift? A long stream of cycling shifts, and a short clip on a loop.

python -m benchmarks.accuracy.soak MODEL.etta LABELLED_IMAGES [--frames 100000]
"""

import argparse
import itertools

import numpy as np

import edge_tta
from edge_tta.evaluation import scores
from edge_tta.evaluation.conditions import USUAL, parse_conditions
from edge_tta.evaluation.datasets import Opener
from edge_tta.evaluation.stream import ShiftedStream
from edge_tta.memory import system

CONDITION_FRAMES, CLIP_FRAMES, LOOPS = 1000, 400, 50


def accuracy(adapter, frames):
    return 100 * np.mean([adapter(frame.inputs).class_id == frame.data.labels[frame.item] for frame in frames])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("images")
    parser.add_argument("--frames", type=int, default=100_000)
    given = parser.parse_args()
    with edge_tta.load(given.bundle, "frozen", threads=1) as frozen, edge_tta.load(given.bundle, threads=1) as auto:
        data = Opener(scores.of(auto.task))(given.images)
        conditions = parse_conditions(USUAL, None, data)
        # The first lap comes again at the end, so that the two are scored on the same frames.
        first = list(ShiftedStream(data, conditions, "shuffled", CONDITION_FRAMES))
        laps = -(-given.frames // len(first))
        print(f"frozen {accuracy(frozen, first):.1f}\nlap 1: {accuracy(auto, first):.1f}")
        middle = iter(ShiftedStream(data, conditions, "shuffled", CONDITION_FRAMES, laps, seed=1))
        for lap in range(2, laps + 1):
            score = accuracy(auto, first if lap == laps else itertools.islice(middle, len(first)))
            print(f"lap {lap}: {score:.1f}, {system.resident_bytes() / 2**20:.1f} MiB", flush=True)
        print(auto.frames, "frames;", auto.report()["event_counts"])

        for condition in conditions:
            auto.reset()
            clip = list(ShiftedStream(data, [condition], "video", CLIP_FRAMES))
            loops = [accuracy(auto, clip) for _ in range(LOOPS)]
            print(
                f"looped clip, {condition.name}: frozen {accuracy(frozen, clip):.1f};",
                *(f"loop {loop} {loops[loop - 1]:.1f};" for loop in (1, 2, 10, LOOPS)),
                flush=True,
            )


if __name__ == "__main__":
    main()
