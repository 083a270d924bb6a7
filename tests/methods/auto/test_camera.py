"""Restoring a fixed camera's frames, against the clean frames that the test has spoilt."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import edge_tta
import stripes
from edge_tta.methods.auto.camera import Restorer
from edge_tta.methods.auto.camera.noise import flicker
from edge_tta.methods.auto.glance import glance
from edge_tta_runtime.info import Input

PICTURES, LABELS = stripes.pictures(12)
VIEWS = np.array([Image.fromarray(picture).resize((131, 98), Image.BICUBIC) for picture in PICTURES])
VIEW = VIEWS[0]


def restored(frames):
    restorer = Restorer(Input("image", frames[0].shape))
    return np.array([restorer(frame, glance({"image": frame[None]})) for frame in frames])


def pixels(values):
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def noisy(frames, deviation):
    return pixels(frames + np.random.default_rng(0).normal(0, deviation, np.shape(frames)))


def held(view, frames):
    return np.repeat(view[None], frames, axis=0)


def fogged(frames, clear_frames=30):
    """Thicker towards the top, and at its thickest after as many frames again."""
    thickness = np.clip(np.arange(len(frames)) / clear_frames - 1, 0, 1)[:, None, None, None]
    return pixels(frames * (1 - 0.8 * thickness) + thickness * np.linspace(190, 150, frames.shape[1])[:, None, None])


def with_a_passer_by(frames, first):
    frames = frames.copy()
    for step, frame in enumerate(frames[first:]):
        frame[40:60, 4 * step : 4 * step + 20] = 250
    return frames


def error(found, wanted):
    return np.sqrt(np.mean((found.astype(float) - wanted) ** 2))


def test_noise_is_measured_and_movement_is_not():
    rows = VIEW[..., 1].astype(np.float32)
    assert flicker(*(rows + np.random.default_rng(0).normal(0, 10, (3, *rows.shape)))) == pytest.approx(100, rel=0.3)
    assert flicker(*(np.roll(rows, step, axis=1) for step in range(3))) < 1


def test_noise_is_averaged_away_and_what_moves_stays_in_the_picture():
    clean = with_a_passer_by(held(VIEW, 140), 125)
    found = restored(noisy(clean, 20))
    assert error(found[124], clean[124]) < 5
    assert found[-1, 44:56, 60:68].mean() > 225 and error(found[-1, 44:56, 8:36], VIEW[44:56, 8:36]) < 15


def test_fog_is_lifted_and_what_is_new_stays_in_the_picture():
    clean = with_a_passer_by(held(VIEW, 110), 95)
    foggy = fogged(clean)
    assert error(foggy[-1], clean[-1]) > 50
    assert error(restored(foggy)[-1], clean[-1]) < 8


def test_dusk_is_brightened_once_its_noise_is_gone():
    clean = held(VIEW, 160)
    dusk = noisy(clean * np.interp(np.arange(160), (30, 60), (1, 0.2))[:, None, None, None], 3)
    assert error(restored(dusk)[-1], VIEW) < 8


@pytest.mark.parametrize(
    "frames",
    [
        noisy(with_a_passer_by(held(VIEW, 120), 90), 1),
        [np.roll(VIEW, step, axis=1) for step in range(120)],
        [np.asarray(Image.fromarray(VIEW).filter(ImageFilter.GaussianBlur(step / 40))) for step in range(100)],
        noisy(np.repeat(VIEWS, 20, axis=0), 20),
    ],
    ids=["clean", "pan", "blur", "short takes"],
)
def test_other_footage_is_left_exactly_as_it_is(frames):
    np.testing.assert_array_equal(restored(frames), frames)


def test_nothing_of_a_view_outlives_a_cut():
    frames = np.concatenate([noisy(fogged(held(VIEW, 120)), 4), held(VIEWS[1], 20)])
    found = restored(frames)
    assert error(found[119], frames[119]) > 30
    np.testing.assert_array_equal(found[120:], frames[120:])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("camera") / "stripes.etta"
    edge_tta.export(stripes.network(), path, size=64, mean=stripes.MEAN, std=stripes.STD)
    return path


LARGE = np.tile(PICTURES[0], (2, 2, 1))


@pytest.mark.parametrize("spoil", [fogged, lambda frames: noisy(frames, 40)], ids=["fog", "noise"])
def test_auto_answers_a_spoilt_view_as_the_frozen_model_did_the_clean_one(bundle, spoil):
    frames, errors = spoil(held(LARGE, 130)), {}
    with edge_tta.load(bundle, "frozen") as frozen:
        wanted = frozen(LARGE).logits
    for restore in (True, False):
        with edge_tta.load(bundle, lr=0, adapt_budget=0, restore=restore) as adapter:
            errors[restore] = error(adapter(frames).logits[-10:], wanted)
    assert errors[True] < errors[False] / 3


@pytest.mark.parametrize("with_frames", [True, False])
def test_the_clear_view_is_saved_only_where_frames_are(bundle, tmp_path, with_frames):
    frames = noisy(fogged(held(LARGE, 90)), 0.5)
    with edge_tta.load(bundle, adapt_budget=0) as adapter:
        last = adapter(frames).logits[-1]
        adapter.save_state(tmp_path / "camera.state", frames=with_frames)
        adapter.reset()
        adapter.load_state(tmp_path / "camera.state")
        assert (error(adapter(frames[-10:]).logits[-1], last) < 0.3) == with_frames
