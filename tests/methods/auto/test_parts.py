import numpy as np
import pytest
import torch

import stripes
from edge_tta.evaluation import shifts
from edge_tta.methods.auto.changes import Alarm, Profile
from edge_tta.methods.auto.glance import SPREAD, glance
from edge_tta.methods.auto.learning import sharpening_gradient
from edge_tta.methods.auto.pace import STEP, Pace
from edge_tta.methods.auto.scenes import Scenes, View

IMAGES = np.kron(stripes.pictures(20)[0], np.ones((1, 4, 4, 1), np.uint8))


def look(image):
    return glance({"image": image[None]})


def test_the_gradient_is_that_of_the_entropy_of_logits_of_fixed_length():
    logits = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    centred = logits - logits.mean(1, keepdim=True)
    length = centred.norm(dim=1, keepdim=True)
    torch.distributions.Categorical(logits=centred / length * length.detach()).entropy().mean().backward()
    np.testing.assert_allclose(sharpening_gradient(logits.detach().numpy()), logits.grad, atol=1e-10)


def test_only_the_surer_pixels_of_a_class_get_a_gradient():
    logits = np.zeros((1, 3, 1, 4), np.float32)
    logits[0, 0, 0], logits[0, 1] = (5, 4, 1, 0.9), 0.5
    assert np.abs(sharpening_gradient(logits)).sum(axis=1).astype(bool).ravel().tolist() == [True, True, False, False]


def test_a_scene_is_known_again_through_heavy_noise_and_faint_contrast():
    scenes = Scenes()
    assert [scenes.number(look(image).layout, False) for image in IMAGES] == [(i, True) for i in range(len(IMAGES))]
    for name in ("gaussian_noise", "contrast"):
        again = [scenes.number(look(shifts.apply(name, image, 4)).layout, False) for image in IMAGES]
        assert again == [(i, False) for i in range(len(IMAGES))]


@pytest.mark.parametrize(
    "frame",
    [np.ones(shape, np.uint8) for shape in [(1, 1, 1), (7, 300, 3), (28, 28, 1), (40, 33, 5)]]
    + [np.ones(shape, np.float32) for shape in [(5,), (8000,), (1, 32, 32), (2, 3, 4, 5)]],
)
def test_any_input_has_a_finite_signature(frame):
    seen = look((frame * np.random.default_rng(0).uniform(0, 200, frame.shape)).astype(frame.dtype))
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


def test_learning_slows_as_a_condition_settles_and_wakes_on_demand():
    pace = Pace()

    def frames_learnt(frames):
        learnt = 0
        for _ in range(frames):
            pace.earn(View(True, False, True, True, 0), useful=True)
            if pace.affords(STEP):
                pace.credit, learnt = pace.credit - STEP, learnt + 1
        return learnt

    early, _, late = frames_learnt(1000), frames_learnt(5000), frames_learnt(1000)
    pace.wake()
    assert late < early / 8 and 400 < early <= 500 and frames_learnt(1000) > 400
