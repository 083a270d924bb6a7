import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import edge_tta
import nets
from edge_tta.models.inputs import examples, normalised

SHAPE = {"size": 32, "mean": nets.MEAN, "std": nets.STD}
ORT_PYTHON = os.environ.get("EDGE_TTA_ORT_PYTHON")


def test_plain_onnx_is_folded_and_answers_as_the_adapted_model_does(tiny_bundle, tmp_path):
    with edge_tta.load(tiny_bundle, "tent", batch_size=8, lr=0.05) as adapter:
        batch, inputs = examples(adapter.info.inputs, 8), adapter.info.inputs
        before = adapter(batch["image"][0]).logits
        for _ in range(3):
            adapter(batch["image"])
        adapter.save_state(tmp_path / "state")
        after = adapter(batch["image"][0]).logits
    edge_tta.export(nets.tiny_net(), tmp_path / "plain.onnx", format="onnx", state=tmp_path / "state", **SHAPE)
    model = onnx.load(tmp_path / "plain.onnx")
    onnx.checker.check_model(model)
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(
        ["logits"], {"image": normalised(inputs, batch)[0][:1]}
    )
    np.testing.assert_allclose(found[0], after, atol=1e-3)
    assert np.abs(after - before).max() > 0.1

    with pytest.raises(edge_tta.InputError, match="another model"):
        edge_tta.export(nets.tiny_net(11), tmp_path / "other.onnx", format="onnx", state=tmp_path / "state", **SHAPE)
    assert not (tmp_path / "other.onnx").exists()


STEP = """
import numpy as np
from onnxruntime.training import api
state = api.CheckpointState.load_checkpoint("out/checkpoint")
module = api.Module("out/training_model.onnx", state, "out/eval_model.onnx")
optimiser = api.Optimizer("out/optimizer_model.onnx", module)
optimiser.set_learning_rate(0.5)
entropy, logits = module.train()(np.load("images.npy"))
optimiser.step()
trained = {name: parameter.data for name, parameter in state.parameters if parameter.requires_grad}
np.savez("result.npz", entropy=entropy, logits=logits, **trained)
"""


@pytest.mark.skipif(not ORT_PYTHON, reason="needs onnxruntime-training in an environment of its own")
def test_a_step_of_onnxruntime_training_is_a_step_of_tent(tmp_path):
    images, module = torch.randn(6, 3, 32, 32), nets.tiny_net().train()
    np.save(tmp_path / "images.npy", images.numpy())
    edge_tta.export(nets.tiny_net(), tmp_path / "out", format="ort-training", trainable="last:3", **SHAPE)
    subprocess.run([ORT_PYTHON, "-I", "-c", STEP], cwd=tmp_path, check=True)
    result = dict(np.load(tmp_path / "result.npz"))

    logits = module(images)
    entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
    entropy.backward()
    np.testing.assert_allclose(result.pop("logits"), logits.detach(), atol=1e-3)
    assert result.pop("entropy") == pytest.approx(entropy.item(), abs=1e-4)
    assert set(result) == {f"{layer}.{kind}" for layer in ("4.bn1", "4.bn2", "6") for kind in ("weight", "bias")}
    for name, value in result.items():
        parameter = module.get_parameter(name)
        np.testing.assert_allclose(value, (parameter - 0.5 * parameter.grad).detach(), atol=1e-3)


@pytest.mark.parametrize("python", ["", "no-such-python", sys.executable])
def test_ort_training_without_its_package_says_how_to_get_it(tmp_path, monkeypatch, python):
    monkeypatch.setenv("EDGE_TTA_ORT_PYTHON", python)
    with pytest.raises(edge_tta.InputError, match="set EDGE_TTA_ORT_PYTHON"):
        edge_tta.export(nets.tiny_net(), tmp_path / "out", format="ort-training", **SHAPE)
    assert not list(tmp_path.iterdir())
