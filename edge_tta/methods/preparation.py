"""What methods need done on the workstation, before a model is exported or wrapped."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from edge_tta_runtime.engine import Batch, Model
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ..memory import system
from . import NAMES, find, parse_options
from .base import Method
from .batches import completed, count
from .calibration import Calibration
from .published import dpal, two_level

CHOICES = (*NAMES, "dpal-predictor")
_TRAINABLE = {"swr-nsp": ("*",), "dpal": dpal.TRAINABLE, "dpal-predictor": dpal.TRAINABLE, "2ltta": two_level.TRAINABLE}
_FROM_DATA = {"eata": "published.eata", "cafa": "published.cafa", "swr-nsp": "published.swr_nsp_source", "auto": "auto"}
_CEILING_BYTES = 2 << 30  # more buys nothing but exact storage


def checked(prepare: Sequence[str], has_frames: bool = True) -> tuple[str, ...]:
    """The names in their usual spelling. Call it early, so that a mistake is found before the long work."""
    names = tuple(
        name.strip().lower().replace("_", "-") for name in ([prepare] if isinstance(prepare, str) else prepare)
    )
    for name in names:
        if name not in CHOICES:
            raise InputError(f"there is no method {name!r} to prepare for. Choose {', '.join(CHOICES)}")
        if name in _FROM_DATA and name != "auto" and not has_frames:
            raise InputError(f"preparing for {name} needs clean images. Give them with --calibrate")
    return names


def for_method(method: str | type[Method], options: Mapping[str, Any], has_frames: bool = False) -> tuple[str, ...]:
    """What `wrap` should prepare without being asked. `options` may hold other keywords than the method's."""
    found = find(method)
    if issubclass(found, dpal.Dpal):
        predictor = parse_options(found, {"predictor": options.get("predictor", False)}).predictor
        return ("dpal-predictor" if predictor else "dpal",)
    return (found.name,) if has_frames and found.name in NAMES else ()


def modify(module: Any, prepare: Sequence[str]) -> Any:
    """A changed copy of a PyTorch module, or the module itself if no method needs it changed."""
    names = checked(prepare)
    if not any(name.startswith("dpal") for name in names):
        return module
    from .published.lifting import lifted

    return lifted(module, "dpal-predictor" in names)


def extra_trainable(prepare: Sequence[str]) -> tuple[str, ...]:
    """Name patterns of the parameters that these methods train, besides norm affine values."""
    return tuple(pattern for name in checked(prepare) for pattern in _TRAINABLE.get(name, ()))


def compute(
    model: Model,
    prepare: Sequence[str],
    frames: Batch | None,
    labels: Array | None = None,
    *,
    always: Sequence[str] = ("eata", "auto"),
    ceiling_bytes: int | None = None,
    threads: int | None = None,
) -> dict[str, Array]:
    """The arrays for `info.prepared`. The methods in `always` are served too, whenever there are frames."""
    names = checked(prepare, has_frames=bool(frames and count(frames)))
    if not frames or not count(frames):
        return {}
    ceiling_bytes = ceiling_bytes or min(_CEILING_BYTES, system.available_bytes(system.cgroups()) // 2)
    frames = completed(frames, model.info)
    calibration = Calibration(model, frames, labels, ceiling_bytes, threads or len(os.sched_getaffinity(0)))
    arrays: dict[str, Array] = {}
    for name in dict.fromkeys((*names, *always)):
        if name in _FROM_DATA:
            arrays |= importlib.import_module(f"{__package__}.{_FROM_DATA[name]}").prepare(calibration)
    return arrays
