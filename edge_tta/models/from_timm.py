"""Models from timm."""

from collections.abc import Sequence
from typing import Any

import timm
import timm.data

from edge_tta_runtime.errors import InputError

from .checkpoints import Checkpoint
from .found import Found, Weights

_DATA_ARGUMENTS = ("input_size", "img_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


def _fine_tuned(name: str, checkpoint: Checkpoint) -> Any:
    """Built as timm's training script built it, where the checkpoint has that script's options."""
    given = checkpoint.arguments
    options = {key: value for key, value in (given.get("model_kwargs") or {}).items() if "pretrained" not in key}
    options |= {"global_pool": given.get("gp"), "bn_eps": given.get("bn_eps"), "checkpoint_path": None}

    def build(classes: int) -> Any:
        return timm.create_model(name, **{**options, "num_classes": classes})

    return checkpoint.load(build(checkpoint.count_classes(build)))


def _labels(module: Any) -> Sequence[str] | None:
    labels = module.pretrained_cfg.get("label_names")
    if labels and len(labels) == module.num_classes:
        return labels
    subset = timm.data.infer_imagenet_subset(module)
    if subset is None:
        return None
    names = timm.data.ImageNetInfo(subset)  # each description is a list of WordNet's synonyms
    return [names.index_to_description(index).split(",")[0] for index in range(names.num_classes())]


def find(name: str, weights: Weights) -> Found:
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. `timm.list_models()` lists them")
    if weights is None:
        module, given = timm.create_model(name, pretrained=True), {}
    else:
        checkpoint = Checkpoint(weights)
        module, given = _fine_tuned(name, checkpoint), {key: checkpoint.arguments.get(key) for key in _DATA_ARGUMENTS}
    config = timm.data.resolve_data_config(given, model=module)
    return Found(
        module, {"channels": config["input_size"][0]}, _labels(module), transform=timm.data.create_transform(**config)
    )
