"""torchvision's SSD and SSDlite."""

from typing import Any

import torch
from torch import Tensor, nn

from edge_tta_runtime.errors import InputError

from ..found import Found
from ..inputs import describe
from .yolo import OWN_DECODER


def _listed(maps: Any) -> list[Tensor]:
    return [maps] if isinstance(maps, Tensor) else list(maps.values())


class SsdHeads(nn.Module):
    """The model without its own resizing, normalising and decoding. Parameters keep their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, image: Tensor) -> Tensor:
        heads = self.head(_listed(self.backbone(image)))
        return torch.cat([heads["bbox_regression"], heads["cls_logits"]], dim=2)


def _pyramid(model: Any, height: int, width: int) -> dict[str, Any]:
    """The grids, strides and anchors, read off the model's own default boxes."""
    from torchvision.models.detection.image_list import ImageList

    # In a trial on the meta device nothing is computed, and no running statistic moves.
    image, tensors = torch.empty(2, 3, height, width, device="meta"), model.backbone.state_dict()
    shapes = {name: x.to("meta", torch.float32 if x.is_floating_point() else None) for name, x in tensors.items()}
    grids = [list(x.shape[2:]) for x in _listed(torch.func.functional_call(model.backbone, shapes, (image,)))]
    images = ImageList(image[:1], [(height, width)])
    (boxes,) = model.anchor_generator(images, [torch.empty(0, 0, *grid) for grid in grids])
    depths = model.anchor_generator.num_anchors_per_location()
    levels = boxes.double().split(
        [depth * lines * columns for depth, (lines, columns) in zip(depths, grids, strict=True)]
    )
    return {
        "grids": grids,
        "strides": [(level[0, :2] + level[0, 2:]).tolist() for level in levels],  # the first centre is half a cell in
        "anchors": [
            (level[:depth, 2:] - level[:depth, :2]).tolist() for level, depth in zip(levels, depths, strict=True)
        ],
    }


def find(module: Any, size: Any) -> Found | None:
    kinds = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torchvision.")}
    if not kinds & {"SSD", "GeneralizedRCNN", "RetinaNet", "FCOS"}:
        return None
    if "SSD" not in kinds:
        raise InputError(
            f"of torchvision's detectors edge-tta knows SSD and SSDlite, and not {type(module).__name__}. Use one of "
            f"those, or wrap it in a module that returns its raw heads and {OWN_DECODER}"
        )
    transform = module.transform
    preprocessing = {
        "size": size or transform.fixed_size[::-1],
        "mean": transform.image_mean,
        "std": transform.image_std,
    }
    height, width, _ = describe(None, **preprocessing)[0].shape
    options = {"head": "ssd", **_pyramid(module, height, width), "weights": list(module.box_coder.weights)}
    return Found(SsdHeads(module), {**preprocessing, "resize": "stretch", "antialias": False}, None, "detect", options)
