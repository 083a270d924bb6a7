"""`auto` on streams of many different frames, with a network that has really been trained."""

import copy
import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import edge_tta
import stripes
from edge_tta.evaluation import shifts
from edge_tta.evaluation.camera import belt
from edge_tta.methods.auto.statistics import Weights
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


def riding(images):
    """The frames of a belt that carries the images past, and which of them have one in the middle."""
    _, scored, views = zip(*belt.ride(range(len(images)), images.__getitem__, np.random.default_rng(0)), strict=True)
    return np.array(views), np.array(scored)


@pytest.mark.parametrize("static", [0, 150], ids=["plain", "under a glare that stays put"])
def test_things_riding_past_with_no_cut_are_learnt_from(auto, frozen, static):
    (views, scored), labels = riding(CLEAN[:140]), np.repeat(LABELS[:140], belt.FRAMES_EACH)
    onset, glare = 30 * belt.FRAMES_EACH, static * np.linspace(0, 0.2, stripes.SIZE)[:, None, None]
    views[onset:] = 0.15 * views[onset:] + 100 + glare
    ours, theirs = (logits(adapter, views).argmax(axis=1) for adapter in (auto, frozen))
    np.testing.assert_array_equal(ours[:onset], theirs[:onset])
    late = scored & (np.arange(len(views)) > 2 * onset)
    assert (ours == labels)[late].mean() > (theirs == labels)[late].mean() + 0.25
    assert auto.report()["updates"] > 0
    assert events(auto).count("change") == 1


@pytest.mark.parametrize("order", ["each class in turn", "19 in 20 of one class"])
def test_a_true_run_of_one_class_is_no_shift_and_no_collapse(auto, frozen, order):
    common, rare = np.resize(np.flatnonzero(LABELS == 2), 400), np.flatnonzero(LABELS != 2)[:400]
    line = np.where(np.arange(400) % 20, common, rare)
    frames = CLEAN[np.argsort(LABELS, kind="stable") if order == "each class in turn" else line]
    np.testing.assert_allclose(logits(auto, frames), logits(frozen, frames), atol=1e-4)
    assert not {"shift", "recovery"} & set(events(auto))


def test_a_run_of_one_class_under_a_shift_keeps_what_was_learnt(auto, frozen):
    logits(auto, FAINT[:300])
    run = 300 + np.flatnonzero(LABELS[300:] == 4)
    assert accuracy(auto, FAINT[run], LABELS[run]) > 0.7
    assert "recovery" not in events(auto)


def test_a_few_views_that_take_turns_get_the_frozen_answers(auto, frozen):
    views = np.array([shifts.apply("contrast", image, 0.5) for image in CLEAN[:5]])
    frames = held(np.tile(views, (80, 1, 1, 1)), 1)
    np.testing.assert_allclose(logits(auto, frames), logits(frozen, frames), atol=1e-4)


def test_a_few_odd_frames_are_not_reported_as_a_change(auto):
    logits(auto, np.concatenate([CLEAN[:150], FAINT[150:154], CLEAN[154:250]]))
    assert not events(auto)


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
    for key in ("values.varied0", "varied0.statistics"):
        np.testing.assert_array_equal(auto.method.state()[key], before[key])
    assert [fault in e["message"] for e in auto.report()["events"] if e["kind"] == "bad_frame"] == [True]


@pytest.mark.parametrize("poison", [50.0, np.nan])
def test_a_collapsed_model_is_dropped_and_learnt_again(auto, poison):
    logits(auto, FAINT[:200])
    condition = auto.method._varied.condition
    values, statistics = copy.deepcopy(condition.learnt.weights)
    values[-24:] += poison * (np.arange(24) == 3)  # one feature swamps the classifier
    condition.learnt = replace(condition.learnt, weights=Weights(values, statistics))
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


def test_a_condition_from_before_a_restart_is_resumed(auto, bundle, frozen, tmp_path):
    for frames in (FAINT[:300], CLEAN[:150]):
        logits(auto, frames)
    auto.save_state(tmp_path / "camera.state")
    with edge_tta.load(bundle, threads=1, adapt_budget=0) as resumed:
        resumed.load_state(tmp_path / "camera.state")
        assert accuracy(resumed, FAINT[300:360], LABELS[300:]) > accuracy(frozen, FAINT[300:360], LABELS[300:]) + 0.3


@pytest.mark.parametrize("key", ["statistics", "profile", "contrast", "comparisons", "figures", "frames/"])
def test_a_state_of_the_wrong_shape_is_refused(auto, key):
    logits(auto, FAINT[:10])
    state = auto.method.state()
    key = next(name for name in state if key in name)
    with pytest.raises(ValueError, match=r"shape|unpack"):
        auto.method.restore(state | {key: state[key][..., :-1]})


@pytest.mark.parametrize("options", [{"lr": 0}, {"background": True}])
def test_statistics_alone_and_background_learning_gain_too(bundle, frozen, options):
    with edge_tta.load(bundle, threads=1, **options) as adapter:
        logits(adapter, FAINT[:100])
        adapter._runtime.scheduler.wait()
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


@pytest.fixture(scope="module")
def fine_tuned():
    """The same function, under stored statistics that are not those of its input, as after training a new head."""
    network, rng = copy.deepcopy(stripes.network()), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for norm in (layer for layer in network if isinstance(layer, torch.nn.BatchNorm2d)):
            spread = (norm.running_var + norm.eps).sqrt()
            offset, stretch = torch.randn((2, len(spread)), generator=rng)
            stretch = (0.7 * stretch).exp()
            norm.bias += norm.weight * offset
            norm.weight *= stretch
            norm.running_mean += offset * spread
            norm.running_var.copy_((spread * stretch) ** 2 - norm.eps)
    return network


@pytest.mark.parametrize("calibrate", [None, CLEAN[400:]], ids=["plain", "calibrated"])
def test_a_model_whose_stored_statistics_are_not_its_own_comes_to_no_harm(fine_tuned, frozen, calibrate):
    with edge_tta.wrap(fine_tuned, threads=1, calibrate=calibrate, **DESCRIPTION) as adapter:
        assert (logits(adapter, CLEAN[:400]).argmax(axis=1) != frozen(CLEAN[:400]).class_id).mean() <= 0.02
        gain = accuracy(adapter, FAINT[:300]) - accuracy(frozen, FAINT[:300])
    assert gain > (-0.02 if calibrate is None else 0.3)


@pytest.mark.parametrize("calibrated", [True, False], ids=["calibrated", "after clean frames"])
def test_a_network_whose_norms_were_folded_away_gains_too(frozen, tmp_path, calibrated):
    layers = list(stripes.network())
    for place in (6, 3, 0):
        layers[place : place + 2] = [torch.nn.utils.fuse_conv_bn_eval(*layers[place : place + 2])]
    calibrate = CLEAN[400:] if calibrated else None
    edge_tta.export(torch.nn.Sequential(*layers).eval(), tmp_path / "m.etta", calibrate=calibrate, **DESCRIPTION)
    with edge_tta.load(tmp_path / "m.etta", threads=1) as adapter:
        logits(adapter, CLEAN[: 0 if calibrated else 100])
        assert accuracy(adapter, FAINT[:300]) > accuracy(frozen, FAINT[:300]) + 0.3


def test_calibration_makes_its_images_the_meaning_of_clean(tmp_path):
    edge_tta.export(stripes.network(), tmp_path / "m.etta", calibrate=FAINT[:128], **DESCRIPTION)
    with edge_tta.load(tmp_path / "m.etta", threads=1) as adapter:
        assert not any(adapter(frame).adapted for frame in FAINT[128:300])


class WithMicrophone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes, self.ears = stripes.network(), torch.nn.Linear(64, stripes.CLASSES, bias=False)

    def forward(self, image, audio):
        return self.eyes(image) + self.ears(audio)


def test_a_silent_microphone_does_not_stop_learning(frozen):
    inputs = {"image": DESCRIPTION, "audio": (64,)}
    with edge_tta.wrap(WithMicrophone().eval(), threads=1, inputs=inputs) as adapter:
        frames = [{"image": image, "audio": np.zeros(64, np.float32)} for image in FAINT[:200]]
        assert accuracy(adapter, frames) > accuracy(frozen, FAINT[:200]) + 0.3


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
