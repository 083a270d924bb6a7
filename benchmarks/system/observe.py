"""ONNX Runtime and OpenVINO serve a YOLOv5 live file, and edge-tta learns from one frame in five, by `observe`.

    python -m benchmarks.system.observe model.etta model.live.onnx VIDEO

VIDEO is about 800 frames of a fixed, clear view. A simulated shift is added after its first 200. Edge-tta's own serving
is given the same frames as `observe`. The score is AP50 on the last 40 of those, against the frozen model's answers on
the clear clip. A runtime holds no state, so it is run only on the frames that are scored.
It needs onnxruntime, openvino and what `benchmarks.accuracy.detection` does.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

import edge_tta
from benchmarks.accuracy.detection import Reference
from edge_tta_runtime.info import Array

from .rig import SHIFTS, scorer, shifted_clip

STRIDE, SCORED, THRESHOLD = 5, 40, 0.01


def hosts(live: str, values: Callable[[], Array]) -> dict[str, Reference]:
    """Each has a user's own preprocessing and suppression, with none of edge-tta's."""
    os.environ["CI"] = "true"  # or OpenVINO reports its usage
    import openvino

    found = {name: Reference(live) for name in ("ONNX Runtime", "OpenVINO")}
    session = found["ONNX Runtime"].session
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    runs = [lambda feed: session.run(None, feed), openvino.Core().compile_model(live, "CPU", settings)]
    for host, run in zip(found.values(), runs, strict=True):
        host.session = SimpleNamespace(run=lambda _, feed, run=run: run({**feed, "values": values()}))
    return found


def observed(options: argparse.Namespace, shift: str | None) -> Iterator[tuple[Array, bool]]:
    """Every fifth frame, and whether it is scored."""
    with av.open(str(shifted_clip(options.video, shift, 360, options.clips, 2))) as file:
        first = file.streams.video[0].frames - STRIDE * SCORED
        for index, frame in enumerate(file.decode(video=0)):
            if index % STRIDE == 0:
                yield frame.to_ndarray(format="rgb24"), index >= first


def trial(options: argparse.Namespace, shift: str) -> dict[str, list[dict[str, Any]]]:
    records, settings = defaultdict(list), {"memory": "2GiB", "threads": options.threads, "threshold": THRESHOLD}
    with edge_tta.load(options.bundle, compare=True, **settings) as adapter:
        for pixels, is_scored in observed(options, shift):
            result = adapter(pixels)
            if is_scored:
                records["frozen"].append(adapter.task.record(result.frozen))
                records["edge-tta"].append(adapter.task.record(result))
    with edge_tta.load(options.bundle, **settings) as adapter:
        runtimes, due = hosts(options.live, lambda: adapter.values), time.monotonic()
        for pixels, is_scored in observed(options, shift):
            for name, host in runtimes.items() if is_scored else ():
                records[name].append({"detections": host(pixels[..., ::-1].copy(), THRESHOLD)})
            adapter.observe(pixels, wait=not options.rate)
            if options.rate:
                time.sleep(max(0, (due := due + STRIDE / options.rate) - time.monotonic()))
        print(f"{shift}: {adapter.frames} frames observed, {adapter.report()['updates']} updates;", end=" ")
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("live")
    parser.add_argument("video", type=Path)
    parser.add_argument("--shifts", nargs="+", default=SHIFTS)
    parser.add_argument("--rate", type=float, help="the camera's frames a second; without it, `observe` is waited for")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clips", type=Path, help="a folder that keeps the clips for the next trial")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.clips = options.clips or Path(folder)
        with edge_tta.load(options.bundle, "frozen", threads=options.threads) as adapter:
            clear = [adapter.task.record(adapter(pixels)) for pixels, is_scored in observed(options, None) if is_scored]
        ap50 = scorer(options.bundle, clear)
        for shift in options.shifts:
            print(", ".join(f"{name} {ap50(own):.1f}" for name, own in trial(options, shift).items()), flush=True)


if __name__ == "__main__":
    main()
