"""Check memory ceilings against the operating system's own count, with the real `edge-tta run`.

    python -m benchmarks.memory.ceilings DATA WORK headline     the models that must learn in a given ceiling
    python -m benchmarks.memory.ceilings DATA WORK accuracy     what those ceilings cost the three convolutional ones
    python -m benchmarks.memory.ceilings DATA WORK clips        ResNet-50 in 384MiB on every clip in DATA/videos
    python -m benchmarks.memory.ceilings DATA WORK detector     YOLOv5n learning on 1080p video in 192MiB
    python -m benchmarks.memory.ceilings DATA WORK sweep        random models, methods, ceilings and sources

DATA holds imagenet/, videos/ and detection/. Bundles and sources are made in WORK, once.
"""

import argparse
import csv
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from benchmarks.memory import inputs
from benchmarks.memory.inputs import LONG, LONG_FRAMES, SEVERE
from edge_tta_runtime.sizes import MIB

MODELS = {  # each may also be named with "-int8"
    "resnet18": "timm:resnet18.tv_in1k",
    "resnet50": "timm:resnet50.tv_in1k",
    "mobilenetv2": "timm:mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "timm:efficientnet_b0.ra_in1k",
    "vit_tiny": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit_small": "timm:vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base": "hf:google/vit-base-patch16-224",
    "yolov5n": "DATA/detection/yolov5n.onnx",
}
HEADLINES = {
    "resnet50": 256,
    "resnet18": 160,
    "mobilenetv2": 144,
    "resnet50-int8": 176,
    "vit_small": 256,
}
SWEPT_MODELS = (
    "resnet18",
    "resnet50-int8",
    "mobilenetv2-int8",
    "efficientnet_b0-int8",
    "vit_small-int8",
    "yolov5n",
    "yolov5n-int8",
)
SWEPT_METHODS = ("auto", "auto", "frozen", "norm", "tent", "eata", "surgeon", "sar", "rotta")
SWEPT_CEILINGS = (64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 320, 384, 512)
# The peak that wait4 reports starts from the parent's size, so the parent is a bare interpreter.
LAUNCHER = (
    "import os, sys; _, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0); "
    "print(used.ru_maxrss * 1024); sys.exit(os.waitstatus_to_exitcode(status))"
)
HOSTS = {"a list of 256 frames": "list(batch)", "batch[..., ::-1]": "batch[..., ::-1]"}
HOST = """
import json, sys, numpy as np, edge_tta
from edge_tta.memory import system
batch = np.random.default_rng(0).integers(256, size=(256, 224, 224, 3), dtype=np.uint8)
frames, before, said, report = {frames}, system.resident_bytes(), "", {{}}
try:
    with edge_tta.load(sys.argv[1], sys.argv[2], memory=sys.argv[3], threads=int(sys.argv[4])) as adapter:
        adapter(frames)
    report = adapter.report()
except edge_tta.CeilingError as error:
    said = str(error)
print(json.dumps([system.peak_bytes() - before, said, report]))
"""


class Outcome(NamedTuple):
    status: int
    peak_bytes: int
    said: str
    report: dict[str, Any]
    classes: list[int | None]  # one for each record


class Bench:
    def __init__(self, data: Path, work: Path, threads: int) -> None:
        self.data, self.work, self.threads = data, work, threads
        work.mkdir(parents=True, exist_ok=True)

    def bundle(self, name: str) -> Path:
        path = self.work / f"{name}.etta"
        if not path.exists():
            model, precision = name.removesuffix("-int8"), ["--precision=int8"] * name.endswith("-int8")
            origin = MODELS[model].replace("DATA", str(self.data))
            subprocess.run([sys.executable, "-m", "edge_tta", "export", origin, *precision, "-o", path], check=True)
        return path

    def source(self, name: str) -> Path:
        return inputs.made(name, self.data, self.work)

    def run(self, model: str, source: Path, ceiling_mib: int, *options: str) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            report, records = Path(folder, "report.json"), Path(folder, "frames.jsonl")
            command = [
                sys.executable,
                "-m",
                "edge_tta",
                "run",
                self.bundle(model),
                source,
                f"--memory={ceiling_mib}MiB",
            ]
            command += [f"--threads={self.threads}", f"--report={report}", f"--output={records}", *options]
            done = subprocess.run([sys.executable, "-S", "-c", LAUNCHER, *command], capture_output=True, text=True)
            lines = records.read_text().splitlines() if records.exists() else []
            classes = [json.loads(line).get("class_id") for line in lines]
            figures = {} if done.returncode else json.loads(report.read_text())
            return Outcome(done.returncode, int(done.stdout), done.stderr.strip(), figures, classes)

    def call(self, model: str, form: str, ceiling_mib: int, method: str) -> Outcome:
        """One batch through the Python API. The peak is the host's growth."""
        program = HOST.format(frames=HOSTS[form])
        command = [sys.executable, "-c", program, self.bundle(model), method, f"{ceiling_mib}MiB", str(self.threads)]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        grown_bytes, said, report = json.loads(done.stdout)
        return Outcome(3 if said else 0, grown_bytes, said, report, [None] * report.get("frames", 0))


def describe(title: str, ceiling_mib: int, outcome: Outcome) -> None:
    line = f"{title:<52} ceiling {ceiling_mib:>4}  peak {outcome.peak_bytes / MIB:6.1f}"
    if report := outcome.report:
        error = report["planned_bytes"] / outcome.peak_bytes - 1
        line += f"  planned {report['planned_bytes'] / MIB:6.1f} ({error:+4.0%})  records {len(outcome.classes):>4}"
        line += f"  updates {report['updates']:>2}  {report['plan']['summary']}"
    else:
        line += f"  status {outcome.status}: {outcome.said}"
    print(line + "  OVER" * (outcome.peak_bytes > ceiling_mib * MIB), flush=True)


def headline(bench: Bench, models: list[str]) -> bool:
    met = []
    for model in models or HEADLINES:
        outcome = bench.run(model, bench.source(SEVERE), HEADLINES[model])
        describe(model, HEADLINES[model], outcome)
        met.append(outcome.report.get("updates", 0) > 0 and outcome.peak_bytes <= HEADLINES[model] * MIB)
    return all(met)


def accuracy(bench: Bench, models: list[str]) -> bool:
    with (bench.data / "imagenet/labels.csv").open() as file:
        labels = [int(row["label"]) for row in sorted(csv.DictReader(file), key=lambda row: row["file"])][:LONG_FRAMES]
    met = []
    for model in models or ("resnet18", "mobilenetv2", "resnet50"):
        scores = []
        for ceiling_mib in (HEADLINES[model], 4096):
            outcome = bench.run(model, bench.source(LONG), ceiling_mib)
            scores.append(100 * np.mean(np.equal(outcome.classes, labels)))
            describe(f"{model}, accuracy {scores[-1]:.1f}", ceiling_mib, outcome)
        met.append(scores[0] >= scores[1] - 2)
    return all(met)


def clips(bench: Bench) -> bool:
    met = []
    for clip in [*sorted((bench.data / "videos").iterdir()), bench.source(SEVERE)]:
        with av.open(str(clip)) as file:
            frames = sum(1 for _ in file.decode(video=0))
        outcome = bench.run("resnet50", clip, 384)
        describe(f"{clip.name} ({frames} frames)", 384, outcome)
        met.append(len(outcome.classes) == frames and outcome.peak_bytes <= 384 * MIB)
    return all(met)


def detector(bench: Bench) -> bool:
    met = []
    for method in ("tent", "auto"):
        outcome = bench.run("yolov5n-int8", bench.source("fog-1080p.mp4"), 192, f"--method={method}")
        describe(f"yolov5n-int8 {method}", 192, outcome)
        met.append(outcome.report.get("updates", 0) > 0 and outcome.peak_bytes <= 192 * MIB)
    return all(met)


def _methods(model: str) -> list[str]:
    if model.startswith("yolo"):
        return ["auto", "auto", "frozen", "tent"]  # its norms were folded away
    return [method for method in SWEPT_METHODS if "vit" not in model or method not in ("norm", "rotta")]


def sweep(bench: Bench, models: list[str], runs: int, seed: int) -> bool:
    """Each source comes in turn. A run may be refused only before its first frame, and with a ceiling that works."""
    rng, sources = random.Random(seed), itertools.cycle([*inputs.SWEPT, *HOSTS])
    errors, refused, over, failed = [], 0, 0, 0
    for source in itertools.islice(sources, runs):
        model = "mobilenetv2-int8" if source in HOSTS else rng.choice(models or SWEPT_MODELS)
        method = rng.choice(_methods(model))
        ceiling_mib, title = rng.choice(SWEPT_CEILINGS), f"{model} {method} {source}"
        if source in HOSTS:  # only growth counts there
            ceiling_mib, options, run = ceiling_mib * 3 // 8, [method], partial(bench.call, model, source)
        else:  # small batches let a short run reach a learning step
            options = [
                f"--method={method}",
                "--max-frames=20",
                *["--set=batch_size=8"] * (method not in ("auto", "frozen")),
            ]
            run = partial(bench.run, model, bench.source(source))
        outcome = run(ceiling_mib, *options)
        describe(title, ceiling_mib, outcome)
        named = re.search(r"smallest ceiling that works is (\d+)MiB", outcome.said)
        if outcome.status == 3 and named and not outcome.classes and outcome.peak_bytes <= ceiling_mib * MIB:
            refused, ceiling_mib = refused + 1, int(named[1])
            outcome = run(ceiling_mib, *options)
            describe("  again, with the ceiling that it named", ceiling_mib, outcome)
        if outcome.peak_bytes > ceiling_mib * MIB:
            over += 1
        elif outcome.status:
            failed += 1
        else:
            errors.append(outcome.report["planned_bytes"] / outcome.peak_bytes - 1)
    close = sum(abs(error) <= 0.1 for error in errors)
    print(f"\n{runs} combinations, {refused} refused and run again; {over} went over their ceiling, {failed} failed")
    print(
        f"planned against measured: {close} of {len(errors)} within 10%, {sum(e < 0 for e in errors)} under, ", end=""
    )
    print(f"from {min(errors):+.1%} to {max(errors):+.1%}, median {np.median(errors):+.1%}")
    return not over and not failed and close == len(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("check", choices=["headline", "accuracy", "clips", "detector", "sweep"])
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *(f"{name}-int8" for name in MODELS)], default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    bench = Bench(given.data, given.work, given.threads)
    checks = {
        "headline": lambda: headline(bench, given.models),
        "accuracy": lambda: accuracy(bench, given.models),
        "clips": lambda: clips(bench),
        "detector": lambda: detector(bench),
        "sweep": lambda: sweep(bench, given.models, given.runs, given.seed),
    }
    sys.exit(not checks[given.check]())


if __name__ == "__main__":
    main()
