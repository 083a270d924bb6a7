"""What the bundle engine does beyond exact gradients: lossy storage, depth, slots, replay, int8 and sharing."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import parser
from torch import nn

import edge_tta
import nets
from edge_tta.models.inputs import examples
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan, Storage
from edge_tta_runtime.info import spans


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return Bundle(tiny_bundle)


@pytest.fixture(scope="module")
def independent(tmp_path_factory):
    """No batch norm, and an operator that runs on ONNX Runtime."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Mish(), nn.Conv2d(8, 5, 3, 4), nn.AdaptiveAvgPool2d(1)
    path = tmp_path_factory.mktemp("bundles") / "independent.etta"
    edge_tta.export(nn.Sequential(*layers, nn.Flatten()), path, size=32, mean=nets.MEAN, std=nets.STD)
    return Bundle(path)


def step(model, frames=8, threads=2, keep=None, **changes):
    engine = model.open(replace(Plan("gradients", 8, model.info.affine), **changes), threads)
    recording = engine.forward(
        examples(model.info.inputs, frames), engine.source_values, engine.source_statistics, keep=keep
    )
    upstream = np.random.default_rng(0).standard_normal(recording.outputs["logits"].shape, np.float32)
    return recording, engine.backward(recording, {"logits": upstream})


def cosine(a, b):
    return a.ravel() @ b.ravel() / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("storage", "least", "fold"),
    [(Storage(8), 0.9999, 3), (Storage(4), 0.99, 5), (Storage(2), 0.9, 7), (Storage(4, 0.25), 0.85, 7)],
)
def test_lossy_storage_is_smaller_and_leaves_the_forward_pass_exact(model, storage, least, fold):
    (exact, wanted), (lossy, found) = step(model), step(model, storage=storage)
    assert np.array_equal(lossy.outputs["logits"], exact.outputs["logits"])
    assert cosine(found, wanted) > least
    assert sum(exact.saved_bytes.values()) > fold * sum(lossy.saved_bytes.values())


def test_sixteen_bit_buffers_halve_large_tensors_and_keep_the_gradient(model):
    assert cosine(step(model, bf16=True)[1], step(model)[1]) > 0.99
    full, half = (
        model.schedule(plan := Plan("statistics", 64), "measure").layout(64, each, plan.storage)
        for each in (False, True)
    )
    assert full.peak_bytes - half.peak_bytes == 64 * 32 * 32 * 16 * 2  # the first layer's output; the rest are small


@pytest.mark.parametrize("change", [{"threads": 1}, {"threads": 5}, {"drop_weights": True}, {"batch": 11}])
def test_results_do_not_depend_on_threads_or_on_where_things_lie(model, change):
    assert np.array_equal(step(model, **change)[1], step(model)[1])


def test_the_backward_pass_stops_at_the_shallowest_trainable_layer(model):
    deep = model.info.affine[-2:]
    recording, gradient = step(model, trainable=deep)
    assert list(recording.saved_bytes) == [deep[0].layer]
    assert "conv" not in {op.kind[:4] for op in model.schedule(Plan("gradients", 8, deep), "record").backward[1:]}
    assert np.array_equal(gradient, step(model)[1][spans(model.info.affine)[deep[0].name].start :])


def test_keep_ratios_are_scaled_down_together_to_fit_the_plan(model):
    first, *_, last = (layer.name for layer in model.info.batch_norms)
    planned = step(model, storage=Storage(32, 0.1))[0].saved_bytes
    greedy = step(model, storage=Storage(32, 0.1), keep={first: 1.0, last: 0.01})[0].saved_bytes
    assert greedy[first] < step(model)[0].saved_bytes[first] / 2
    assert greedy[last] < planned[last]


def test_two_recordings_and_a_prediction_do_not_disturb_each_other(model):
    engine = model.open(Plan("gradients", 8, model.info.affine, recordings=2), 2)
    batch, values, statistics = examples(model.info.inputs, 8), engine.source_values, engine.source_statistics
    first = engine.forward(batch, values, statistics)
    second = engine.forward({"image": batch["image"][:3]}, 2 * values, statistics, slot=1)
    engine.predict(batch, 3 * values, statistics)
    engine.backward(second, {"logits": second.outputs["logits"]})
    upstream = np.random.default_rng(0).standard_normal((8, 10), np.float32)
    assert np.array_equal(engine.backward(first, {"logits": upstream}), step(model)[1])
    with pytest.raises(ValueError, match="slot has been used"):
        engine.backward(first, {"logits": upstream})


def test_replay_gives_the_same_gradient_from_less_memory(independent):
    (whole, wanted), (replayed, found) = step(independent), step(independent, recompute=3)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    assert sum(replayed.saved_bytes.values()) < 0.4 * sum(whole.saved_bytes.values())


def test_int8_follows_float_in_outputs_and_gradients(model, tmp_path):
    edge_tta.export(nets.tiny_net(), tmp_path / "int8.etta", size=32, mean=nets.MEAN, std=nets.STD, precision="int8")
    quantised = Bundle(tmp_path / "int8.etta")
    (exact, wanted), (coarse, found) = step(model), step(quantised)
    assert any(array.dtype == np.int8 for array in quantised.arrays.values())
    assert cosine(coarse.outputs["logits"], exact.outputs["logits"]) > 0.999
    assert cosine(found, wanted) > 0.95


def test_a_host_programs_sessions_work_before_and_after_and_adapters_coexist(independent):
    text = '<ir_version: 8, opset_import: ["" : 17]> host (float[2] x) => (float[2] y) { y = Neg(x) }'

    def host():
        return onnxruntime.InferenceSession(parser.parse_model(text).SerializeToString())

    before, frames = host(), examples(independent.info.inputs, 4)["image"]
    with (
        edge_tta.load(independent.path, "tent", batch_size=4, lr=0.1) as one,
        edge_tta.load(independent.path, "frozen") as two,
    ):
        still = two(frames).logits
        one(frames)
        assert not np.allclose(one(frames).logits, still)
        assert np.array_equal(two(frames).logits, still)
        for session in (before, host()):
            assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
