"""Frames are prepared as the model's own library prepares them."""

import numpy as np
import pytest
import timm.data
import torch
import transformers as hf
from PIL import Image
from torchvision.transforms import v2

import edge_tta
from edge_tta.models import opening
from edge_tta.models.found import Found
from edge_tta.models.inputs import normalised
from edge_tta.preprocess import frames
from edge_tta_runtime.info import ModelInfo

PHOTO = Image.fromarray(np.random.default_rng(7).integers(256, size=(3, 5, 3), dtype=np.uint8)).resize((320, 180))
SQUARE = {"height": 64, "width": 64}


def prepared(inputs):
    batch = frames.prepare(PHOTO, ModelInfo("", "", inputs, {}, (), (), ())).batch
    return torch.from_numpy(normalised(inputs, batch)[0])


def resolved(monkeypatch, transform, **options):
    monkeypatch.setattr(opening, "_find", lambda *_: (Found(torch.nn.Identity(), transform=transform), "net"))
    return opening.resolve("net", **options).inputs


def processor(name, **options):
    made = getattr(hf, f"{name}ImageProcessor")(**options)
    return lambda picture: made(images=picture, return_tensors="pt")["pixel_values"][0]


def timms(**options):
    return timm.data.create_transform(input_size=(3, 64, 64), **options)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (processor("EfficientNet", size=SQUARE), {"std": (0.25,) * 3, "resize": "stretch"}),
        (processor("ViT", size=SQUARE, do_rescale=False, do_normalize=False), {"std": (1 / 255,) * 3}),
        (
            processor("Levit", size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}),
            {"crop_fraction": 0.87},
        ),
        (processor("PoolFormer", size={"shortest_edge": 64}, crop_size=SQUARE), {"crop_fraction": 0.9}),
        (processor("ConvNext", size={"shortest_edge": 56}, resample=3), {"resize": "crop", "interpolation": "bicubic"}),
        (processor("Segformer", size={"height": 48, "width": 80}), {"shape": (48, 80, 3), "interpolation": "bilinear"}),
        (timms(crop_pct=1.15), {"resize": "crop", "fill": 0}),
        (timms(crop_pct=0.8, crop_mode="squash"), {"resize": "stretch", "crop_fraction": 0.8}),
        (timms(crop_pct=1.0, crop_mode="border", mean=(0.5,) * 3), {"resize": "letterbox", "fill": 128}),
    ],
)
def test_a_photo_is_prepared_as_the_library_prepares_it(monkeypatch, transform, expected):
    (spec,) = inputs = resolved(monkeypatch, transform)
    for key, value in expected.items():
        assert getattr(spec, key) == (value if isinstance(value, str) else pytest.approx(value, rel=0.01))
    assert (prepared(inputs)[0] - transform(PHOTO)).abs().mean() * 255 * spec.std[0] < 2.5


@pytest.mark.parametrize(
    ("step", "mend"),
    [
        (v2.RandomHorizontalFlip(1), {"resize": "stretch"}),
        (v2.Grayscale(3), {"size": 32, "mean": [0] * 3, "std": [1] * 3, "resize": "stretch"}),
    ],
)
def test_what_cannot_be_matched_is_refused_with_advice_that_works(monkeypatch, step, mend):
    transform = v2.Compose([v2.Resize((32, 32)), step, v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])
    with pytest.raises(edge_tta.InputError, match=f"cannot reproduce.*--{next(iter(mend))}"):
        resolved(monkeypatch, transform)
    assert resolved(monkeypatch, transform, **mend)[0].shape == (32, 32, 3)


def test_another_way_of_resizing_drops_the_librarys_margin(monkeypatch):
    (spec,) = resolved(monkeypatch, timms(crop_pct=0.8), resize="stretch")
    assert (spec.resize, spec.crop_fraction) == ("stretch", 1)


def test_a_model_trained_on_bgr_takes_rgb_and_keeps_its_whole_labels(tmp_path):
    torch.manual_seed(0)
    names = {0: "scratch, deep", 1: "scratch, light"}
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names)
    module = hf.ResNetForImageClassification(config).eval()
    flipping = hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=SQUARE)
    module.save_pretrained(tmp_path)
    flipping.save_pretrained(tmp_path)
    source = opening.resolve(f"hf:{tmp_path}")
    with torch.no_grad():
        pixels = flipping(images=PHOTO, return_tensors="pt")["pixel_values"]
        expected, unflipped = module(pixels).logits, module(pixels.flip(1)).logits
        error = (source.module(prepared(source.inputs)).logits - expected).norm()
    assert error < 0.1 * (unflipped - expected).norm()
    assert source.labels == ("scratch, deep", "scratch, light")
