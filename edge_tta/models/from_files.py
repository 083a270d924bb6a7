"""Models that a file holds whole: ONNX, and torch.export's .pt2."""

import ast
import copy
import json
from collections.abc import Mapping
from typing import Any

from edge_tta_runtime.errors import InputError

from .. import tasks
from .found import Found

_PREPROCESSING = ("mean", "std", "resize", "crop_fraction", "interpolation", "antialias", "fill")


def _read_metadata(found: Found, notes: Mapping[str, str]) -> None:
    """What Ultralytics writes of a classifier, or `--format onnx` of any model."""
    if notes.get("task") == "classify" and "imgsz" in notes:
        names = ast.literal_eval(notes["names"])
        found.task, found.labels = "classify", [names[index] for index in range(len(names))]
        found.preprocessing = {"mean": 0, "std": 1, "size": ast.literal_eval(notes["imgsz"]), **found.preprocessing}
    elif '"crop_fraction"' in notes.get("inputs", ""):
        ours: dict[str, Any] = {key: json.loads(notes.get(key, "null")) for key in ("labels", "task", "task_options")}
        images = [spec for spec in json.loads(notes["inputs"]) if spec["kind"] == "image"]
        if len(images) == 1:
            found.preprocessing |= {key: value for key, value in images[0].items() if key in _PREPROCESSING}
        found.labels, found.task_options = ours["labels"] or None, ours["task_options"] or {}
        found.task = ours["task"] if ours["task"] in tasks.NAMES else None  # a file never chooses what is imported


def from_onnx(path: str) -> Found:
    import onnx

    from .onnx_files import normalise

    proto = onnx.load(path)
    notes = {entry.key: entry.value for entry in proto.metadata_props}
    if "live" in notes:
        raise InputError(f"{path} was written by --format onnx-live. Give the model that it was made from")
    file = normalise(proto, path)
    found = Found(file.proto, file.preprocessing, original=copy.deepcopy(file.proto))
    _read_metadata(found, notes)
    return found


def from_pt2(path: str) -> Found:
    import torch

    from .quiet import quiet

    with quiet():
        module = torch.export.load(path)
    names = module.graph_signature.user_inputs
    examples = {node.name: node.meta["val"].shape for node in module.graph.nodes if node.name in names}
    shapes = {name: [size if isinstance(size, int) else 0 for size in shape] for name, shape in examples.items()}
    return Found(module, {"declared": shapes})
