"""The two ways to make an adapter. Each starts the count of memory before it imports anything large."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.errors import InputError

from .memory.ceiling import Ceiling
from .memory.system import release
from .models.names import is_bundle, origin

if TYPE_CHECKING:
    from edge_tta_runtime.engine import Model

    from .methods import Method
    from .session.adapter import Adapter


def load(
    path: str | os.PathLike[str],
    method: str | type[Method] = "auto",
    *,
    memory: int | str | None = None,
    whole_process: bool = False,
    device: str = "cpu",
    **options: Any,
) -> Adapter:
    """Open an exported bundle, ready to answer frames and adapt on them.

    `memory` is the ceiling, such as "256MiB", on the growth of the process from here on, or with `whole_process` on
    all of it. The other keywords are those of `Adapter`, and the method's own options.
    """
    if not is_bundle(path):
        raise InputError(f"load takes the path of a bundle, not {path!r:.60}. For a module or a model's name, use wrap")
    if device != "cpu":
        raise InputError(
            f"a bundle runs on the CPU, not on {device!r}. For a GPU, give the model itself to wrap or run"
        )
    ceiling = Ceiling(memory, whole_process)
    from edge_tta_runtime.bundle import Bundle

    from .session.adapter import Adapter

    return Adapter(Bundle(path), method, memory=ceiling, **options)


def wrap(
    model: Any,
    method: str | type[Method] = "auto",
    *,
    memory: int | str | None = None,
    whole_process: bool = False,
    device: str = "cpu",
    weights: str | os.PathLike[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: Sequence[str] | str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    task: Any = None,
    resize: str | None = None,
    name: str | None = None,
    calibrate: Any = None,
    prepare: str | Sequence[str] = (),
    **options: Any,
) -> Adapter:
    """Adapt a PyTorch module, or a model named as for `export`, on PyTorch itself. The module is left as it was.

    `weights` to `prepare` are as for `export`, but that `method` is prepared for unasked. The rest is as for `load`.
    """
    if origin(model) == "bundle":
        raise InputError(f"wrap takes a module or a model's name, not {model!r}. For a bundle, use load")
    ceiling = Ceiling(memory, whole_process)
    described = {"weights": weights, "size": size, "mean": mean, "std": std, "labels": labels, "inputs": inputs}
    described |= {"task": task, "resize": resize, "name": name}
    wrapped = torch_model(model, method, options, ceiling, str(device), calibrate, prepare, **described)
    from .session.adapter import Adapter

    return Adapter(wrapped, method, memory=ceiling, **options)


def torch_model(
    model: Any,
    method: str | type[Method],
    options: Mapping[str, Any],
    ceiling: Ceiling,
    device: str,
    calibrate: Any = None,
    prepare: str | Sequence[str] = (),
    **described: Any,
) -> Model:
    """The model that `wrap` adapts, with all that `method` needs from it."""
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError(
            'running a model without exporting it needs PyTorch. Give a bundle, or pip install "edge-tta[export]"'
        ) from error
    from edge_tta_runtime.pytorch import TorchModel

    from . import tasks
    from .methods import preparation
    from .models import calibration
    from .models.opening import resolve

    has_frames = calibrate is not None
    choices = (*preparation.checked(prepare, has_frames), *preparation.for_method(method, options, has_frames))
    calibration.check(calibrate)
    source = resolve(model, **described)
    module = preparation.modify(source.module, choices)
    wrapped = TorchModel(module, source.inputs, source.labels, source.name, device)
    activation = wrapped.final_activation
    wrapped.info = source.settle(wrapped.info, activation)
    if activation and activation not in tasks.of(wrapped.info).drops:
        wrapped.keep_final_activation()
    ceiling.count_device(device, wrapped.weight_bytes)
    if has_frames:
        wrapped.info = replace(wrapped.info, prepared=_calibrated(wrapped, choices, calibrate, ceiling))
        release()
    return wrapped


def _calibrated(model: Model, prepare: Sequence[Any], calibrate: Any, ceiling: Ceiling) -> dict[str, Any]:
    from .memory.ledger import MARGIN_BYTES, baseline_bytes
    from .methods import preparation
    from .models import calibration

    frames, classes = calibration.read(calibrate, model.info)
    room_bytes = ceiling.explicit_bytes and max(1, ceiling.explicit_bytes - baseline_bytes(ceiling) - MARGIN_BYTES)
    return preparation.compute(model, prepare, frames, classes, always=(), ceiling_bytes=room_bytes)
