import itertools

import pytest

from edge_tta_runtime import planner
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Needs, Storage
from edge_tta_runtime.errors import CeilingError, InputError
from edge_tta_runtime.graph import arena
from edge_tta_runtime.sizes import MIB, parse_size


@pytest.fixture(scope="module")
def choose(tiny_bundle):
    model = Bundle(tiny_bundle)
    needs = Needs(batch=256, min_batch=8, trainable=model.info.affine)
    return lambda ceiling: planner.choose(model, needs, ceiling, {"decoder": 10 * MIB}, 2)


def test_with_room_nothing_is_given_up(choose):
    plan = choose(1 << 40)
    assert (plan.batch, plan.storage, plan.bf16) == (256, Storage(32, 1.0), False)
    assert plan.summary.endswith("gave up nothing")


def test_each_lower_ceiling_gives_up_more_until_the_named_smallest_one(choose):
    plans = [choose(1 << 40)]
    with pytest.raises(CeilingError, match="smallest ceiling that works") as refusal:
        while True:
            plans.append(choose(plans[-1].planned_bytes - 1))
    assert [level for level, _ in itertools.groupby(plan.level for plan in plans)] == [
        "gradients",
        "statistics",
        "frozen",
    ]
    assert plans[1].batch == 256 and "exact activations" in plans[1].summary
    assert 0 <= refusal.value.needed_bytes - plans[-1].planned_bytes < MIB
    assert choose(refusal.value.needed_bytes).planned_bytes <= refusal.value.needed_bytes


def test_the_last_batch_comes_after_dropping_weights_and_before_giving_up_layers(tiny_bundle):
    model = Bundle(tiny_bundle)
    plans = list(planner.ladder(model, Needs("gradients", 16, 8, model.info.affine, last_batch=6)))
    place = [plan.batch for plan in plans].index(6)
    before, first, after = plans[place - 1 : place + 2]
    assert (before.batch, before.drop_weights, first.trainable) == (8, True, model.info.affine)
    assert after.batch == 6 and len(after.trainable) < len(first.trainable)


def test_buffers_share_memory_only_when_their_lives_do_not_overlap():
    lives = {"a": arena.Life(0, 1), "b": arena.Life(1, 2), "c": arena.Life(2, 3), "d": arena.Life(3, 4)}
    offsets, heights = arena.place({"a": 640, "b": 64, "c": 128, "d": 128}, lives, [("d", "c")], 5)
    assert offsets == {"a": 0, "b": 640, "c": 0, "d": 0}
    assert heights.tolist() == [640, 704, 704, 128, 128]


@pytest.mark.parametrize("text", ["256MiB", "256M", "256 mb", "0.25GiB", " 256m ", "262144k", 256 * MIB])
def test_sizes_read_as_people_type_them(text):
    assert parse_size(text) == 256 * MIB


@pytest.mark.parametrize("text", ["", "lots", "-1M", "0", "256", "1e3M", "256MiBs"])
def test_a_size_that_cannot_be_meant_is_refused(text):
    with pytest.raises(InputError, match="Write it like"):
        parse_size(text)
