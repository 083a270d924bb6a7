"""Models from torchvision."""

import functools
import logging
import math
from typing import Any

import torch
from torchvision import models

from edge_tta_runtime.errors import InputError

from .checkpoints import Checkpoint
from .found import Found, Weights

log = logging.getLogger("edge_tta")


def _with_whole_tail(module: Any, classes: int) -> Any:
    """SSDlite as it is built on a pretrained backbone, whose last layers are twice as wide. Nothing is downloaded."""
    lite, norm = models.detection.ssdlite, functools.partial(torch.nn.BatchNorm2d, eps=0.001)
    module.backbone = lite._mobilenet_extractor(models.mobilenet_v3_large(norm_layer=norm), 6, norm)
    widths = lite.det_utils.retrieve_out_channels(module.backbone, module.transform.fixed_size)
    module.head = lite.SSDLiteHead(widths, module.anchor_generator.num_anchors_per_location(), classes, norm)
    return module


def _fine_tuned(name: str, checkpoint: Checkpoint) -> tuple[Any, int]:
    """The module and its class count. Some builders set options only with pretrained weights, so those are set here."""
    options: dict[str, Any] = {}
    if name.startswith("ssd") or name in models.list_models(models.segmentation):
        options = {"weights_backbone": None}
    elif name.endswith(("googlenet", "inception_v3")):
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
        log.info("building %s with transform_input=True, as it is when fine-tuned from torchvision's weights", name)
    elif name.startswith("vit_"):
        tokens = [each.shape[1] for key, each in checkpoint.tensors.items() if key.endswith("encoder.pos_embedding")]
        options = {"image_size": math.isqrt(tokens[0] - 1) * int(name.rpartition("_")[2])} if tokens else {}

    def build(classes: int) -> Any:
        module = models.get_model(name, num_classes=classes, **options)
        tail = [len(each) for key, each in checkpoint.tensors.items() if key.endswith("backbone.features.1.3.0.weight")]
        return _with_whole_tail(module, classes) if name.startswith("ssdlite") and 960 in tail else module

    classes = checkpoint.count_classes(build)
    return checkpoint.load(build(classes)), classes


def find(name: str, weights: Weights) -> Found:
    name = name.lower()
    if name not in models.list_models():
        raise InputError(f"torchvision has no model {name!r}. `torchvision.models.list_models()` lists them")
    if any(name in models.list_models(family) for family in (models.video, models.optical_flow)):
        raise InputError(f"{name} takes several frames at once. Choose a model of single pictures")
    detects = name in models.list_models(models.detection)
    if detects and not name.startswith("ssd"):
        raise InputError(
            f"{name} is not a detector that edge-tta knows. Choose ssdlite320_mobilenet_v3_large, or a YOLO"
        )
    published = models.get_model_weights(name)
    known, preprocessing = published.DEFAULT, {}
    labels = known.meta["categories"]
    if weights is None:
        module = models.get_model(name, weights=known)
    else:
        module, classes = _fine_tuned(name, Checkpoint(weights))
        labels = labels if classes == len(labels) else None
        if hasattr(module, "image_size"):  # a ViT is published at several sizes, each with its own transform
            known = next((each for each in published if each.meta["min_size"][0] == module.image_size), known)
            preprocessing = {"size": module.image_size}
    if getattr(module, "aux_classifier", None) is not None:
        module.aux_classifier = None
    task = "segment" if name in models.list_models(models.segmentation) else None
    return Found(module, preprocessing, labels, task, transform=None if detects else known.transforms())
