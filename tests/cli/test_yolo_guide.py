"""The commands of docs/guides/yolo.md, in order, and the decoder of docs/detection.md."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import detectors
import edge_tta
import graphs
from media import write_video

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text())


def write_dataset(folder, scenes):
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for index, (pixels, boxes, classes) in enumerate(scenes):
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        shares = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / (pixels.shape[1::-1] * 2)
        np.savetxt(folder / "labels" / f"{index}.txt", np.column_stack([classes, shares]), "%g")
    (folder / "data.yaml").write_text(f"val: images\nnames: {list(detectors.NAMES)}\n")


def test_the_guide_runs_from_the_file_to_the_decision(tmp_path):
    scenes = [detectors.scene(index, scale=2) for index in range(24)]
    frames = [pixels for pixels, _, _ in scenes]
    detectors.onnx_file(tmp_path).rename(tmp_path / "best.onnx")
    write_video(tmp_path / "clear.mp4", frames)
    write_video(tmp_path / "evening.mp4", frames + [frame // 2 for frame in frames])
    write_dataset(tmp_path / "dataset", scenes[::6])
    script = "".join(
        [f'edge-tta() {{ {shlex.quote(sys.executable)} -m edge_tta "$@"; }}\n', *blocks("guides/yolo.md", "sh")]
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr

    records = map(json.loads, (tmp_path / "boxes.jsonl").read_text().splitlines())
    for record, (_, boxes, _) in zip(records, scenes, strict=True):
        found = {each["label"]: each["box"] for each in record["detections"]}
        assert np.allclose([found[name] for name in detectors.NAMES], boxes, atol=4)
    assert all((tmp_path / name).stat().st_size for name in ("boxes.mp4", "eval.html", "both.mp4", "evening.html"))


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
