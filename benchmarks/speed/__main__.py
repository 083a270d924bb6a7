"""edge-tta beside its peers, with equal threads and one instruction set for all. Prints the tables of docs/speed.md.

    python -m benchmarks.speed DATA WORK [--yolov8n FILE.onnx] [--chart FILE.svg]

DATA holds imagenet/labels.csv, detection/yolov5n.{onnx,pt} and detection/pets/pets.avi. WORK keeps streams, exports and
results, so a run of some suites or models adds to the tables of earlier ones. It needs openvino, nncf, ncnn, pnnx and
opencv-python-headless beside the `export` extra.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

from . import chart, materials, tables
from .race import TURNS, race
from .worker import HIDDEN

CLASSIFIERS = {
    "ResNet-18": "resnet18.tv_in1k",
    "ResNet-50": "resnet50.tv_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ViT-Small": "vit_small_patch16_224.augreg_in21k_ft_in1k",
}
DETECTORS = ["YOLOv5n", "YOLOv8n"]
SQUARE = " on square frames"
# The models of each suite, unless --models names others.
SUITES = {
    "frozen": [*DETECTORS, "YOLOv5n" + SQUARE, *CLASSIFIERS],
    "clip": DETECTORS,
    "rehearsal": ["YOLOv5n"],
    "video": ["ResNet-18", "ResNet-50", "MobileNetV2", "ViT-Small"],
    "tent": ["ResNet-50"],
}


def _job(builder, turn, method="frozen", batch=1, **rest):
    return {"builder": builder, "turn": turn, "method": method, "batch": batch, **rest}


def _ours(method, precision, turn, batch=1):
    return {f"edge-tta {method} {precision}": _job("contenders.ours", turn, method, batch, precision=precision)}


def _peer(name, precision, turn):
    return {f"{name} {precision}": _job("contenders." + name.lower().replace(" ", "_"), turn, precision=precision)}


def _pytorch(builder, method, batch, **rest):
    forms = {"default layout": (False, False), "channels last": (True, False), "channels last, compiled": (True, True)}
    return {
        f"PyTorch {method} ({form})": _job(builder, batch, method, batch, channels_last=last, compiled=compiled, **rest)
        for form, (last, compiled) in forms.items()
    }


def field(suite, options):
    """Jobs by name."""
    if suite == "frozen":
        found = _ours("frozen", "int8", 5) | _ours("frozen", "fp32", 3) | _peer("ncnn", "fp32", 3)
        for name in ("OpenVINO", "ONNX Runtime"):
            found |= _peer(name, "int8", 5) | _peer(name, "fp32", 3)
        return found
    if suite == "clip":
        return _ours("auto", "int8", materials.CLIP_FRAMES // TURNS) | _peer("OpenVINO", "int8", 16)
    if suite == "video":
        return _ours("auto", "int8", materials.VIDEO_FRAMES // TURNS) | _peer("ONNX Runtime", "fp32", 12)
    if suite == "rehearsal":
        peers = _pytorch(
            "learners.pytorch_rehearsal", "rehearsal", 1, checkpoint=str(options.data / "detection/yolov5n.pt")
        )
        return {"edge-tta rehearsal int8": _job("learners.our_rehearsal", 4, "rehearsal"), **peers}
    found = {}
    for method in options.methods:
        found |= _ours(method, "int8", 16, 16) | _ours(method, "fp32", 16, 16) | _pytorch("learners.pytorch", method, 8)
    return found


def shared(suite, title, options):
    """What every job of a race has in common. Makes whichever files are missing."""
    if (name := title.removesuffix(SQUARE)) in DETECTORS:
        source = options.data / "detection/yolov5n.onnx" if name == "YOLOv5n" else options.yolov8n
        model, calibration = name.lower(), materials.hd_frames(options.data, options.work)
    else:
        model, calibration = CLASSIFIERS[title], materials.shuffled(options.data, options.work)
        source = f"timm:{model}"
    stream = getattr(materials, suite)(options.data, options.work) if suite in ("clip", "video") else calibration
    stream = materials.square_frames(options.data, options.work) if name != title else stream
    files = materials.model_files(str(source), options.work / model, calibration)
    return {**files, **stream._asdict(), "model": model, "threads": options.threads}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--yolov8n", type=Path, help="its ONNX file at 640 x 640; without it that model is left out")
    parser.add_argument("--isa", nargs="+", choices=[*HIDDEN, "native"], default=["avx2", "avx512"])
    parser.add_argument("--suites", nargs="*", choices=SUITES, default=list(SUITES), help="none: only print the tables")
    parser.add_argument("--models", nargs="+", choices=SUITES["frozen"])
    parser.add_argument("--methods", nargs="+", choices=("tent", "eata"), default=["tent"], help="of the suite `tent`")
    parser.add_argument("--only", default="", help="a regular expression that contenders' names must match")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="write the headline chart here, as SVG")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    record = options.work / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    with (options.work / "contenders.log").open("w") as log:
        for suite in options.suites:
            for title in (each for each in options.models or SUITES[suite] if each != "YOLOv8n" or options.yolov8n):
                common = shared(suite, title, options)
                for isa in options.isa:
                    start, mask = time.monotonic(), isa != "native" and materials.cpuid_mask(options.work)
                    jobs = {name: job for name, job in field(suite, options).items() if re.search(options.only, name)}
                    rows = race({name: {**job, **common, "isa": isa, "mask": mask} for name, job in jobs.items()}, log)
                    results.setdefault(suite, {}).setdefault(isa, {})[title] = rows
                    record.write_text(json.dumps(results))
                    print(f"{suite}, {title}, {isa}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(tables.everything(results))
    if options.chart:
        options.chart.write_text(chart.draw(tables.headline(results)))


if __name__ == "__main__":
    main()
