"""Checkpoints as trainers write them."""

import argparse
import collections
import logging
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import timm
import timm.utils
import torch
import torchvision
from torch import nn

from edge_tta import InputError
from edge_tta.models import checkpoints
from edge_tta.models.opening import resolve


def net(value=0.0):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    nn.init.constant_(module[0].bias, value)
    return module


def state(value, prefix=""):
    return {prefix + name: tensor for name, tensor in net(value).state_dict().items()}


def loaded(path, content, key="", **options):
    torch.save(content, path, **options)
    return checkpoints.load(net(), f"{path}{key}")[0].bias[0].item()


class Options(dict):
    pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


EXTRAS = {
    "best": np.float64(0.9),
    "history": [np.arange(3), collections.deque([1, 2]), {3}],
    "hyper_parameters": Options(lr=0.1, folder=pathlib.Path("runs"), seen=collections.defaultdict(list, a=[1])),
}


@pytest.mark.parametrize(
    "content",
    [
        state(1, "_orig_mod.module."),
        {name.replace(".", "._orig_mod."): tensor for name, tensor in state(1).items()},
        {"net": state(1, "module."), **EXTRAS},
        {"state_dict": {**state(1, "model."), "criterion.weight": torch.ones(4)}, "current_model_state": state(2)},
        {"state_dict": state(2), "state_dict_ema": state(1)},
        {"model": state(2), "model_ema": {**state(1, "module."), "n_averaged": torch.tensor(5)}},
        {"state_dict": state(1), "ema_state_dict": state(2, "module."), "message_hub": {}},
        {"state_dict": state(1), "state_dict_ema": None},
    ],
    ids=["stacked", "compiled parts", "metrics", "lightning", "timm", "torchvision", "mmengine", "no average"],
)
def test_the_weights_are_those_that_the_trainer_would_load(tmp_path, content):
    assert loaded(tmp_path / "w.pt", content) == 1


@pytest.mark.parametrize("options", [{"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}, {}])
def test_nothing_that_a_checkpoint_names_is_run(tmp_path, options):
    assert loaded(tmp_path / "w.pt", {"model": state(1), "hook": Trap(tmp_path / "ran"), **EXTRAS}, **options) == 1
    assert not (tmp_path / "ran").exists()


def test_the_choice_is_reported_and_can_be_changed(tmp_path, caplog):
    content = {"state_dict": state(2), "state_dict_ema": state(1)}
    with caplog.at_level(logging.INFO, "edge_tta"):
        loaded(tmp_path / "w.pt", content)
    assert "(EMA) weights under 'state_dict_ema'" in caplog.text and "w.pt#state_dict\n" in caplog.text
    assert loaded(tmp_path / "w.pt", content, "#state_dict") == 2


def test_two_models_of_equal_standing_need_a_choice(tmp_path):
    content = {"teacher": state(1), "student": state(2)}
    with pytest.raises(InputError, match=r"both 'teacher' and 'student'.*w.pt#teacher"):
        loaded(tmp_path / "w.pt", content)
    assert loaded(tmp_path / "w.pt", content, "#student") == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (net(), "pickled model is not opened"),
        ({"model": net()}, "pickled model is not opened"),
        ([1, 2], "no state dict"),
        ({"model": net()[:1].state_dict()}, "lacks '1.weight'"),
        (net().append(nn.PReLU()).state_dict(), "has '2.weight'"),
        ({**state(1), "0.bias": torch.ones(9)}, "size mismatch for 0.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path / "w.pt", content)


def test_safetensors(tmp_path):
    safetensors.torch.save_file(state(1, "model."), tmp_path / "w.safetensors")
    assert checkpoints.load(net(), tmp_path / "w.safetensors")[0].bias[0] == 1


def test_timms_checkpoint_brings_the_options_that_it_was_trained_with(tmp_path):
    module = timm.create_model("test_resnet", num_classes=3, global_pool="max").eval()
    given = argparse.Namespace(model="test_resnet", gp="max", img_size=48, mean=[0.1, 0.2, 0.3], std=None, crop_pct=1.0)
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    timm.utils.CheckpointSaver(module, optimiser, given, checkpoint_dir=str(tmp_path)).save_checkpoint(0, 0.5)
    source = resolve("timm:test_resnet", weights=tmp_path / "model_best.pth.tar")
    spec, picture = source.inputs[0], torch.randn(1, 3, 48, 48)
    assert (spec.shape, spec.mean, spec.crop_fraction) == ((48, 48, 3), (0.1, 0.2, 0.3), 1)
    assert torch.equal(source.module.eval()(picture), module(picture))


def test_torchvision_is_built_as_for_its_pretrained_weights(tmp_path):
    module = torchvision.models.googlenet(num_classes=3, aux_logits=False, init_weights=False, transform_input=True)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    source, picture = resolve("torchvision:googlenet", weights=tmp_path / "w.pt"), torch.randn(1, 3, 32, 32)
    assert source.module.transform_input and torch.equal(source.module.eval()(picture), module.eval()(picture))


def test_ssdlite_that_was_fine_tuned_from_a_pretrained_backbone(tmp_path, monkeypatch):
    backbone = torchvision.models.MobileNet_V3_Large_Weights
    monkeypatch.setattr(
        backbone, "get_state_dict", lambda *_, **__: torchvision.models.mobilenet_v3_large().state_dict()
    )
    module = torchvision.models.detection.ssdlite320_mobilenet_v3_large(num_classes=3).eval()
    monkeypatch.undo()
    torch.save(module.state_dict(), tmp_path / "w.pt")
    source = resolve("torchvision:ssdlite320_mobilenet_v3_large", weights=tmp_path / "w.pt")
    picture = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        expected = module.head(list(module.backbone(picture).values()))["cls_logits"]
        assert torch.equal(source.module.eval()(picture)[..., 4:], expected)
