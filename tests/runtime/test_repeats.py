"""A letterbox's bars through whole graphs, against PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import edge_tta
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.graph.repeats import link_repeats

SIDE = 48


class Branches(nn.Module):
    """A split, a residual and a join, and then something that may or may not leave repeated rows as they are."""

    def __init__(self, between):
        super().__init__()
        self.stem, self.inner, self.mix = (
            nn.Sequential(nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.SiLU())
            for shape in ((3, 16, 3, 2, 1), (8, 8, 3, 1, 1), (24, 12, 1))
        )
        self.between, self.last = between, nn.Conv2d(12, 12, 3, 1, 1)

    def forward(self, x):
        first, second = self.stem(x).chunk(2, 1)
        x = self.mix(torch.cat([first, second, second + self.inner(second)], 1))
        return self.last(self.between(x)).flatten(1)


RAMP = torch.linspace(0, 1, SIDE // 2)[:, None]
BETWEEN = {
    "nothing": (lambda x: x, 5),
    "a term for each row": (lambda x: x + RAMP, 4),
    "a transposition": (lambda x: x.transpose(2, 3), 4),
    "other rows": (lambda x: x.permute(0, 2, 3, 1).reshape(-1, 36, 16, 12).permute(0, 3, 1, 2), 4),
    "a crop": (lambda x: x[:, :, 5:], 4),
    "a join of rows": (lambda x: torch.cat([x, x], 2), 4),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_answers_hold_as_the_bars_come_and_go(name, tmp_path):
    torch.manual_seed(0)
    between, linked = BETWEEN[name]
    module = Branches(between).eval()
    edge_tta.export(module, tmp_path / "m.etta", size=SIDE, mean=(0, 0, 0), std=(1, 1, 1), task="regress")
    model = Bundle(tmp_path / "m.etta")
    plan = Plan("gradients", 1, model.info.affine)
    schedule, engine = model.schedule(plan, "serve"), model.open(plan, 2)
    assert len(link_repeats(schedule.forward, schedule.buffers, model.arrays.__getitem__)) == linked
    state = engine.source_values, engine.source_statistics
    for top, bottom in [(20, 20), (0, 0), (31, 3), (SIDE, 0)]:
        image = np.random.default_rng(top).integers(0, 255, (1, SIDE, SIDE, 3), np.uint8)
        image[:, :top] = image[:, SIDE - bottom :] = 114
        wanted = module(torch.from_numpy(image).permute(0, 3, 1, 2) / 255).detach()
        batch = {"image": image}
        for outputs in (engine.predict(batch, *state), engine.forward(batch, *state, 0.0).outputs):
            np.testing.assert_allclose(outputs["logits"], wanted, atol=1e-5)
