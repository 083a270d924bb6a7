"""The simulated camera, and the streams that go through it."""

import numpy as np
import pytest
from scipy import ndimage

from edge_tta.evaluation.camera import belt
from edge_tta.evaluation.camera.codec import Codec
from edge_tta.evaluation.camera.sensor import Sensor
from edge_tta.evaluation.camera.weather import WEATHER
from edge_tta.evaluation.conditions import parse_conditions
from edge_tta.evaluation.datasets import Dataset
from edge_tta.evaluation.filters import box_blur
from edge_tta.evaluation.stream import ShiftedStream
from edge_tta.preprocess.geometry import Geometry

SCENE = np.random.default_rng(0).integers(40, 200, (12, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("shift", WEATHER)
def test_a_shift_grows_with_its_severity_from_nothing(shift):
    found = [distance(Sensor(SCENE.shape)(SCENE, shift, severity), SCENE) for severity in (0, 0.01, 2, 5)]
    assert max(found[:2]) < 2 < found[2] < found[3]


@pytest.mark.parametrize("shift", WEATHER)
@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 33, 1)])
def test_any_size_goes_through_sensor_and_codec(shift, shape):
    assert Codec(shape)(Sensor(shape)(np.full(shape, 99, np.uint8), shift)).shape == shape


def test_the_box_blur_is_scipy_s():
    planes, taps = SCENE.transpose(2, 0, 1).astype(np.float32), np.array([0.25, 1, 1, 1, 1, 1, 0.25]) / 5.5
    wanted = ndimage.convolve(planes, np.outer(taps, taps)[None], mode="nearest")
    assert np.abs(box_blur(planes, 2.25) - wanted).max() < 1e-3


def test_light_is_mixed_in_linear_units():
    stripes = np.tile(np.uint8([0, 255]), (480, 240))[..., None]
    assert Sensor(stripes.shape)(stripes, "defocus", 5).mean() == pytest.approx(188, abs=2)  # half of white, in sRGB


def test_fog_is_thicker_far_away():
    fogged = Sensor(SCENE.shape)(SCENE, "fog")
    assert fogged[:24].std() < 0.6 * fogged[-24:].std()


def test_exposure_catches_up_with_dusk_at_the_price_of_noise():
    grey = np.full_like(SCENE, 120)
    sensor = Sensor(grey.shape)
    day = [sensor(grey) for _ in range(2)]
    dusk = [sensor(grey, "night", 2) for _ in range(30)]
    assert dusk[0].mean() < 50 and dusk[-1].mean() == pytest.approx(120, abs=5)
    assert distance(*dusk[-2:]) > 4 * distance(*day)


def test_the_codec_loses_a_little_and_holds_no_frame_back():
    codec = Codec(SCENE.shape)
    assert all(0 < distance(codec(frame), frame) < 12 for frame in (SCENE, SCENE[::-1], SCENE[:, ::-1]))


def test_a_picture_is_scored_while_it_fills_the_view_and_the_belt_never_cuts():
    greys = [200, 120, 240]
    frames = list(
        belt.ride(range(3), lambda item: np.full((48, 48, 3), greys[item], np.uint8), np.random.default_rng(0))
    )
    assert [np.median(view) for _, scored, view in frames if scored] == np.repeat(greys, 3).tolist()
    views = [view for _, _, view in frames]
    assert all(np.array_equal(views[n][:, 4:], views[n + 1][:, :-4]) for n in range(len(views) - 1))


def fixed_view(**options):
    """Of a letterboxed clip of 30 frames."""
    geometry = Geometry(128, 64, (0, -16, 128, 80), (0, 0, 128, 64))
    data = Dataset("clip", 30, lambda item: {"image": SCENE}, None, lambda item: geometry, True, True)
    return list(ShiftedStream(data, parse_conditions(["fog"], None, data, continuous=True), "fixed", 24, **options))


def test_a_fixed_view_opens_and_ends_clear_and_never_shows_a_scored_frame_clear():
    samples = fixed_view()
    assert [sample.condition for sample in samples] == [0] * 24 + [1] * 24 + [0] * 24
    assert [sample.item for sample in samples[24:48]] == [*range(10, 30), 28, 27, 26, 25]
    assert max(sample.item for sample in samples if not sample.condition) == 9
    fogged = samples[47].inputs["image"]
    assert np.array_equal(fogged[:16], SCENE[:16]) and distance(fogged, SCENE) > 2 * distance(
        samples[-1].inputs["image"], SCENE
    )


def test_with_an_onset_the_shift_sets_in_by_degrees():
    sudden, slow = ([sample.inputs["image"][16:80].std() for sample in fixed_view(onset=n)] for n in (0, 20))
    assert slow[24] > slow[34] > slow[44] and slow[24] > 2 * sudden[24]
