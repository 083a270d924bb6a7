import json
import threading
from dataclasses import replace

import numpy as np
import pytest

import toy
from edge_tta import Adapter, CeilingError, EdgeTTAError, InputError
from edge_tta.memory import governor, system
from edge_tta.memory.ceiling import Ceiling
from edge_tta.session import state
from edge_tta_runtime.sizes import MIB
from toy import FRAME, Counting


@pytest.fixture(autouse=True)
def still_process(monkeypatch):
    """The test process's own size is not what these tests are about."""
    monkeypatch.setattr(system, "usage", lambda: system.Usage(30 * MIB, 30 * MIB, 20 * MIB))


@pytest.fixture
def machine(monkeypatch):
    """The machine's available memory, to be set at will and looked at before every frame."""
    figures = {"available": 1000 * MIB}
    monkeypatch.setattr(system, "available_bytes", lambda groups: figures["available"])
    monkeypatch.setattr(governor, "CHECK_SECONDS", 0)
    return figures


def make(size="200MiB", method=Counting, **options):
    return Adapter(toy.Model(), method, memory=size, **options)


def feed(adapter, count=1):
    return [adapter(FRAME) for _ in range(count)][-1]


def kinds(adapter):
    return [event["kind"] for event in adapter.report()["events"]]


def test_a_result_names_the_best_class_and_its_softmax_probability():
    result = feed(make())
    assert (result.class_id, result.label, result.mask) == (1, "b", None)
    assert result.confidence == pytest.approx(np.exp(8) / (1 + np.exp(8) + np.e))


def test_a_batch_gives_every_field_a_leading_axis():
    result = make()(np.stack([FRAME] * 5))
    assert result.class_id.tolist() == [1] * 5 and list(result.label) == ["b"] * 5
    assert result.confidence.shape == (5,) and result.logits.shape == (5, 3)


@pytest.mark.parametrize(
    "wrong",
    [{"threads": 0}, {"threads": 1.5}, {"seed": -1}, {"adapt_budget": 2}, {"adapt_budget": "half"}, {"colour": 1}],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        make(**wrong)


def test_the_ceiling_that_a_refusal_names_works_for_a_cameras_frames():
    with pytest.raises(CeilingError) as refusal:
        make("20MiB")
    camera_frame = np.zeros((480, 640, 3), np.uint8)
    assert make(refusal.value.needed_bytes)(camera_frame).label
    with pytest.raises(CeilingError):
        make(refusal.value.needed_bytes - 2 * MIB)(camera_frame)


def test_the_plan_is_the_same_when_the_start_up_size_jitters(monkeypatch):
    def parts(resident_bytes):
        monkeypatch.setattr(system, "usage", lambda: system.Usage(resident_bytes, resident_bytes, 0))
        return make(Ceiling("2GiB", whole_process=True)).plan.parts

    assert parts(52 * MIB - 200_000) == parts(52 * MIB + 200_000)
    assert parts(700 * MIB) == parts(700 * MIB + 400_000)
    assert parts(700 * MIB)["libraries"] >= 698 * MIB


def test_a_peak_that_loading_has_already_passed_is_refused(monkeypatch):
    monkeypatch.setattr(system, "usage", lambda: system.Usage(50 * MIB, 300 * MIB, 0))
    with pytest.raises(CeilingError) as refusal:
        make(Ceiling("256MiB", whole_process=True))
    assert feed(make(Ceiling(refusal.value.needed_bytes, whole_process=True))).label


def test_what_was_learnt_survives_a_step_down_and_up():
    adapter = make()
    feed(adapter, 3)
    adapter.reserve("decoder", "80MiB")
    assert [parameter.layer for parameter in adapter.plan.trainable] == ["third", "fourth"]
    feed(adapter, 2)
    adapter.reserve("decoder", "140MiB")
    assert adapter.plan.level == "frozen"
    adapter.reserve("decoder", 0)
    feed(adapter, governor.CALM_FRAMES)
    assert adapter.plan.level == "frozen"
    feed(adapter)
    assert adapter.method.values.tolist() == [5] * 4 + [7] * 4
    assert adapter.method.tens.tolist() == [40] * 4 + [60] * 4
    assert adapter.method.statistics.mean.tolist() == [6] * 8
    assert kinds(adapter) == ["step_down", "step_down", "step_up"]


def test_sizes_that_take_turns_do_not_make_the_plan_swing():
    adapter = make()
    for size in ["80MiB", "1MiB"] * governor.CALM_FRAMES:
        feed(adapter)
        adapter.reserve("decoder", size)
    assert kinds(adapter) == ["step_down"]


def test_a_reservation_that_cannot_fit_changes_nothing():
    adapter = make()
    feed(adapter, 2)
    with pytest.raises(CeilingError) as refusal:
        adapter.reserve("decoder", "190MiB")
    feed(adapter)
    assert adapter.method.values.tolist() == [4] * 8
    make(refusal.value.needed_bytes, reserve={"decoder": "190MiB"}).close()


def test_with_no_ceiling_the_plan_fits_what_is_available(machine):
    machine["available"] = 140 * MIB
    adapter = make(None)
    feed(adapter)
    assert adapter.plan.level == "gradients" and adapter.plan.planned_bytes < 140 * MIB


def test_a_machine_with_no_room_is_named_as_the_cause(machine):
    machine["available"] = 30 * MIB
    with pytest.raises(CeilingError, match="machine or its cgroup"):
        make("1GiB")


def test_a_machine_that_runs_short_gets_predictions_then_learning_again(machine, monkeypatch, caplog):
    adapter = make()
    feed(adapter, 2)
    machine["available"] = 0
    assert feed(adapter, 3).label and adapter.plan.level == "frozen"
    assert "short of memory" in caplog.text
    machine["available"] = 1000 * MIB
    feed(adapter)
    assert adapter.plan.level == "frozen"
    monkeypatch.setattr(governor, "CALM_SECONDS", 0)
    feed(adapter)
    assert adapter.method.values.tolist() == [4] * 8
    assert kinds(adapter) == ["step_down", "step_up"]


def test_a_process_that_outgrows_its_plan_steps_down(machine, monkeypatch):
    adapter = make(Ceiling("220MiB", whole_process=True))
    feed(adapter)
    monkeypatch.setattr(system, "usage", lambda: system.Usage(200 * MIB, 220 * MIB, 190 * MIB))
    feed(adapter, 3)
    assert kinds(adapter) == ["step_down"]


def test_a_host_programs_own_growth_changes_no_plan(machine, monkeypatch):
    adapter = make()
    monkeypatch.setattr(system, "usage", lambda: system.Usage(900 * MIB, 900 * MIB, 890 * MIB))
    feed(adapter, 3)
    assert kinds(adapter) == []


def test_state_moves_between_ceilings_by_parameter_name(tmp_path):
    path = tmp_path / "camera.state"
    tight, roomy = make("120MiB"), make()
    feed(tight, 2)
    tight.save_state(path)
    roomy.load_state(path)
    assert roomy.method.values.tolist() == [1] * 4 + [3] * 4
    assert roomy.method.tens.tolist() == [0] * 4 + [20] * 4
    feed(roomy)
    roomy.save_state(path)
    tight.load_state(path)
    feed(tight)
    tight.save_state(path)
    roomy.load_state(path)
    assert roomy.method.values.tolist() == [2] * 4 + [5] * 4


@pytest.mark.parametrize("asked", [False, True])
def test_camera_frames_are_saved_only_when_asked_for(tmp_path, asked):
    adapter = make()
    feed(adapter)
    adapter.save_state(tmp_path / "state", frames=asked)
    assert ("frames" in state.load(tmp_path / "state", toy.INFO, "counting").arrays) == asked


@pytest.mark.parametrize(
    "details", [{}, {"parameters": ["absent"]}, {"parameters": ["first.weight"]}, {"parameters": 3}]
)
def test_a_state_that_does_not_suit_changes_nothing(tmp_path, details):
    adapter = make()
    feed(adapter)
    state.save(tmp_path / "state", toy.INFO, "counting", {"values": np.zeros(5, np.float32)}, details)
    with pytest.raises(InputError, match="does not suit"):
        adapter.load_state(tmp_path / "state")
    assert adapter.method.values.tolist() == [2] * 8


def test_reset_also_forgets_layers_that_wait_for_a_step_up():
    adapter = make()
    feed(adapter, 3)
    adapter.reserve("decoder", "140MiB")
    adapter.reset()
    adapter.reserve("decoder", 0)
    feed(adapter, governor.CALM_FRAMES + 1)
    assert adapter.method.values.tolist() == [2] * 8


def test_a_closed_adapter_reports_but_does_nothing_else(tmp_path):
    with make() as adapter:
        feed(adapter, 4)
    adapter.close()
    assert json.loads(json.dumps(adapter.report()))["frames"] == 4
    for use in (lambda: feed(adapter), adapter.reset, lambda: adapter.save_state(tmp_path / "state")):
        with pytest.raises(EdgeTTAError, match="closed"):
            use()


def test_a_background_job_holds_up_neither_frames_nor_saving_nor_closing(tmp_path):
    started, cut_short = threading.Event(), []

    class Slow(Counting):
        def step(self):
            started.set()
            cut_short.append(self.engine.closed.wait(20))
            raise RuntimeError("the engine was closed")

    adapter = make(method=Slow, background=True)
    feed(adapter)
    assert started.wait(20)
    feed(adapter, 3)
    adapter.save_state(tmp_path / "state")
    adapter.close()
    assert cut_short == [True]


def test_no_budget_means_no_learning():
    adapter = make(adapt_budget=0)
    feed(adapter, 20)
    assert adapter.report()["updates"] == 0


@pytest.mark.parametrize(("size", "expected"), [("100MiB", 4), ("512MiB", 8), ("4GiB", 32)])
def test_a_small_ceiling_is_not_spent_on_threads(monkeypatch, size, expected):
    monkeypatch.setattr(system, "cores", lambda: 32)
    monkeypatch.setattr(system, "available_bytes", lambda groups: 8 << 30)
    assert make(size).threads == expected
    assert make(size, threads=16).threads == 16


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_a_change_of_plan_that_fails_loses_nothing(tmp_path, monkeypatch, failure):
    def refuse(*arguments):
        raise failure

    adapter = make()
    feed(adapter, 3)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(toy.Model, "open", refuse)
        adapter.reserve("decoder", "80MiB")
        try:
            feed(adapter)
        finally:
            adapter.save_state(tmp_path / "state")
    assert state.load(tmp_path / "state", toy.INFO, "counting").arrays["values"].tolist() == [4] * 8
    feed(adapter)
    assert adapter.method.values.tolist() == [5] * 4


def test_a_job_in_flight_cannot_undo_a_reset():
    release = threading.Event()

    class Committing(Counting):
        def __call__(self, inputs):
            self.learn_on_copy(lambda twin: (release.wait(20), twin.step()))
            return self.predict(inputs)

    adapter = make(method=Committing, background=True)
    feed(adapter)
    release.set()
    adapter.reset()
    release.clear()
    assert not feed(adapter).adapted and adapter.method.values.tolist() == [1] * 8
    release.set()
    adapter.close()


def test_a_method_that_would_rather_keep_early_layers_keeps_them():
    class Early(Counting):
        @classmethod
        def needs(cls, info, options):
            return replace(super().needs(info, options), prefers="early")

    adapter = make(method=Early, reserve={"decoder": "80MiB"})
    feed(adapter)
    assert [parameter.layer for parameter in adapter.plan.trainable] == ["first", "second"]


def test_compare_adds_the_frozen_answer_and_counts_those_that_changed():
    class Falling(Counting):
        def step(self):
            self.values = self.values - 0.5

    adapter = make(method=Falling, compare=True)
    results = [adapter(FRAME) for _ in range(3)]  # the second logit falls from 8 to 4 to 0, under the third's 1
    assert [(each.adapted, each.label, each.frozen.label) for each in results] == [
        (False, "b", "b"),
        (True, "b", "b"),
        (True, "c", "b"),
    ]
    report = adapter.report()
    assert (report["adapted_frames"], report["compared_frames"], report["changed_frames"]) == (2, 3, 1)
    assert report["found"] == {"b": 2, "c": 1}
