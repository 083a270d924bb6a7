"""Sparse, quantised copies of flat tensors, made with tensor operations alone so that they never leave the device."""

import torch
from torch import Tensor
from torch.nn import functional

from ..engine import Storage

_BLOCK = 64  # values that share a scale
_CHUNK = 1 << 22  # values handled at once, which bounds the temporaries
_SAMPLE = 1 << 16  # values from which the threshold of a larger tensor is estimated


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Flat codes under `2 ** bits`, several to a byte."""
    codes = functional.pad(codes.to(torch.uint8), (0, -len(codes) % (8 // bits))).view(-1, 8 // bits)
    return (codes << _shifts(bits, codes.device)).sum(dim=1, dtype=torch.uint8)


def unpack_codes(packed: Tensor, bits: int, count: int) -> Tensor:
    return (packed[:, None] >> _shifts(bits, packed.device)).bitwise_and_(2**bits - 1).view(-1)[:count]


def _threshold(flat: Tensor, keep: float) -> Tensor:
    if len(flat) > _SAMPLE:  # a plain stride could keep landing on the same channels
        flat = flat[torch.arange(_SAMPLE, device=flat.device) * 2654435761 % len(flat)]
    return flat.abs().sort().values[len(flat) - int(keep * len(flat)) - 1]


class _Chunk:
    def __init__(self, values: Tensor, bits: int, threshold: Tensor | None) -> None:
        self.bits, self.mask, self.scales = bits, None, None
        if threshold is not None:
            kept = values.abs() > threshold
            self.mask, values = pack_codes(kept, 1), values[kept]
        self.count = len(values)
        if bits == 32:
            self.data = values.clone()
            return
        blocks = functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
        self.scales = (blocks.abs().amax(dim=1, keepdim=True) / 2 ** (bits - 1)).clamp_(min=1e-30).bfloat16()
        codes = (blocks / self.scales).floor_().add_(2 ** (bits - 1)).clamp_(0, 2**bits - 1)
        self.data = pack_codes(codes.view(-1), bits)

    def unpack_into(self, out: Tensor) -> None:
        values = self.data
        if self.scales is not None:
            codes = unpack_codes(self.data, self.bits, len(self.scales) * _BLOCK).view(-1, _BLOCK)
            values = codes.float().sub_(2 ** (self.bits - 1) - 0.5).mul_(self.scales).view(-1)[: self.count]
        if self.mask is None:
            out.copy_(values)
        else:
            out.zero_().masked_scatter_(unpack_codes(self.mask, 1, len(out)).bool(), values)


class Compact:
    """The `storage.keep` share of largest magnitude, at `storage.bits` each, and a bit mask of where they were."""

    def __init__(self, flat: Tensor, storage: Storage) -> None:
        threshold = _threshold(flat, storage.keep) if storage.keep < 1 else None
        self._count, self._device = len(flat), flat.device
        self._chunks = [_Chunk(values, storage.bits, threshold) for values in flat.split(_CHUNK)]
        parts = [part for chunk in self._chunks for part in (chunk.mask, chunk.scales, chunk.data) if part is not None]
        self.nbytes = sum(part.untyped_storage().nbytes() for part in parts)

    def unpack(self) -> Tensor:
        flat = torch.empty(self._count, dtype=torch.float32, device=self._device)
        for chunk, out in zip(self._chunks, flat.split(_CHUNK), strict=True):
            chunk.unpack_into(out)
        return flat
