"""An image as a grid of small patches."""

from __future__ import annotations

import numpy as np

from edge_tta_runtime.info import Array

SIDE = 4  # pixels


def patch_means(image: Array) -> Array:
    """As (channels, rows, columns). Pixels past the last whole patch are left out."""
    rows, columns = image.shape[0] // SIDE, image.shape[1] // SIDE
    bands = image[: rows * SIDE, : columns * SIDE].reshape(rows, SIDE, -1).sum(axis=1, dtype=np.float32)
    planes = bands.reshape(rows, columns, SIDE, -1).transpose(2, 3, 0, 1)
    return np.ascontiguousarray(planes).sum(axis=0) * (1 / SIDE**2)


def around(grid: Array) -> Array:
    """The mean of each entry and its eight neighbours."""
    for _ in range(2):
        padded = np.concatenate([grid[:1], grid, grid[-1:]])
        grid = (padded[:-2] + padded[1:-1] + padded[2:]).T
    return grid * (1 / 9)


def quantile(values: Array, share: float) -> float:
    return float(np.sort(values, axis=None)[int(values.size * share)])
