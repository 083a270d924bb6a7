"""A bright box is drawn in a frame, found again in the model's input, and must map back to where it was drawn."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from edge_tta import InputError
from edge_tta.io import sources
from edge_tta.preprocess import frames
from edge_tta_runtime.info import Input, ModelInfo
from media import gap, picture, read, write_video

BOX = (150, 100, 210, 140)
CROP = (101, 61, 301, 201)
SPECS = [
    Input("image", (96, 128, 3), resize="letterbox", fill=0),
    Input("image", (128, 96, 3), resize="letterbox", fill=0, region=CROP),
    Input("image", (96, 128, 3), resize="stretch", region=CROP),
    Input("image", (96, 96, 3), crop_fraction=0.875),
    Input("image", (96, 128, 1), crop_fraction=1.15, region=CROP),
]
LETTERBOX = Input("image", (64, 64, 3), resize="letterbox")


def model(spec):
    return ModelInfo("model", "print", (spec,), {"logits": (2,)}, (), (), ("a", "b"))


def scene():
    pixels = np.zeros((240, 400, 3), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return pixels


def assert_found(pixels, geometry):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (geometry.width, geometry.height) == (400, 240)
    assert np.abs(geometry.to_input(np.array(BOX), pixels.shape) - box).max() <= 0.7
    assert np.abs(geometry.to_frame(box, pixels.shape) - BOX).max() <= 3


@pytest.mark.parametrize("spec", SPECS)
def test_arrays_and_images_map_back_to_the_callers_pixels(spec):
    info = model(replace(spec, region=None))
    for frame in (scene(), Image.fromarray(scene()), [scene(), scene()], np.stack([scene()] * 2)):
        batch, geometries, _ = frames.prepare(frame, info, crop=spec.region)
        assert len(geometries) == len(batch["image"])
        assert_found(batch["image"][-1], geometries[-1])


@pytest.mark.parametrize("spec", SPECS)
def test_every_source_maps_back_to_its_upright_pixels(tmp_path, spec):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(scene())).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    np.save(tmp_path / "rows.npy", scene()[None])
    write_video(tmp_path / "turned.mp4", [np.rot90(scene())], rotation=-90, aspect=Fraction(4, 3))
    write_video(tmp_path / "wide.mp4", [scene()], aspect=Fraction(4, 3))
    for path in tmp_path.iterdir():
        (frame,) = read(path, spec)
        batch, (geometry,), single = frames.prepare(frame.fitted, model(spec), bgr=True, crop=spec.region)
        assert single and (batch["image"][0] == frame.pixels).all()
        assert_found(frame.pixels, geometry)


def test_a_letterbox_is_centred_between_grey_bars():
    batch, (geometry,), _ = frames.prepare(np.zeros((110, 200, 3), np.uint8), model(LETTERBOX))
    assert (batch["image"][0, :, 0, 0] == [114] * 14 + [0] * 35 + [114] * 15).all()
    assert geometry.window == pytest.approx((0, -44, 200, 50 * 110 / 35)) and geometry.visible == (0, 0, 200, 110)


def test_wide_pixels_are_letterboxed_at_their_true_shape(tmp_path):
    (frame,) = read(write_video(tmp_path / "a.mp4", [picture(96, 96)], aspect=Fraction(2)), LETTERBOX)
    assert frame.geometry == (96, 96, (0, -48, 96, 144), (0, 0, 96, 96))


def test_a_crop_gives_what_the_cut_out_frame_gives():
    pixels, info = picture(400, 240), model(LETTERBOX)
    cut = frames.prepare(pixels[61:201, 101:301], info).batch["image"]
    assert gap(frames.prepare(pixels, info, crop=CROP).batch["image"], cut) == 0


def test_a_mask_has_no_class_in_the_bars(tmp_path):
    Image.new("L", (200, 110), 3).save(tmp_path / "mask.png")
    assert (sources.read_mask(tmp_path / "mask.png", LETTERBOX)[:, 0] == [-1] * 14 + [3] * 35 + [-1] * 15).all()


@pytest.mark.parametrize("crop", [(0, 0, 10), (0.1, 0.1, 0.9, 0.9), "1234", (-1, 0, 9, 9), (50, 50, 20, 20), 5])
def test_a_crop_that_is_no_region_is_refused(crop):
    with pytest.raises(InputError, match="left, top, right"):
        frames.region(crop)


def test_a_crop_outside_the_frame_is_refused(tmp_path):
    with pytest.raises(InputError, match="outside the frame, which is 160x96"):
        frames.prepare(picture(), model(LETTERBOX), crop=CROP)
    with pytest.raises(InputError, match="outside the frame, which is 160x96"):
        read(write_video(tmp_path / "a.mp4", [picture()]), replace(LETTERBOX, region=CROP))
