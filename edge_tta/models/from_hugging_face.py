"""Models from Hugging Face, by the name of a repository or the path of a saved folder."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from edge_tta_runtime.errors import InputError

from .checkpoints import Checkpoint
from .found import Found, Weights
from .quiet import quiet

# How the name of an architecture ends, as does that of the class that loads it, and its task.
_HEADS = {"ForSemanticSegmentation": "segment", "ForDepthEstimation": "regress", "ForObjectDetection": "detect"}
_PROBLEMS = {
    "single_label_classification": "classify",
    "multi_label_classification": "multilabel",
    "regression": "regress",
}


def _head(architectures: list[str] | None) -> str:
    return next((head for head in _HEADS for name in architectures or () if head in name), "ForImageClassification")


def task_of(module: Any) -> str | None:
    return _HEADS.get(_head([type(module).__name__])) or _PROBLEMS.get(module.config.problem_type)


def _fine_tuned(kind: Any, config: Any, checkpoint: Checkpoint) -> Any:
    def build(classes: int) -> Any:
        own = copy.deepcopy(config)
        if classes not in (0, config.num_labels):
            own.num_labels = classes  # which also drops the old names
        return kind.from_config(own).float()

    return checkpoint.load(build(checkpoint.count_classes(build)))


def _transform(repo: str) -> Callable[[Any], Any] | None:
    if os.path.isdir(repo) and not any(Path(repo).glob("*processor_config.json")):  # the model was saved alone
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(repo)

    def transform(picture: Any) -> Any:
        given = picture if picture.mode == "RGB" else np.array(picture)[..., None]  # version 4 needs the axis
        return processor(images=given, return_tensors="pt")["pixel_values"][0]

    return transform


def find(repo: str, weights: Weights) -> Found:
    with quiet():
        config = transformers.AutoConfig.from_pretrained(repo)
        transform = _transform(repo)
    kind = getattr(transformers, f"AutoModel{_head(config.architectures)}")
    if weights is None:
        with quiet():
            module, loading = kind.from_pretrained(repo, output_loading_info=True)
        if missing := [name for name in loading["missing_keys"] if not name.endswith("num_batches_tracked")]:
            raise InputError(f"{repo} has no trained {min(missing)!r}. Choose a model with a trained head")
    else:
        module = _fine_tuned(kind, config, Checkpoint(weights))
    is_named = module.config.num_labels == config.num_labels and "Depth" not in kind.__name__
    return Found(
        module.float().eval(),
        {"channels": getattr(config, "num_channels", 3)},
        [config.id2label[index] for index in range(config.num_labels)] if is_named else None,
        task_of(module),
        transform=transform,
    )
