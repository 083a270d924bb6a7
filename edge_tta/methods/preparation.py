"""Has methods prepare what they need on the workstation, before a model is exported or wrapped."""

from collections.abc import Mapping, Sequence
from typing import Any

from edge_tta_runtime.engine import Batch, Model
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from .. import tasks
from ..memory import system
from . import NAMES, find, parse_options
from .base import Method
from .batches import completed, count
from .calibration import Calibration

Choice = str | type[Method]
_VARIANTS = {"dpal-predictor": ("dpal", {"predictor": True})}
_CEILING_BYTES = 2 << 30  # more buys nothing but exact storage


def _resolved(choice: Choice) -> tuple[type[Method], Any]:
    method, options = _VARIANTS.get(choice, (choice, {})) if isinstance(choice, str) else (choice, {})
    return find(method), parse_options(find(method), options)


def checked(prepare: Choice | Sequence[Choice], has_frames: bool = True) -> tuple[Choice, ...]:
    """The names in their usual spelling. Call it early, so that a mistake is found before the long work."""
    choices = []
    for choice in [prepare] if isinstance(prepare, str | type) else prepare:
        if isinstance(choice, str) and ":" not in choice:
            choice = choice.strip().lower().replace("_", "-")
            if choice not in (*NAMES, *_VARIANTS):
                known = ", ".join((*NAMES, *_VARIANTS))
                raise InputError(
                    f"there is no method {choice!r} to prepare for. Choose {known}, or package.module:Class"
                )
        method = _resolved(choice)[0]
        if method.needs_calibration and not has_frames:
            raise InputError(f"preparing for {method.name} needs clean images. Give them with --calibrate")
        choices.append(choice)
    return tuple(choices)


def for_method(method: Choice, options: Mapping[str, Any], has_frames: bool = False) -> tuple[Choice, ...]:
    """What `wrap` should prepare without being asked. `options` may hold other keywords than the method's."""
    found = find(method)
    for variant, (name, wanted) in _VARIANTS.items():
        if found.name == name:
            given = parse_options(found, {key: options[key] for key in wanted if key in options})
            if all(getattr(given, key) == value for key, value in wanted.items()):
                return (variant,)
    return (found,) if has_frames or not found.needs_calibration else ()


def modify(module: Any, prepare: Sequence[Choice]) -> Any:
    """A changed copy of a PyTorch module, or the module itself if no method needs it changed."""
    # A variant takes the place of its plain form.
    choices = sorted(checked(prepare), key=lambda choice: choice in _VARIANTS)
    for method, options in dict(map(_resolved, choices)).items():
        module = method.modify(module, options)
    return module


def extra_trainable(prepare: Sequence[Choice]) -> tuple[str, ...]:
    """Name patterns of the parameters that these methods train, besides norm affine values."""
    return tuple(pattern for choice in checked(prepare) for pattern in _resolved(choice)[0].also_trains)


def compute(
    model: Model,
    prepare: Sequence[Choice],
    frames: Batch | None,
    labels: Array | None = None,
    *,
    always: Sequence[str] = ("eata", "auto"),
    ceiling_bytes: int | None = None,
    threads: int | None = None,
) -> dict[str, Array]:
    """The arrays for `info.prepared`. The methods in `always` are served too, if they suit the model's task."""
    choices = checked(prepare, has_frames=bool(frames and count(frames)))
    if not frames or not count(frames):
        return {}
    ceiling_bytes = ceiling_bytes or min(_CEILING_BYTES, system.available_bytes(system.cgroups()) // 2)
    calibration = Calibration(model, completed(frames, model.info), labels, ceiling_bytes, threads or system.cores())
    arrays: dict[str, Array] = {}
    for method, options in dict(map(_resolved, (*choices, *always))).items():
        if method.name not in always:
            method.check_task(model.info, options)
        if method.suits(tasks.of(model.info), options):
            arrays |= method.prepare(calibration)
    return arrays
