"""Packs any array the way the engines save activations, and fits keep ratios to a budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from .engine import Storage
from .info import Array
from .native import kernels


def rows_of(size: int) -> tuple[int, int]:
    """A shape for kernels that treat every element alike."""
    row = math.gcd(size, kernels.CHUNK)
    return size // row, row


def packed_bytes(size: int, storage: Storage) -> int:
    return int(kernels.saved_bytes((1, *rows_of(size)), kernels.Storage(*storage)))


@dataclass(frozen=True)
class Packed:
    data: Array
    size: int
    storage: Storage

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def unpack(self) -> Array:
        """The values, flat, with zeros where they were pruned."""
        out = np.empty((1, *rows_of(self.size)), np.float32)
        kernels.unpack(kernels.Pool(1), self.data, out, kernels.Storage(*self.storage))()
        return out.reshape(-1)


def pack(values: Array, storage: Storage) -> Packed:
    """Keeps at most `floor(keep * size)` float32 values, those of largest magnitude; or all, if that is smaller."""
    data = np.empty(packed_bytes(values.size, storage), np.uint8)
    rows = np.ascontiguousarray(values).reshape((1, *rows_of(values.size)))
    kernels.pack(kernels.Pool(1), rows, data, kernels.Storage(*storage))()
    return Packed(data, values.size, storage)


def saved_bits(sizes: Mapping[str, float], keep: Mapping[str, float], bits: int) -> float:
    """What the layers in `keep` save at those ratios. `sizes` counts each layer's elements."""
    return sum(sizes[layer] * Storage(bits, ratio).bits_per_element for layer, ratio in keep.items())


def fit_keep(
    keep: Mapping[str, float], fits: Callable[[dict[str, float]], bool], most: float = 1.0, precision: float = 1e-3
) -> dict[str, float]:
    """`keep` times the largest factor, up to `most`, that `fits`, with no ratio above 1. All 0 if none fits."""

    def scaled(factor: float) -> dict[str, float]:
        return {layer: min(max(float(ratio), 0.0) * factor, 1.0) for layer, ratio in keep.items()}

    if fits(best := scaled(most)):
        return best
    low, high, best = -20.0, math.log2(most), scaled(0)
    while high - low > precision:  # by halving the factor's logarithm, since ratios can differ by orders of magnitude
        middle = (low + high) / 2
        ratios = scaled(2**middle)
        low, high, best = (middle, high, ratios) if fits(ratios) else (low, middle, best)
    return best
