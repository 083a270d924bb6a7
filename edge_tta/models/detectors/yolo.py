"""What YOLO models have in common, whichever form they come in."""

from collections.abc import Mapping, Sequence
from typing import Any

from edge_tta_runtime.errors import InputError

from ..found import Found
from ..inputs import describe

_SIZE = 640  # for a model that does not say
OWN_DECODER = "give a decoder of your own with --task package.module:Class"
_OTHER_TASKS = {"segment": "instance masks", "pose": "keypoints", "obb": "rotated boxes"}


def refuse_other_tasks(task: Any) -> None:
    """`task` is Ultralytics' word for it."""
    if task in _OTHER_TASKS:
        raise InputError(
            f"this is a YOLO {task} model, and edge-tta does not decode {_OTHER_TASKS[task]}. Use a model that was "
            f"trained with task=detect, or {OWN_DECODER}"
        )


def sides(size: Any) -> tuple[int, int]:
    """The height and width that a size stands for."""
    height, width, _ = describe(None, size=size or _SIZE, mean=0, std=1)[0].shape
    return height, width


def check_size(size: Sequence[int], stride: int) -> None:
    if any(side % stride for side in size):
        nearest = "x".join(str(-(-side // stride) * stride) for side in size)
        raise InputError(f"this YOLO takes sides that are multiples of {stride}. Give --size {nearest}")


def listed(names: Any) -> Sequence[str] | None:
    """From a list, or a mapping from class numbers."""
    if isinstance(names, Mapping):
        return [name for _, name in sorted(names.items(), key=lambda item: int(item[0]))]
    return names if isinstance(names, list | tuple) else None


def found(module: Any, size: Sequence[int], channels: int, names: Any, options: Mapping[str, Any]) -> Found:
    preprocessing: dict[str, Any] = {
        "size": tuple(size),
        "mean": (0,) * channels,
        "std": (1,) * channels,
        "resize": "letterbox",
    }
    preprocessing["antialias"] = False  # Ultralytics resizes with OpenCV
    return Found(module, preprocessing, listed(names), "detect", options)
