"""Norms that are put back into a folded file, and the checks that such a file gets."""

import numpy as np
import onnx
import pytest

import edge_tta
import graphs
from edge_tta.exporting import checks, folded, trainable
from edge_tta.exporting.graphs import drop_final_activation, final_activation, to_onnx
from edge_tta.exporting.lowering import lower
from edge_tta.models.opening import OpenedModel
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.info import Input

IMAGE = (Input("image", (16, 16, 3), **graphs.PIXELS),)


def traced(model):
    return to_onnx(OpenedModel(model, IMAGE, None, "net"), [])


def lowered(trace):
    return lower(trace.proto, trace.info, trainable.select(trace.parameters, None, ()))


def logits(model, batch):
    engine = model.open(Plan("frozen", 1), 1)
    return engine.predict(batch, engine.source_values, engine.source_statistics)["logits"]


def test_hidden_convolutions_get_an_identity_that_serving_does_not_run(tmp_path):
    edge_tta.export(graphs.saved(graphs.folded(), tmp_path / "m.onnx"), tmp_path / "m.etta", **graphs.PIXELS)
    bundle = Bundle(tmp_path / "m.etta")
    assert [(each.name, each.has_statistics) for each in bundle.info.batch_norms] == [
        ("stem.norm", False),
        ("down.norm", False),
    ]
    batch, images = graphs.frames(bundle.info)
    np.testing.assert_allclose(logits(bundle, batch), graphs.run(graphs.folded(), images)[0], atol=1e-5)
    assert "norm" not in {op.kind for op in bundle.schedule(Plan("frozen", 1), "serve").forward}


def test_a_u_net_whose_exporter_left_the_norms_of_its_transposed_convolutions():
    text = """net (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) { a = Conv(x, down) c = Relu(a)
        d = ConvTranspose(c, up) e = BatchNormalization(d, scale, shift, m, v) f = Relu(e) y = Conv(f, head) }"""
    shapes = {"down": (4, 3, 3, 3), "up": (4, 4, 3, 3), "head": (4, 4, 1, 1), "scale": (4,), "shift": (4,), "m": (4,)}
    found = traced(graphs.parsed(text, **shapes, v=np.ones(4, np.float32))).parameters
    assert [each.name for each in found if each.kind == "scale"] == ["down.norm.weight", "scale"]


def test_calibration_records_clean_moments_and_changes_no_answer():
    trace = traced(graphs.folded())
    before = lowered(trace)
    batch, images = graphs.frames(before.info, 6)
    after = lowered(folded.calibrated(trace, before, batch))
    np.testing.assert_allclose(logits(after, batch), logits(before, batch), atol=1e-5)
    probe = graphs.folded()
    probe.graph.output.append(onnx.ValueInfoProto(name="c"))
    maps = np.concatenate([graphs.run(probe, image[None], outputs=["c"])[0] for image in images])
    span = after.info.statistics_spans["down.norm"]
    np.testing.assert_allclose(after.arrays["mean"][span], maps.mean((0, 2, 3)), atol=1e-4)
    np.testing.assert_allclose(after.arrays["var"][span], maps.var((0, 2, 3)), rtol=1e-4)
    assert all(layer.has_statistics for layer in after.info.layers)


def test_each_file_and_each_calibration_has_its_own_fingerprint():
    def fingerprint(seed, count):
        trace = traced(graphs.folded(seed))
        model = lowered(trace)
        return (
            folded.calibrated(trace, model, graphs.frames(model.info, count)[0]) if count else trace
        ).info.fingerprint

    assert len({fingerprint(0, 0), fingerprint(1, 0), fingerprint(0, 2), fingerprint(0, 3)}) == 4
    assert fingerprint(0, 2) == fingerprint(0, 2)


@pytest.mark.parametrize(
    ("middle", "restored"),
    [
        ("b = Relu(a) c = BatchNormalization(b, v, v, v, v)", 2),  # this one could not be folded, and the rest were
        ("b = BatchNormalization(a, v, v, v, v) c = Relu(b)", 0),
        ("b = InstanceNormalization(a, v, v) c = Relu(b)", 0),
    ],
)
def test_a_file_that_has_norms_is_judged_by_its_first_layer(middle, restored):
    text = f"net (float[1, 3, 8, 8] x) => (float[] y) {{ a = Conv(x, w) {middle} d = Conv(c, w) y = Conv(d, w) }}"
    assert len(folded.restore_norms(graphs.parsed(text, w=(3, 3, 1, 1), v=(3,)).graph)) == 2 * restored


@pytest.mark.parametrize(("ending", "name"), [("Sigmoid", "sigmoid"), ("LogSoftmax", "softmax"), ("Identity", None)])
def test_a_final_activation_is_named_and_can_be_taken_off(ending, name):
    model, image = graphs.folded(ending=ending), np.ones((1, 3, 16, 16), np.float32)
    assert final_activation(model.graph) == name
    drop_final_activation(model.graph)
    np.testing.assert_array_equal(graphs.run(model, image), graphs.run(graphs.folded(), image))


def test_a_gradient_that_is_missing_in_one_layer_is_caught(monkeypatch):
    trace, run = traced(graphs.folded()), checks._run
    model = lowered(trace)
    checks.check(model, trace)
    monkeypatch.setattr(checks, "_run", lambda m: (*run(m)[:2], run(m)[2] * (np.arange(40) >= 8)))
    with pytest.raises(edge_tta.EdgeTTAError, match="gradients differ") as raised:
        checks.check(model, trace)
    assert "wrap" not in str(raised.value)


def test_wrong_scores_show_beside_coordinates_that_are_far_larger():
    theirs = np.random.default_rng(0).random((1, 2000, 85)) * np.where(np.arange(85) < 4, 640, 1)
    ours = theirs * np.where(np.arange(85) == 4, 0.8, 1)
    assert checks._distance(ours, theirs) < 1e-3 < checks._output_distance(ours, theirs)
