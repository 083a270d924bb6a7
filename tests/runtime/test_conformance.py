"""One contract for both engines, checked against float64 autograd."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import edge_tta
import subjects
from edge_tta_runtime.engine import Plan, Statistics, Storage
from edge_tta_runtime.info import Input, spans
from edge_tta_runtime.pytorch import TorchModel, saved
from subjects import distance, frames

BATCH = 6


@pytest.fixture(params=[*subjects.ENGINES, "tensor operations"])
def engine(request, monkeypatch):
    """The third is the PyTorch engine as it saves activations on CUDA, run on the CPU."""
    if request.param in subjects.ENGINES:
        return request.param
    monkeypatch.setattr(saved, "uses_kernels", lambda tensor: False)
    return "pytorch"


def opened(name, engine, trainable=None, **settings):
    model = subjects.model(name, engine)
    trainable = model.info.affine if trainable is None else trainable
    plan = Plan("gradients", BATCH, trainable, tuple(model.info.outputs), **settings)
    return contextlib.closing(model.open(plan, 1))


def run(running, batch, values=None, **settings):
    values = running.source_values if values is None else values
    return running.forward(batch, values, running.source_statistics, **settings)


def slopes(recording):
    return {
        name: np.random.default_rng(len(name)).standard_normal(output.shape, np.float32)
        for name, output in recording.outputs.items()
    }


def gradient(running, batch, **settings):
    recording = run(running, batch, **settings)
    return running.backward(recording, slopes(recording))


def autograd(name, running, batch, values, shares=(), statistics=None):
    """The outputs, the parameters, and the statistics that each batch norm measured and used."""
    net, seen, outputs = subjects.reference(name), [], {}
    parameters = [net.get_parameter(each.name) for each in running.plan.trainable]
    nn.utils.vector_to_parameters(torch.tensor(values).double(), parameters)
    sizes = [layer.channels for layer in running.info.batch_norms]
    prior = torch.tensor(np.stack(statistics or running.source_statistics)).double()

    def blended(norm, x, index):
        measured = torch.stack([x.mean((0, 2, 3)), x.var((0, 2, 3), unbiased=False)])
        mean, var = used = prior.split(sizes, dim=1)[index].lerp(measured, float(shares[index]))
        seen.append(torch.stack([measured, used]))
        return ((x.movedim(1, -1) - mean) / (var + norm.eps).sqrt() * norm.weight + norm.bias).movedim(-1, 1)

    for index, layer in enumerate(running.info.batch_norms):
        norm = net.get_submodule(layer.name)
        norm.forward = lambda x, norm=norm, index=index: blended(norm, x, index)
    net.head.register_forward_pre_hook(lambda _, given: outputs.update(features=given[0]))
    returned = net(*subjects.tensors(batch))
    outputs |= {key.replace("out", "logits"): returned[key] for key in returned} if isinstance(returned, dict) else {}
    outputs.setdefault("logits", returned)
    return outputs, parameters, seen


def moved(running):
    return running.source_values + np.random.default_rng(0).normal(0, 0.03, running.source_values.shape).astype("f")


@pytest.mark.parametrize("name", subjects.SUBJECTS)
def test_both_engines_describe_a_model_alike(name):
    wrapped, bundle = (subjects.model(name, engine).info for engine in subjects.ENGINES)
    for field in ("inputs", "outputs", "parameters", "layers"):
        assert getattr(wrapped, field) == getattr(bundle, field)
    shapes = {key: value.shape for key, value in subjects.reference(name).named_parameters()}
    assert {parameter.name: parameter.shape for parameter in wrapped.parameters} == shapes


@pytest.mark.parametrize("name", subjects.SUBJECTS)
def test_predictions_use_the_values_and_statistics_given(name, engine):
    batch = frames(name, 2 * BATCH + 1)
    with opened(name, engine, subjects.model(name, engine).info.parameters) as running:
        source = running.source_statistics
        for given in [(running.source_values, source), (moved(running), Statistics(source.mean + 0.1, 2 * source.var))]:
            expected = autograd(name, running, batch, given[0], [0] * 4, given[1])[0]
            found = running.predict(batch, *given)
            assert all(np.allclose(found[key], expected[key].detach(), atol=2e-4) for key in running.plan.outputs)
            aside = running.predict_aside({key: value[:1] for key, value in batch.items()}, *given)
            assert all(np.allclose(aside[key], expected[key][:1].detach(), atol=2e-4) for key in running.plan.outputs)


@pytest.mark.parametrize("part", ["affine", "parameters", "last"])
@pytest.mark.parametrize("name", subjects.SUBJECTS)
def test_gradients_of_every_output_flow_through_blended_statistics(name, part, engine):
    info, batch = subjects.model(name, engine).info, frames(name, BATCH - 1)
    shares = np.float32([0.7, 1, 0, 0.3][: len(info.batch_norms)])
    with opened(name, engine, getattr(info, part, info.affine[-2:])) as running:
        recording = run(running, batch, moved(running), share=shares)
        outputs, parameters, seen = autograd(name, running, batch, moved(running), shares)
        assert all(np.allclose(recording.outputs[key], outputs[key].detach(), atol=2e-4) for key in info.outputs)
        if seen:
            assert distance([recording.measured, recording.used], torch.cat(seen, dim=2)) < 1e-5
        loss = sum((outputs[key] * torch.tensor(slope)).sum() for key, slope in slopes(recording).items())
        expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])
        assert distance(running.backward(recording, slopes(recording)), expected) < 1e-4


def test_two_recordings_live_side_by_side_and_outputs_stay_the_callers(engine):
    first, second = frames("convolutional", BATCH, 1), frames("convolutional", 3, 2)
    with opened("convolutional", engine, recordings=2) as running:
        expected = gradient(running, first), gradient(running, second)
        recordings = run(running, first), run(running, second, slot=1)
        logits = recordings[0].outputs["logits"].copy()
        running.predict(second, moved(running), running.source_statistics)
        for index in (1, 0):
            assert distance(running.backward(recordings[index], slopes(recordings[index])), expected[index]) < 1e-6
        run(running, second)
        assert np.array_equal(recordings[0].outputs["logits"], logits)


@pytest.mark.parametrize("replay", [1, 4])
@pytest.mark.parametrize("name", ["transformer", "two"])
def test_recomputing_gives_the_same_gradient(name, replay, engine):
    with opened(name, engine) as saving, opened(name, engine, recompute=replay) as replaying:
        assert distance(gradient(replaying, frames(name, BATCH)), gradient(saving, frames(name, BATCH))) < 1e-5


@pytest.mark.parametrize(
    ("storage", "error", "shrinks"),
    [(Storage(8), 0.03, 3), (Storage(4), 0.2, 4), (Storage(2), 0.5, 6), (Storage(4, 0.25), 0.8, 6)],
)
def test_lossy_storage_saves_bytes_and_leaves_the_forward_pass_exact(engine, storage, error, shrinks):
    batch = frames("convolutional", BATCH)
    with opened("convolutional", engine) as exact, opened("convolutional", engine, storage=storage) as lossy:
        whole, packed = run(exact, batch), run(lossy, batch)
        assert distance(packed.outputs["logits"], whole.outputs["logits"]) < 1e-6
        assert sum(whole.saved_bytes.values()) > shrinks * sum(packed.saved_bytes.values())
        assert 0 < distance(lossy.backward(packed, slopes(packed)), exact.backward(whole, slopes(whole))) < error


def test_keep_ratios_are_scaled_down_to_the_plan(engine):
    with opened("convolutional", engine, storage=Storage(32, 0.2)) as running:
        batch, everything = frames("convolutional", BATCH), {layer.name: 1.0 for layer in running.info.batch_norms}
        planned = sum(run(running, batch).saved_bytes.values())
        assert 0.8 * planned < sum(run(running, batch, keep=everything).saved_bytes.values()) <= 1.02 * planned
        with opened("convolutional", engine) as exact:
            one = frames("convolutional", 1)
            assert distance(gradient(running, one, keep=everything), gradient(exact, one)) < 1e-5


def test_predictions_go_on_beside_a_learning_pass(engine):
    batch = frames("convolutional", BATCH)
    with opened("convolutional", engine) as running:
        served = moved(running), running.source_statistics
        logits, expected, found = running.predict(batch, *served)["logits"], gradient(running, batch), []
        learner = threading.Thread(target=lambda: found.extend(gradient(running, batch) for _ in range(10)))
        learner.start()
        while learner.is_alive():
            assert np.array_equal(running.predict(batch, *served)["logits"], logits)
        assert len(found) == 10 and all(distance(each, expected) < 1e-6 for each in found)


class Numbers(nn.Module):
    """A batch norm over four positions, and a linear layer over the same input."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm2d(1), nn.Linear(4, 2, bias=False)

    def forward(self, x):
        return {"logits": self.norm(x).flatten(1), "mixed": self.linear(x.flatten(1))}


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.BatchNorm2d(4), nn.BatchNorm2d(1)

    def forward(self, x):
        return self.norm(self.first(x.reshape(-1, 4, 1, 1)).reshape(-1, 1, 2, 2)).flatten(1)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    from edge_tta_runtime.bundle import Bundle

    models, inputs = {}, (Input("x", (1, 2, 2), "tensor"),)
    for kind in (Numbers, Stacked):
        path, net = tmp_path_factory.mktemp("numbers") / "numbers.etta", kind().eval()
        edge_tta.export(net, path, inputs=inputs, trainable="all")
        models[kind] = {"pytorch": TorchModel(net, inputs), "bundle": Bundle(path)}

    def worked(kind, engine, x, given, **settings):
        model = models[kind][engine]
        plan = Plan("gradients", 1, model.info.parameters, tuple(model.info.outputs))
        with contextlib.closing(model.open(plan, 1)) as running:
            recording = run(running, {"x": np.float32(x).reshape(1, 1, 2, 2)}, **settings)
            found = running.backward(recording, {key: np.float32([slope]) for key, slope in given.items()})
        return recording, {name: found[span] for name, span in spans(plan.trainable).items()}

    return worked


def test_worked_example_of_a_blend_with_the_source(numbers, engine):
    recording, _ = numbers(Numbers, engine, [0, 4, 0, 4], {"logits": [1] * 4}, share=0.1)
    assert np.concatenate(recording.used) == pytest.approx([0.2, 1.3])  # the batch's variance is the biased one
    assert recording.outputs["logits"][0, :2] == pytest.approx(np.array([-0.2, 3.8]) / np.sqrt(1.30001))


def test_worked_example_of_a_pruned_linear_layer(numbers, engine):
    _, found = numbers(Numbers, engine, [0.5, -3, 1, 2], {"mixed": [1, 2]}, keep={"linear": 0.5})
    assert found["linear.weight"].tolist() == [0, -3, 0, 2, 0, -6, 0, 4]


@pytest.mark.parametrize(
    ("keep", "d_scale", "dx"),
    [
        (1.0, 0.267261, (0.238626, -0.849508, 0.734967, -0.124085)),
        (0.5, -0.267261, (0.162266, -0.868598, 0.734967, -0.009545)),
    ],
)
def test_worked_example_of_a_pruned_batch_norm(numbers, engine, keep, d_scale, dx):
    # The first norm sees one value for each channel, so it keeps its source statistics and passes the input through.
    _, found = numbers(Stacked, engine, [1, 2, 3, 6], {"logits": [1, -1, 2, 0.5]}, keep={"norm": keep})
    assert [*found["norm.weight"], *found["norm.bias"]] == pytest.approx([d_scale, 2.5], abs=1e-5)
    assert found["first.bias"] == pytest.approx(dx, abs=1e-5)


def test_a_learning_job_may_predict_while_frames_are_served(engine):
    batch = frames("convolutional", 2)
    with opened("convolutional", engine) as running, ThreadPoolExecutor(2) as threads:
        choices = [running.source_values, moved(running)]

        def answers(values, times=200):
            return [running.predict(batch, values, running.source_statistics)["logits"] for _ in range(times)]

        alone = [answers(values, 1)[0] for values in choices]
        for expected, found in zip(alone, threads.map(answers, choices), strict=True):
            assert all(np.array_equal(expected, each) for each in found)
