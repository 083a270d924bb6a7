"""The commands of each page in docs/guides, in order, and the decoder of docs/detection.md."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

import detectors
import edge_tta
import graphs
from media import write_video

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text())


def follow(page, folder):
    script = "".join([f'edge-tta() {{ {shlex.quote(sys.executable)} -m edge_tta "$@"; }}\n', *blocks(page, "sh")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_dataset(folder, scenes):
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for index, (pixels, boxes, classes) in enumerate(scenes):
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        shares = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / (pixels.shape[1::-1] * 2)
        np.savetxt(folder / "labels" / f"{index}.txt", np.column_stack([classes, shares]), "%g")
    (folder / "data.yaml").write_text(f"val: images\nnames: {list(detectors.NAMES)}\n")


def test_the_yolo_guide_runs_from_the_file_to_the_decision(tmp_path):
    scenes = [detectors.scene(index, scale=2) for index in range(24)]
    frames = [pixels for pixels, _, _ in scenes]
    detectors.onnx_file(tmp_path).rename(tmp_path / "best.onnx")
    write_video(tmp_path / "clear.mp4", frames)
    write_video(tmp_path / "evening.mp4", frames + [frame // 2 for frame in frames])
    write_dataset(tmp_path / "dataset", scenes[::6])
    follow("guides/yolo.md", tmp_path)

    records = map(json.loads, (tmp_path / "boxes.jsonl").read_text().splitlines())
    for record, (_, boxes, _) in zip(records, scenes, strict=True):
        found = {each["label"]: each["box"] for each in record["detections"]}
        assert np.allclose([found[name] for name in detectors.NAMES], boxes, atol=4)
    assert all((tmp_path / name).stat().st_size for name in ("boxes.mp4", "eval.html", "both.mp4", "evening.html"))


def test_the_classifier_guide_runs_from_the_checkpoint_to_the_decision(tmp_path):
    rng, colours = np.random.default_rng(0), {"pass": (60, 160, 60), "fail": (160, 60, 60)}  # not in sorted order
    classes = np.arange(24) % 2
    blotches = rng.integers(90, size=(24, 8, 8, 3)).repeat(16, 1).repeat(16, 2)
    pictures = (np.array([*colours.values()])[classes, None, None] + blotches).astype("u1")
    torch.manual_seed(0)
    module = torchvision.models.mobilenet_v3_small(num_classes=2)
    batch = torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms(crop_size=96, resize_size=110)(
        torch.from_numpy(pictures).permute(0, 3, 1, 2)
    )
    optimiser = torch.optim.Adam(module.parameters())
    for _ in range(6):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(batch), torch.from_numpy(classes)).backward()
        optimiser.step()
    torch.optim.swa_utils.update_bn([batch], module)
    torch.save({"model": module.state_dict(), "optimizer": optimiser.state_dict()}, tmp_path / "best.pt")
    (tmp_path / "classes.txt").write_text("pass\nfail\n")
    for folder, light in {"val": 1, "site": 0.8}.items():
        for index, pixels in enumerate((pictures * light).astype("u1")):
            (place := tmp_path / folder / list(colours)[classes[index]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(place / f"{index}.png")
    write_video(tmp_path / "shift.mp4", [*pictures, *pictures // 2])
    printed = follow("guides/classifier.md", tmp_path)

    records = [json.loads(line) for line in (tmp_path / "shift.jsonl").read_text().splitlines()]
    assert [record["frozen"]["label"] for record in records[:24]] == ["pass", "fail"] * 12
    assert re.search(r"(?m)^clean +100.0 ", printed), printed
    assert all((tmp_path / name).stat().st_size for name in ("belt.html", "site.html", "both.mp4", "shift.html"))


def test_the_decoder_in_the_docs_reads_two_outputs(tmp_path):
    text = """cells (float[1, 3, 64, 96] image) => (float[1, 24, 4] boxes, float[1, 24, 2] classes) {
        a = Conv<strides=[16, 16]>(image, stem)  b = Relu(a)
        c = Conv(b, box, box_bias)  d = Reshape(c, flat)  boxes = Transpose<perm=[0, 2, 1]>(d)
        e = Conv(b, score, score_bias)  f = Reshape(e, flat)  classes = Transpose<perm=[0, 2, 1]>(f)
    }"""
    model = graphs.parsed(
        text,
        stem=np.full((1, 3, 16, 16), 1 / 768, np.float32),
        box=np.zeros((4, 1, 1, 1), np.float32),
        box_bias=np.float32([0.25, 0, np.log(2), 0]),
        score=np.float32([0, 10]).reshape(2, 1, 1, 1),
        score_bias=np.float32([-5, -5]),
        flat=np.array([0, 0, -1]),
    )
    defined, frame = {}, np.zeros((64, 96, 3), np.uint8)
    frame[16:32, 32:48] = 255
    exec(*blocks("detection.md", "python"), defined)
    path = graphs.saved(model, tmp_path / "cells.onnx")
    edge_tta.export(path, tmp_path / "cells.etta", task=defined["CellDetection"], mean=(0, 0, 0), std=(1, 1, 1))
    with edge_tta.load(tmp_path / "cells.etta", "frozen") as adapter:
        found = adapter(frame)
    assert np.allclose(found.boxes, [[28, 16, 60, 32]]) and found.class_ids.tolist() == [1]
