"""Times every command, and `auto` through the command line and the API, on small and large inputs.

    python -m benchmarks.speed.commands DATA WORK

DATA and WORK are as for ceilings.py. Each cell is wall time; a command's includes its start-up.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np

import edge_tta
from benchmarks.memory.ceilings import Bench

FAMILIES = ("resnet18", "resnet50-int8", "mobilenetv2", "efficientnet_b0", "vit_tiny")
SOURCES = {"480p.mp4": 160, "4k.mp4": 24, "24mp-jpeg": 4}  # frames
SIZES = ((224, 224), (1920, 1080), (3840, 2160))


def command(*words):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "edge_tta", *map(str, words)], capture_output=True, check=True)
    return time.perf_counter() - start


def call(bundle, frames):
    with edge_tta.load(bundle, threads=2) as adapter:
        start = time.perf_counter()
        for frame in frames * 8:
            adapter(frame)
        return (time.perf_counter() - start) / (8 * len(frames))


def table(heads, rows):
    print("\n| " + " | ".join(heads) + " |\n|---" + "|--:" * (len(heads) - 1) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    bench, clip = Bench(given.data, given.work, 2), given.data / "videos/bottle-detection.mp4"
    with av.open(clip) as container:
        pictures = [picture for picture, _ in zip(container.decode(video=0), range(12), strict=False)]
    arrays = [[np.asarray(picture.to_image(width=w, height=h)) for picture in pictures] for w, h in SIZES]

    def family(name):
        bundle = bench.bundle(name)
        runs = [command("run", bundle, bench.source(source), "--threads=2") for source in SOURCES]
        return [name, *(f"{run:.1f}" for run in runs), *(f"{1e3 * call(bundle, frames):.1f}" for frames in arrays)]

    heads = [f"`run`, {count} frames of {source}, s" for source, count in SOURCES.items()]
    table(["model", *heads, *(f"API, {w}x{h}, ms" for w, h in SIZES)], map(family, FAMILIES))

    bundle = bench.bundle("resnet18")
    others = {
        "export": ["timm:resnet18.tv_in1k", "-o", given.work / "timed.etta"],
        "inspect": [bundle],
        "profile": [bundle],
        "eval": [bundle, clip, "--shift=fog", "--frames=200"],
        "demo": [],
    }
    table(["command", "s"], ([f"`{name}`", f"{command(name, *words):.1f}"] for name, words in others.items()))


if __name__ == "__main__":
    main()
