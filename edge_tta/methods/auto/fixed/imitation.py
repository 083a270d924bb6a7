"""How a view looks now, fitted against how it looked when clear, to show any clear frame as it would be."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array
from edge_tta_runtime.native import kernels

from .pictures import (
    SPECK,
    around,
    cell_means,
    enlarged,
    grey,
    patch,
    quantile,
    resized,
    smudged,
    softened,
    spectrum,
    tiled,
)
from .scene import Scene

GRAINS = 3  # samples of the camera's noise
_CELLS = 20  # along the longer side: the resolution of the gain and the veil
_STEP = 4  # pixels; gains are fitted on means over squares of this side, which noise and a slight nudge leave alone
_BLURS = np.array([0, 0.5, 0.8, 1.1, 1.5, 2, 2.5, 3.2, 4, 5, 6.3, 8, 10], np.float32)  # pixels
_SHARES = np.linspace(0, 1, 5, dtype=np.float32)  # of the way to `softened`, for blur that is uneven
_SMUDGE_COST = 0.1  # in correlation: any small misfit is a little less after a blur
_ALIKE = 0.5  # the correlation from which a cell shows the same details
_LEAST_MATCH = 0.25  # the share of the clear view's detail that must be found again
_DRIFT = 0.05  # of the exposure, while a condition lasts
_STIRRED = 2.5  # the most noise that is added over things, in differences between two grains
_KEPT_NOISE = 2.5  # grey levels by which keyframes differ anyway, being far apart and compressed
_QUIET = 2.0  # grey levels of noise that are too little to matter


def _taps(sigma: float) -> Array:
    reach = int(3 * sigma + 0.5)
    taps = np.exp(-0.5 * np.square(np.arange(-reach, reach + 1, dtype=np.float32) / max(sigma, 0.1)))
    return (taps / taps.sum()).astype(np.float32)


def _fine_spectrum(picture: Array, trust: Array) -> Array:
    """What is much wider than a cell's step may be the veil's doing, and is left out."""
    plane = grey(picture).astype(np.float32)
    plane -= resized(_smoothed(cell_means(plane, _STEP)), plane.shape)
    plane *= resized(trust, plane.shape)
    return spectrum(plane)


def _blur(old: Array, new: Array, shape: tuple[int, ...]) -> tuple[float, float]:
    """The widths, down and across, of the Gaussian that makes the first spectrum most like the second."""
    frequencies = np.fft.fftfreq(shape[0]), np.fft.rfftfreq(shape[1])
    down, across = (np.exp(-2 * np.square(np.pi * np.outer(_BLURS, each)), dtype=np.float32) for each in frequencies)

    def total(spectra: Array, power: int) -> Array:
        return np.einsum("dx,ax->da", np.einsum("dy,yx->dx", down**power, spectra), across**power)

    likeness = total((old * new.conj()).real, 1) / np.sqrt(total(np.square(np.abs(old)), 2) + 1e-6)
    best = np.unravel_index(likeness.argmax(), likeness.shape)
    return float(_BLURS[best[0]]), float(_BLURS[best[1]])


def _softness(blur: Sequence[float]) -> float:
    """The logarithm of what a blur costs. Half a pixel is what any two sets of frames may differ by."""
    return math.log(math.hypot(1, *(max(sigma - 0.5, 0) / 0.8 for sigma in blur)))


def _noisiness(noise: float, usual: float) -> float:
    return math.log(max(noise**2 - usual**2, 0) + _QUIET**2) / 2


def _smoothed(grid: Array) -> Array:
    return around(around(grid).mean(axis=0)).mean(axis=0)


def _filled(sums: Array, weights: Array) -> Array:
    """Their ratio. Entries with little weight take their neighbours'."""
    grid = np.full_like(sums, sums.sum() / (weights.sum() + 1e-6))
    for _ in range(8):
        grid = sums + (1 - weights) * _smoothed(grid)
    return grid


def _veil(sums: Array, weights: Array) -> Array:
    """The median of 7 x 7 cells keeps a vehicle that stands in one background out; a second pass, its pull on that."""
    for _ in range(2):
        grid = _filled(sums, weights)
        veil = np.sort(around(grid, 3), axis=0)[24]
        is_usual = np.abs(grid - veil) <= 5 * quantile(np.abs(grid - veil), 0.75)
        sums, weights = sums * is_usual, weights * is_usual
    return np.asarray(veil)


def _smudges(sizes: Array, correlations: Array) -> Array:
    """For each cell, the best of `_SHARES`. Bare cells, and those in which nothing matches, take their neighbours'."""
    best = _SHARES[(correlations - _SMUDGE_COST * _SHARES[:, None, None]).argmax(axis=0)]
    weights = np.clip(5 * (correlations.max(axis=0) - _ALIKE), 0, 1) * np.minimum(sizes[0] / quantile(sizes[0], 0.5), 1)
    return _filled(best * weights, weights)


def _planes(picture: Array, power: int) -> Array:
    channels = range(picture.shape[2])
    return np.array([cell_means(picture[..., index].astype(np.float32) ** power, _STEP) for index in channels])


def _details(planes: Array) -> Array:
    return np.array([plane - _smoothed(plane) for plane in planes])


class Optics(NamedTuple):
    """`now = gain * (blur(then) @ colours) + veil`, in levels to the `power` of 1 or 2. Gain and veil vary smoothly."""

    blur: tuple[float, float]
    colours: Array
    gain: Array
    veil: Array
    power: int

    @classmethod
    def lens(cls, shape: tuple[int, ...], blur: tuple[float, float], power: int) -> Optics:
        flat = np.ones((1, *shape[1:]), np.float32)
        return cls(blur, np.eye(shape[2], dtype=np.float32), flat, 0 * flat, power)

    def __call__(self, picture: Array, grain: Array | None = None) -> Array:
        result, taps = np.empty(picture.shape, np.uint8), map(_taps, self.blur)
        picture = np.require(picture, requirements=("C", "O"))
        kernels.imitate(picture, *taps, self.colours, self.gain, self.veil, self.power == 2, grain, result)()
        return result


class Imitation:
    def __init__(self, then: Scene, recent: list[Array], smudges: bool = True) -> None:
        """`recent` frames are aligned with the clear view, in their list."""
        now, clear = Scene.of(recent, then.background), then.background
        self.clear, self._cell = then, max(2, max(clear.shape) // _CELLS // _STEP)
        sharp, new = (_details(_planes(each, 1)) for each in (clear, now.background))
        steady = resized((then.steady & now.steady).astype(np.float32), new.shape[1:])

        def likeness(old: Array) -> tuple[Array, Array]:
            """Cell by cell, the size of the old details, and their correlation with the new."""
            sizes = [np.sqrt(self._cells(steady * each.mean(axis=0) ** 2) + 0.02) for each in (old, new)]
            return sizes[0], self._cells(steady * old.mean(axis=0) * new.mean(axis=0)) / (sizes[0] * sizes[1])

        # Where the details differ, something has come or gone, such as a parked car. That says nothing of the weather.
        sharp_sizes, correlation = likeness(sharp)
        trust = _smoothed(steady * resized(np.maximum(correlation, 0.01), steady.shape))
        spectra = [_fine_spectrum(each, trust) for each in (clear, now.background)]
        blur, sharpening = _blur(spectra[0], spectra[1], clear.shape), _blur(spectra[1], spectra[0], clear.shape)
        del spectra

        def blurred(picture: Array) -> Array:
            return _details(_planes(Optics.lens(clear.shape, blur, 1)(picture), 1))

        def borne_out(old: Array) -> tuple[Array, Array]:
            """One cell can match by chance, so its neighbours must too."""
            sizes, correlation = likeness(old)
            return sizes, np.minimum(correlation, around(correlation).mean(axis=0))

        sizes, correlation = borne_out(old := blurred(clear))
        # A blur leaves the outline of what it softens. Where those are gone too, a thing was taken off a bare table.
        if np.average(correlation > _ALIKE, weights=np.maximum(sharp_sizes - sizes, 1e-9)) < _LEAST_MATCH:
            blur, old = (0, 0), sharp
        way = blurred(softened(clear)) - old
        self._smudges = _smudges(*np.array([likeness(old + share * way) for share in _SHARES]).swapaxes(0, 1)) * smudges
        clear = smudged(clear, self._smudges)
        sizes, correlation = borne_out(blurred(clear))
        trust = np.maximum(correlation - 0.3, 0) ** 3 + 1e-9
        self.match = float(np.average(correlation > _ALIKE, weights=sizes))
        self.is_matched = self.match > _LEAST_MATCH
        detail = np.average(np.log(likeness(new)[0] / sharp_sizes), weights=trust)
        # The logarithm of the ratio of detail to noise, now over then. Flicker passes for blur along one axis.
        detail += _softness([min(sharpening)] * 2) - _softness(blur)
        detail -= float(self._smudges.mean()) * _softness([SPECK / 2] * 2)
        self.clarity = float(detail) + _noisiness(then.noise, _KEPT_NOISE) - _noisiness(now.noise, _KEPT_NOISE / 2)
        self.cast = max(now.cast - then.cast, 0)  # models are trained on pictures whose white is balanced

        def misfit(optics: Optics) -> float:
            gaps = np.abs(_details(_planes(optics(clear), 1)) - new).sum(axis=0)
            return float((self._cells(gaps * steady) * trust).sum())

        # Fog and glare add light, while a tone curve works on levels.
        self.optics = min(
            (self._fit(clear, now.background, blur, power, trust, steady) for power in (1, 2)), key=misfit
        )
        self._grains = self._leftovers(clear, recent, now)

    def _cells(self, plane: Array) -> Array:
        return cell_means(plane, self._cell)

    def _fit(
        self, then: Array, now: Array, blur: tuple[float, float], power: int, trust: Array, steady: Array
    ) -> Optics:
        soft, seen = _planes(Optics.lens(now.shape, blur, power)(then), power), _planes(now, power)
        old, new = _details(soft) * steady, _details(seen) * steady
        sizes = self._cells(np.square(old).sum(axis=0))
        trust = trust / (1 + sizes / (4 * quantile(sizes, 0.75) + 1e-6))  # or one bold edge would decide for all

        def gains(old: Array) -> Array:
            """A cell with little to go on takes its neighbours' gain, then the overall one."""
            cross, energy = (self._cells((old * other).sum(axis=0)) * trust for other in (new, old))
            overall, prior = cross.sum() / (energy.sum() + 1e-12), 0.02 * energy.mean() + 1e-12
            return np.maximum((_smoothed(cross) + prior * overall) / (_smoothed(energy) + prior), 0, dtype=np.float32)

        # The matrix that mixes the channels, as another lamp or a camera's night mode does.
        weights, dimmed = resized(trust.astype(np.float32), old.shape[1:]), old * resized(gains(old), old.shape[1:])
        energy, cross = (np.einsum("ahw,bhw->ab", dimmed * weights, other).astype(float) for other in (dimmed, new))
        prior = (0.001 * energy.trace() + 1e-12) * np.eye(len(old))
        colours = np.linalg.solve(energy + prior, cross + prior).astype(np.float32, order="C")
        gain = gains(np.einsum("ahw,ab->bhw", old, colours))
        gaps = seen - resized(gain, old.shape[1:]) * np.einsum("ahw,ab->bhw", soft, colours)
        veils = [_veil(self._cells(gap * steady), self._cells(steady)) for gap in gaps]

        def widened(grids: list[Array]) -> Array:
            return np.stack([resized(grid, (len(grid), now.shape[1])) for grid in grids], axis=-1)

        return Optics(blur, colours, widened([gain] * len(old)), widened(veils), power)

    def _leftovers(self, then: Array, recent: list[Array], now: Scene) -> list[Array]:
        """What real frames hold beyond the fit, plus 128: noise, rain, dirt and the codec's marks, but no things."""

        def gap(picture: Array, other: Array) -> Array:
            return np.subtract(picture, other, dtype=np.int16)

        fitted, background = self.optics(then), now.background
        busy = ~(now.steady & self.clear.steady)
        changed, *moved = (now.things(picture) | busy for picture in (fitted, *recent))
        lasting, grains = gap(background, fitted), []
        lasting *= enlarged(~changed, background.shape)
        del fitted
        # A change of exposure is no noise, and would show as an edge round each gap.
        brightenings = [round(now.brightening(frame)) for frame in recent]
        for first in range(GRAINS):
            # Where something moved, the next frame fills in; and where all did, other parts of the picture.
            noise, missing = np.zeros_like(lasting), np.ones_like(changed)
            for index in np.roll(np.arange(len(recent)), -2 * first)[:3]:
                where = enlarged(missing & ~moved[index], noise.shape)
                np.subtract(recent[index], background, noise, dtype=np.int16, where=where)
                np.subtract(noise, brightenings[index], noise, where=where)
                missing &= moved[index]
            patch(noise, missing, now.bare, np.random.default_rng(first))
            noise += lasting
            noise += 128
            grains.append(noise.clip(0, 255, out=noise).astype(np.uint8))
        return grains

    def relit(self, frame: Array) -> Array:
        """With only noise and what the fit does everywhere, which things that came or went cannot have spoilt."""

        def uniform(grid: Array) -> Array:
            return np.full_like(grid, [quantile(grid[..., index], 0.5) for index in range(grid.shape[2])])

        noise = self._grains[0] // 2 - self._grains[1] // 2 + 128  # what lasts is in both
        return self.optics._replace(gain=uniform(self.optics.gain), veil=uniform(self.optics.veil))(frame, noise)

    def _stirred(self, grain: Array, things: Array, rng: np.random.Generator) -> Array:
        """With more noise over `things`, from some other place. A codec drops most noise only where nothing moves."""
        grain, (first, second) = grain.copy(), (tiled(self._grains[each]) for each in rng.permutation(GRAINS)[:2])
        tiles, size = tiled(grain), first.shape[:2]
        places = np.argwhere(things[: size[0], : size[1]])
        here, there = (tuple(each.T) for each in (places, (places + rng.integers(size)) % size))
        noise = np.subtract(first[there], second[there], dtype=np.float32)  # what lasts is in both
        noise *= _STIRRED * rng.random()
        noise += tiles[here]
        tiles[here] = noise.round(out=noise).clip(0, 255, out=noise)
        return grain

    def shown(self, frame: Array, rng: np.random.Generator, varies: bool = False, stirs: bool = False) -> Array:
        """A clear frame as it would look now; or as it might, with more blur, another exposure or noisier things."""
        optics, grain = self.optics, self._grains[rng.integers(GRAINS)]
        if varies:
            softer, exposure = rng.random(), math.exp(rng.normal(0, _DRIFT) * optics.power)
            down, across = (math.hypot(sigma, softer) for sigma in optics.blur)
            optics = optics._replace(blur=(down, across), gain=optics.gain * exposure, veil=optics.veil * exposure)
        if stirs:
            grain = self._stirred(grain, self.clear.things(frame), rng)
        return optics(smudged(frame, self._smudges), grain)
