import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from edge_tta import InputError
from edge_tta.preprocess import frames
from edge_tta_runtime.info import Input, ModelInfo
from media import SPEC, gap, picture

INFO = ModelInfo("model", "print", (SPEC,), {"logits": (2,)}, (), (), ("a", "b"))
TWO = replace(INFO, inputs=(SPEC, Input("audio", (1, 8), "tensor")))


def fitted(frame, info=INFO, **options):
    batch, single = frames.as_batch(frame, info, **options)
    assert single and batch["image"].flags.c_contiguous
    return batch["image"][0]


@pytest.mark.parametrize("source", [(640, 480), (333, 500), (100, 61), (1920, 1080)])
@pytest.mark.parametrize(
    ("size", "fraction", "mode", "interpolation"),
    [
        ((224, 224), 0.875, "center", "bilinear"),
        ((224, 224), 0.95, "center", "bicubic"),
        ((96, 160), 0.9, "center", "bicubic"),
        ((64, 64), 1.0, "squash", "bicubic"),
        ((96, 96), 1.15, "center", "bicubic"),
        ((96, 96), 1.15, "squash", "bicubic"),
    ],
)
def test_resizing_agrees_with_timm(source, size, fraction, mode, interpolation):
    create_transform = pytest.importorskip("timm.data").create_transform

    detail = np.random.default_rng(0).integers(-25, 25, (*source[::-1], 1))
    pixels = (picture(*source) + detail).clip(0, 255).astype(np.uint8)
    transform = create_transform(
        (3, *size), crop_pct=fraction, crop_mode=mode, interpolation=interpolation, normalize=False
    )
    theirs = transform(Image.fromarray(pixels)).permute(1, 2, 0).numpy()
    resize = "stretch" if mode == "squash" else "crop"
    spec = Input("image", (*size, 3), resize=resize, crop_fraction=fraction, interpolation=interpolation)
    assert gap(fitted(pixels, replace(INFO, inputs=(spec,))), theirs) < 0.6


@pytest.mark.parametrize("size", [(48, 48), (161, 97)])
def test_every_way_to_pass_a_frame_gives_the_same_pixels(size):
    pixels = picture(*size)
    padded = np.pad(pixels, ((3, 3), (5, 5), (0, 1)), constant_values=255)
    forms = [
        fitted(Image.fromarray(pixels)),
        fitted(pixels[..., ::-1].copy(), bgr=True),
        fitted(pixels[..., ::-1].copy()[..., ::-1]),
        fitted(Image.fromarray(pixels), bgr=True),
        fitted(np.asfortranarray(pixels)),
        fitted(pixels[::-1].copy()[::-1]),
        fitted(padded[3:-3, 5:-5]),
        fitted(padded[3:-3, 5:-5, :3]),
        fitted({"image": pixels}),
        frames.as_batch(np.stack([pixels * 0, pixels]), INFO)[0]["image"][1],
        frames.as_batch([picture(99, 200), pixels], INFO)[0]["image"][1],
    ]
    assert [gap(form, fitted(pixels)) < 0.3 for form in forms] == [True] * len(forms)


def test_a_frame_at_the_very_end_of_mapped_memory_is_not_read_past():
    pixels, size = picture(161, 97), 16 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    last = memory[size - pixels.size : size].reshape(pixels.shape)
    last[:] = pixels
    assert (fitted(last) == fitted(pixels)).all()


def test_a_frame_of_the_models_size_is_not_copied():
    pixels = picture(48, 48)
    assert np.shares_memory(fitted(pixels), pixels)


def test_a_grey_frame_is_spread_over_three_channels():
    grey = picture()[..., 0]
    assert gap(fitted(grey), fitted(grey[..., None].repeat(3, 2))) < 0.3


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 100, 3), (9000, 200, 3)])
def test_extreme_sizes_keep_their_colour(shape):
    assert gap(fitted(np.full(shape, (200, 90, 30), np.uint8)), np.full(SPEC.shape, (200, 90, 30))) < 1


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (np.zeros((48, 48, 3), np.float32), "not floats"),
        (np.zeros((48, 48, 3), np.uint16), "uint16"),
        (np.zeros((3, 48, 48), np.uint8), "channels first"),
        (np.zeros((2, 3, 48, 48), np.uint8), "channels first"),
        (np.zeros((0, 48, 48, 3), np.uint8), "empty"),
        (np.array([]), "empty"),
        ([], "empty"),
        (None, "None"),
        ("photo.jpg", "str"),
        (np.zeros(48, np.uint8), "shape"),
        (np.broadcast_to(np.uint8(0), (20000, 20000, 3)), "limit"),
        (np.zeros((2, 9000, 3), np.uint8), "as long as wide"),
        ({"picture": picture()}, "inputs are"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_frame_that_cannot_be_used_is_refused_with_its_cause(frame, cause):
    with pytest.raises(InputError, match=cause):
        frames.as_batch(frame, INFO)


def test_a_missing_input_is_left_out_of_the_batch():
    batch, single = frames.as_batch({"image": None, "audio": np.ones((1, 8))}, TWO)
    assert single and list(batch) == ["audio"] and batch["audio"].dtype == np.float32


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ({}, "every input is missing"),
        (picture(), "dictionary"),
        ({"audio": np.ones(9)}, "takes shape"),
        ({"audio": np.full((1, 8), np.nan)}, "NaN"),
        ({"image": picture(), "audio": np.ones((2, 1, 8))}, "different numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_several_inputs_must_agree(frame, cause):
    with pytest.raises(InputError, match=cause):
        frames.as_batch(frame, TWO)
