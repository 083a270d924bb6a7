"""A fixed camera's life, with a detector that fog blinds, scored on the boxes that the test has drawn."""

import itertools
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import detectors
import edge_tta
from edge_tta.cli import main
from edge_tta.methods.auto.fixed.rehearsal import Rehearsal
from edge_tta.session import state
from edge_tta.tasks.detection.boxes import pairs

CLEAR, LEARNING = 130, 120  # frames
FOG, DUSK = (0.4, 110), (0.45, 0)  # a gain and a veil
DESCRIBED = {"size": detectors.SIZE, "resize": "stretch", "mean": (128 / 255,) * 3, "std": (64 / 255,) * 3}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("fixed"))


@pytest.fixture
def adapter(bundle):
    with edge_tta.load(bundle, threads=1, compare=True) as made:
        yield made


def frame(index, weather=(1, 0), step=0):
    pixels = np.roll(detectors.scene(index)[0], step, 1) * weather[0] + weather[1]
    return (pixels + np.random.default_rng(index).normal(0.5, 1, pixels.shape)).astype(np.uint8)


def play(camera, count, weather=(1, 0), step=0):
    return [camera(frame(index, weather, step)) for index in range(count)]


def recall(results):
    truths = (detectors.scene(index)[1:] for index in itertools.count())
    return np.mean(
        [len(pairs(each.boxes, each.class_ids, *truth)) / 2 for each, truth in zip(results, truths, strict=False)]
    )


def taught(camera):
    play(camera, CLEAR)
    play(camera, LEARNING, FOG)
    return camera


def kinds(camera):
    return [event["kind"] for event in camera.report()["events"]]


def test_fog_is_rehearsed_and_left_and_resumed(adapter):
    assert not any(each.adapted for each in play(adapter, CLEAR))
    play(adapter, LEARNING, FOG)
    results = play(adapter, 20, FOG)
    assert recall(results) > 0.9 and recall([each.frozen for each in results]) < 0.1
    report = adapter.report()
    assert sorted(kinds(adapter)) == ["change", "rehearsal", "shift", "view"]
    assert report["gauges"]["rehearsal_after"] > report["gauges"]["rehearsal_before"] + 0.3

    assert not any(each.adapted for each in play(adapter, 40))
    assert recall(play(adapter, 20, FOG)) > 0.9
    assert adapter.report()["updates"] == report["updates"]


def test_steps_that_teach_one_answer_to_everything_are_taken_back(adapter, monkeypatch):
    examine, descent, rates = Rehearsal.examine, Rehearsal._descent, []

    def blunted_at_first(self, weights):
        marks = examine(self, weights)
        return marks._replace(loss=0, agreement=1, contrast=-1) if len(rates) == 1 else marks

    monkeypatch.setattr(Rehearsal, "examine", blunted_at_first)
    monkeypatch.setattr(Rehearsal, "_descent", lambda *given: rates.append(given[-1]) or descent(*given))
    results = play(taught(adapter), 20, FOG)
    assert len(rates) == 2 and rates[0].any() and np.array_equal(rates[1], rates[0] / 2)
    assert recall(results) > 0.9 and adapter.report()["gauges"]["rehearsal_after"] < 1


def test_the_frozen_model_answers_each_keyframe_only_once_in_a_course(adapter, monkeypatch):
    answer, asked = Rehearsal._answer, []
    monkeypatch.setattr(Rehearsal, "_answer", lambda self, clear: asked.append(clear.tobytes()) or answer(self, clear))
    assert taught(adapter).report()["updates"] > len(asked) == len(set(asked))


def test_a_second_of_clear_frames_is_enough(adapter):
    play(adapter, 30), play(adapter, LEARNING, FOG)
    assert recall(play(adapter, 20, FOG)) > 0.9


def test_two_conditions_keep_their_own_values(adapter):
    play(taught(adapter), LEARNING, DUSK)
    assert recall(play(adapter, 20, FOG)) > 0.9 and recall(play(adapter, 20, DUSK)) > 0.9
    assert len(adapter.method.conditions()) == 2


@pytest.mark.parametrize("with_frames", [False, True])
def test_a_restart_resumes_at_once_and_needs_frames_only_for_a_new_condition(adapter, tmp_path, with_frames):
    taught(adapter).save_state(tmp_path / "state", frames=with_frames)
    assert (b"JFIF" in (tmp_path / "state").read_bytes()) == with_frames
    adapter.reset()
    adapter.load_state(tmp_path / "state")
    assert recall(play(adapter, 60, FOG)) > 0.9
    play(adapter, LEARNING, DUSK)
    assert (recall(play(adapter, 20, DUSK)) > 0.9) == with_frames
    assert not any(each.adapted for each in play(adapter, CLEAR))
    assert recall(play(adapter, 20, FOG)) > 0.9


def test_fold_lists_the_conditions_and_takes_the_one_that_is_chosen(adapter, bundle, tmp_path):
    play(taught(adapter), LEARNING, DUSK)
    adapter.save_state(tmp_path / "state")
    edge_tta.export(detectors.onnx_file(tmp_path, "v5"), tmp_path / "live.onnx", format="onnx-live")
    command = list(map(str, ["fold", bundle, tmp_path / "live.onnx", "--state", tmp_path / "state"]))
    done = CliRunner().invoke(main, [*command, "-o", str(tmp_path / "out.onnx")])
    assert done.exit_code == 2 and "2 conditions" in done.stderr and "2: " in done.stderr
    for number, weather in enumerate([FOG, DUSK], 1):
        folded = tmp_path / f"{number}.onnx"
        assert not CliRunner().invoke(main, [*command, f"--condition={number}", "-o", str(folded)]).exit_code
        edge_tta.export(folded, folded.with_suffix(".etta"))
        with edge_tta.load(folded.with_suffix(".etta"), "frozen") as fixed:
            np.testing.assert_allclose(*(each(frame(0, weather)).logits for each in (fixed, adapter)), atol=0.01)


def test_a_damaged_keyframe_is_refused(adapter, tmp_path):
    play(adapter, 40)
    adapter.save_state(tmp_path / "state", frames=True)
    saved = state.load(tmp_path / "state", adapter.info, "auto")
    saved.arrays["frames.view.jpeg"][:] = 0
    state.save(tmp_path / "state", adapter.info, "auto", *saved, include_frames=True)
    with pytest.raises(edge_tta.InputError, match="clear view is damaged"):
        adapter.load_state(tmp_path / "state")


def test_a_run_that_starts_in_fog_finds_the_clear_view_later(adapter):
    assert not any(each.adapted for each in play(adapter, 2 * CLEAR, FOG) + play(adapter, CLEAR))
    play(adapter, LEARNING, FOG)
    assert recall(play(adapter, 20, FOG)) > 0.9


def test_fog_that_gathers_slowly_does_not_become_the_clear_view(adapter):
    play(adapter, CLEAR)
    for index, share in enumerate(np.linspace(0, 1, 900)):
        adapter(frame(index, (1 - share * (1 - FOG[0]), share * FOG[1])))
    play(adapter, 80, FOG)
    assert recall(play(adapter, 20, FOG)) > 0.9
    assert not any(each.adapted for each in play(adapter, 20))


def test_a_nudge_changes_no_answer_and_does_not_stop_rehearsal(adapter):
    assert not any(each.adapted for each in play(adapter, CLEAR) + play(adapter, 80, step=3))
    results = play(adapter, LEARNING + 20, FOG, step=-4)[-20:]
    assert np.mean([len(each.boxes) >= 2 for each in results]) > 0.8


def test_another_view_gets_the_frozen_answers_even_in_the_same_fog(adapter):
    taught(adapter)
    for index in range(60):
        assert adapter(frame(index, FOG)).adapted and not adapter(frame(index, FOG)[::-1, ::-1]).adapted


def test_a_view_that_pans_is_left_alone(adapter):
    results = [adapter(frame(index, FOG if index > CLEAR else (1, 0), 2 * index)) for index in range(2 * CLEAR)]
    assert not any(each.adapted for each in results) and not kinds(adapter)


def test_a_view_is_known_for_fixed_although_its_parts_fill_much_of_it(adapter):
    for index in range(200):
        pixels = frame(0)
        height, width = (side // 5 for side in pixels.shape[:2])
        pixels[height:-height, width:-width] = [(230, 120, 20), (20, 60, 200), (120, 120, 120)][index // 4 % 3]
        adapter(pixels)
    assert kinds(adapter) == ["view"]


def test_one_frame_in_five_is_enough(adapter):
    for index in range(0, 700, 5):
        adapter.observe(frame(index, FOG if index > 250 else (1, 0)), wait=True)
    assert recall(play(adapter, 20, FOG)) > 0.9


def test_rehearsal_beside_a_live_stream(bundle):
    with edge_tta.load(bundle, threads=1, background=True) as adapter:
        play(adapter, CLEAR)
        for index in range(20_000):
            adapter(frame(index, FOG))
            time.sleep(0.001)
            if adapter.history.event_counts["rehearsal"]:
                break
        assert recall(play(adapter, 20, FOG)) > 0.9


def test_learning_with_no_time_says_so(bundle):
    with edge_tta.load(bundle, threads=1, adapt_budget=0) as adapter:
        assert not any(each.adapted for each in play(adapter, CLEAR) + play(adapter, 600, FOG))
        assert kinds(adapter).count("starved") == 1


def test_cameras_take_turns_and_one_that_stops_gives_way(adapter):
    stopped, *others = map(adapter.camera, "abc")
    play(stopped, CLEAR), play(stopped, 25, FOG)
    for index, camera in itertools.product(range(CLEAR + 2 * LEARNING), others):
        camera(frame(index, FOG if index >= CLEAR else (1, 0)))
    assert all(recall(play(camera, 20, FOG)) > 0.9 for camera in others)


def test_restore_false_turns_rehearsal_off(bundle):
    with edge_tta.load(bundle, restore=False) as adapter:
        assert not any(each.adapted for each in play(taught(adapter), 5, FOG))


def network(task):
    """Random weights. Its answers follow the squares, and fog changes them."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 12, 1), nn.BatchNorm2d(12)]
    head = [nn.Conv2d(12, 4, 1)] if task == "segment" else [nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(48, 4)]
    net = nn.Sequential(*layers, *head)
    with torch.no_grad():
        frames = torch.tensor(np.array([frame(index) for index in range(27)])).permute(0, 3, 1, 2) / 64 - 2
        for _ in range(60):
            outputs = net(frames).transpose(0, 1).flatten(1)
        net[-1].bias.sub_(outputs.mean(1)).mul_(4 / outputs.std(1))
        net[-1].weight.transpose(0, -1).mul_(4 / outputs.std(1))
    return net.eval()


def test_a_model_is_not_taught_to_see_a_part_that_has_been_taken_away():
    wave, part = np.cos(np.linspace(-3, 3, 128)), np.random.default_rng(0).integers(0, 128, (88, 20, 3))

    def table(index, has_part):
        pixels = np.full((128, 128, 3), 150.0) + 6 * (wave + wave[:, None])[..., None]
        pixels[85:] += 60
        if has_part:
            pixels[32:120, 60:80] = part
        return (pixels + np.random.default_rng(index).normal(0.5, 1, pixels.shape)).astype(np.uint8)

    with edge_tta.wrap(network("classify"), threads=1, task="classify", **DESCRIBED | {"size": 128}) as adapter:
        results = [adapter(table(index, index < CLEAR)) for index in range(CLEAR + LEARNING)]
        assert "change" in kinds(adapter) and not adapter.report()["updates"]
        assert not any(each.adapted for each in results)


@pytest.mark.parametrize("way", ["bundle", "wrap"])
@pytest.mark.parametrize("task", ["classify", "multilabel", "segment", "regress"])
def test_every_task_comes_nearer_to_its_clear_answers(task, way, tmp_path):
    described = {"task": task, **DESCRIBED}
    if way == "bundle":
        edge_tta.export(network(task), tmp_path / "net.etta", **described)
        adapter = edge_tta.load(tmp_path / "net.etta", threads=1, compare=True)
    else:
        adapter = edge_tta.wrap(network(task), threads=1, compare=True, **described)
    with adapter:
        wanted = [adapter.task.target(each.frozen.logits) for each in play(adapter, CLEAR)[:20]]
        play(adapter, LEARNING, FOG)
        results = play(adapter, 20, FOG)
    adapted = sum(
        adapter.task.distillation(each.logits, target)[0] for each, target in zip(results, wanted, strict=True)
    )
    frozen = sum(
        adapter.task.distillation(each.frozen.logits, target)[0] for each, target in zip(results, wanted, strict=True)
    )
    assert adapted < 0.6 * frozen
