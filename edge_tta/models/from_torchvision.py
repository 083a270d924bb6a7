"""Models from torchvision."""

from __future__ import annotations

from edge_tta_runtime.errors import InputError

from . import checkpoints
from .found import Found, Weights


def find(name: str, weights: Weights) -> Found:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model {name!r}. `torchvision.models.list_models()` lists them")
    known = models.get_model_weights(name).DEFAULT
    segments = name.lower() in models.list_models(models.segmentation)
    classes = len(known.meta["categories"])
    if weights is None:
        module = models.get_model(name, weights=known)
    else:
        shape = {**checkpoints.classes_in(weights), **({"weights_backbone": None} if segments else {})}
        module = checkpoints.load(models.get_model(name, **shape), weights)
        classes = shape.get("num_classes") or classes
    if getattr(module, "aux_classifier", None) is not None:
        module.aux_classifier = None
    transform = known.transforms()
    preprocessing = {"size": transform.resize_size[0], "mean": transform.mean, "std": transform.std}
    if not segments:
        preprocessing.update(
            size=transform.crop_size[0], crop_fraction=transform.crop_size[0] / transform.resize_size[0]
        )
    preprocessing["interpolation"] = "bicubic" if transform.interpolation.value == "bicubic" else "bilinear"
    preprocessing["resize"] = "stretch" if segments else "crop"
    return Found(module, preprocessing, known.meta["categories"] if classes == len(known.meta["categories"]) else None)
