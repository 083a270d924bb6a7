"""Decoding against worked examples, and each head's losses against finite differences."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import toy
from edge_tta import InputError, tasks
from edge_tta.preprocess.geometry import Geometry
from edge_tta.tasks import Settings
from edge_tta_runtime.info import Input

WHOLE = Geometry.whole(96, 64)
PYRAMID = {"grids": [[8, 12], [4, 6]], "strides": [8, 16]}
ANCHORS = {"anchors": [[[16, 16], [10, 30]], [[40, 24], [30, 60]]]}
HEADS = {  # the options, the rows, the numbers of a box, and the columns besides three classes
    "v5": ({"head": "anchored", **PYRAMID, **ANCHORS}, 240, 4, 1),
    "v8": ({"head": "anchor-free", **PYRAMID, "bins": 4, "nms": True}, 120, 16, 0),
    "v26": ({"head": "anchor-free", **PYRAMID, "bins": 1, "nms": False}, 120, 4, 0),
    "ssd": ({"head": "ssd", **PYRAMID, **ANCHORS, "weights": [10, 10, 5, 5]}, 240, 4, 1),
    "detr": ({"head": "detr"}, 20, 4, 1),
}
LARGE = {"head": "anchored", "grids": [[80, 80]], "strides": [8], "anchors": [[[10, 13], [16, 30], [33, 23]]]}


def task_of(options, shape, size=(64, 96), **settings):
    info = replace(toy.INFO, inputs=(Input("image", (*size, 3)),), outputs={"logits": shape})
    return tasks.of(tasks.assign(info, "detect", None, options), Settings(**settings))


def task(kind, **settings):
    options, rows, box, extra = HEADS[kind]
    return task_of(options, (rows, box + extra + 3), **settings)


def logit(p):
    return np.log(p / (1 - np.asarray(p)))


def v5_logits(*objects):
    """Each object is a row, its objectness, its class and that class's score. Its box is its anchor, on its cell."""
    logits = np.full((240, 8), -20, np.float32)
    logits[:, :4] = 0
    for row, objectness, class_id, score in objects:
        logits[row, [4, 5 + class_id]] = logit([objectness, score])
    return logits


def busy(kind, seed):
    """Mostly background, with a tenth of the rows likelier."""
    (_, rows, box, extra), rng = HEADS[kind], np.random.default_rng(seed)
    logits = rng.standard_normal((rows, box + extra + 3), np.float32)
    emptiness = np.where(rng.random((rows, 1)) < 0.15, -1, 6)
    if kind in ("ssd", "detr"):
        logits[:, [box if kind == "ssd" else -1]] += emptiness
    else:
        logits[:, box : box + 1 if extra else None] -= emptiness
    return logits


# Row 26 is the first anchor of the cell at line 1, column 1, and row 28 that of its neighbour. Row 207 is the second
# anchor at line 1, column 1 of the coarse level.
THREE = v5_logits((26, 0.9, 0, 0.9), (28, 0.8, 0, 0.5), (207, 0.5, 2, 0.6))


def test_a_worked_example_gives_its_boxes_in_the_callers_pixels():
    found = task("v5").result(THREE, WHOLE)
    assert found.boxes.tolist() == [[4, 4, 20, 20], [12, 4, 28, 20], [9, 0, 39, 54]]
    assert np.allclose(found.scores, [0.81, 0.4, 0.3]) and found.class_ids.tolist() == [0, 0, 2]
    letterboxed = Geometry(192, 48, (0, -40, 192, 88), (0, 0, 192, 48))  # the first two lie wholly in the bar
    assert task("v5").result(THREE, letterboxed).boxes.tolist() == [[18, 0, 78, 48]]


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({"threshold": 0.35}, [0.81, 0.4]),
        ({"threshold": 1}, []),
        ({"iou": 0.3}, [0.81, 0.3]),  # the neighbours share a third
        ({"classes": "2"}, [0.3]),
        ({"classes": [1]}, []),
        ({"top_k": 1}, [0.81]),
        ({"top_k": 1, "classes": 2}, [0.3]),
    ],
)
def test_settings_choose_among_the_boxes(settings, scores):
    assert task("v5", **settings).result(THREE, WHOLE).scores.tolist() == pytest.approx(scores)


def test_a_head_that_needs_no_nms_gets_it_only_when_asked():
    logits = np.full((120, 7), -20, np.float32)
    logits[13:15] = [[2, 1, 2, 1, 2, 1, -20], [2, 1, 2, 1, 0, -20, -20]]
    assert task("v26").result(logits, WHOLE).class_ids.tolist() == [0, 1, 0]
    assert task("v26", iou=0.45).result(logits, WHOLE).class_ids.tolist() == [0, 1]


def test_records_drawings_and_differences():
    detect = task("v5")
    found, fewer = detect.result(THREE, WHOLE), task("v5", top_k=2).result(THREE, WHOLE)
    first = {"box": [4, 4, 20, 20], "class_id": 0, "label": "0", "confidence": 0.81}
    assert json.loads(json.dumps(detect.record(found)))["detections"][0] == first
    assert detect.found(found) == ["0", "0", "2"] and detect.overlay(found).caption == "2 0, 1 2"
    assert detect.overlay(found).boxes[0] == ((4, 4, 20, 20), 0, "0 81%")
    assert not detect.differ(found, replace(found, boxes=found.boxes + 1))
    assert detect.differ(found, fewer) and detect.differ(fewer, found)
    assert detect.differ(found, replace(found, class_ids=found.class_ids[::-1]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", HEADS)
def test_a_frame_with_nothing_in_it_is_ordinary(kind):
    detect = task(kind)
    logits = np.full(detect.shape, np.nan, np.float32)
    found = detect.result(logits, WHOLE)
    assert found.boxes.shape == (0, 4) and found.confidence == 0 and detect.record(found) == {"detections": []}
    assert not detect.differ(found, found) and detect.agreement(logits, detect.target(logits)) == 1
    prediction = detect.prediction(logits[None])
    assert not prediction.counted.any() and not prediction.entropy_gradient().any()


@pytest.mark.parametrize("options", [LARGE, {**LARGE, "head": "ssd", "weights": [10, 10, 5, 5]}], ids=["v5", "ssd"])
def test_boxes_are_capped_within_the_planned_bytes(options):
    detect = task_of(options, (19200, 25), (640, 640), threshold=0)
    logits = np.random.default_rng(0).standard_normal(detect.shape, np.float32)
    tracemalloc.start()
    found = detect.result(logits, Geometry.whole(640, 640))
    json.dumps(detect.record(found))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.boxes) == 300 and (np.diff(found.scores) <= 0).all()
    assert peak + 2 * logits.nbytes <= detect.result_bytes


def slope(function, logits, direction, step=2e-3):
    return (function(logits + step * direction) - function(logits - step * direction)) / (2 * step)


@pytest.mark.parametrize("kind", HEADS)
def test_the_entropy_gradient_is_that_of_the_mean_over_boxes(kind):
    detect, logits = task(kind), np.stack([busy(kind, 0), busy(kind, 1)])
    prediction = detect.prediction(logits)
    gradient, count = prediction.entropy_gradient(), prediction.counted.sum()
    assert count == np.count_nonzero(gradient.any(axis=2)) > 4 and prediction.mean().shape == (detect.info.classes,)
    measured = slope(lambda x: detect.prediction(x).entropy.sum() / count, logits, np.sign(gradient))
    assert measured == pytest.approx(np.abs(gradient).sum(), rel=0.01)


@pytest.mark.parametrize("kind", HEADS)
def test_distillation_is_least_at_the_teacher_and_leads_there(kind):
    detect, teacher, student = task(kind), busy(kind, 0), busy(kind, 1)
    target = detect.target(teacher)
    loss, gradient = detect.distillation(teacher, target)
    assert abs(loss) < 1e-6 and np.abs(gradient).max() < 1e-6 and target.nbytes == detect.target_bytes < 25_000
    assert detect.agreement(teacher, target) == pytest.approx(1) and detect.agreement(student, target) < 0.4

    gradient = detect.distillation(student, target)[1]
    direction = np.sign(gradient) * np.random.default_rng(2).random(gradient.shape, np.float32)
    measured = slope(lambda x: detect.distillation(x, target)[0], student, direction)
    assert measured == pytest.approx((gradient * direction).sum(), rel=0.01)
    for step in np.geomspace(1, 0.01, 60):
        student -= np.float32(step) * np.sign(detect.distillation(student, target)[1])
    assert detect.agreement(student, target) > 0.9


def test_a_crowd_too_large_for_a_target_is_not_trained_away():
    detect = task_of(LARGE, (19200, 8), (640, 640))
    teacher = np.random.default_rng(0).standard_normal(detect.shape, np.float32)
    assert np.abs(detect.distillation(teacher, detect.target(teacher))[1]).max() < 1e-6


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (240, 8), "decoder of your own"),
        (HEADS["v5"][0], (241, 8), "do not make 241"),
        (HEADS["v5"][0], (240, 5), "none for the classes"),
        (HEADS["v5"][0], (240,), "a row for each candidate"),
        ({**HEADS["v5"][0], "strides": "wide"}, (240, 8), "Export it again"),
        ({"head": "anchor-free", **PYRAMID}, (120, 8), "bins"),
    ],
)
def test_options_that_do_not_fit_the_output_are_refused(options, shape, message):
    with pytest.raises(InputError, match=message):
        task_of(options, shape)
