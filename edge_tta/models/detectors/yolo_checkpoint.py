"""Opens a YOLO checkpoint without running any code that the file names.

A checkpoint is a pickled module. Every class and function in it is read as a `_Record`, which only keeps what it is
given. Records of layers are then made into layers, from three sources alone and with no constructor called: PyTorch,
`yolov5_layers`, and the `ultralytics` package if the file came from that.
"""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from edge_tta_runtime.errors import InputError

from ..quiet import quiet
from . import yolov5_layers

_AS_ONNX = "Save it as ONNX with its own library, and give that file"
_ULTRALYTICS = ("nn.tasks", "nn.modules.head", "nn.modules.block", "nn.modules.conv", "nn.modules.transformer")


class _Record:
    origin = ""  # the class's full name in the file
    state: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def is_layer(self) -> bool:
        return isinstance(self.state, dict) and "_modules" in self.state


def _ultralytics() -> list[Any]:
    # On import it would otherwise look for a network, and later install what it misses.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    try:
        with quiet():
            return [importlib.import_module(f"ultralytics.{name}") for name in _ULTRALYTICS]
    except ImportError as error:
        raise InputError(
            f"this checkpoint is made of the ultralytics package's layers, and it cannot be imported ({error}). Run "
            "pip install ultralytics (it is under the AGPL), or give the ONNX file from `yolo export format=onnx`"
        ) from error


def _class_of(origin: str) -> Any:
    package, _, name = origin.rpartition(".")
    homes: list[Any] = []
    if package.startswith("torch.nn.modules."):
        homes = [nn]
    elif package in ("models.common", "models.yolo"):
        homes = [yolov5_layers]
    elif package.startswith("ultralytics."):
        homes, name = _ultralytics(), name.replace("YOLOv10DetectionModel", "DetectionModel")
    for found in (getattr(home, name, None) for home in homes):
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
    raise InputError(f"the checkpoint has a layer {origin!r:.80}, which is not known here. {_AS_ONNX}")


def _layer(record: Any) -> Any:
    if not (isinstance(record, _Record) and record.is_layer):
        return None
    kind = _class_of(record.origin)
    layer = kind.__new__(kind)
    state = {key: value for key, value in record.state.items() if not isinstance(value, _Record) and "hooks" not in key}
    children = {name: _layer(child) for name, child in state["_modules"].items() if name != "criterion"}
    nn.Module.__init__(layer)
    vars(layer).update(state, _modules=children)
    if "forward" in record.state and hasattr(layer, "forward_fuse"):  # it was saved with its norm folded
        layer.forward = layer.forward_fuse
    if isinstance(layer, nn.Upsample):
        layer.recompute_scale_factor = None  # files from before PyTorch 1.11 lack it
    return layer


def load(path: str) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # not torch.save's archive
        return None
    if not any(name.startswith(("models.yolo.", "ultralytics.nn.")) for name in names):
        return None
    with torch.serialization.safe_globals([(type("Record", (_Record,), {"origin": name}), name) for name in names]):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    saved = saved if isinstance(saved, Mapping) else {"model": saved}
    module = _layer(saved.get("ema") or saved.get("model"))  # the average of the weights is the one that was validated
    if module is None:
        raise InputError(f"{path} holds no model under 'model' or 'ema'. {_AS_ONNX}")
    module.args = saved.get("train_args") or saved.get("opt") or getattr(module, "args", None)
    return module.float()
