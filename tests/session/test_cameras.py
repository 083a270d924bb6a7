"""Several cameras on one adapter, and learning for a host that answers by itself."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import toy
from edge_tta import Adapter, CeilingError, InputError
from edge_tta.session.scheduler import UpdateScheduler
from edge_tta_runtime.sizes import MIB
from toy import FRAME, Counting


class Hoarding(Counting):
    @classmethod
    def needs(cls, info, options):
        return replace(super().needs(info, options), extra_bytes=30 * MIB)


def make(size="200MiB", method=Counting, **options):
    return Adapter(toy.Model(), method, memory=size, **options)


def test_each_camera_learns_saves_and_resets_alone_on_one_engine(tmp_path):
    model = toy.Model()
    with Adapter(model, Counting, memory="200MiB") as adapter:
        gate, yard = adapter.camera("gate"), adapter.camera("yard")
        for camera in (gate, gate, gate, yard):
            camera(FRAME)
        assert adapter.camera("gate") is gate and len(model.engines) == 1
        assert (gate.method.values[0], yard.method.values[0]) == (4, 2)
        gate.save_state(tmp_path / "gate.state")
        gate.reset()
        assert (gate.method.values[0], yard.method.values[0]) == (1, 2)
        yard.load_state(tmp_path / "gate.state")
        assert yard.method.values[0] == 4
    report = adapter.report()
    assert (report["frames"], report["updates"], report["history"][-1]["frames"]) == (4, 4, 4)
    assert {name: own["frames"] for name, own in report["cameras"].items()} == {"gate": 3, "yard": 1}


def test_another_camera_steps_the_plan_down_and_the_others_keep_what_they_learnt():
    adapter = make("230MiB", Hoarding)
    gate = adapter.camera("gate")
    gate(FRAME)
    assert len(adapter.plan.trainable) == 4
    for name in ("yard", "door"):
        adapter.camera(name)(FRAME)
    assert len(adapter.plan.trainable) < 4 and adapter.plan.planned_bytes < 230 * MIB
    assert adapter.plan.parts["method"] >= 90 * MIB and set(gate.method.values) == {2}


def test_cameras_that_are_known_in_advance_are_planned_for_at_once():
    model = toy.Model()
    adapter = Adapter(model, Hoarding, memory="250MiB", cameras=["a", "b", "c"])
    assert len(model.engines) == 1 and 90 * MIB <= adapter.plan.parts["method"] < 91 * MIB


@pytest.mark.parametrize("name", ["", 3, None])
def test_a_cameras_name_is_text(name):
    with pytest.raises(InputError, match="name"):
        make().camera(name)


def test_a_reservation_that_one_camera_cannot_have_leaves_the_others_alone():
    adapter = make()
    with pytest.raises(CeilingError):
        adapter.camera("enormous").reserve("decoder", "1GiB")
    assert adapter.camera("gate")(FRAME).label == "b" and adapter.plan.level == "gradients"


def test_turns_at_learning_go_by_expected_gain_and_nobody_starves():
    scheduler, turns = UpdateScheduler(1.0, background=True), []
    for _ in range(40):
        release = threading.Event()
        for _ in range(3):  # frames that arrive while a job is at work
            for name, gain in (("calm", 1), ("foggy", 4)):
                scheduler.submit(name, release.wait, lambda _, name=name: turns.append(name), gain)
        release.set()
        scheduler.wait()
    assert turns.count("foggy") > 2 * turns.count("calm") > 4
    scheduler.close()


def test_observe_returns_while_learning_goes_on_and_takes_its_own_copy():
    started, release, seen = threading.Event(), threading.Event(), []

    class Slow(Counting):
        def step(self):
            seen.append(int(self.last.max()))
            started.set()
            release.wait(20)

    with make(method=Slow) as adapter:
        buffer = np.zeros_like(FRAME)
        for value in (1, 2, 3):
            buffer[:] = value
            adapter.observe(buffer)
            assert started.wait(20)
        buffer[:] = 4
        release.set()
        adapter._runtime.observer.wait()
    assert seen == [1, 3]


def test_a_bad_observed_frame_is_reported():
    with make() as adapter, pytest.raises(InputError, match="uint8"):
        adapter.observe(FRAME.astype(float), wait=True)
