import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from edge_tta import InputError
from edge_tta.io import sources
from media import SPEC, expected, gap, pictures, read

FILES = Path(__file__).parent / "heif"
SCENES = pictures(3, 150, 94)


def turned(orientation):
    image = Image.fromarray(SCENES[0])
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


HALF_WHITE = np.where(np.arange(150)[:, None] < 75, SCENES[0], 255).astype(np.uint8)
SHOWN = {
    "tiled.heic": SCENES[:1],
    "tiled-6.heic": [turned(6)],
    "turned-5.heic": [turned(5)],
    "turned-2.avif": [turned(2)],
    "turned-7.avif": [turned(7)],
    "half-clear.heic": [HALF_WHITE],
    "half-clear.avif": [HALF_WHITE],
    "ten-bit.heic": SCENES[:1],
    "burst.heic": SCENES,  # each with a thumbnail
    "animated.avif": SCENES,
}


@pytest.mark.parametrize("name", SHOWN)
def test_each_picture_is_whole_and_upright(name):
    frames = read(FILES / name)
    assert [frame.geometry[:2] for frame in frames] == [scene.shape[1::-1] for scene in SHOWN[name]]
    assert max(gap(frame.pixels, expected(scene)) for frame, scene in zip(frames, SHOWN[name], strict=True)) < 2
    assert gap(sources.read_image(FILES / name, SPEC), expected(SHOWN[name][0])) < 2


def test_a_crop_may_span_tiles():
    (frame,) = read(FILES / "tiled.heic", replace(SPEC, region=(40, 30, 140, 90)))
    assert gap(frame.pixels, expected(SCENES[0][30:90, 40:140])) < 2


@pytest.mark.parametrize("name", ["IMG_1.jpg", "IMG_1"])
def test_it_is_known_by_its_content(tmp_path, name):
    shutil.copy(FILES / "tiled.heic", tmp_path / name)
    assert [gap(frame.pixels, expected(SCENES[0])) < 2 for frame in read(tmp_path)] == [True]


@pytest.mark.parametrize("name", ["tiled.heic", "half-clear.avif"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    data, rng, refused = (FILES / name).read_bytes(), np.random.default_rng(0), 0
    for trial in range(150):
        damaged = bytearray(data[: rng.integers(20, len(data))] if trial % 5 == 0 else data)
        damaged[rng.integers(20, min(len(damaged) + 1, 700)) - 1] = rng.integers(256)
        (tmp_path / name).write_bytes(damaged)
        try:
            assert read(tmp_path / name, events=[])
        except InputError as error:
            assert name in str(error)
            refused += 1
    assert refused >= 30
