"""Results and losses of the tasks with one plain output, against worked examples and autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import toy
from edge_tta import InputError, tasks
from edge_tta.tasks import Settings


def task(name, shape=(3,), **settings):
    info = tasks.assign(replace(toy.INFO, outputs={"logits": shape}), name)
    return tasks.of(replace(info, labels=tuple("abc"[: info.classes])), Settings(**settings))


def logit(*scores):
    return np.log(np.float32(scores) / (1 - np.float32(scores)))


def test_a_clean_part_has_its_own_sigmoids_and_no_label():
    kind = task("multilabel", (2,))
    result = kind.result(logit(0.32, 0.006), None)
    assert kind.record(result) == {"scores": [0.32, 0.006], "labels": []}


@pytest.mark.parametrize(
    ("settings", "labels"),
    [({}, "cb"), ({"threshold": 0.3}, "cba"), ({"top_k": 1}, "c"), ({"classes": "a,b"}, "b"), ({"classes": [2]}, "c")],
)
def test_labels_are_those_over_the_threshold_best_first(settings, labels):
    assert task("multilabel", **settings).result(logit(0.4, 0.6, 0.9), None).labels == list(labels)


def test_a_classifier_answers_among_the_classes_asked_for_with_their_own_probabilities():
    result = task("classify", classes=["a", "c"], top_k=5).result(np.log(np.float32([0.1, 0.6, 0.3])), None)
    assert (result.label, result.labels) == ("c", ["c", "a"])
    assert [result.confidence, *result.scores] == pytest.approx([0.3, 0.3, 0.1])


def test_one_plane_is_a_mask_of_two_classes():
    result = task("segment", (1, 1, 3)).result(logit(0.2, 0.7, 0.9).reshape(1, 1, 3), None)
    assert result.mask.tolist() == [[0, 1, 1]] and result.confidence == pytest.approx((0.8 + 0.7 + 0.9) / 3)


def test_a_regression_is_recorded_as_it_is():
    kind = task("regress")
    assert kind.record(kind.result(np.float32([1.5, -2e-9, np.nan]), None)) == {"output": [1.5, -2e-9, None]}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("classify", {"threshold": 0.5}, "threshold means nothing"),
        ("regress", {"top_k": 1}, "top_k means nothing"),
        ("multilabel", {"classes": "d"}, "no class 'd'"),
        ("multilabel", {"classes": [3]}, "no class '3'"),
        ("multilabel", {"classes": []}, "empty"),
        ("multilabel", {"threshold": 50}, "from 0 to 1"),
        ("multilabel", {"top_k": 0}, "1 or more"),
    ],
)
def test_a_wrong_setting_is_named(name, settings, named):
    with pytest.raises(InputError, match=named):
        task(name, **settings)


@pytest.mark.parametrize(
    ("shape", "activation"), [((1,), None), ((1, 8, 8), None), ((2, 8, 8), "sigmoid"), ((4, 6), None)]
)
def test_an_output_that_could_be_several_things_asks_for_the_task(shape, activation):
    with pytest.raises(InputError, match="--task"):
        tasks.infer(shape, activation)


def test_a_bundle_cannot_choose_what_is_imported():
    with pytest.raises(InputError, match="--task"):
        tasks.of(replace(toy.INFO, task="this:Anything"))


@pytest.mark.parametrize(("name", "shape"), [("multilabel", (3,)), ("segment", (1, 2, 2))])
def test_the_entropy_of_sigmoids_and_its_gradient(name, shape):
    logits = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).mul(3).requires_grad_()
    entropy = functional.binary_cross_entropy_with_logits(logits, logits.sigmoid(), reduction="none").sum(1)
    prediction = task(name, shape).prediction(logits.detach().numpy())
    np.testing.assert_allclose(prediction.entropy, entropy.detach(), atol=1e-5)
    np.testing.assert_allclose(prediction.entropy_gradient(), torch.autograd.grad(entropy.mean(), logits)[0], atol=1e-5)
