"""DETR, as the transformers package makes it."""

from typing import Any

import torch
from torch import Tensor, nn

from edge_tta_runtime.errors import InputError

from ..found import Found
from .yolo import OWN_DECODER

_KNOWN = ("DetrForObjectDetection", "TableTransformerForObjectDetection")


class DetrHeads(nn.Module):
    """Each query's box before its sigmoid, and its class logits. Parameters keep their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.bbox_predictor = model.model, model.bbox_predictor
        self.class_labels_classifier = model.class_labels_classifier

    def forward(self, image: Tensor) -> Tensor:
        queries = self.model(image)[0]
        return torch.cat([self.bbox_predictor(queries), self.class_labels_classifier(queries)], dim=2)


def find(module: Any) -> Found | None:
    kinds = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    if not any(kind.endswith("ForObjectDetection") for kind in kinds):
        return None
    if not set(kinds).intersection(_KNOWN):
        raise InputError(
            f"of transformers' detectors edge-tta knows DETR, and not {kinds[0]}. Use a DETR, or {OWN_DECODER}"
        )
    labels = [module.config.id2label[index] for index in range(module.config.num_labels)]
    return Found(DetrHeads(module), {"resize": "letterbox", "crop_fraction": 1.0}, labels, "detect", {"head": "detr"})
