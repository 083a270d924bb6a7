"""A YOLO as a PyTorch module: a list of layers, each of which names the earlier ones that it reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edge_tta_runtime.errors import InputError

from ..found import Found
from . import yolo


class YoloHeads(nn.Module):
    """Runs the layers up to the head, and of the head only its convolutions. Parameters keep their names."""

    def __init__(self, layers: nn.Sequential, branches: tuple[str, ...], width: int) -> None:
        super().__init__()
        self.model, self.branches, self.width = layers, branches, width
        # For each layer, the places of those that it reads. The image's is -1.
        self.sources = [
            [index if index >= 0 else place + index for index in ([layer.f] if isinstance(layer.f, int) else layer.f)]
            for place, layer in enumerate(layers)
        ]

    def forward(self, image: Tensor) -> Tensor:
        (*layers, head), alive = self.model, {-1: image}
        for place, layer in enumerate(layers):
            inputs = [alive[source] for source in self.sources[place]]
            alive[place] = layer(inputs[0] if isinstance(layer.f, int) else inputs)
            alive = {key: x for key, x in alive.items() if any(key in later for later in self.sources[place + 1 :])}
        rows = []
        for level, source in enumerate(self.sources[-1]):
            maps = torch.cat([getattr(head, branch)[level](alive[source]) for branch in self.branches], dim=1)
            rows.append(maps.permute(0, 2, 3, 1).reshape(len(maps), -1, self.width))
        return torch.cat(rows, dim=1)


def _network(module: Any) -> Any:
    """What holds the layers, inside whichever wrappers its library has put round it."""
    while isinstance(module, nn.Module):
        layers = getattr(module, "model", None)
        if isinstance(layers, nn.Sequential) and len(layers) and all(hasattr(layer, "f") for layer in layers):
            return module
        module = layers
    return None


def find(module: Any, size: Any) -> Found | None:
    network = _network(module)
    if network is None:
        return None
    head, names = network.model[-1], getattr(network, "names", None)
    arguments, design = getattr(network, "args", None), getattr(network, "yaml", {})
    trained_at = arguments.get("imgsz") if isinstance(arguments, Mapping) else getattr(arguments, "imgsz", None)
    channels = design.get("channels") or design.get("ch") or 3
    if type(head).__name__ == "Classify":
        preprocessing = {"size": size or trained_at, "mean": 0, "std": 1, "channels": channels}
        return Found(network, preprocessing, yolo.listed(names), "classify")
    for kind in type(head).__mro__:
        yolo.refuse_other_tasks(kind.__name__.lower())
    if type(head).__name__ not in ("Detect", "v10Detect"):
        raise InputError(
            f"this YOLO ends in the head {type(head).__name__}, which edge-tta does not know. Use a plain detector, or "
            f"{yolo.OWN_DECODER}"
        )
    size, strides = yolo.sides(size or trained_at), [int(stride) for stride in head.stride]
    yolo.check_size(size, max(strides))
    options: dict[str, Any] = {"grids": [[side // stride for side in size] for stride in strides], "strides": strides}
    if hasattr(head, "m"):
        anchors = [(stride * level.double()).tolist() for stride, level in zip(strides, head.anchors, strict=True)]
        raw, options = YoloHeads(network.model, ("m",), head.no), {"head": "anchored", **options, "anchors": anchors}
    else:
        prefix = "" if getattr(head, "one2one_cv2", None) is None else "one2one_"  # the branches that need no NMS
        raw = YoloHeads(network.model, (f"{prefix}cv2", f"{prefix}cv3"), 4 * head.reg_max + head.nc)
        options = {"head": "anchor-free", **options, "bins": head.reg_max, "nms": not prefix}
    return yolo.found(raw, size, channels, names, options)
