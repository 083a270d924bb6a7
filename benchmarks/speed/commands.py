"""Times every task through the command line and the API, on small and large inputs, and then the other commands.

    python -m benchmarks.speed.commands DATA WORK

DATA holds imagenet/, videos/ and detection/yolov5n.onnx. Bundles and sources are made in WORK, once. Each cell is wall
time with two threads and the default method; a command's includes its start-up.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np

import edge_tta
from benchmarks.memory.ceilings import Bench

from .tables import table

RESNET = "timm:resnet18.tv_in1k"
SOURCES = {"480p.mp4": 160, "4k.mp4": 24, "24mp-jpeg": 4}  # frames
SIZES = ((320, 240), (1920, 1080), (3840, 2160))


def models(data):
    """By task: a title, what is exported, and how."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    segmenter = lraspp_mobilenet_v3_large(weights_backbone=None).eval()
    return {
        "classify": ("ResNet-18", RESNET, {}),
        "multilabel": ("ResNet-18", RESNET, {}),
        "regress": ("ResNet-18", RESNET, {}),
        "segment": ("LR-ASPP, 360 x 480", segmenter, {"size": (360, 480), "mean": (0.5,) * 3, "std": (0.25,) * 3}),
        "detect": ("YOLOv5n", data / "detection/yolov5n.onnx", {}),
    }


def command(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "edge_tta", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return f"{time.perf_counter() - start:.1f}"


def call(bundle, frames):
    with edge_tta.load(bundle, threads=2) as adapter:
        start = time.perf_counter()
        for frame in frames * 6:
            adapter(frame)
        return f"{1e3 * (time.perf_counter() - start) / (6 * len(frames)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    bench, clip, rows = Bench(given.data, given.work, 2), given.data / "videos/bottle-detection.mp4", []
    with av.open(clip) as container:
        pictures = list(itertools.islice(container.decode(video=0), 12))
    arrays = [[np.asarray(picture.to_image(width=w, height=h)) for picture in pictures] for w, h in SIZES]
    for task, (title, model, options) in models(given.data).items():
        if not (bundle := given.work / f"{task}.etta").exists():
            edge_tta.export(model, bundle, task=task, precision="int8", **options)
        runs = [command("run", bundle, bench.source(source), "--threads=2") for source in SOURCES]
        rows.append([f"`{task}`", title, *runs, *(call(bundle, frames) for frames in arrays)])
    heads = [f"`run`, {count} frames of {source}, s" for source, count in SOURCES.items()]
    print(table(["task", "int8 model", *heads, *(f"API, {w} x {h}, ms" for w, h in SIZES)], rows, labels=2), flush=True)

    yolo = given.data / "detection/yolov5n.onnx"
    bundle, live, state = (given.work / name for name in ("timed.etta", "live.onnx", "timed.state"))
    state.unlink(missing_ok=True)
    others = {
        "export": ["export", yolo, "--precision=int8", "-o", bundle],
        "export --format onnx-live": ["export", yolo, "--format=onnx-live", "-o", live],
        "inspect": ["inspect", bundle],
        "run, one frame": ["run", bundle, clip, "--max-frames=1", "--state", state],
        "fold": ["fold", bundle, live, "--state", state, "-o", given.work / "folded.onnx"],
        "profile --memory 160MiB": ["profile", bundle, "--memory=160MiB"],
        "eval, 200 frames": ["eval", bundle, clip, "--shift=fog", "--frames=200"],
        "demo": ["demo"],
    }
    print("\n" + table(["command", "s"], [[f"`{name}`", command(*words)] for name, words in others.items()]))


if __name__ == "__main__":
    main()
