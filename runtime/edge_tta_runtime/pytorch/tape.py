"""One learning pass: gives batch norms their statistics, and decides how each saved tensor is kept.

It works on the torch functions that a module calls, not on its layer classes, so it needs no change to the module and
sees through subclasses such as a norm with a built-in activation. Its hooks belong to the calling thread alone.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..engine import Storage
from . import saved
from .calls import NORMS, WEIGHTED, Call, recognise
from .network import Network
from .norms import BatchNorm, Blend, RowNorm
from .saved import SavedTensor

_BOUNDS = {"relu": (0.0, None), "leaky_relu": (0.0, None), "relu6": (0.0, 6.0)}
_SMOOTH = ("gelu", "silu", "mish", "hardswish")
_DIVIDING = ("log", "div", "truediv", "sqrt", "reciprocal")  # their gradients would not survive an underflow
_SMALL = 1024  # elements, under which packing is not worth its time


class TorchTape(TorchFunctionMode):
    """`prior` gives each batch-norm layer its mean, its variance and the batch's share.

    `between` is called between the operators of both passes.
    """

    def __init__(
        self,
        network: Network,
        prior: Mapping[str, tuple[Tensor, Tensor, float]],
        storage: Storage,
        keep: Mapping[str, float],
        between: Callable[[], None],
    ) -> None:
        super().__init__()
        self.measured: dict[str, tuple[Tensor, Tensor]] = {}
        self.used: dict[str, tuple[Tensor, Tensor]] = {}
        self.saved_bytes: Counter[str] = Counter()  # what other operators save goes to the layer before them
        self.prunable: Counter[str] = Counter()  # elements that each layer's keep ratio applies to
        self._network, self._prior, self._storage, self._keep = network, prior, storage, keep
        self._layer, self._call, self._between = "", Call("", {}), between
        self._counted = weakref.WeakSet(tensor.untyped_storage() for tensor in network.tensors.values())
        self._weights = {id(storage) for storage in self._counted}

    def run(self, arguments: list[Tensor], features: bool) -> dict[str, Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(self._save, self._load), self:
            return self._network(arguments, features)

    def _load(self, held: SavedTensor) -> Tensor:
        self._between()
        return held.load()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._between()
        self._call = call = recognise(function, args, kwargs)
        try:
            layer = self._network.layer_of(call.anchor) if call.name in NORMS or call.name in WEIGHTED else None
            if layer is not None:
                self._layer = layer
                if call.name == "batch_norm":
                    return self._batch_norm(call.arguments)
                if call.name in NORMS and self._is_recorded(call.arguments):
                    return self._row_norm(call.arguments)
            return function(*args, **kwargs)
        finally:
            self._call = Call("", {})

    @staticmethod
    def _is_recorded(given: Mapping[str, Any]) -> bool:
        tensors = (given.get(key) for key in ("input", "weight", "bias"))
        return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def _batch_norm(self, given: Mapping[str, Any]) -> Tensor:
        x, eps = given["input"], given.get("eps", 1e-5)
        mean, var, share = self._prior[self._layer]
        batch_mean, batch_var = mean, var
        if x.numel() > x.shape[1]:
            batch_mean, batch_var = torch.batch_norm_update_stats(x.detach(), None, None, 0.0)
            mean, var = torch.lerp(mean, batch_mean, share), torch.lerp(var, batch_var, share)
        else:
            share = 0.0
        self.measured[self._layer], self.used[self._layer] = (batch_mean, batch_var), (mean, var)
        scale = torch.ones_like(mean) if given.get("weight") is None else given["weight"]
        shift = torch.zeros_like(mean) if given.get("bias") is None else given["bias"]
        if not self._is_recorded(given):
            return functional.batch_norm(x, mean, var, scale, shift, eps=eps)
        return BatchNorm.apply(x, scale, shift, Blend(mean, var, batch_mean, share, eps), self._save_input)

    def _row_norm(self, given: Mapping[str, Any]) -> Tensor:
        x, scale = given["input"], given["weight"]
        shift = torch.zeros_like(scale) if given.get("bias") is None else given["bias"]
        width = scale.numel()
        if "num_groups" in given:
            width = x[0].numel() // given["num_groups"]
            scale, shift = (part.view(-1, *[1] * (x.ndim - 2)) for part in (scale, shift))
        return RowNorm.apply(x, scale, shift, width, given.get("eps", 1e-5), self._save_input)

    def _save_input(self, tensor: Tensor) -> SavedTensor:
        """For a layer's input, which its keep ratio applies to."""
        self.prunable[self._layer] += tensor.numel()
        storage = self._storage._replace(keep=self._keep.get(self._layer, self._storage.keep))
        if not storage.sparse:
            storage = storage._replace(keep=1.0)
        pack = saved.exact if storage == Storage() else functools.partial(saved.packed, storage=storage)
        held = self._held(tensor, pack)
        return SavedTensor(held.nbytes, functools.partial(self._load, held))

    def _save(self, tensor: Tensor) -> SavedTensor:
        name, given = self._call
        varies, tensor = tensor.requires_grad, tensor.detach()
        if id(tensor.untyped_storage()) in self._weights or not tensor.numel():
            return saved.exact(tensor)
        if name.startswith("max_pool") and tensor.dtype == torch.int64:
            return self._held(tensor, saved.pooling_indices)
        if tensor.dtype != torch.float32:
            return self._held(tensor, saved.exact)
        if name in WEIGHTED and self._is_layer_input(tensor):
            if not given["weight"].requires_grad:
                return saved.shape_only(tensor)
            if self._network.layer_of(given["weight"]) is not None:
                return self._save_input(tensor)
        if name.startswith(("max_pool", "avg_pool", "adaptive_avg_pool")):
            return saved.shape_only(tensor)
        if name in _BOUNDS or name == "hardtanh":
            low, high = _BOUNDS.get(name, (given.get("min_val", -1.0), given.get("max_val", 1.0)))
            return self._held(tensor, functools.partial(saved.one_bit, low=low, high=high))
        if self._storage.bits == 32 or not varies or name in _DIVIDING or tensor.numel() < _SMALL:
            return self._held(tensor, saved.exact)
        return self._held(tensor, saved.activation_input if name in _SMOOTH else saved.halved)

    def _is_layer_input(self, tensor: Tensor) -> bool:
        x, weight = self._call.arguments["input"], self._call.arguments["weight"]
        return tensor.numel() == x.numel() and tensor.untyped_storage() is not weight.untyped_storage()

    def _held(self, tensor: Tensor, pack: Callable[[Tensor], SavedTensor]) -> SavedTensor:
        held = pack(tensor)
        if pack is saved.exact:  # several operators may save views of one buffer
            if tensor.untyped_storage() in self._counted:
                return held
            self._counted.add(tensor.untyped_storage())
        self.saved_bytes[self._layer] += held.nbytes
        return held
