"""Measuring sensor noise, and averaging it away wherever the picture holds still."""

from __future__ import annotations

import numpy as np

from edge_tta_runtime.info import Array

from .patches import SIDE, around, patch_means, quantile

_LONGEST = 32  # frames that an average stands for
_STRETCHES = 128  # each with its own estimate of the noise, so that what moves can be outvoted


def flicker(first: Array, second: Array, third: Array) -> float:
    """The variance of the noise in the same pixels of three frames in a row.

    Noise is new in each, so a step up tends to be followed by a step down, where movement keeps its direction. It is
    new in each pixel too, which tells it from a picture that changes much between frames.
    """
    rise, fall = (change[1:] - change[:-1] for change in ((second - first).ravel(), (second - third).ravel()))
    stretches = (rise * fall)[: len(rise) // _STRETCHES * _STRETCHES].reshape(_STRETCHES, -1)
    return max(quantile(stretches.sum(axis=1), 0.25) / (2 * stretches.shape[1]), 0.0)


class Average:
    """A Kalman filter for each patch: the more that a patch has changed beyond its noise, the faster it is followed."""

    def __init__(self, image: Array) -> None:
        height, width, channels = image.shape
        self.frames = 1
        self._error = np.ones((-(-height // SIDE), -(-width // SIDE)), np.float32)  # its variance, over the noise's
        self._mean, self._gap = np.zeros((2, *(SIDE * count for count in self._error.shape), channels), np.float32)
        self._inside = np.s_[:height, :width]
        self._mean[self._inside] = image

    def add(self, image: Array, noise: float) -> Array:
        self._gap[self._inside] = image
        self._gap -= self._mean
        change = around(patch_means(self._gap).mean(axis=0) ** 2) / noise
        # How much noise outlives a patch's mean depends on how a codec has smeared it, so the quiet patches are asked.
        error = self._error + np.maximum(change - min(2.5 * quantile(change, 0.25), 0.5), 0)
        self._error = np.maximum(error / (1 + error), 1 / _LONGEST)
        bands = self._gap.reshape(len(error), SIDE, -1)
        bands *= self._error.repeat(SIDE * image.shape[2], axis=1)[:, None]
        self._mean += self._gap
        self.frames += 1
        return np.add(self._mean, 0.5, out=self._gap)[self._inside].astype(np.uint8)
