"""Lifting fog or dusk from a view that was seen when it was clear.

The picture is taken to be `gain * clear + veil`. The gain comes from the details that both share, and the veil is so
coarse that it cannot hide, or bring back, anything that comes and goes.
"""

from __future__ import annotations

import numpy as np

from edge_tta_runtime.info import Array

from .patches import around, patch_means

_BLOCKS, _VEIL_BLOCKS = 8, 4  # along each side: those that are matched, and those that the veil is measured on
_ALIKE = 0.7  # the correlation from which a block shows the same details
_LEAST_MATCH, _GOOD_MATCH = 0.25, 0.5  # shares of the clear view's detail
_VEILED, _UNVEILED, _CLEAR, _CLEARER, _DENSEST = 0.75, 0.8, 0.9, 1.15, 0.04  # gains
_PATIENCE = 256  # reviews for which a view that was lost in fog is waited for
_RATE = 0.4  # at which the veil's shape is followed


def _blocks(grid: Array, count: int) -> Array:
    """(..., rows, columns) as (..., blocks, entries)."""
    *rest, rows, columns = grid.shape
    parts = grid[..., : rows // count * count, : columns // count * count]
    return parts.reshape(*rest, count, rows // count, count, -1).swapaxes(-2, -3).reshape(*rest, count**2, -1)


def _details(patches: Array) -> Array:
    """Of each block, at a fine scale and a coarse one. Blur weakens only the first."""
    grey = patches.mean(axis=0)
    details = _blocks(np.stack([grey - around(grey), grey]), _BLOCKS)
    return details - details.mean(axis=2, keepdims=True)


def _enlarged(grid: Array, axis: int, size: int) -> Array:
    """Linear between the blocks' centres, and on past the outer ones."""
    place = (np.arange(size, dtype=np.float32) + 0.5) * (grid.shape[axis] / size) - 0.5
    low = np.clip(place.astype(int), 0, grid.shape[axis] - 2)
    share = (place - low).astype(np.float32).reshape(-1, *[1] * (grid.ndim - 1 - axis))
    enlarged = np.diff(grid, axis=axis).take(low, axis) * share
    enlarged += grid.take(low, axis)
    return enlarged


class Veil:
    def __init__(self) -> None:
        self.clear: Array | None = None  # the view at its clearest, in patches
        self.gain = 1.0
        self._unmatched = 0  # reviews
        self._shape: Array | None = None  # of the veil, less its mean
        self._offset: Array | None = None

    @property
    def is_lifted(self) -> bool:
        return self._offset is not None

    def _match(self, clear: Array, patches: Array) -> tuple[float, float]:
        """The share of the clear view's detail that is still there, and its gain."""
        old, new = _details(clear), _details(patches)
        cross, power = np.einsum("sbe,sbe->sb", old, new), np.einsum("sbe,sbe->sb", old, old) + 0.1
        weights = np.sqrt(power[0])
        alike = cross[0] > _ALIKE * weights * np.sqrt(np.einsum("be,be->b", new[0], new[0]) + 1e-3)
        if not alike.any():
            return 0.0, 1.0
        gains, total = (cross / power)[:, alike], float(weights[alike].sum())
        order = gains.argsort(axis=1)
        middle = (weights[alike][order].cumsum(axis=1) < total / 2).sum(axis=1)
        return total / float(weights.sum()), float(np.sort(gains)[(0, 1), middle].max())

    def review(self, image: Array) -> None:
        patches = patch_means(image)
        match, gain = (0.0, 1.0) if self.clear is None else self._match(self.clear, patches)
        matched = match >= _LEAST_MATCH and gain >= _DENSEST
        self.gain, self._unmatched = (gain, 0) if matched else (self.gain, self._unmatched + 1)
        outdated = self.gain >= _CLEAR and match < _GOOD_MATCH
        if self.clear is None or outdated or self.gain > _CLEARER or self._unmatched > _PATIENCE:
            self.clear, self.gain, self._unmatched = patches, 1.0, 0
        if self._unmatched or self.gain >= (_UNVEILED if self.is_lifted else _VEILED):
            self.drop()
            return
        rest = np.sort(_blocks(patches - gain * self.clear, _VEIL_BLOCKS))
        veil = rest[..., rest.shape[2] // 2].T.reshape(_VEIL_BLOCKS, _VEIL_BLOCKS, -1)
        level = veil.mean(axis=(0, 1))
        self._shape = veil - level if self._shape is None else self._shape + _RATE * (veil - level - self._shape)
        across = _enlarged(self._shape + (level - gain / 2), 1, image.shape[1])  # the half rounds the result
        self._offset = _enlarged(across.reshape(_VEIL_BLOCKS, -1), 0, len(image)).reshape(image.shape)

    def lift(self, image: Array) -> Array:
        if self._offset is None:
            return image
        lifted = image.astype(np.float32)
        lifted -= self._offset
        lifted *= 1 / self.gain
        return lifted.clip(0, 255, out=lifted).astype(np.uint8)

    def drop(self) -> None:
        """Until a review finds the same view again."""
        self._shape = self._offset = None
