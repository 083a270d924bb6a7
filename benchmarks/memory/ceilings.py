"""Check memory ceilings against the operating system's own count, with the real `edge-tta run`.

    python -m benchmarks.memory.ceilings DATA WORK headline     the models that must learn in a given ceiling
    python -m benchmarks.memory.ceilings DATA WORK accuracy     what those ceilings cost the three convolutional ones
    python -m benchmarks.memory.ceilings DATA WORK clips        ResNet-50 in 384MiB on every clip in DATA/videos
    python -m benchmarks.memory.ceilings DATA WORK sweep        random models, methods, ceilings and sources

DATA holds imagenet/ and videos/. Bundles and sources are made in WORK, once.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from edge_tta.evaluation import shifts
from edge_tta_runtime.sizes import MIB

MODELS = {
    "resnet18": ["timm:resnet18.tv_in1k"],
    "resnet50": ["timm:resnet50.tv_in1k"],
    "resnet50-int8": ["timm:resnet50.tv_in1k", "--precision", "int8"],
    "mobilenetv2": ["timm:mobilenetv2_100.ra_in1k"],
    "efficientnet_b0": ["timm:efficientnet_b0.ra_in1k"],
    "vit_tiny": ["timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"],
    "vit_small": ["timm:vit_small_patch16_224.augreg_in21k_ft_in1k"],
    "vit_base": ["hf:google/vit-base-patch16-224"],
}
HEADLINES = {
    "resnet50": 256,
    "resnet18": 160,
    "mobilenetv2": 144,
    "resnet50-int8": 176,
    "vit_small": 256,
    "vit_base": 512,
}
SWEPT_MODELS = ("resnet18", "resnet50", "resnet50-int8", "mobilenetv2", "efficientnet_b0", "vit_tiny")
SWEPT_METHODS = ("auto", "auto", "frozen", "norm", "tent", "eata", "surgeon", "sar", "rotta")
SWEPT_CEILINGS = (64, 112, 128, 144, 160, 192, 224, 256, 320, 384, 512)
VIDEOS = {  # width, height, frames, codec, pixel format
    "480p.mp4": (854, 480, 160, "libx264", "yuv420p"),
    "1080p.mp4": (1920, 1080, 40, "libx264", "yuv420p"),
    "4k.mp4": (3840, 2160, 24, "libx264", "yuv420p"),
    "4k-10bit-hevc.mp4": (3840, 2160, 16, "libx265", "yuv420p10le"),
}
LONG, LONG_FRAMES = "long-severe-480p.mp4", 960
SEVERE = "severe-480p.mp4"  # transformers shrug off milder noise, and rightly take no steps on it
PHOTOS = {
    "24mp-jpeg": ("jpg", {}),
    "24mp-progressive": ("jpg", {"progressive": True}),
    "24mp-png": ("png", {"compress_level": 1}),
}
# The peak that wait4 reports starts from the parent's size, so the parent is a bare interpreter.
LAUNCHER = (
    "import os, sys; _, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0); "
    "print(used.ru_maxrss * 1024); sys.exit(os.waitstatus_to_exitcode(status))"
)


class Outcome(NamedTuple):
    status: int
    peak_bytes: int
    said: str
    report: dict[str, Any]
    classes: list[int]


def shifted_images(data: Path, count: int, size: tuple[int, int], severity: int = 3) -> Iterator[Image.Image]:
    for number, path in enumerate(sorted((data / "imagenet").rglob("*.[jJpP]*[gG]"))[:count]):
        pixels = shifts.apply("gaussian_noise", np.asarray(Image.open(path).convert("RGB")), severity, number)
        picture = Image.new("RGB", size, "grey")
        picture.paste(Image.fromarray(pixels).resize((size[1], size[1])), ((size[0] - size[1]) // 2, 0))
        yield picture


class Bench:
    def __init__(self, data: Path, work: Path, threads: int) -> None:
        self.data, self.work, self.threads = data, work, threads
        work.mkdir(parents=True, exist_ok=True)

    def bundle(self, name: str) -> Path:
        path = self.work / f"{name}.etta"
        if not path.exists():
            calibration = ["--calibrate", self.data / "imagenet/labels.csv"] * name.endswith("int8")
            subprocess.run(
                [sys.executable, "-m", "edge_tta", "export", *MODELS[name], *calibration, "-o", path], check=True
            )
        return path

    def source(self, name: str) -> Path:
        path = self.work / name
        if path.exists():
            return path
        if name in PHOTOS:
            path.mkdir()
            suffix, options = PHOTOS[name]
            for number, picture in enumerate(shifted_images(self.data, 4, (6000, 4000))):
                picture.save(path / f"{number}.{suffix}", **options)
            return path
        width, height, count, codec, pixel_format = VIDEOS[name.rpartition("severe-")[2]]
        count = LONG_FRAMES if name == LONG else count
        with av.open(str(path), "w") as file:
            stream = file.add_stream(codec, 25, {"preset": "veryfast", "x265-params": "log-level=none"})
            stream.width, stream.height, stream.pix_fmt = width, height, pixel_format
            for picture in shifted_images(self.data, count, (width, height), 5 if SEVERE in name else 3):
                file.mux(stream.encode(av.VideoFrame.from_image(picture)))
            file.mux(stream.encode())
        return path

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
            if done.returncode:
                return Outcome(done.returncode, int(done.stdout), done.stderr.strip(), {}, [])
            classes = [json.loads(line)["class_id"] for line in records.read_text().splitlines()]
            return Outcome(0, int(done.stdout), done.stderr.strip(), json.loads(report.read_text()), classes)


def describe(title: str, ceiling_mib: int, outcome: Outcome) -> None:
    line = f"{title:<44} ceiling {ceiling_mib:>4}  peak {outcome.peak_bytes / MIB:6.1f}"
    if report := outcome.report:
        error = report["planned_bytes"] / outcome.peak_bytes - 1
        line += f"  planned {report['planned_bytes'] / MIB:6.1f} ({error:+4.0%})  records {len(outcome.classes):>4}"
        line += f"  updates {report['updates']:>2}  {report['plan']['summary']}"
    else:
        line += f"  status {outcome.status}: {outcome.said}"
    print(line + "  OVER" * (not outcome.status and outcome.peak_bytes > ceiling_mib * MIB), flush=True)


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


def sweep(bench: Bench, models: list[str], runs: int, seed: int) -> bool:
    rng = random.Random(seed)
    errors, refused, faults = [], 0, 0
    for _ in range(runs):
        model, source = rng.choice(models or SWEPT_MODELS), rng.choice([*VIDEOS, *PHOTOS, "480p.mp4", "480p.mp4"])
        method = rng.choice([m for m in SWEPT_METHODS if "vit" not in model or m not in ("norm", "rotta")])
        ceiling_mib, title = rng.choice(SWEPT_CEILINGS), f"{model} {method} {source}"
        # Batches of 16 let a short run reach a learning step.
        options = [
            f"--method={method}",
            "--max-frames=36",
            *["--set=batch_size=16"] * (method not in ("auto", "frozen")),
        ]
        outcome = bench.run(model, bench.source(source), ceiling_mib, *options)
        describe(title, ceiling_mib, outcome)
        if outcome.status == 3 and (named := re.search(r"smallest ceiling that works is (\d+)MiB", outcome.said)):
            refused, ceiling_mib = refused + 1, int(named[1])
            outcome = bench.run(model, bench.source(source), ceiling_mib, *options)
            describe("  again, with the ceiling that it named", ceiling_mib, outcome)
        if outcome.status or outcome.peak_bytes > ceiling_mib * MIB:
            faults += 1
        else:
            errors.append(outcome.report["planned_bytes"] / outcome.peak_bytes - 1)
    close = sum(abs(error) <= 0.1 for error in errors)
    print(f"\n{runs} combinations, {refused} refused and run again; {faults} failed or went over their ceiling")
    print(f"planned against measured: {close} of {len(errors)} within 10%, ", end="")
    print(f"from {min(errors):+.1%} to {max(errors):+.1%}, median {np.median(errors):+.1%}")
    return not faults and close == len(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("check", choices=["headline", "accuracy", "clips", "sweep"])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    bench = Bench(given.data, given.work, given.threads)
    checks = {
        "headline": lambda: headline(bench, given.models),
        "accuracy": lambda: accuracy(bench, given.models),
        "clips": lambda: clips(bench),
        "sweep": lambda: sweep(bench, given.models, given.runs, given.seed),
    }
    sys.exit(not checks[given.check]())


if __name__ == "__main__":
    main()
