import numpy as np
import pytest

from edge_tta.evaluation.orders import ORDERS, faded

ITEMS = np.arange(2000)
LABELS = ITEMS % 40


def shots(order, frames):
    return ORDERS[order](ITEMS, LABELS, frames, np.random.default_rng(0))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("frames", [1, 777, 4500])
def test_an_order_gives_exactly_the_frames_asked_for(order, frames):
    assert sum(shot.frames for shot in shots(order, frames)) == frames


@pytest.mark.parametrize(("order", "low", "high"), [("shuffled", 0, 0.05), ("dirichlet", 0.7, 1)])
def test_every_item_comes_once_and_only_dirichlet_has_runs_of_a_class(order, low, high):
    items = [shot.item for shot in shots(order, len(ITEMS))]
    assert sorted(items) == ITEMS.tolist()
    assert low < (np.diff(LABELS[items]) == 0).mean() < high


def test_narrow_video_holds_shots_of_eight_classes():
    narrow = shots("narrow", 8000)
    assert len({LABELS[shot.item] for shot in narrow}) == 8
    assert all(8 <= shot.frames <= 72 for shot in narrow[:-1])


def test_a_gradual_shift_comes_on_holds_and_clears():
    strengths = [shot.strength for shot in faded(shots("filmed", 100))]
    assert strengths[0] < 0.05 and strengths[50] == 1 and strengths[-1] < 0.05
    assert np.abs(np.diff(strengths)).max() < 0.06
