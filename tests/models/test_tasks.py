"""What export and wrap take a model's output to mean."""

import logging
import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edge_tta
import graphs
from edge_tta.models.opening import resolve
from edge_tta.tasks import Result, Task
from edge_tta_runtime.bundle import Bundle

MAP = """net (float[1, 3, 16, 16] image) => (float[1, {0}, 16, 16] map) {{
    a = Conv(image, w) b = Relu(a) map = Conv(b, v) }}"""


def exported(folder, model, **options):
    edge_tta.export(graphs.saved(model, folder / "m.onnx"), folder / "m.etta", **graphs.PIXELS, **options)
    return edge_tta.load(folder / "m.etta", "frozen", threads=1)


def dense(channels):
    return graphs.parsed(MAP.format(channels), w=(4, 3, 1, 1), v=(channels, 4, 1, 1))


@pytest.mark.parametrize(
    ("ending", "task", "settled", "field"),
    [
        ("Sigmoid", None, "multilabel", "scores"),
        ("Sigmoid", "regress", "regress", "output"),
        ("Softmax", "regress", "regress", "output"),
    ],
)
def test_the_answer_is_the_models_own_whatever_it_ends_in(tmp_path, ending, task, settled, field):
    model = graphs.folded(ending=ending)
    with exported(tmp_path, model, task=task) as adapter:
        batch, floats = graphs.frames(adapter.info)
        assert adapter.info.task == settled
        np.testing.assert_allclose(
            getattr(adapter(batch["image"][0]), field), graphs.run(model, floats)[0][0], atol=1e-5
        )


@pytest.mark.parametrize(("ending", "task"), [("Sigmoid", "classify"), ("Softmax", "multilabel")])
def test_one_activation_is_never_put_on_another(tmp_path, ending, task):
    with pytest.raises(edge_tta.InputError, match=f"ends in a {ending.lower()}"):
        exported(tmp_path, graphs.folded(ending=ending), task=task)


def test_an_output_that_could_be_two_things_needs_a_task(tmp_path):
    with pytest.raises(edge_tta.InputError, match=r"--task segment.*--task regress"):
        exported(tmp_path, dense(1))


@pytest.mark.parametrize(
    ("model", "options", "resize"),
    [
        (graphs.folded(), {}, "crop"),
        (graphs.folded(), {"task": "regress"}, "crop"),
        (graphs.folded(), {"resize": "letterbox"}, "letterbox"),
        (dense(3), {}, "stretch"),
        (dense(3), {"resize": "crop"}, "crop"),
    ],
)
def test_resizing_follows_the_task_and_export_ends_by_saying_so(tmp_path, caplog, model, options, resize):
    with caplog.at_level(logging.INFO, "edge_tta"):
        exported(tmp_path, model, name="gate", **options).close()
    info = Bundle(tmp_path / "m.etta").info
    assert (info.name, info.inputs[0].resize) == ("gate", resize)
    assert f"task: {info.task}" in caplog.text and f"16x16 RGB, resize {resize}" in caplog.text


def test_an_ultralytics_classifier_needs_no_options(tmp_path):
    model = graphs.folded(ending="Softmax")
    onnx.helper.set_model_props(
        model, {"task": "classify", "imgsz": "[16, 16]", "names": str(dict(enumerate("vwxyz")))}
    )
    source = resolve(graphs.saved(model, tmp_path / "m.onnx"))
    assert (source.labels, source.inputs[0].mean, source.inputs[0].std) == (tuple("vwxyz"), (0, 0, 0), (1, 1, 1))


def test_a_plain_file_from_export_describes_itself(tmp_path):
    options = {"labels": list("vwxyz"), "resize": "letterbox", **graphs.PIXELS}
    edge_tta.export(graphs.saved(graphs.folded(), tmp_path / "a.onnx"), tmp_path / "b.onnx", format="onnx", **options)
    first, again = resolve(tmp_path / "a.onnx", **options), resolve(tmp_path / "b.onnx")
    assert (again.inputs, again.labels) == (first.inputs, first.labels)


class Parts(Task):
    def result(self, logits, geometry):
        parts, start = {}, 0
        for name, shape in self.info.task_options["outputs"]:
            parts[name] = logits[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return Result(output=parts)


def test_a_task_of_ones_own_gets_every_output_of_a_file(tmp_path):
    text = """net (float[N, 3, 4, 4] image) => (float[N, 2, 4, 4] heat, float[N, 4] logits) {
        a = Conv(image, w) b = Relu(a) heat = Conv(b, v) c = GlobalAveragePool(b) logits = Flatten(c) }"""
    model = graphs.parsed(text, w=(4, 3, 1, 1), v=(2, 4, 1, 1))
    with exported(tmp_path, model, task=Parts) as adapter:
        batch, floats = graphs.frames(adapter.info)
        parts = adapter(batch["image"][0]).output
    for name, expected in zip(("heat", "logits"), graphs.run(model, floats), strict=True):
        np.testing.assert_allclose(parts[name], expected[0], atol=1e-5)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.norm(x)
        return {"heat": x[:, :2], "more": [x.mean((2, 3))]}


@pytest.mark.parametrize("saved", [False, True])
def test_a_task_of_ones_own_gets_every_output_of_a_module(tmp_path, saved):
    module, options = TwoHeads().eval(), {"task": Parts, "size": 4, **graphs.PIXELS}
    if saved:
        torch.export.save(torch.export.export(module, (torch.zeros(2, 3, 4, 4),)), tmp_path / "m.pt2")
    edge_tta.export(tmp_path / "m.pt2" if saved else module, tmp_path / "m.etta", **options)
    with edge_tta.load(tmp_path / "m.etta", "frozen", threads=1) as adapter:
        batch, floats = graphs.frames(adapter.info)
        parts = adapter(next(iter(batch.values()))[0]).output
        assert adapter.info.parameters[0].name == "norm.weight"
    np.testing.assert_allclose(parts["heat"], floats[0, :2], atol=1e-4)
    np.testing.assert_allclose(parts["more.0"], floats[0].mean((1, 2)), atol=1e-4)
    assert isinstance(module(torch.zeros(1, 3, 4, 4)), dict)


@pytest.mark.parametrize(
    ("problem", "task"), [("multi_label_classification", "multilabel"), ("regression", "regress"), (None, None)]
)
def test_hugging_faces_problem_type_names_the_task(problem, task):
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3, problem_type=problem)
    assert resolve(hf.ResNetForImageClassification(config), size=16, **graphs.PIXELS).task == task
