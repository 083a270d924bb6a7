"""A private copy of the caller's module that shares its weights, and whose tensors can be swapped for others."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import Batch
from ..errors import InputError
from ..info import Input
from .frozen import thaw

_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda p: p.clamp(min=1e-30).log(),
    "sigmoid": lambda p: p.clamp(1e-30, 1 - 2**-24).logit(),
}


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    # A tensor made in inference mode cannot be saved for a backward pass, so it is the one kind that is copied.
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(device, dtype, copy=tensor.is_inference())


def _copied(module: nn.Module, device: torch.device) -> nn.Module:
    memo: dict[int, Any] = {}
    for part in module.modules():
        memo |= {id(value): _placed(value, device) for value in vars(part).values() if isinstance(value, Tensor)}
    memo |= {id(buffer): _placed(buffer, device).clone() for buffer in module.buffers()}
    memo |= {id(weight): nn.Parameter(_placed(weight, device), requires_grad=False) for weight in module.parameters()}
    try:
        own = copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(f"the module cannot be copied ({error}). Make copy.deepcopy work on it") from error
    for part in own.modules():
        part.training = False  # an overridden train() may write to weights, which are the caller's
    thaw(own)
    return own


def named_outputs(result: Any) -> dict[str, Tensor]:
    """What a module returns, by name. The answer comes first, as `logits`: it has that name or `out`, or is first."""
    if isinstance(result, Tensor):
        return {"logits": result}
    found = dict(result) if isinstance(result, Mapping) else {f"output{i}": value for i, value in enumerate(result)}
    found = {name: value for name, value in found.items() if isinstance(value, Tensor) and name != "aux"}
    if not found:
        raise InputError("the model returns no tensor. It must return its logits, alone or in a dict")
    return {"logits": found.pop(next(name for name in ("logits", "out", *found) if name in found)), **found}


def _by_frame(returned: Any, frames: int) -> dict[str, Tensor]:
    named = named_outputs(returned)
    if named["logits"].ndim < 2:  # its last axis was squeezed away, or the frame's
        named["logits"] = named["logits"].reshape(frames, -1)
    return {name: value for name, value in named.items() if value.shape[:1] == (frames,)}


class Network:
    """One thread may run it at a time."""

    def __init__(self, module: nn.Module, inputs: tuple[Input, ...], device: torch.device) -> None:
        self.module, self.inputs, self.device = _copied(module, device), inputs, device
        self.channels_last = True
        self.head: str | None = None
        self.undone: str | None = None  # a final activation whose inverse is applied to the module's output
        self.tensors: dict[str, Tensor] = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        self._names = {id(tensor): name for name, tensor in self.tensors.items()}
        self._homes: dict[str, list[tuple[dict[str, Any], str]]] = {}  # a tied tensor has several
        for part in self.module.modules():
            for table in (part._parameters, part._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        self._homes.setdefault(self._names[id(tensor)], []).append((table, key))
        self._normalisers = {spec.name: self._normaliser(spec) for spec in inputs if spec.kind == "image"}

    def _normaliser(self, spec: Input) -> tuple[Tensor, Tensor]:
        mean, std = (torch.tensor(part, device=self.device) for part in (spec.mean or [0.0], spec.std or [1.0]))
        return 255 * mean, 255 * std

    def twin(self) -> Network:
        """Another network on the same weights."""
        other = Network(self.module, self.inputs, self.device)
        other.channels_last, other.head = self.channels_last, self.head
        other.undone = self.undone
        return other

    def name_of(self, tensor: Any) -> str | None:
        return self._names.get(id(tensor))

    def layer_of(self, tensor: Any) -> str | None:
        """The name of the module that holds a parameter or buffer."""
        name = self.name_of(tensor)
        return None if name is None else name.rpartition(".")[0]

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Use these in place of the parameters or buffers of the same names."""
        for name, tensor in tensors.items():
            del self._names[id(self.tensors[name])]
            self.tensors[name], self._names[id(tensor)] = tensor, name
            for table, key in self._homes[name]:
                table[key] = tensor

    def arguments(self, inputs: Batch) -> list[Tensor]:
        """Fresh tensors, which the module is free to change."""
        tensors = []
        for spec in self.inputs:
            tensor = torch.from_numpy(inputs[spec.name].copy()).to(self.device).float()
            if spec.kind == "image":
                mean, std = self._normalisers[spec.name]
                tensor = tensor.sub_(mean).div_(std).permute(0, 3, 1, 2)
                tensor = tensor if self.channels_last else tensor.contiguous()
            tensors.append(tensor)
        return tensors

    def __call__(self, arguments: list[Tensor], features: bool = False) -> dict[str, Tensor]:
        if not (features and self.head is not None):
            outputs = _by_frame(self.module(*arguments), len(arguments[0]))
            if self.undone in _INVERSES:
                outputs["logits"] = _INVERSES[self.undone](outputs["logits"])
            return outputs
        found: dict[str, Tensor] = {}
        head = self.module.get_submodule(self.head)
        with head.register_forward_pre_hook(lambda _, given: found.update(features=given[0].flatten(1))):
            outputs = self(arguments)
        return found | outputs
