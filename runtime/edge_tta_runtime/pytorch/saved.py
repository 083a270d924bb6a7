"""The forms in which a tensor waits for the backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import packing
from ..engine import Storage
from ..errors import InputError
from . import compact

_SATURATION = 8.0  # beyond this, the slope of every smooth activation is constant to within a part in 300


class SavedTensor(NamedTuple):
    nbytes: int
    load: Callable[[], Tensor]


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _flattened(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The elements in the order in which they lie in memory, and the way back."""
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    shape, inverse = [tensor.shape[axis] for axis in order], [order.index(axis) for axis in range(tensor.ndim)]
    return tensor.permute(order).contiguous().view(-1), lambda flat: flat.view(shape).permute(inverse)


def exact(tensor: Tensor) -> SavedTensor:
    version = tensor._version

    def load() -> Tensor:
        if tensor._version != version:  # autograd leaves this check to whoever takes over its saving
            raise InputError("the module overwrites a tensor that its gradient needs. Make that step out of place")
        return tensor

    return SavedTensor(tensor.untyped_storage().nbytes(), load)


def packed(tensor: Tensor, storage: Storage) -> SavedTensor:
    flat, restore = _flattened(tensor)
    held: Any = packing.pack(flat.numpy(), storage) if uses_kernels(flat) else compact.Compact(flat, storage)
    return SavedTensor(held.nbytes, lambda: restore(torch.as_tensor(held.unpack())))


def activation_input(tensor: Tensor) -> SavedTensor:
    return packed(tensor.clamp(-_SATURATION, _SATURATION), Storage(8))


def halved(tensor: Tensor) -> SavedTensor:
    half = tensor.half()
    return SavedTensor(half.nbytes, half.float)


def shape_only(tensor: Tensor) -> SavedTensor:
    shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return SavedTensor(0, lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device))


def one_bit(tensor: Tensor, low: float, high: float | None) -> SavedTensor:
    """For an activation that is linear between two bounds: loads as a value inside them, or as the lower one."""
    flat, restore = _flattened(tensor)
    inside = flat > low if high is None else (flat > low).logical_and_(flat < high)
    count, on_host = len(flat), uses_kernels(flat)
    bits = torch.from_numpy(np.packbits(inside.numpy())) if on_host else compact.pack_codes(inside, 1)

    def load() -> Tensor:
        codes = np.unpackbits(bits.numpy(), count=count) if on_host else compact.unpack_codes(bits, 1, count)
        values = torch.as_tensor(codes).float()
        return restore(values if high is None else values.mul_((high - low) / 2).add_(low))

    return SavedTensor(bits.nbytes, load)


def pooling_indices(indices: Tensor) -> SavedTensor:
    """Each window's indices lie close together, so offsets from the least of them mostly fit in a byte."""
    least = indices.amin(dim=(0, 1), keepdim=True)
    offsets = indices - least
    largest = int(offsets.max())
    narrow = offsets.to(torch.uint8 if largest < 1 << 8 else torch.int16 if largest < 1 << 15 else torch.int64)
    return SavedTensor(narrow.nbytes + least.nbytes, lambda: narrow.long().add_(least))
