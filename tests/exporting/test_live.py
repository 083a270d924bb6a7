"""ONNX files that take the adapted values as an input, or have them folded in, against our own engine."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import detectors
import edge_tta
import graphs
import nets
from edge_tta.models.inputs import examples
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan, Statistics
from edge_tta_runtime.live import live_values

FOLD = "import sys; sys.modules['torch'] = sys.modules['onnxruntime'] = None; from edge_tta.cli import main; main()"


def moved(bundle, skipped=2):
    """A stand-in frame, and our answer to it with all values but the first few moved, beside those values."""
    engine, rng = bundle.open(Plan("gradients", 1, bundle.info.parameters[skipped:]), 1), np.random.default_rng(0)
    values, mean, var = (
        array * rng.uniform(0.8, 1.2, array.shape).astype(np.float32) + np.float32(0.02)
        for array in (engine.source_values, *engine.source_statistics)
    )
    batch, image = graphs.frames(bundle.info)
    ours = engine.predict(batch, values, Statistics(mean, var))["logits"]
    return image, ours, live_values(bundle, engine.plan.trainable, values, Statistics(mean, var))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folded file's calibrated bundle, its live file, and a state with the answer that was served from it."""
    folder = tmp_path_factory.mktemp("live")
    source = graphs.saved(graphs.folded(ending="Softmax"), folder / "m.onnx")
    clean = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    edge_tta.export(source, folder / "m.etta", calibrate=clean, **graphs.PIXELS)
    edge_tta.export(source, folder / "live.onnx", format="onnx-live", **graphs.PIXELS)
    with edge_tta.load(folder / "m.etta", "tent", batch_size=4, lr=0.05, threads=1) as adapter:
        adapter(examples(adapter.info.inputs, 4)["image"])
        adapter.save_state(folder / "state")
        return folder, torch.from_numpy(adapter.method.predict(graphs.frames(adapter.info)[0])).softmax(1)


def test_a_live_file_answers_as_a_calibrated_bundle_does_and_keeps_its_softmax(files):
    live = onnx.load(files[0] / "live.onnx")
    onnx.checker.check_model(live, full_check=True)
    image, ours, values = moved(Bundle(files[0] / "m.etta"))
    assert values.shape == (2 * (8 + 12),)
    np.testing.assert_allclose(graphs.run(live, image, values)[0], torch.from_numpy(ours).softmax(1), atol=1e-5)


def test_a_device_without_pytorch_folds_a_state_in(files):
    folder, served = files
    arguments = ["fold", "m.etta", "live.onnx", "--state", "state", "-o", "out.onnx"]
    subprocess.run(
        [sys.executable, "-c", FOLD, *(str(folder / a) if "." in a or a == "state" else a for a in arguments)],
        check=True,
    )
    out, image = onnx.load(folder / "out.onnx"), graphs.frames(Bundle(folder / "m.etta").info)[1]
    assert [node.op_type for node in out.graph.node] == [
        node.op_type for node in graphs.folded(0, "Softmax").graph.node
    ]
    np.testing.assert_allclose(graphs.run(out, image)[0], served, atol=1e-5)
    assert np.abs(graphs.run(graphs.folded(0, "Softmax"), image)[0] - served.numpy()).max() > 1e-2


def test_values_are_never_folded_into_another_model_or_parametrisation(files, tmp_path):
    from edge_tta.exporting.live import fold

    folder, bundle = files[0], Bundle(files[0] / "m.etta")
    other = graphs.saved(graphs.folded(1), tmp_path / "other.onnx")
    edge_tta.export(other, tmp_path / "live.onnx", format="onnx-live", **graphs.PIXELS)
    for live, message in [(tmp_path / "live.onnx", "do not belong together"), (other, "--format onnx-live")]:
        with pytest.raises(edge_tta.InputError, match=message):
            fold(live, bundle.info, moved(bundle)[2], tmp_path / "out.onnx")
    with pytest.raises(edge_tta.InputError, match="edge-tta fold"):
        edge_tta.export(
            folder / "m.onnx", tmp_path / "out.onnx", format="onnx", state=folder / "state", **graphs.PIXELS
        )
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("kind", ["v5", "v8"])
def test_a_yolo_file_keeps_its_own_decoding_and_metadata(kind, tmp_path):
    bundle, source = Bundle(detectors.bundle(tmp_path, kind)), detectors.onnx_file(tmp_path, kind)
    edge_tta.export(source, tmp_path / "live.onnx", format="onnx-live")
    original, live = onnx.load(source), onnx.load(tmp_path / "live.onnx")
    image, _, values = moved(bundle)
    frozen = live_values(bundle, (), np.zeros(0), Statistics(bundle.arrays["mean"], bundle.arrays["var"]))
    np.testing.assert_allclose(graphs.run(live, image, frozen), graphs.run(original, image), atol=1e-4)
    assert not np.allclose(graphs.run(live, image, values), graphs.run(original, image), atol=1e-2)
    assert all(entry in live.metadata_props for entry in original.metadata_props)


def test_a_module_with_every_kind_of_norm(tmp_path):
    torch.manual_seed(0)
    maps = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.GroupNorm(2, 4), nn.Flatten()]
    module = nets.scrambled(nn.Sequential(*maps, nn.LayerNorm(16), nn.Linear(16, 5), nn.BatchNorm1d(5)))
    for name, form in [("m.etta", "bundle"), ("live.onnx", "onnx-live")]:
        edge_tta.export(module, tmp_path / name, format=form, size=4, **graphs.PIXELS)
    (image, ours, values), live = moved(Bundle(tmp_path / "m.etta")), onnx.load(tmp_path / "live.onnx")
    np.testing.assert_allclose(graphs.run(live, image, values)[0], ours, atol=1e-4)
    assert {entry.key: json.loads(entry.value) for entry in live.metadata_props}["task"] == "classify"
