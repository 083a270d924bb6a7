"""Models from timm."""

from __future__ import annotations

from edge_tta_runtime.errors import InputError

from . import checkpoints
from .found import Found, Weights


def find(name: str, weights: Weights) -> Found:
    import timm
    import timm.data

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. `timm.list_models()` lists them")
    module = checkpoints.load(
        timm.create_model(name, pretrained=weights is None, **checkpoints.classes_in(weights)), weights
    )
    config = timm.data.resolve_model_data_config(module)
    preprocessing = {
        "size": config["input_size"][1:],
        "mean": config["mean"],
        "std": config["std"],
        "crop_fraction": config["crop_pct"],
        "resize": "stretch" if config["crop_mode"] == "squash" else "crop",
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
    }
    labels = module.pretrained_cfg.get("label_names")
    labels = labels if labels and len(labels) == module.num_classes else None
    subset = timm.data.infer_imagenet_subset(module)
    if labels is None and subset is not None:
        names = timm.data.ImageNetInfo(subset)
        labels = [names.index_to_description(index).split(",")[0] for index in range(names.num_classes())]
    return Found(module, preprocessing, labels)
