"""Finding a module's layers, parameters and outputs by watching it run on one frame."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..info import Array, Input, Layer, ModelInfo, Parameter
from .calls import NORMS, WEIGHTED, Call, recognise, tensors_in
from .network import Network


def noise(inputs: tuple[Input, ...], frames: int) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {
        spec.name: rng.integers(256, size=(frames, *spec.shape), dtype=np.uint8)
        if spec.kind == "image"
        else rng.standard_normal((frames, *spec.shape), np.float32)
        for spec in inputs
    }


class Survey(TorchFunctionMode):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.used: dict[str, None] = {}  # names of tensors, in the order of their first use
        self.layers: dict[str, Layer] = {}
        self.statistics: dict[str, tuple[str, str]] = {}  # the names of each batch norm's mean and variance
        self.linear_outputs: dict[str, Tensor] = {}
        self.last_sigmoid = torch.zeros(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = recognise(function, args, kwargs)
        result = function(*args, **kwargs)
        if next(tensors_in(result), None) is not None:
            names = map(self.network.name_of, tensors_in([args, list(kwargs.values())]))
            self.used |= dict.fromkeys(filter(None, names))
        if call.name in NORMS or call.name in WEIGHTED:
            self._note_layer(call, result)
        if call.name in ("sigmoid", "special_expit"):
            self.last_sigmoid = result.clone()
        return result

    def _note_layer(self, call: Call, result: Tensor) -> None:
        name, anchor = self.network.layer_of(call.anchor), call.anchor
        if name is None or anchor is None:
            return
        kind: Any = WEIGHTED.get(call.name, call.name)
        channels = anchor.numel() if kind in NORMS else result.shape[1 if kind == "conv" else -1]
        layer = self.layers.get(name, Layer(name, kind, channels, 0, epsilon=call.arguments.get("eps", 1e-5)))
        self.layers[name] = replace(layer, input_size=layer.input_size + call.arguments["input"].numel())
        if kind == "batch_norm":
            mean, var = (self.network.name_of(call.arguments[key]) or "" for key in ("running_mean", "running_var"))
            self.statistics[name] = mean, var
        if kind == "linear" and len(result.flatten()) == channels:
            self.linear_outputs[name] = result

    def parameters(self) -> tuple[Parameter, ...]:
        weights = dict(self.network.module.named_parameters())
        return tuple(self._parameter(name, weights[name]) for name in self.used if name in weights)

    def _parameter(self, name: str, tensor: Tensor) -> Parameter:
        layer, _, leaf = name.rpartition(".")
        is_norm = layer in self.layers and self.layers[layer].kind in NORMS
        is_norm |= "Norm" in type(self.network.module.get_submodule(layer)).__name__ and leaf in ("weight", "bias")
        kind: Any = "token"
        if leaf.endswith("bias"):
            kind = "shift" if is_norm else "bias"
        elif is_norm or leaf.endswith("weight"):
            kind = "scale" if is_norm else "weight"
        return Parameter(name, tuple(tensor.shape), kind, layer or name)

    def final_activation(self, logits: Tensor) -> str | None:
        if self.last_sigmoid.flatten().sort().values.equal(logits.flatten().sort().values):
            return "sigmoid"
        for name, probabilities in (("softmax", logits), ("log_softmax", logits.exp())):
            totals = probabilities.sum(dim=1) if logits.ndim > 1 and logits.shape[1] > 1 else torch.zeros(1)
            if (probabilities >= 0).all() and ((totals - 1).abs() < 1e-4).all():
                return name
        return None

    def head(self, logits: Tensor) -> str | None:
        """The linear layer that makes the logits."""
        for name, output in self.linear_outputs.items():
            is_module = isinstance(self.network.module.get_submodule(name), torch.nn.Linear)
            flat = output.flatten()
            forms = flat, flat.softmax(0), flat.log_softmax(0), flat.sigmoid()
            if is_module and logits.shape == (1, output.numel()) and any(form.allclose(logits[0]) for form in forms):
                return name
        return None


def _watched(network: Network) -> tuple[Survey, dict[str, Tensor]]:
    arguments = network.arguments(noise(network.inputs, 1))
    with Survey(network) as survey:
        return survey, network(arguments)


def _first_run(network: Network) -> tuple[Survey, dict[str, Tensor]]:
    try:
        try:
            network(network.arguments(noise(network.inputs, 2)))
        except RuntimeError:  # channels last is faster, but some modules view() their activations
            network.channels_last = False
            network(network.arguments(noise(network.inputs, 2)))
        return _watched(network)
    except InputError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{spec.name} {'x'.join(map(str, spec.shape))}" for spec in network.inputs)
        raise InputError(f"the module fails on a batch of {shapes}: {error}. Check its size and inputs") from error


def _fingerprint(network: Network) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.tensors.items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().numpy().reshape(-1))
    return digest.hexdigest()


@torch.no_grad()
def describe(network: Network, labels: Sequence[str] | None, name: str) -> tuple[ModelInfo, dict[str, tuple[str, str]]]:
    """The model's description, and the names of the batch norms' running means and variances.

    Also settles the network's memory layout, its head, and its final activation.
    """
    norms = [part for part in network.module.modules() if "BatchNorm" in type(part).__name__]
    if any(getattr(norm, "running_mean", 0) is None for norm in norms):
        raise InputError(
            "the module has a batch norm with no running statistics, so it cannot answer single frames. "
            "Load it with track_running_stats=True, as it was trained"
        )
    survey, outputs = _first_run(network)
    if "logits" not in outputs:
        raise InputError("the module's output has no row for each frame. Return the logits with the batch's axis first")
    shapes = {key: tuple(value.shape[1:]) for key, value in outputs.items() if value.is_floating_point()}
    logits = outputs["logits"]
    network.undone = survey.final_activation(logits)
    network.head = survey.head(logits)
    if network.head is not None:
        shapes.setdefault("features", (survey.layers[network.head].input_size,))
    layers = tuple(survey.layers.values())
    info = ModelInfo(
        name, _fingerprint(network), network.inputs, shapes, survey.parameters(), layers, tuple(labels or ())
    )
    return info, survey.statistics
