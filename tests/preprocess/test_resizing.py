"""The resampling kernel, against Pillow and OpenCV."""

from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from edge_tta import InputError
from edge_tta.preprocess import frames, resizing
from edge_tta.preprocess.video import Picture
from edge_tta_runtime.info import Input
from media import SPEC, expected, gap, picture

LETTERBOX = Input("image", (96, 96, 3), resize="letterbox", antialias=False)
STRETCH = Input("image", (37, 53, 3), resize="stretch")


def noise(width, height, channels=3):
    return np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)


def fitted(frame, spec=SPEC, bgr=False):
    return frames.convert(frame, spec, bgr).array[0]


def worst(first, second):
    return np.abs(first.astype(int) - second).max()


@pytest.mark.parametrize("size", [(20, 11), (53, 90), (331, 187), (1280, 720)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_antialiased_filters_are_pillows(size, interpolation):
    pixels, spec = 64 + noise(*size) // 2, replace(STRETCH, interpolation=interpolation)
    theirs = np.asarray(Image.fromarray(pixels).resize((53, 37), Image.Resampling[interpolation.upper()]))
    assert worst(fitted(pixels, spec), theirs) <= 1 and worst(fitted(Image.fromarray(pixels), spec), theirs) <= 1


@pytest.mark.parametrize("size", [(40, 30), (192, 108), (288, 162), (333, 500), (1280, 720)])
def test_a_detectors_letterbox_is_opencvs(size):
    cv2 = pytest.importorskip("cv2")
    pixels, (width, height) = noise(*size), (round(side * 96 / max(size)) for side in size)
    top, left = (96 - height) // 2, (96 - width) // 2
    theirs = np.full((96, 96, 3), 114, np.uint8)
    theirs[top : top + height, left : left + width] = cv2.resize(pixels, (width, height))
    assert (
        worst(fitted(pixels, LETTERBOX), theirs) <= 1 and worst(fitted(Image.fromarray(pixels), LETTERBOX), theirs) <= 1
    )


def test_without_antialiasing_a_third_of_the_size_takes_every_third_pixel():
    pixels = noise(288, 288)
    assert (fitted(pixels, LETTERBOX) == pixels[1::3, 1::3]).all()


@pytest.mark.parametrize("spec", [SPEC, LETTERBOX], ids=["crop", "letterbox"])
def test_decoded_video_gives_what_its_rgb_conversion_gives(spec):
    frame = av.VideoFrame.from_ndarray(96 + noise(320, 180) // 4, "rgb24").reformat(format="yuv420p")
    ours = Picture(frame).fit(spec, resizing.Showing((320, 180))).pixels
    assert worst(ours, fitted(frame.to_ndarray(format="rgb24"), spec)) <= 3  # libswscale's own rounding


_LAYOUTS = """yuv420p yuvj422p yuv440p yuv411p yuv410p yuv444p12le yuv420p10be yuv422p16le yuva420p nv12 nv21 p010le
    yuyv422 uyvy422 yvyu422 rgb24 bgr24 argb bgra 0bgr gbrp gbrp10le gbrap16be rgb48be bgr48le rgb565le x2rgb10le"""


@pytest.mark.parametrize("layout", _LAYOUTS.split())
def test_every_pixel_format_gives_the_same_picture(layout):
    scene = picture(964, 580)
    frame = av.VideoFrame.from_ndarray(scene, "rgb24").reformat(format=layout)
    assert gap(Picture(frame).fit(SPEC, resizing.Showing((964, 580))).pixels, expected(scene)) < 2.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_of_a_turned_frame_is_a_crop_of_the_upright_one(orientation):
    pixels, spec = noise(150, 120), replace(STRETCH, region=(7, 20, 100, 91))
    upright = resizing.upright(pixels, orientation)[20:91, 7:100].copy()
    assert worst(resizing.fit_array(pixels, spec, orientation=orientation).pixels, fitted(upright, STRETCH)) <= 1


@pytest.mark.parametrize("form", ["array", "bgr", "image", "palette", "grey"])
def test_what_lies_under_transparent_pixels_is_not_seen(form):
    def clear(hidden):
        pixels = np.dstack([picture(), np.full((96, 160), 255, np.uint8)])
        pixels[:, 80:] = (*hidden, 0)
        pixels[:20, :80, 3] = 128
        return pixels

    def given(pixels):
        if form in ("array", "bgr"):
            return pixels[..., [2, 1, 0, 3]] if form == "bgr" else pixels
        image = Image.fromarray(pixels)
        return image.convert("LA") if form == "grey" else image.quantize(dither=0) if form == "palette" else image

    first, second = (fitted(given(clear(hidden)), bgr=form == "bgr") for hidden in [(255, 0, 0), (0, 0, 40)])
    source = given(clear((0, 0, 0))) if form in ("palette", "grey") else Image.fromarray(clear((0, 0, 0)))
    on_white = Image.alpha_composite(Image.new("RGBA", (160, 96), "white"), source.convert("RGBA")).convert("RGB")
    assert (
        gap(first, second) < (0.5 if form == "palette" else 1e-9) and gap(first, expected(np.asarray(on_white))) < 0.6
    )


def test_a_fourth_channel_of_zeros_is_padding():
    assert (fitted(np.dstack([picture(), np.zeros((96, 160), np.uint8)])) == fitted(picture())).all()


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [("<u2", 0, 16), (">u2", 29300, 4), ("i2", -2000, 10), ("i4", 1 << 26, 1), ("f4", 20, 0.1)],
)
def test_deep_arrays_are_shown_by_their_range(dtype, low, step):
    values = (low + step * picture().astype(float)).astype(dtype)
    spec = replace(SPEC, value_range=(low, low + 255 * step))
    assert worst(fitted(values, spec), fitted(picture())) <= 1
    assert worst(fitted(values[..., 0], spec), fitted(picture()[..., 0])) <= 1
    with pytest.raises(InputError, match="value_range"):
        fitted(values)


def test_values_outside_the_range_do_not_bleed_into_their_neighbours():
    values, spec = np.full((96, 160), 100, np.float32), replace(SPEC, value_range=(0, 255))
    hot, white = values.copy(), values.copy()
    hot[40, 80], hot[50, 70], white[40, 80], white[50, 70] = 1e9, np.nan, 255, 0
    assert (fitted(hot, spec) == fitted(white, spec)).all()


@pytest.mark.parametrize("given", [(5, 5), (0, np.inf), (0, np.nan), (1, 2, 3), "12", 4095, ("a", "b")])
def test_a_range_that_is_none_is_refused(given):
    with pytest.raises(InputError, match="black and"):
        frames.value_range(given)
