"""From whatever names a model to a PyTorch module or an ONNX graph, with its inputs, task and class names."""

import importlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input, ModelInfo

from .. import tasks
from ..io.tables import read_labels
from . import detectors, names, outputs
from .found import Found, Weights
from .inputs import RESIZES, describe

log = logging.getLogger("edge_tta")
_FORMS = "timm:NAME, torchvision:NAME, hf:REPO, package.module:function, an .onnx or .pt2 file, or a YOLO checkpoint"
_WEIGHTS_ALONE = "A file of weights goes in --weights, with the name of its model, such as torchvision:resnet18"
_LIBRARIES = {"timm": "from_timm", "torchvision": "from_torchvision", "hf": "from_hugging_face"}


@dataclass(frozen=True)
class OpenedModel:
    module: Any  # a torch.nn.Module, a torch.export.ExportedProgram or an onnx.ModelProto
    inputs: tuple[Input, ...]
    labels: tuple[str, ...] | None
    name: str
    task: Any = None  # a name or a class for `tasks.find`; None leaves it to the output
    task_options: Mapping[str, Any] = field(default_factory=dict)
    unsettled: tuple[str, ...] = ()  # the inputs whose way of resizing is left to the task
    original: Any = None  # an ONNX file's graph before its outputs were cut or joined

    def settle(self, info: ModelInfo, activation: str | None = None) -> ModelInfo:
        """`info` with its task, class names and ways of resizing. `activation` is what the model ends in."""
        task = self.task or tasks.infer(info.outputs["logits"], activation)
        info = tasks.assign(info, task, self.labels, self.task_options)
        drops, resize = tasks.of(info).drops, cast(Any, tasks.of(info).resize)
        if activation and drops and activation not in drops:
            raise InputError(
                f"the model ends in a {activation}, and the task {info.task} would put a {drops[0]} on top of it. "
                "Leave out --task, or give --task regress to have its outputs as they are"
            )
        if self.task is None:
            ending = f", which ends in a {activation}" if activation else ""
            log.info("taking the task to be %s, from the model's output%s. If it is not, give --task", task, ending)
        way: Any = {"resize": resize, "antialias": resize != "letterbox"}  # detectors are mostly trained through OpenCV
        inputs = (replace(spec, **way) if spec.name in self.unsettled else spec for spec in info.inputs)
        return replace(info, inputs=tuple(inputs))


def _open(origin: str, text: str, weights: Weights) -> Found:
    if origin in _LIBRARIES:
        library = importlib.import_module(f"{__package__}.{_LIBRARIES[origin]}")
        return library.find(text.partition(":")[2], weights)
    if origin == "function":
        from .from_code import from_function

        return from_function(text, weights)
    from . import from_files

    if text.endswith(".etta"):
        raise InputError(f"{text} is a bundle already. Give the model that it was exported from")
    if origin == "bundle":
        raise InputError(f"cannot tell what model {text!r} is. Give {_FORMS}. {_WEIGHTS_ALONE}")
    if weights is not None:
        raise InputError(f"{text} holds its own weights. Leave out --weights")
    if not Path(text).is_file():
        raise InputError(f"there is no file {text}. Check the path")
    if origin != "checkpoint":
        return from_files.from_onnx(text) if origin == "onnx" else from_files.from_pt2(text)
    if (module := detectors.from_checkpoint(text)) is None:
        raise InputError(f"{text} is not a YOLO checkpoint. {_WEIGHTS_ALONE}")
    return Found(module)


def _find(model: Any, weights: Weights) -> tuple[Found, str]:
    """The model, and its name."""
    origin = names.origin(model)
    if origin == "module":
        import torch

        from .from_code import from_module

        if not isinstance(model, torch.nn.Module):
            raise InputError(f"a model is a torch.nn.Module, or one of {_FORMS}; not a {type(model).__name__}")
        return from_module(model, weights), type(model).__name__
    text = os.fspath(model)
    try:
        return _open(origin, text, weights), Path(text).name if os.path.isfile(text) else text
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (origin != "function" or error.name == "torch"):
            raise
        reason = str(error).strip().partition("\n")[0]
        mend = "Check the name and the network, or give --weights" if origin in _LIBRARIES else "Check it"
        raise InputError(f"cannot load {text}: {type(error).__name__}: {reason}. {mend}") from error


def _as_detector(found: Found, size: Any, kind: type[tasks.Task] | None) -> Found:
    """A detector cut back to its raw heads, with its own preprocessing; any other model as it is."""
    if found.original is not None:  # an ONNX file, which knows its own input best
        detector = None if found.task else detectors.from_onnx(found.module, size, kind)
        file = found.preprocessing
    else:
        detector, file = detectors.from_module(found.module, size, kind), {}
    if detector is None:
        return found
    return replace(
        detector,
        preprocessing=found.preprocessing | detector.preprocessing | file,
        labels=detector.labels or found.labels,
        transform=found.transform,
        original=found.original,
    )


def _described(found: Found, inputs: Any, given: dict[str, Any]) -> tuple[Input, ...]:
    """The inputs, with a `resize` of None where nobody has said."""
    known, probe = found.preprocessing, None
    if found.transform is not None:
        from . import transforms

        probe = transforms.Probe(found.transform, known.get("channels", 3))
        known = probe.preprocessing(given) | known
    if given.get("resize") not in (None, known.get("resize")):  # the library's margin belongs to its own way
        known = known | {"crop_fraction": 1.0}
    described = describe(inputs, **{"resize": None, **known, **given})
    if probe is not None and probe.bgr:
        transforms.take_rgb(found.module, described[0])
    return described


def resolve(
    model: Any,
    *,
    weights: Weights = None,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: Sequence[str] | str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | Sequence[Input] | None = None,
    task: str | type[tasks.Task] | None = None,
    resize: str | None = None,
    name: str | None = None,
) -> OpenedModel:
    """What the caller gives takes the place of what the model's own metadata says."""
    if resize not in (None, *RESIZES):
        raise InputError(f"there is no way of resizing called {resize!r}. Choose {', '.join(RESIZES)}")
    kind = None if task is None else tasks.find(task)
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(labels)
    found, own_name = _find(model, weights)
    found = _as_detector(found, size, kind)
    given = {"size": size, "mean": mean, "std": std, "resize": resize}
    described = _described(found, inputs, {key: value for key, value in given.items() if value is not None})
    if kind is not None and kind.name not in tasks.NAMES and not (kind.softmax or found.task_options):
        found.module, found.task_options = outputs.joined(found.module, described, hasattr(kind, "head_class"))
    labels = found.labels if labels is None else labels
    return OpenedModel(
        found.module,
        tuple(replace(spec, resize=spec.resize or "crop") for spec in described),
        None if labels is None else tuple(map(str, labels)),
        name or own_name,
        kind or found.task,
        found.task_options,
        tuple(spec.name for spec in described if not spec.resize),
        found.original,
    )
