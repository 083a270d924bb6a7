import numpy as np
import pytest
import torch

import edge_tta
import nets
import stripes
from edge_tta.evaluation import shifts
from edge_tta.evaluation.camera import belt
from edge_tta.methods.auto import Config
from edge_tta.methods.auto.glance import SPREAD, _glance
from edge_tta.methods.auto.statistics import Basis, Weights, pooled
from edge_tta.methods.auto.varied.changes import Alarm, Profile
from edge_tta.methods.auto.varied.learning import balanced, sharpening_gradient
from edge_tta.methods.auto.varied.reservoir import Reservoir, Waiting
from edge_tta.methods.auto.varied.scenes import Scenes, Watcher
from edge_tta_runtime.engine import Statistics

SMALL = stripes.pictures(40)[0]
IMAGES = np.kron(SMALL[:20], np.ones((1, 4, 4, 1), np.uint8))
DESCRIPTION = {"size": stripes.SIZE, "mean": stripes.MEAN, "std": stripes.STD}


@pytest.fixture(scope="module")
def method():
    with edge_tta.wrap(nets.tiny_net(), threads=1, **DESCRIPTION) as adapter:
        yield adapter.method


def test_the_gradient_is_that_of_the_entropy_of_logits_of_fixed_length(method):
    logits = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    centred = logits - logits.mean(1, keepdim=True)
    length = centred.norm(dim=1, keepdim=True)
    torch.distributions.Categorical(logits=centred / length * length.detach()).entropy().mean().backward()
    np.testing.assert_allclose(sharpening_gradient(method.task, logits.detach().numpy()), logits.grad, atol=1e-7)


def test_a_class_that_keeps_winning_loses_its_lead_in_the_loss():
    logits, state = np.tile(np.log(np.float32([0.7, 0.2, 0.1])), (16, 1)), {}
    for _ in range(200):
        adjusted = balanced(logits, state, 1.0, 4)
    np.testing.assert_allclose(np.exp(adjusted[0]), [0.7 / (0.7 + 1 / 15), 0.75, 0.6], atol=1e-3)


def test_only_a_class_far_ahead_of_the_typical_one_is_held_back_in_a_batch_of_little_diversity():
    many, few = np.float32([0.2, *[0.008] * 100]), np.float32([0.7, 0.2, 0.1])
    typical = 0.2**0.2 * 0.008**0.8
    for shares, expected in (many, [4 * typical, *many[1:]]), (few, few):
        adjusted = balanced(np.log(shares)[None], {"prediction": shares}, 0.0, 4)
        np.testing.assert_allclose(np.exp(adjusted[0]), expected, rtol=1e-4)


def test_statistics_move_by_the_shift_and_clean_frames_move_nothing(method):
    engine, frozen = method.engine, Weights.frozen(method.engine)
    (name,), first = (spec.name for spec in engine.info.inputs), slice(engine.info.batch_norms[0].channels)
    clean, faint = {name: SMALL[:16]}, {name: SMALL[:16] // 2}
    reference = engine.forward(clean, *frozen, 0.0, record=False).measured
    basis = Basis(engine, reference)
    unmoved = engine.forward(clean, *basis.frozen, 1.0, record=False).outputs["logits"]
    np.testing.assert_allclose(unmoved, engine.predict(clean, *frozen)["logits"], atol=2e-3)

    shifted = engine.forward(faint, *basis.frozen, 0.6, record=False)
    values, (mean, var) = basis.outward(Weights(basis.frozen.values, shifted.used))
    (m, v), (mc, vc), (mt, vt) = ((a[first], b[first]) for a, b in (frozen.statistics, reference, shifted.measured))
    gain = 1 + 0.6 * ((vt + 1e-5) / (vc + 1e-5) - 1)
    np.testing.assert_allclose(mean[first], mc + 0.6 * (mt - mc) - (mc - m) * np.sqrt(gain), atol=1e-4)
    np.testing.assert_allclose(var[first] + 1e-5, (v + 1e-5) * gain, rtol=1e-4)
    np.testing.assert_allclose(values, frozen.values, atol=1e-5)


def test_pooled_moments_are_those_of_all_the_samples():
    samples = np.random.default_rng(0).normal([[[0]], [[3]]], 1, (2, 50, 4))
    mean, var = pooled([Statistics(part.mean(axis=0), part.var(axis=0)) for part in samples])
    np.testing.assert_allclose([mean, var], [samples.mean(axis=(0, 1)), samples.var(axis=(0, 1))], rtol=1e-5)


def test_a_scene_is_known_again_through_heavy_noise_and_faint_contrast():
    scenes = Scenes()
    assert all(scenes.add(_glance(image).layout, 1) for image in IMAGES)
    for name in ("gaussian_noise", "contrast"):
        assert not any(scenes.add(_glance(shifts.apply(name, image, 4)).layout, 1) for image in IMAGES)


def test_cuts_are_told_from_movement():
    def cuts(frames):
        watcher = Watcher(SPREAD, Config())
        return [bool(keyframe and keyframe.is_cut) for keyframe in (watcher(_glance(frame)) for frame in frames)]

    assert cuts(np.repeat(IMAGES, 3, axis=0)) == [True, False, False] * len(IMAGES)
    riding = [view for *_, view in belt.ride(range(len(IMAGES)), IMAGES.__getitem__, np.random.default_rng(0))]
    assert not any(cuts(riding)[belt.FRAMES_EACH :])


@pytest.mark.parametrize(
    "frame",
    [np.ones(shape, np.uint8) for shape in [(1, 1, 1), (7, 300, 3), (28, 28, 1), (40, 33, 5)]]
    + [np.ones(shape, np.float32) for shape in [(5,), (8000,), (1, 32, 32), (2, 3, 4, 5)]],
)
def test_any_input_has_a_finite_signature(frame):
    seen = _glance((frame * np.random.default_rng(0).uniform(0, 200, frame.shape)).astype(frame.dtype))
    assert seen.signature.shape == SPREAD.shape
    assert np.isfinite(seen.signature).all() and np.isfinite(seen.layout).all()


def test_the_alarm_is_quiet_in_one_condition_and_quick_after_it():
    rng, profile, alarm = np.random.default_rng(0), Profile(SPREAD), Alarm()
    profile.add(rng.normal(0, SPREAD))
    for signature in rng.normal(0, SPREAD, (2000, len(SPREAD))):
        alarm.add(profile, signature, 3)
        profile.add(signature)
        assert alarm.level < 1
    for signature in rng.normal(0, SPREAD, (16, len(SPREAD))):
        alarm.add(profile, signature + 2 * SPREAD * (np.arange(len(SPREAD)) == 2), 3)
    assert alarm.level >= 1


def test_admission_does_not_favour_the_rare_and_unsure_answers():
    rng, reservoir = np.random.default_rng(0), Reservoir()
    for is_rare in (rng.random(400) < 0.05).tolist():
        reservoir.offer(Waiting({}, is_rare, 1.0), rng.uniform(0, 0.3) + 0.2 * is_rare, 0.7, batch=400)
    assert 250 < len(reservoir.waiting) < 310
    assert np.mean([each.found for each in reservoir.waiting]) < 0.02
