"""How a view looks now, fitted against how it looked when clear, so that any clear frame can be shown as it would be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from .pictures import SPECK, aligned, around, blurred, cell_means, compressed, grey, median, resized, stands_out, to_bytes

NOISES = 3  # samples of the camera's noise
_CELLS = 20  # along the longer side: the resolution of the gain and the veil
_BLURS = (0, 0.7, 1.4, 2.2, 3.2, 4.5, 6.5)  # pixels
_ALIKE = 0.5  # the correlation from which a cell shows the same details
_LEAST_MATCH = 0.3  # the share of the clear view's detail that must be found again
_QUIET = 2.0  # grey levels of noise that are too little to matter


def _noise(frames: Sequence[Array], background: Array) -> Array:
    """What the first frame holds beyond the background. Where something moved, the next frame fills in."""
    noise, missing = np.zeros(background.shape, np.int8), np.ones(background.shape[:2], bool)
    for frame in frames:
        gap = frame.astype(np.int16) - background
        still = stands_out(gap[..., gap.shape[2] // 2]) == 0
        np.copyto(noise, gap.clip(-127, 127), "unsafe", (missing & still)[..., None])
        missing &= ~still
    return noise


class Scene(NamedTuple):
    """Some frames of one view, less what moved."""

    background: Array
    noises: list[Array]

    @classmethod
    def of(cls, frames: Sequence[Array], reference: Array) -> Scene:
        frames = [aligned(frame, reference) for frame in frames]
        background = median(frames)
        return cls(background, [_noise((frames * 2)[first : first + 3], background) for first in range(NOISES)])

    @property
    def noise(self) -> float:
        """Its standard deviation in grey levels."""
        return min(float(noise[::3, ::3].std(dtype=np.float32)) for noise in self.noises)


class _Fit(NamedTuple):
    """Of one plane's details to another's, cell by cell."""

    cross: Array
    old: Array  # the power of the first
    new: Array

    @property
    def correlation(self) -> Array:
        return self.cross / np.sqrt((self.old + 0.1) * (self.new + 0.1))

    def gains(self, trust: Array) -> tuple[float, Array]:
        """Overall, and for each cell. A cell with little to go on takes its neighbours' gain, then the overall one."""
        cross, power = self.cross * trust, self.old * trust
        overall, prior = float(cross.sum() / (power.sum() + 1e-6)), 0.02 * power.mean() + 1e-6
        cross, power = (around(around(grid).mean(axis=0)).mean(axis=0) for grid in (cross, power))
        return overall, (cross + prior * overall) / (power + prior)


class Imitation:
    """`now = veil + gain * colours(blur(then)) + noise`, where the gain and the veil vary smoothly over the picture."""

    def __init__(self, clear: Array, clear_noise: float, now: Scene) -> None:
        self.clear, self._noises = clear, now.noises
        self._cell = max(8, max(clear.shape) // _CELLS)
        plain, new = grey(clear), self._detail(grey(now.background))
        fits = [self._fit(self._detail(blurred(plain, sigma)), new) for sigma in _BLURS]
        best = max(range(len(fits)), key=lambda i: (fits[i].correlation * np.sqrt(fits[i].new)).sum())
        self._sigma, fit, weights = _BLURS[best], fits[best], np.sqrt(fits[best].old)
        self.is_matched = bool(weights[fit.correlation > _ALIKE].sum() > _LEAST_MATCH * weights.sum())
        # Where the details differ, something has come or gone, such as a parked car. That says nothing of the weather.
        trust = np.maximum(fit.correlation, 0) ** 4
        self._gain = resized(fit.gains(trust)[1].astype(np.float32), clear.shape)
        detail = max(fits[0].gains(trust)[0], 1e-3)
        # The logarithm of the ratio of detail to noise, now over then.
        self.clarity = math.log(detail * math.hypot(clear_noise, _QUIET) / math.hypot(now.noise, _QUIET))
        soft = blurred(clear, self._sigma)
        self._colours = self._fit_colours(soft, now.background, trust)
        self._background = self._trusted(soft, now.background)

    def _detail(self, plane: Array) -> Array:
        return np.subtract(plane, blurred(plane, self._cell / 4), dtype=np.float32)

    def _fit(self, old: Array, new: Array) -> _Fit:
        return _Fit(*(cell_means(first * second, self._cell) for first, second in ((old, new), (old, old), (new, new))))

    def _fit_colours(self, soft: Array, now: Array, trust: Array) -> Array:
        """The matrix that mixes the channels, as another lamp or a camera's night mode does."""
        gain = cell_means(self._gain, SPECK)
        weights = resized(np.sqrt(trust, dtype=np.float32), gain.shape)

        def details(picture: Array) -> Array:
            planes = [cell_means(picture[..., channel], SPECK) for channel in range(picture.shape[2])]
            return np.array([(plane - around(plane).mean(axis=0)) * weights for plane in planes])

        old, new = details(soft) * gain, details(now)
        power, cross = (np.einsum("ahw,bhw->ab", old, other).astype(float) for other in (old, new))
        prior = (0.002 * power.trace() + 1e-6) * np.eye(len(old))
        return np.linalg.solve(power + prior, cross + prior).astype(np.float32)

    def _through(self, picture: Array, channel: int) -> Array:
        return sum(picture[..., index] * share for index, share in enumerate(self._colours[:, channel])) * self._gain

    def _trusted(self, soft: Array, now: Array) -> Array:
        """The background as it is now, except where things have come or gone: there, as the fit would have it."""
        result, changed = np.empty_like(now), None
        for channel in np.roll(np.arange(now.shape[2]), -1):  # green first, since it decides for all
            gap = now[..., channel] - self._through(soft, channel)
            veil = np.sort(around(cell_means(gap, self._cell)), axis=0)[4]
            gap -= resized(veil, gap.shape)
            changed = stands_out(gap) if changed is None else changed
            result[..., channel] = to_bytes(now[..., channel] - changed * gap)
        return result

    def shown(self, frame: Array, rng: np.random.Generator, harder: bool) -> Array:
        """A clear frame as it would look now. A codec loses faint things first, which `harder` allows for."""
        things = ((frame.astype(np.int16) - self.clear + 256) >> 1).astype(np.uint8)
        extra_blur, contrast = (rng.uniform(0, 1), rng.uniform(0.7, 1.1)) if harder else (0, 1)
        things = (blurred(things, math.hypot(self._sigma, extra_blur)) ^ 128).view(np.int8)
        result = np.empty_like(frame)
        for channel in range(frame.shape[2]):
            result[..., channel] = to_bytes(self._through(things, channel) * np.float32(contrast) + 128)
        if harder:  # a video codec sends what differs from the background, and sends it coarsely
            smaller = tuple(int(side) for side in np.array(frame.shape[:2]) / rng.uniform(1, 2))
            result = resized(compressed(resized(result, smaller), int(rng.integers(40, 100))), frame.shape)
        total = result.astype(np.int16)
        total *= 2
        total += self._noises[rng.integers(NOISES)]
        total += self._background
        total -= 256
        return total.clip(0, 255, out=total).astype(np.uint8)
