"""Export, on the workstation."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from edge_tta_runtime.errors import InputError

if TYPE_CHECKING:
    from ..tasks import Task

PathLike = str | os.PathLike[str]
FORMATS = ("bundle", "onnx", "onnx-live", "ort-training")


def export(
    model: Any,
    path: PathLike,
    *,
    weights: PathLike | None = None,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: Sequence[str] | PathLike | None = None,
    inputs: Mapping[str, Any] | None = None,
    task: str | type[Task] | None = None,
    resize: Literal["crop", "stretch", "letterbox"] | None = None,
    name: str | None = None,
    trainable: str | Sequence[str] | None = None,
    precision: Literal["fp32", "int8"] = "fp32",
    calibrate: Any = None,
    prepare: str | Sequence[str] = (),
    format: Literal["bundle", "onnx", "onnx-live", "ort-training"] = "bundle",
    state: PathLike | None = None,
) -> None:
    """Write a model as a bundle, once its outputs and gradients have been checked against the original.

    `model` is a `torch.nn.Module`, which is left as it was, or any name that `edge-tta export` takes. The keywords are
    that command's options.
    """
    try:
        import onnx  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError('export needs more than the base install. Run pip install "edge-tta[export]"') from error
    from ..models import calibration, names, opening
    from . import bundles, formats, ort_training

    if precision not in ("fp32", "int8"):
        raise InputError(f"there is no precision {precision!r}. Choose fp32 or int8")
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. Choose {', '.join(FORMATS)}")
    if state is not None and format != "onnx":
        raise InputError("--state goes with --format onnx. To resume a bundle, give the state file to `edge-tta run`")
    if format != "bundle" and (precision != "fp32" or calibrate is not None):
        raise InputError(f"--format {format} is plain float32. Leave out --precision and --calibrate")
    calibration.check(calibrate)
    files = model, weights and names.weights_file(weights)[0], labels, calibrate, state
    read = [each for each in files if isinstance(each, str | os.PathLike)]
    if os.path.exists(path) and any(os.path.exists(each) and os.path.samefile(each, path) for each in read):
        raise InputError(f"writing {path} would overwrite an input. Choose another name")
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise InputError(f"cannot write {path}: its folder does not exist. Make it, or choose another path")

    source = opening.resolve(
        model,
        weights=weights,
        size=size,
        mean=mean,
        std=std,
        labels=labels,
        inputs=inputs,
        task=task,
        resize=resize,
        name=name,
    )
    prepare = [prepare] if isinstance(prepare, str) else list(prepare)
    if format == "bundle":
        bundles.write(source, path, trainable, precision, calibrate, prepare)
    elif format == "onnx":
        formats.write_onnx(source, path, prepare, state)
    elif format == "onnx-live":
        formats.write_live(source, path, trainable, prepare)
    else:
        ort_training.write(source, path, trainable, prepare)
