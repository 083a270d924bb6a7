"""Models from Hugging Face."""

from __future__ import annotations

from typing import Any

from edge_tta_runtime.errors import InputError

from . import checkpoints
from .found import Found, Weights


def find(repo: str, weights: Weights) -> Found:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(repo)
    segments = any("Segmentation" in name for name in config.architectures or ())
    kind = transformers.AutoModelForSemanticSegmentation if segments else transformers.AutoModelForImageClassification
    module, loading = kind.from_pretrained(repo, dtype="float32", output_loading_info=True)
    if loading["missing_keys"] and weights is None:
        raise InputError(f"{repo} has no trained {min(loading['missing_keys'])!r}. Choose a model with a trained head")
    processor = transformers.AutoImageProcessor.from_pretrained(repo)

    def sides(size: Any) -> tuple[int, int]:
        return (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2

    size, fraction = sides(processor.size), getattr(processor, "crop_pct", None) or 1.0
    if getattr(processor, "do_center_crop", False):
        size, fraction = sides(processor.crop_size), min(1, sides(processor.crop_size)[0] / size[0])
    squashed = processor.size.get("height") or (getattr(processor, "crop_pct", None) and size[0] >= 384)
    preprocessing = {
        "size": size,
        "mean": processor.image_mean if processor.do_normalize else (0, 0, 0),
        "std": processor.image_std if processor.do_normalize else (1, 1, 1),
        "crop_fraction": 1.0 if squashed and size[0] >= 384 else fraction,
        "resize": "stretch" if squashed else "crop",
        "interpolation": "bicubic" if int(processor.resample) == 3 else "bilinear",
    }
    labels = [config.id2label[index].split(",")[0] for index in range(config.num_labels)]
    return Found(checkpoints.load(module, weights), preprocessing, labels)
