"""What `--calibrate` reads."""

import logging
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

import edge_tta
import graphs
from edge_tta.methods import preparation
from edge_tta.models import calibration
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Input, ModelInfo


def model(task="classify", shape=(2,)):
    return ModelInfo("m", "", (Input("image", (8, 8, 3)),), {"logits": shape}, (), (), ("dark", "light"), task=task)


def photo(path, level):
    path.parent.mkdir(exist_ok=True)
    Image.new("L", (12, 10), level).save(path)


def clip(path, levels):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", 25, width=16, height=16, pix_fmt="bgr0")
        for level in levels:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), level, np.uint8), "rgb24")))
        file.mux(stream.encode())
    return path


def levels(source, info):
    batch, classes = calibration.read(source, info)
    return batch["image"][:, 4, 4, 0].tolist(), classes


def test_a_long_clip_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_BYTES", 30 * 8 * 8 * 3)
    found, classes = levels(clip(tmp_path / "clear.mkv", range(100)), model())
    assert sorted(found) == list(range(0, 100, 4)) and classes is None


def test_photos_and_clips_keep_the_class_of_their_folder(tmp_path):
    photo(tmp_path / "dark" / "a.png", 10)
    photo(tmp_path / "light" / "b.png", 200)
    clip(tmp_path / "light" / "c.mkv", [210, 220, 230])
    found, classes = levels(tmp_path, model())
    assert sorted(zip(found, classes, strict=True)) == [(10, 0), (200, 1), (210, 1), (220, 1), (230, 1)]


def test_other_tasks_need_only_a_datasets_pictures(tmp_path):
    photo(tmp_path / "images" / "a.png", 90)
    photo(tmp_path / "masks" / "a.png", 1)
    (tmp_path / "tags.csv").write_text("file,dark,light\nimages/a.png,1,1\n")
    assert levels(tmp_path, model("segment", (2, 8, 8))) == ([90], None)
    assert levels(tmp_path / "tags.csv", model("multilabel")) == ([90], None)


@pytest.mark.parametrize(("name", "cause"), [("nowhere", "no file or folder"), ("coco.json", "needs no annotations")])
def test_what_holds_no_pictures_is_refused_before_the_model_is_opened(tmp_path, name, cause):
    (tmp_path / "coco.json").write_text("{}")
    with pytest.raises(edge_tta.InputError, match=cause):
        edge_tta.export("missing.onnx", tmp_path / "m.etta", calibrate=tmp_path / name)


def test_a_folded_file_gets_statistics_and_keeps_its_answers(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(preparation, "compute", lambda _, __, frames, ___: {"mine/views": frames["image"][:3]})
    source, clear = graphs.folded(), clip(tmp_path / "clear.mkv", range(0, 250, 25))
    with caplog.at_level(logging.WARNING, "edge_tta"):
        edge_tta.export(
            graphs.saved(source, tmp_path / "m.onnx"), tmp_path / "m.etta", calibrate=clear, **graphs.PIXELS
        )
    assert "holds 3 of your calibration pictures" in caplog.text
    assert [layer.has_statistics for layer in Bundle(tmp_path / "m.etta").info.batch_norms] == [True, True]
    with edge_tta.load(tmp_path / "m.etta", "frozen", threads=1) as adapter:
        batch, floats = graphs.frames(adapter.info)
        np.testing.assert_allclose(adapter(batch).logits, graphs.run(source, floats)[0], atol=1e-4)


def test_export_leaves_its_host_as_it_was(tmp_path):
    graphs.saved(graphs.folded(), tmp_path / "m.onnx")
    photo(tmp_path / "clear" / "a.png", 90)
    program = """import os, sys, edge_tta
os.environ.pop("OPENBLAS_NUM_THREADS", None)
edge_tta.export("m.onnx", "m.etta", mean=0, std=1, calibrate="clear")
print("OPENBLAS_NUM_THREADS" in os.environ, {"edge_tta.cli", "click", "torch"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "False set()\n", done.stderr
