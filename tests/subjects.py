"""Tiny models, each prepared for the methods that suit it, on either engine."""

import copy
import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

import edge_tta
from edge_tta import tasks
from edge_tta.methods import preparation
from edge_tta_runtime.info import Input
from edge_tta_runtime.pytorch import TorchModel

ENGINES = ("pytorch", "bundle")
CLASSES = 5
IMAGE = Input("image", (16, 16, 3), mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))
AUDIO = Input("audio", (4, 6), "tensor")
_FOLDER = tempfile.TemporaryDirectory()


def _unit(inputs, outputs, activation, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = _unit(3, 8, nn.ReLU(inplace=True)), nn.MaxPool2d(3, 2, 1)
        self.branch = nn.Sequential(_unit(8, 16, nn.ReLU6()), _unit(16, 8, nn.Identity()))
        self.top, self.head = _unit(8, 12, nn.SiLU(), 2), nn.Linear(12, CLASSES)

    def encode(self, image):
        x = self.pool(self.stem(image))
        return self.top(torch.relu(x + self.branch(x))).mean(dim=(2, 3))

    def forward(self, image):
        return self.head(self.encode(image))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(_unit(3, 8, nn.ReLU(), 2), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.ReLU())
        self.head = nn.Conv2d(8, CLASSES, 1)

    def forward(self, image):
        return {"out": nn.functional.interpolate(self.head(self.body(image)), scale_factor=2.0, mode="bilinear")}


class TwoModalities(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.bands = nn.Conv2d(3, 8, 8, 8), nn.Linear(6, 8)
        self.image_encoder, self.audio_encoder, self.fusion = (Block(8, 2, 2) for _ in range(3))
        self.head = nn.Linear(8, CLASSES)
        self.image_head, self.audio_head = nn.Linear(8, CLASSES), nn.Linear(8, CLASSES)

    def forward(self, image, audio):
        image = self.image_encoder(self.patches(image).flatten(2).transpose(1, 2))
        audio = self.audio_encoder(self.bands(audio))
        return {
            "logits": self.head(self.fusion(torch.cat([image, audio], dim=1)).mean(dim=1)),
            "image_features": image,
            "image_logits": self.image_head(image.mean(dim=1)),
            "audio_logits": self.audio_head(audio.mean(dim=1)),
        }


def transformer():
    net = VisionTransformer(16, 8, num_classes=CLASSES, embed_dim=16, depth=4, num_heads=2, mlp_ratio=2)
    for part in net.modules():
        if isinstance(part, nn.Linear):
            part.reset_parameters()
    return net


class Subject(NamedTuple):
    build: object
    inputs: tuple = (IMAGE,)
    prepare: tuple = ()
    head_gain: float = 8  # makes some predictions, but not all, certain enough to pass an entropy filter


SUBJECTS = {
    "convolutional": Subject(Convolutional, prepare=("cafa", "swr-nsp"), head_gain=16),
    "segmenter": Subject(Segmenter),
    "transformer": Subject(transformer, prepare=("dpal-predictor",), head_gain=5),
    "two": Subject(TwoModalities, (IMAGE, AUDIO), ("2ltta",)),
}


def frames(name, count, seed=0):
    """Noisy images that differ in colour, so that their predictions differ too."""
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(20, 235, (count, 1, 1, 3)) + rng.normal(0, 30, (count, *IMAGE.shape))
    batch = {"image": pixels.clip(0, 255).astype(np.uint8), "audio": rng.standard_normal((count, 4, 6), np.float32)}
    return {spec.name: batch[spec.name] for spec in SUBJECTS[name].inputs}


def calibration():
    batch = frames("convolutional", 64, seed=99)
    return batch, batch["image"].mean(axis=(1, 2, 3)).argsort().argsort() * CLASSES // 64


@functools.cache
def source(name):
    torch.manual_seed(0)
    net = SUBJECTS[name].build()
    with torch.no_grad():
        net.head.weight *= SUBJECTS[name].head_gain
        for part in net.modules():
            if isinstance(part, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
                part.weight.uniform_(0.7, 1.3), part.bias.normal_(0, 0.2)
            if isinstance(part, nn.BatchNorm2d):
                part.running_mean.normal_(0, 0.2), part.running_var.uniform_(0.3, 1)
        returned = copy.deepcopy(net).double().train()(*tensors(frames(name, 32)))
        logits = next(iter(returned.values())) if isinstance(returned, dict) else returned
        net.head.bias -= logits.transpose(0, 1).flatten(1).mean(dim=1)  # or one class would win everywhere
    return net.eval()


def reference(name):
    """A float64 copy of what the engines run."""
    return copy.deepcopy(preparation.modify(source(name), SUBJECTS[name].prepare)).double()


def tensors(batch):
    image = (torch.tensor(batch["image"]).double() / 255 - torch.tensor(IMAGE.mean)) / torch.tensor(IMAGE.std)
    return [image.permute(0, 3, 1, 2), *([torch.tensor(batch["audio"]).double()] if "audio" in batch else [])]


@functools.cache
def bundle_path(name):
    subject, folder = SUBJECTS[name], Path(_FOLDER.name)
    settings = {"prepare": subject.prepare, "trainable": "all", "inputs": subject.inputs}
    if name == "convolutional":
        batch, labels = calibration()
        for index, pixels in enumerate(batch["image"]):
            Image.fromarray(pixels).save(folder / f"{index:02}.png")
        settings["calibrate"] = folder / "labels.csv"
        settings["calibrate"].write_text("file,label\n" + "".join(f"{i:02}.png,{y}\n" for i, y in enumerate(labels)))
    edge_tta.export(source(name), folder / f"{name}.etta", **settings)
    return folder / f"{name}.etta"


@functools.cache
def model(name, engine="pytorch"):
    if engine == "bundle":
        from edge_tta_runtime.bundle import Bundle

        return Bundle(bundle_path(name))
    subject = SUBJECTS[name]
    wrapped = TorchModel(preparation.modify(source(name), subject.prepare), subject.inputs)
    wrapped.info = tasks.assign(wrapped.info, None)
    if name == "convolutional":
        prepared = preparation.compute(wrapped, subject.prepare, *calibration(), always=("eata",), threads=1)
        wrapped.info = replace(wrapped.info, prepared=prepared)
    return wrapped


def adapter(name, engine, method, **options):
    return edge_tta.Adapter(model(name, engine), method, **{"threads": 1, **options})


def distance(found, expected):
    """Relative to the expected value's length."""
    found, expected = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in (found, expected))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
