"""Joins and splits without copies, and outputs that are written where the caller reads them, against autograd."""

import numpy as np
import pytest
import torch
from torch import nn

import edge_tta
from edge_tta.models.inputs import examples
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan


class Joins(nn.Module):
    """A split, a residual after an activation, a join, and two heads joined into one large output."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.mix = (
            nn.Sequential(nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.SiLU())
            for shape in ((3, 16, 3, 1, 1), (8, 8, 3, 1, 1), (24, 12, 1))
        )
        self.boxes, self.classes = nn.Conv2d(12, 20, 1), nn.Conv2d(12, 50, 1)

    def forward(self, x):
        first, second = self.stem(x).chunk(2, 1)
        x = self.mix(torch.cat([first, second, second + self.inner(second)], 1))
        return torch.cat([self.boxes(x), self.classes(x)], 1).permute(0, 2, 3, 1).flatten(1)


@pytest.fixture(scope="module")
def joins(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Joins().eval(), tmp_path_factory.mktemp("bundles") / "joins.etta"
    edge_tta.export(module, path, size=32, mean=(0, 0, 0), std=(1, 1, 1), task="regress")
    return module, Bundle(path)


def test_serving_runs_nothing_but_convolutions(joins):
    schedule = joins[1].schedule(Plan("frozen", 1), "serve")
    assert [op.kind for op in schedule.forward] == ["pixels", *["conv"] * 5]
    assert schedule.external == {schedule.outputs["logits"]}


@pytest.mark.parametrize("frames", [1, 3])
def test_answers_and_gradients_at_fixed_statistics_match_autograd(joins, frames):
    module, model = joins
    engine, batch = model.open(Plan("gradients", 3, model.info.affine), 2), examples(model.info.inputs, frames)
    state = engine.source_values, engine.source_statistics
    wanted = module(torch.from_numpy(batch["image"]).permute(0, 3, 1, 2) / 255)
    recording, upstream = engine.forward(batch, *state, 0.0), torch.randn(wanted.shape)
    for outputs in (engine.predict(batch, *state), recording.outputs):
        np.testing.assert_allclose(outputs["logits"], wanted.detach(), atol=1e-5)
    given = upstream.numpy().copy()
    slopes = torch.autograd.grad(wanted, [module.get_parameter(each.name) for each in model.info.affine], upstream)
    np.testing.assert_allclose(engine.backward(recording, {"logits": given}), torch.cat(slopes), atol=1e-3)
    assert np.array_equal(given, upstream)
    assert np.array_equal(recording.measured.var[:16], engine.forward(batch, *state, 1.0).measured.var[:16])


def test_an_answer_stays_as_it_is_while_any_view_of_it_is_held(joins):
    engine = joins[1].open(Plan("frozen", 1), 1)
    frames = examples(joins[1].info.inputs, 4)["image"]

    def answer(index):
        return engine.predict({"image": frames[index, None]}, engine.source_values, engine.source_statistics)["logits"]

    held = answer(0)[0, ::7]
    wanted = held.copy()
    places = {answer(index).ctypes.data for index in (1, 2, 3)}
    assert np.array_equal(held, wanted)
    assert len(places) == 1
