import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from edge_tta import InputError
from edge_tta.io import sources
from edge_tta_runtime.info import Input
from media import SPEC, expected, gap, picture, png_chunk, read


@pytest.mark.parametrize("size", [(161, 97), (1403, 901)], ids=["small", "large"])
@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_all_eight_exif_orientations_are_applied(tmp_path, orientation, name, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(*size)).save(tmp_path / name, exif=exif, quality=98, compress_level=0)
    with open(tmp_path / name, "rb") as file:
        upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert gap(sources.read_image(tmp_path / name, SPEC), expected(upright)) < 0.6


@pytest.mark.parametrize("size", [(160, 96), (1200, 720)], ids=["small", "large"])
@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGBA", "a.png"),
        ("P", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
        ("LA", "a.png"),
        ("1", "a.bmp"),
        ("RGB", "a.webp"),
    ],
)
def test_every_colour_mode_gives_its_rgb_twin(tmp_path, mode, name, size):
    image = Image.fromarray(picture(*size)).convert(mode, dither=Image.Dither.NONE)
    image.save(tmp_path / name, quality=98, method=0)
    assert gap(read(tmp_path / name)[0].pixels, expected(np.asarray(image.convert("RGB")))) < 1.2


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    grey = picture()[..., 0]
    Image.fromarray(grey.astype(np.int32 if name == "deep.pgm" else np.uint16) * 257).save(tmp_path / name)
    assert gap(sources.read_image(tmp_path / name, SPEC), expected(grey)[..., None].repeat(3, 2)) < 0.5


def test_broken_exif_does_not_spoil_a_picture(tmp_path):
    Image.fromarray(picture()).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert gap(sources.read_image(tmp_path / "a.png", SPEC), expected(picture())) < 0.6


def test_an_image_of_the_models_size_is_used_as_it_is(tmp_path):
    Image.fromarray(picture(48, 48)).save(tmp_path / "exact.png")
    assert (sources.read_image(tmp_path / "exact.png", SPEC) == picture(48, 48)).all()


def test_a_folder_is_read_in_natural_order_past_its_stray_files(tmp_path):
    names = ["Frame 1.PNG", "frame 2.JPG", "frame 10.png", "街角.jpeg"]
    for seed, name in enumerate(names):
        Image.fromarray(picture(seed=seed)).save(tmp_path / name, quality=98)
    for stray in ("Thumbs.db", ".DS_Store", "._frame 2.JPG", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0\1\2")
    (tmp_path / "folder.jpg").mkdir()
    events = []
    frames = read(tmp_path, events=events)
    assert [(frame.number, frame.time, frame.file) for frame in frames] == [
        (number, None, str(tmp_path / name)) for number, name in enumerate(names)
    ]
    assert all(gap(frame.pixels, expected(picture(seed=frame.number))) < 1.5 for frame in frames)
    assert events == []
    assert [frame.file for frame in read(tmp_path / "frame*")] == [str(tmp_path / name) for name in names[1:3]]


def test_a_damaged_image_is_reported_and_keeps_its_number(tmp_path):
    for index in range(4):
        Image.fromarray(picture()).save(tmp_path / f"{index}.jpg")
    (tmp_path / "0.jpg").write_bytes(b"")
    (tmp_path / "2.jpg").write_bytes((tmp_path / "2.jpg").read_bytes()[:900])
    events = []
    assert [frame.number for frame in read(tmp_path, events=events)] == [1, 3]
    assert "0.jpg" in events[0] and "2.jpg" in events[1]


@pytest.mark.parametrize(
    ("place", "cause"), [("", "holds no images"), ("absent.mp4", "cannot find"), ("*.png", "cannot find")]
)
def test_a_place_with_nothing_to_read_is_refused(tmp_path, place, cause):
    with pytest.raises(InputError, match=cause):
        sources.open_source(tmp_path / place, SPEC)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [(40000, 100), (12000, 12000), (30000, 30000)])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, size):
    header = png_chunk(b"IHDR" + struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    (tmp_path / "bomb.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT"))
    with pytest.raises(InputError, match="limit"):
        sources.open_source(tmp_path / "bomb.png", SPEC)


def test_a_mask_is_cropped_as_its_picture_is(tmp_path):
    classes = (picture()[..., 0] // 64).astype(np.uint8)
    Image.fromarray(classes).save(tmp_path / "mask.png")
    Image.fromarray(classes * 64).save(tmp_path / "picture.png")
    drawn = np.round(sources.read_image(tmp_path / "picture.png", SPEC)[..., 0] / 64)
    assert (sources.read_mask(tmp_path / "mask.png", SPEC) == drawn).mean() > 0.97


def test_a_model_with_one_channel_gets_the_luma(tmp_path):
    image = Image.fromarray(picture())
    image.save(tmp_path / "colour.png")
    grey = sources.read_image(tmp_path / "colour.png", Input("image", (24, 40, 1), resize="stretch"))
    assert gap(grey[..., 0], np.asarray(image.convert("L").resize((40, 24), Image.Resampling.BILINEAR))) < 0.6
