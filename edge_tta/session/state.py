"""State files: what a method has learnt, tied to the model that it was learnt on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_tta_runtime import container
from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.info import Array, ModelInfo

_MEND = "It was left as it is. Move it away to start afresh, or name another file"
FORMAT = container.Format(b"ETTASTAT", 1, "state file", _MEND)


class State(NamedTuple):
    arrays: dict[str, Array]
    details: dict[str, Any]  # whatever JSON the saver added


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether there is anything at `path` to resume or to lose. An empty file, as `mktemp` makes, is nothing."""
    return os.path.exists(path) and not (Path(path).is_file() and os.path.getsize(path) == 0)


def method_of(path: str | os.PathLike[str]) -> str:
    return str(container.Container(path, FORMAT).meta.get("method"))


def _open(path: str | os.PathLike[str], info: ModelInfo, method: str) -> container.Container:
    file = container.Container(path, FORMAT)
    if file.meta.get("fingerprint") != info.fingerprint:
        raise InputError(
            f"the state file {path} belongs to another model or export ({file.meta.get('model')!r:.80}), "
            f"not to this {info.name}. {_MEND}"
        )
    if file.meta.get("method") != method:
        raise InputError(
            f"the state file {path} was saved by the method {file.meta.get('method')!r:.40}, not {method!r}. {_MEND}"
        )
    return file


def _is_sound(arrays: Mapping[str, Array], info: ModelInfo) -> bool:
    """Whether what would be served could be: one NaN among these makes every later prediction meaningless."""
    channels = sum(layer.channels for layer in info.batch_norms)
    served = {key: arrays[key] for key in ("values", "mean", "var") if key in arrays}
    return (
        all(array.ndim == 1 and array.dtype.kind == "f" and np.isfinite(array).all() for array in served.values())
        and all(len(array) == channels for key, array in served.items() if key != "values")
        and ("var" not in served or bool((served["var"] >= 0).all()))
    )


def load(path: str | os.PathLike[str], info: ModelInfo, method: str) -> State:
    """Read a state that `method` saved for this model. The arrays are the caller's own."""
    file = _open(path, info, method)
    if not isinstance(file.meta.get("details"), dict) or not _is_sound(file.arrays, info):
        raise InputError(f"the state file {path} is damaged (it holds impossible values). {_MEND}")
    return State({name: array.copy() for name, array in file.arrays.items()}, file.meta["details"])


def save(
    path: str | os.PathLike[str],
    info: ModelInfo,
    method: str,
    arrays: Mapping[str, Array],
    details: Mapping[str, Any] | None = None,
    *,
    include_frames: bool = False,
) -> None:
    """Write atomically. The only file that this replaces is a sound state of the same model and method."""
    if not _is_sound(arrays, info):
        raise EdgeTTAError(f"the adapted values are not finite, so {path} was not written. Reset, or lower the rate")
    if exists(path):
        _open(path, info, method)
    meta = {"model": info.name, "fingerprint": info.fingerprint, "method": method, "details": dict(details or {})}
    kept = {
        name: np.asarray(array) for name, array in arrays.items() if include_frames or not name.startswith("frames")
    }
    container.write(path, FORMAT, meta, kept)
