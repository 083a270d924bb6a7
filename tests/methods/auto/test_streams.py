"""`auto` on whole streams, with a network that has really been trained."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import edge_tta
import stripes
from edge_tta.evaluation import shifts
from edge_tta_runtime.errors import InputError

DESCRIPTION = {"size": stripes.SIZE, "mean": stripes.MEAN, "std": stripes.STD}
CLEAN, LABELS = stripes.pictures(600)
FAINT = np.array([shifts.apply("contrast", image, 4) for image in CLEAN])
NOISY = np.array([shifts.apply("gaussian_noise", image, 3, seed) for seed, image in enumerate(CLEAN)])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("stripes") / "stripes.etta"
    edge_tta.export(stripes.network(), path, **DESCRIPTION)
    return path


@pytest.fixture
def auto(bundle):
    with edge_tta.load(bundle, threads=1) as adapter:
        yield adapter


@pytest.fixture(scope="module")
def frozen(bundle):
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        yield adapter


def logits(adapter, frames):
    return np.array([adapter(frame).logits for frame in frames])


def accuracy(adapter, frames, labels=LABELS):
    return (logits(adapter, frames).argmax(axis=1) == labels[: len(frames)]).mean()


def events(adapter):
    return [event["kind"] for event in adapter.report()["events"]]


def held(images, frames):
    """Each image as a shot from a fixed camera with a little sensor noise."""
    shots = np.repeat(images, frames, axis=0)
    return np.clip(shots + np.random.default_rng(0).integers(-1, 2, shots.shape), 0, 255).astype(np.uint8)


def test_a_shift_is_reported_and_undone_with_under_half_of_the_frames_back_propagated(auto, frozen):
    assert accuracy(auto, FAINT) > accuracy(frozen, FAINT) + 0.3
    assert "shift" in events(auto)
    assert 0 < auto.report()["backward_frames"] <= len(FAINT) / 2


def test_clean_frames_get_the_frozen_answers_and_no_backward_pass(auto, frozen):
    np.testing.assert_allclose(logits(auto, CLEAN), logits(frozen, CLEAN), atol=1e-4)
    assert auto.report()["backward_frames"] == 0


def test_the_frozen_answers_return_within_a_few_frames_of_the_shift_ending(auto, frozen):
    logits(auto, FAINT[:300])
    np.testing.assert_allclose(logits(auto, CLEAN[:100])[6:], logits(frozen, CLEAN[6:100]), atol=1e-4)
    assert events(auto)[-2:] == ["change", "clear"]


def test_a_condition_that_returns_is_recalled(auto):
    for frames in (FAINT[:200], NOISY[:200], FAINT[200:220]):
        logits(auto, frames)
    assert "seen before" in [e["message"] for e in auto.report()["events"] if e["kind"] == "change"][-1]


def test_a_fixed_camera_gains_from_its_one_scene_without_a_gradient_step(auto, frozen):
    scores = []
    for index in range(12):
        auto.reset()
        shot, labels = held(FAINT[index : index + 1], 40), np.repeat(LABELS[index], 40)
        scores.append([accuracy(adapter, shot, labels) for adapter in (auto, frozen)])
    adapted, unadapted = np.mean(scores, axis=0)
    assert adapted > unadapted + 0.3
    assert auto.report()["updates"] == 0


def test_a_subject_that_moves_before_a_camera_gets_the_frozen_answers(auto, frozen):
    """Each step makes a new scene, and all of them share one unusual look. That is content, not a shift."""
    strip = shifts.apply("contrast", np.concatenate(CLEAN[LABELS == 1][:24], axis=1), 0.3)
    footage = np.array([strip[:, left : left + stripes.SIZE] for left in range(0, 700, 2)])
    np.testing.assert_allclose(logits(auto, footage), logits(frozen, footage), atol=1e-4)
    assert auto.report()["updates"] == 0


def test_a_looped_clip_does_not_drift(auto):
    clip, labels = held(FAINT[:8], 10), np.repeat(LABELS[:8], 10)
    laps = [accuracy(auto, clip, labels) for _ in range(25)]
    assert min(laps[-5:]) >= laps[1]


@pytest.mark.parametrize("fault", ["blank", "garbled", "frozen"])
def test_bad_frames_are_reported_and_teach_nothing(auto, fault):
    logits(auto, FAINT[:100])
    bad = {
        "blank": np.full((60, 32, 32, 3), 17, np.uint8),
        "garbled": np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8),
        "frozen": np.repeat(FAINT[99:100], 60, axis=0),
    }[fault]
    before = auto.method.state()
    logits(auto, bad)
    for key in ("values.offset", "adapted"):
        np.testing.assert_array_equal(auto.method.state()[key], before[key])
    assert [fault in e["message"] for e in auto.report()["events"] if e["kind"] == "bad_frame"] == [True]


@pytest.mark.parametrize("poison", [50.0, np.nan])
def test_a_collapsed_model_is_dropped_and_learnt_again(auto, poison):
    logits(auto, FAINT[:200])
    condition = auto.method._tracker.current
    values = condition.learnt.values.copy()
    values[-24:] += poison * (np.arange(24) == 3)  # one feature swamps the classifier
    condition.learnt = replace(condition.learnt, values=values)
    assert np.isfinite(logits(auto, FAINT[200:500])).all()
    assert "recovery" in events(auto)
    assert accuracy(auto, FAINT[500:], LABELS[500:]) > 0.8


def test_a_batch_gets_the_answers_that_its_frames_would_one_by_one(auto):
    singly = logits(auto, FAINT[:150])
    auto.reset()
    np.testing.assert_allclose(
        np.concatenate([auto(FAINT[i : i + 50]).logits for i in (0, 50, 100)]), singly, atol=1e-3
    )


def test_a_saved_state_answers_at_once_as_the_saver_would(auto, bundle, tmp_path):
    logits(auto, FAINT[:200])
    auto.save_state(tmp_path / "camera.state")
    with edge_tta.load(bundle, threads=1) as resumed:
        resumed.load_state(tmp_path / "camera.state")
        np.testing.assert_allclose(resumed(FAINT[200]).logits, auto(FAINT[200]).logits, atol=1e-4)


@pytest.mark.parametrize("key", ["adapted", "profile", "contrast", "trials", "frames/image"])
def test_a_state_of_the_wrong_shape_is_refused(auto, key):
    logits(auto, FAINT[:10])
    state = auto.method.state()
    key = next(name for name in state if name.startswith(key.split("/")[0]))
    with pytest.raises(ValueError, match=r"shape|unpack"):
        auto.method.restore(state | {key: state[key][..., :-1]})


@pytest.mark.parametrize("options", [{"lr": 0}, {"background": True}])
def test_statistics_alone_and_background_learning_gain_too(bundle, frozen, options):
    with edge_tta.load(bundle, threads=1, **options) as adapter:
        logits(adapter, FAINT[:100])
        adapter._learner.wait()
        assert accuracy(adapter, FAINT) > accuracy(frozen, FAINT) + 0.3


def test_with_no_budget_for_learning_the_frozen_model_answers(bundle, frozen):
    with edge_tta.load(bundle, threads=1, adapt_budget=0) as adapter:
        np.testing.assert_allclose(logits(adapter, FAINT[:60]), logits(frozen, FAINT[:60]), atol=1e-4)


def test_memory_stays_flat_while_conditions_come_and_go(auto):
    def lap():
        for frames in (FAINT, NOISY, CLEAN):
            logits(auto, frames[:110])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    sizes = [lap() for _ in range(3)]
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 128 << 10


def test_calibration_makes_its_images_the_meaning_of_clean(tmp_path):
    edge_tta.export(stripes.network(), tmp_path / "m.etta", calibrate=FAINT[:128], **DESCRIPTION)
    with edge_tta.load(tmp_path / "m.etta", threads=1) as adapter:
        logits(adapter, FAINT[128:200])
        assert adapter.method._gate.benefit < 0
        logits(adapter, NOISY[:100])
        assert adapter.method._gate.benefit > 0


def test_a_network_without_batch_norm_learns_once_it_is_less_sure_than_when_calibrated():
    heavy = np.array([shifts.apply("gaussian_noise", image, 4, seed) for seed, image in enumerate(CLEAN[:300])])
    network = stripes.network("group")
    with edge_tta.wrap(network, "frozen", threads=1, **DESCRIPTION) as frozen:
        confidence = frozen(CLEAN).confidence
        sure = CLEAN[confidence > np.quantile(confidence, 0.6)]  # this toy doubts many clean frames too
        assert frozen(heavy).confidence.mean() < frozen(sure).confidence.mean() - 0.15
    with edge_tta.wrap(network, threads=1, calibrate=sure[100:], **DESCRIPTION) as adapter:
        logits(adapter, sure[:100])
        assert adapter.report()["updates"] == 0
        logits(adapter, heavy)
        assert adapter.report()["updates"] > 0


def test_a_learning_rate_out_of_range_is_refused(bundle):
    with pytest.raises(InputError, match="lr"):
        edge_tta.load(bundle, lr=-1)
