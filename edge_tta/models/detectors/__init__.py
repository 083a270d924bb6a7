"""Detectors as their libraries make them, cut back to the raw heads that the task `detect` reads.

`size` and `task` are the caller's options. A task other than `detect` reads a model's outputs as they are.
"""

from typing import Any

from ...tasks.detection import Detection
from ..found import Found


def from_onnx(model: Any, size: Any, task: type | None) -> Found | None:
    """None if the graph is not a detector's."""
    from . import yolo_onnx

    return yolo_onnx.find(model, size, asked=task is not None) if task in (None, Detection) else None


def from_module(module: Any, size: Any, task: type | None) -> Found | None:
    """None if the PyTorch module is not a detector. It is left as it was."""
    from . import detr, ssd, yolo_module

    if task not in (None, Detection):
        return None
    return yolo_module.find(module, size) or ssd.find(module, size) or detr.find(module)


def from_checkpoint(path: str) -> Any:
    """The module in a checkpoint of YOLOv5 or Ultralytics, or None if the file is neither."""
    from . import yolo_checkpoint

    return yolo_checkpoint.load(path)
