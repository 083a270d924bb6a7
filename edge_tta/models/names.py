"""Tells a bundle from a model's name, without importing PyTorch."""

import os
from typing import Any

from edge_tta_runtime.errors import InputError

LIBRARIES = ("timm", "torchvision", "hf")
_SUFFIXES = {".onnx": "onnx", ".pt2": "pt2", ".pt": "checkpoint"}


def origin(model: Any) -> str:
    """One of `LIBRARIES`, or `module`, `function`, `onnx`, `pt2`, `checkpoint` or `bundle`."""
    if not isinstance(model, str | os.PathLike):
        return "module"
    text = os.fspath(model)
    scheme, colon, _ = text.partition(":")
    suffix = os.path.splitext(text)[1].lower()
    if colon and suffix != ".etta" and not os.path.exists(text):
        if scheme in LIBRARIES:
            return scheme
        if suffix not in _SUFFIXES and "/" not in scheme:
            return "function"
    return _SUFFIXES.get(suffix, "bundle")


def is_bundle(model: Any) -> bool:
    """Whether `load` opens this; if not, `wrap` does. A file that neither can run is refused."""
    kind = origin(model)
    if kind in ("onnx", "pt2"):
        raise InputError(f"{model} must be exported first: edge-tta export {model} -o model.etta")
    return kind == "bundle"


def weights_file(weights: str | os.PathLike[str]) -> tuple[str, str]:
    """The path and the key of `FILE#KEY`. A file whose own name holds the sign has no key."""
    text = os.fspath(weights)
    path, sign, key = text.rpartition("#")
    return (path, key) if sign and not os.path.exists(text) else (text, "")
