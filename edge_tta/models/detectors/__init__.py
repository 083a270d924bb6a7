"""Detectors as their libraries make them, cut back to the raw heads that the task `detect` reads."""

from __future__ import annotations

from typing import Any

from ..found import Found


def from_onnx(model: Any, size: Any, task: type | None) -> Found | None:
    """None if the graph is not a detector's, or if the caller has asked for a task that will read it otherwise."""
    from . import yolo_onnx

    return yolo_onnx.find(model, size, task is not None) if _wanted(task) else None


def _wanted(task: type | None) -> bool:
    from ...tasks.detection import Detection

    return task in (None, Detection)
