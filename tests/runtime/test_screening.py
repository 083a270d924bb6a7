"""A detector's head, computed only where its scores pass, against PyTorch's whole output."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import edge_tta
from edge_tta.methods.frozen import Frozen
from edge_tta.tasks.detection import Detection, Head
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.graph import screening
from edge_tta_runtime.screened import Screen, Screened, is_finite

SIZE, CLASSES = (40, 56), 5
FRAMES = np.random.default_rng(0).integers(0, 255, (3, *SIZE, 3), np.uint8)


def block(inputs, outputs, kernel=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.BatchNorm2d(outputs), nn.SiLU())


class Pyramid(nn.Module):
    """With a `depth`, boxes have a branch of their own, as in YOLOv8. With none, one layer fills three anchors."""

    def __init__(self, depth):
        super().__init__()
        self.depth, self.levels = depth, nn.ModuleList([block(3, 24, 3, 2), block(24, 24, 3, 2)])
        self.joint = nn.ModuleList(nn.Conv2d(24, 3 * (5 + CLASSES), 1) for _ in range(2))
        self.boxes, self.scores = (
            nn.ModuleList(nn.Sequential(*(block(24, 24) for _ in range(depth)), nn.Conv2d(24, n, 1)) for _ in range(2))
            for n in (4, CLASSES)
        )

    def forward(self, x):
        rows = []
        for level, joint, boxes, scores in zip(self.levels, self.joint, self.boxes, self.scores, strict=True):
            x = level(x)
            cells = torch.cat([boxes(x), scores(x)], 1) if self.depth else joint(x)
            rows.append(cells.permute(0, 2, 3, 1).reshape(len(x), -1, 4 + CLASSES + (not self.depth)))
        return torch.cat(rows, 1)


class Scattered(Head):
    def boxes(self, code, rows):
        starts = np.stack([rows % 47, rows % 31], axis=1) + code[:, :2]
        return np.hstack([starts, starts + 4 + code[:, 2:]])


class Gated(Scattered):
    scoring = "objectness"


class Branched(Detection):
    head_class = Scattered


class Joint(Detection):
    head_class = Gated


@pytest.fixture(autouse=True)
def small_heads_are_screened(monkeypatch):
    monkeypatch.setattr(screening, "_LEAST_PRODUCTS", 1)


def exported(folder, depth, precision="fp32"):
    torch.manual_seed(0)
    module, path = Pyramid(depth), folder / "m.etta"
    images = torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        for _ in range(40):  # so that the statistics fit, and scores differ
            module(images)
        for joint, scores in zip(module.joint, module.scores, strict=True):
            joint.bias.view(3, -1)[:, 4:] += torch.tensor([-1.3] + [3] * CLASSES)
            scores[-1].bias -= 1.3
        wanted = module.eval()(images).numpy()
    task = Branched if depth else Joint
    edge_tta.export(module, path, size=SIZE, mean=(0, 0, 0), std=(1, 1, 1), task=task, precision=precision)
    return path, wanted


@pytest.mark.parametrize("depth", [0, 1, 2, 3])
@pytest.mark.parametrize("bar", [-np.inf, -0.9, np.inf])
def test_the_rows_that_pass_are_those_of_the_whole_output(tmp_path, depth, bar):
    path, wanted = exported(tmp_path, depth)
    screen = Screen(4, 4 + CLASSES if depth else 5, bar)
    engine = Bundle(path).open(Plan("frozen", 1, screen=screen), 2)
    served = engine.serve({"image": FRAMES}, engine.source_values, engine.source_statistics)
    for frame, whole in zip(served, wanted, strict=True):
        passed = np.flatnonzero(whole[:, screen.first : screen.end].max(axis=1) >= bar)
        assert np.array_equal(frame.rows, passed) and (np.isinf(bar) or 0 < len(passed) < len(whole))
        np.testing.assert_allclose(frame.values, whole[passed], atol=1e-4)
        np.testing.assert_allclose(np.asarray(frame), whole, atol=1e-4)


@pytest.mark.parametrize("spoilt", ["levels.1.1.bias", "boxes.0.1.1.bias"])
def test_values_that_are_not_finite_show(tmp_path, spoilt):
    model = Bundle(exported(tmp_path, 2, "int8")[0])
    trainable = tuple(each for each in model.info.affine if each.name == spoilt)
    engine = model.open(Plan("frozen", 1, trainable, screen=Screen(4, 4 + CLASSES, -0.9)), 1)
    for values, is_sound in ((engine.source_values, True), (engine.source_values * np.nan, False)):
        assert is_finite(engine.serve({"image": FRAMES}, values, engine.source_statistics)[0]) == is_sound


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("method", ["frozen", "auto"])
def test_logits_are_whole_whenever_they_are_read(tmp_path, depth, method):
    path, wanted = exported(tmp_path, depth)
    with edge_tta.load(path, method, compare=True) as adapter:
        lent = FRAMES.copy()
        single, late, batch = adapter(lent[0]), adapter(lent[1]), adapter(lent)
        lent[:] = 0
        assert isinstance(vars(single)["logits"], Screened) and len(single.boxes)
        np.testing.assert_allclose(single.frozen.logits, wanted[0], atol=1e-4)
        np.testing.assert_allclose(single.boxes, adapter.task.result(wanted[0], single.geometry).boxes, atol=1e-3)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(late)).logits, wanted[1], atol=1e-4)
    np.testing.assert_allclose(copy.deepcopy(batch).logits, wanted, atol=1e-4)
    assert type(late.logits) is np.ndarray and late.logits is late.logits


@pytest.mark.parametrize("depth", [0, 2])
def test_a_box_depends_neither_on_the_threshold_nor_on_what_was_read(tmp_path, depth):
    path, _ = exported(tmp_path, depth, "int8")
    with edge_tta.load(path, "frozen", iou=1, top_k=8000) as usual:
        first = usual(FRAMES[0])
        logits, second = first.logits, usual(FRAMES[0])
    assert np.array_equal(first.boxes, second.boxes) and np.array_equal(logits, second.logits)
    with edge_tta.load(path, "frozen", iou=1, top_k=8000, threshold=0.01) as lax:
        more = lax(FRAMES[0]).boxes
    assert 0 < len(first.boxes) < len(more) and np.array_equal(first.boxes, more[: len(first.boxes)])


def test_a_method_or_a_task_of_ones_own_gets_arrays(tmp_path):
    path, seen = exported(tmp_path, 0)[0], []

    class Looking(Frozen):
        def __call__(self, inputs):
            seen.append(logits := super().__call__(inputs))
            return logits

    class Reading(Joint):
        def result(self, logits, geometry):
            seen.append(logits)
            return super().result(logits, geometry)

    edge_tta.load(path, Looking)(FRAMES[0])
    edge_tta.export(Pyramid(0).eval(), path, size=SIZE, mean=(0, 0, 0), std=(1, 1, 1), task=Reading)
    edge_tta.load(path, "frozen")(FRAMES[0])
    assert len(seen) >= 2 and all(type(each) is np.ndarray for each in seen)
