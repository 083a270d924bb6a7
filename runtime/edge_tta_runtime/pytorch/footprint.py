"""What a pass holds, measured by running it on one and on two frames while keeping none of what it saves."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine import Plan
from ..sizes import MIB
from .calls import tensors_in
from .heap import Allowance
from .network import Network
from .saved import SavedTensor
from .survey import noise
from .tape import TorchTape


@dataclass(frozen=True)
class Footprint:
    """Bytes for each frame, but for `saved_once`."""

    live: int  # the most that the forward pass has alive at once
    largest: int  # its largest tensor
    saved: int
    saved_once: int  # whatever the batch: weights that are computed on each pass, above all
    prunable: Mapping[str, int]  # elements, by layer

    def saved_bytes(self, frames: int) -> int:
        return frames * self.saved + self.saved_once


class _Meter(TorchTape):
    live = peak = largest = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tracked = weakref.WeakSet(self._counted)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        for tensor in tensors_in([args, result]):
            self._track(tensor)
        return result

    def _track(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._tracked:
            self._tracked.add(storage)
            self._grow(storage.nbytes())
            weakref.finalize(storage, self._grow, -storage.nbytes())

    def _grow(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak, self.largest = max(self.peak, self.live), max(self.largest, nbytes)

    def _held(self, tensor: Tensor, pack: Callable[[Tensor], SavedTensor]) -> SavedTensor:
        self._track(tensor)
        return SavedTensor(super()._held(tensor, pack).nbytes, Tensor)


def measure(network: Network, plan: Plan, statistics: Mapping[str, tuple[str, str]]) -> Footprint:
    network = network.twin()
    network.bind({each.name: network.tensors[each.name].detach().requires_grad_() for each in plan.trainable})
    prior = {layer: (network.tensors[mean], network.tensors[var], 0.5) for layer, (mean, var) in statistics.items()}
    allowance = Allowance()
    allowance.grant(8 * MIB)
    one, two = meters = [_Meter(network, prior, plan.storage, {}, allowance.check) for _ in range(2)]
    with torch.enable_grad():
        for frames, meter in enumerate(meters, 1):
            meter.run(network.arguments(noise(network.inputs, frames)), features=False)
    saved = max(0, two.saved_bytes.total() - one.saved_bytes.total())
    return Footprint(two.peak // 2, two.largest // 2, saved, max(0, one.saved_bytes.total() - saved), one.prunable)
