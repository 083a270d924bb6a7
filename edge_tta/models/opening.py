"""From whatever names a model to a PyTorch module or an ONNX graph, with its inputs and class names."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input

from .inputs import describe

_FORMS = "timm:NAME, torchvision:NAME, hf:REPO, package.module:function, a .pt2 file or an .onnx file"
_HEAD = re.compile(r"(module\.|_orig_mod\.)*(fc|heads?|classifier)(\.(fc|head|\d+|low_classifier))?\.bias")
Weights = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Source:
    module: Any  # a torch.nn.Module, a torch.export.ExportedProgram or an onnx.ModelProto
    inputs: tuple[Input, ...]
    labels: tuple[str, ...] | None
    name: str
    task: Any = None  # a name or a class for `tasks.find`; None leaves it to the output's shape
    task_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class _Found:
    module: Any
    preprocessing: dict[str, Any] = field(default_factory=dict)  # keywords of `inputs.describe`
    labels: Sequence[str] | None = None


def _read_weights(weights: str | os.PathLike[str]) -> Mapping[str, Any]:
    import safetensors.torch
    import torch

    try:
        if Path(weights).suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(weights)
        else:
            state = torch.load(weights, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{weights} is not a file of plain tensors. Save the model's state_dict() with torch.save or safetensors"
        ) from error
    except Exception as error:
        raise InputError(f"cannot read the weights {weights}: {error}. Give a state dict") from error
    if not isinstance(state, Mapping):
        raise InputError(f"{weights} holds a {type(state).__name__}. Give a state dict")
    for key in ("state_dict", "model_state_dict", "model"):  # training checkpoints nest it
        state = state[key] if isinstance(state.get(key), Mapping) else state
    return state


def _classes_in(weights: Weights) -> dict[str, int]:
    """The keyword that gives a library model the head that was fine-tuned, whose size is that of its last bias."""
    state = {} if weights is None else _read_weights(weights)
    heads = [name for name in state if _HEAD.fullmatch(name)]
    return {"num_classes": len(state[max(heads)])} if heads else {}


def _load_weights(module: Any, weights: Weights) -> Any:
    if weights is None:
        return module
    state = _read_weights(weights)
    for prefix in ("module.", "_orig_mod."):  # added by DataParallel and torch.compile
        if not any(name.startswith(prefix) for name in module.state_dict()):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"{weights} does not fit this model. Check that they belong together. {error}") from error
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]
    unexpected = [name for name in unexpected if not name.startswith("aux")]  # heads used only in training
    if missing or unexpected:
        problem = f"lacks {missing[0]!r}" if missing else f"has {unexpected[0]!r}, which the model does not"
        raise InputError(f"{weights} {problem}. Check that the weights belong to this model")
    return module


def _timm(name: str, weights: Weights) -> _Found:
    import timm
    import timm.data

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. `timm.list_models()` lists them")
    module = _load_weights(timm.create_model(name, pretrained=weights is None, **_classes_in(weights)), weights)
    config = timm.data.resolve_model_data_config(module)
    preprocessing = {
        "size": config["input_size"][1:],
        "mean": config["mean"],
        "std": config["std"],
        "crop_fraction": config["crop_pct"],
        "resize": "stretch" if config["crop_mode"] == "squash" else "crop",
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
    }
    labels = module.pretrained_cfg.get("label_names")
    labels = labels if labels and len(labels) == module.num_classes else None
    subset = timm.data.infer_imagenet_subset(module)
    if labels is None and subset is not None:
        names = timm.data.ImageNetInfo(subset)
        labels = [names.index_to_description(index).split(",")[0] for index in range(names.num_classes())]
    return _Found(module, preprocessing, labels)


def _torchvision(name: str, weights: Weights) -> _Found:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model {name!r}. `torchvision.models.list_models()` lists them")
    known = models.get_model_weights(name).DEFAULT
    segments = name.lower() in models.list_models(models.segmentation)
    classes = len(known.meta["categories"])
    if weights is None:
        module = models.get_model(name, weights=known)
    else:
        shape = {**_classes_in(weights), **({"weights_backbone": None} if segments else {})}
        module = _load_weights(models.get_model(name, **shape), weights)
        classes = shape.get("num_classes") or classes
    if getattr(module, "aux_classifier", None) is not None:
        module.aux_classifier = None
    transform = known.transforms()
    preprocessing = {"size": transform.resize_size[0], "mean": transform.mean, "std": transform.std}
    if not segments:
        preprocessing.update(
            size=transform.crop_size[0], crop_fraction=transform.crop_size[0] / transform.resize_size[0]
        )
    preprocessing["interpolation"] = "bicubic" if transform.interpolation.value == "bicubic" else "bilinear"
    preprocessing["resize"] = "stretch" if segments else "crop"
    return _Found(module, preprocessing, known.meta["categories"] if classes == len(known.meta["categories"]) else None)


def _hugging_face(repo: str, weights: Weights) -> _Found:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(repo)
    segments = any("Segmentation" in name for name in config.architectures or ())
    kind = transformers.AutoModelForSemanticSegmentation if segments else transformers.AutoModelForImageClassification
    module, loading = kind.from_pretrained(repo, dtype="float32", output_loading_info=True)
    if loading["missing_keys"] and weights is None:
        raise InputError(f"{repo} has no trained {min(loading['missing_keys'])!r}. Choose a model with a trained head")
    processor = transformers.AutoImageProcessor.from_pretrained(repo)

    def sides(size: Any) -> tuple[int, int]:
        return (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2

    size, fraction = sides(processor.size), getattr(processor, "crop_pct", None) or 1.0
    if getattr(processor, "do_center_crop", False):
        size, fraction = sides(processor.crop_size), min(1, sides(processor.crop_size)[0] / size[0])
    squashed = processor.size.get("height") or (getattr(processor, "crop_pct", None) and size[0] >= 384)
    preprocessing = {
        "size": size,
        "mean": processor.image_mean if processor.do_normalize else (0, 0, 0),
        "std": processor.image_std if processor.do_normalize else (1, 1, 1),
        "crop_fraction": 1.0 if squashed and size[0] >= 384 else fraction,
        "resize": "stretch" if squashed else "crop",
        "interpolation": "bicubic" if int(processor.resample) == 3 else "bilinear",
    }
    labels = [config.id2label[index].split(",")[0] for index in range(config.num_labels)]
    return _Found(_load_weights(module, weights), preprocessing, labels)


def _function(name: str, weights: Weights) -> _Found:
    import torch

    package, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())  # a console script does not look in the working folder by itself
    try:
        made = getattr(importlib.import_module(package), attribute)
        module = made if isinstance(made, torch.nn.Module) else made()
    finally:
        sys.path.remove(os.getcwd())
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{name} returned a {type(module).__name__}. It must return a torch.nn.Module")
    return _Found(_load_weights(module, weights))


def _file(path: str, weights: Weights) -> _Found:
    if weights is not None:
        raise InputError(f"{path} holds its own weights. Leave out --weights")
    if not Path(path).is_file():
        raise InputError(f"there is no file {path}. Check the path")
    if path.lower().endswith(".onnx"):
        import onnx

        module = onnx.load(path)
        constants = {tensor.name for tensor in module.graph.initializer}
        values = [value for value in module.graph.input if value.name not in constants]
        shapes = {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values}
        if any(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in values):
            raise InputError(f"{path} has an input that is not float32. Save the model in float32, before quantising")
        if not shapes:
            raise InputError(f"{path} holds no ONNX model. Check the file")
    else:
        import torch

        from ..exporting.tracing import quiet

        with quiet():
            module = torch.export.load(path)
        names = module.graph_signature.user_inputs
        examples = {node.name: node.meta["val"].shape for node in module.graph.nodes if node.name in names}
        shapes = {name: [size if isinstance(size, int) else 0 for size in shape] for name, shape in examples.items()}
    return _Found(module, {"declared": shapes})


def _find(model: Any, weights: Weights) -> tuple[_Found, str]:
    if not isinstance(model, str | os.PathLike):
        import copy

        import torch

        if not isinstance(model, torch.nn.Module):
            raise InputError(f"a model is a torch.nn.Module, or one of {_FORMS}; not a {type(model).__name__}")
        return _Found(model if weights is None else _load_weights(copy.deepcopy(model), weights)), type(model).__name__
    text = os.fspath(model)
    scheme, colon, rest = text.partition(":")
    libraries = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}
    try:
        if colon and scheme in libraries:
            return libraries[scheme](rest, weights), text
        if text.lower().endswith((".onnx", ".pt2")):
            return _file(text, weights), Path(text).name
        if colon:
            return _function(text, weights), text
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (not colon or scheme in libraries or error.name == "torch"):
            raise
        reason = str(error).strip().partition("\n")[0]
        mend = "Check the name and the network, or give --weights" if scheme in libraries else "Check it"
        raise InputError(f"cannot load {text}: {type(error).__name__}: {reason}. {mend}") from error
    raise InputError(f"cannot tell what model {text!r} is. Give {_FORMS}")


def resolve(
    model: Any,
    *,
    weights: Weights = None,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: Sequence[str] | str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | Sequence[Input] | None = None,
) -> Source:
    """What the caller gives takes the place of what the model's own metadata says."""
    from ..io.tables import read_labels

    if isinstance(labels, str | os.PathLike):
        labels = read_labels(labels)
    found, name = _find(model, weights)
    given = {key: value for key, value in {"size": size, "mean": mean, "std": std}.items() if value is not None}
    labels = found.labels if labels is None else labels
    described = describe(inputs, **{**found.preprocessing, **given})
    return Source(found.module, described, None if labels is None else tuple(map(str, labels)), name)
