"""Shifts of conditions: the fifteen ImageNet-C corruptions, low light and a colour cast.

The settings for severities 1 to 5 are those of Hendrycks and Dietterich's ImageNet-C. Lengths are in pixels of a
224-pixel image and scale with the frame. Frost is drawn, where ImageNet-C overlays photographs.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from .filters import clouds, convolve, disk, displace, gaussian, resample, streak

Rng = np.random.Generator
MAX_SEVERITY = 5
_IMAGE_SPREAD = 0.25  # of a photograph's pixels; other inputs get noise in proportion to their own


@dataclass(frozen=True)
class _Shift:
    function: Callable[..., Array]
    settings: tuple[Sequence[float], ...]  # for each argument of the function, its value at each severity
    flickers: bool  # drawn afresh for every frame, as sensor noise is; otherwise it holds for a whole shot


SHIFTS: dict[str, _Shift] = {}


def _shift(
    *settings: Sequence[float], flickers: bool = False
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(function: Callable[..., Array]) -> Callable[..., Array]:
        SHIFTS[function.__name__] = _Shift(function, settings, flickers)
        return function

    return register


def _scale(image: Array) -> float:
    return min(image.shape[:2]) / 224


def _bytes(image: Array) -> Array:
    return (np.clip(image, 0, 1) * 255 + 0.5).astype(np.uint8, order="C")


@_shift((0.08, 0.12, 0.18, 0.26, 0.38), flickers=True)
def gaussian_noise(image: Array, rng: Rng, sigma: float) -> Array:
    return image + sigma * rng.standard_normal(image.shape, np.float32)


@_shift((60, 25, 12, 5, 3), flickers=True)
def shot_noise(image: Array, rng: Rng, photons: float) -> Array:
    return rng.poisson(image * photons) / photons


@_shift((0.03, 0.06, 0.09, 0.17, 0.27), flickers=True)
def impulse_noise(image: Array, rng: Rng, share: float) -> Array:
    draw = rng.random(image.shape, np.float32)
    return np.where(draw < share, draw < share / 2, image)


@_shift((3, 4, 6, 8, 10))
def defocus_blur(image: Array, rng: Rng, radius: float) -> Array:
    return convolve(image, disk(radius * _scale(image)))


@_shift((0.7, 0.9, 1, 1.1, 1.5), (1, 2, 2, 3, 4), (2, 1, 3, 2, 2))
def glass_blur(image: Array, rng: Rng, sigma: float, reach: float, rounds: float) -> Array:
    kernel, reach = gaussian(sigma * _scale(image)), max(reach * _scale(image), 0.6)
    offsets = np.rint(rng.uniform(-reach, reach, (round(rounds), *image.shape[:2], 2))).sum(axis=0)
    return convolve(displace(convolve(image, kernel), offsets), kernel)


@_shift((10, 15, 15, 15, 20), (3, 5, 8, 12, 15))
def motion_blur(image: Array, rng: Rng, radius: float, sigma: float) -> Array:
    return convolve(image, streak(2 * radius * _scale(image), sigma * _scale(image), rng.uniform(-45, 45)))


@_shift((1.1, 1.15, 1.2, 1.24, 1.3))
def zoom_blur(image: Array, rng: Rng, zoom: float) -> Array:
    height, width = image.shape[:2]
    return np.mean([image, *(resample(image, height, width, step) for step in np.linspace(1, zoom, 11))], axis=0)


@_shift(
    (0.1, 0.2, 0.55, 0.55, 0.55),
    (3, 2, 4, 4.5, 2.5),
    (0.5, 0.5, 0.9, 0.85, 0.85),
    (4, 4, 8, 8, 12),
    (0.8, 0.7, 0.7, 0.65, 0.55),
    flickers=True,
)
def snow(image: Array, rng: Rng, mean: float, size: float, threshold: float, sigma: float, kept: float) -> Array:
    height, width = image.shape[:2]
    flakes = resample(rng.normal(mean, 0.3, (int(height / size) + 1, int(width / size) + 1, 1)), height, width)
    trail = streak(24 * _scale(image), sigma * _scale(image), rng.uniform(-135, -45))
    flakes = convolve(np.where(flakes < threshold, 0, np.minimum(flakes, 1)), trail)
    whitened = np.maximum(image, image.mean(axis=2, keepdims=True) * 1.5 + 0.5)
    return kept * image + (1 - kept) * whitened + flakes + flakes[::-1, ::-1]


@_shift((1, 0.8, 0.7, 0.65, 0.6), (0.4, 0.6, 0.7, 0.7, 0.75))
def frost(image: Array, rng: Rng, kept: float, cover: float) -> Array:
    height, width, channels = image.shape
    seeds = (rng.random((height, width, 1)) < 0.03).astype(np.float32)
    needles = [
        convolve(np.roll(seeds, rng.integers(seeds.size)), streak(max(2, 16 * _scale(image)), 10, degrees))
        for degrees in rng.uniform(0, 60) + np.array([0, 60, 120])
    ]
    ice = 0.2 + 0.55 * clouds(height, width, 1.3, rng) + 2.2 * sum(needles) * clouds(height, width, 2, rng)
    return kept * image + cover * np.minimum(ice, 1) * np.linspace(0.85, 1, channels, dtype=np.float32)


@_shift((1.5, 2, 2.5, 2.5, 3), (2, 2, 1.7, 1.5, 1.4))
def fog(image: Array, rng: Rng, depth: float, decay: float) -> Array:
    brightest, (height, width) = image.max(), image.shape[:2]
    return (image + depth * clouds(height, width, decay**2, rng)) * (brightest / (brightest + depth))


@_shift((0.1, 0.2, 0.3, 0.4, 0.5))
def brightness(image: Array, rng: Rng, lift: float) -> Array:
    image = image + 1e-6  # black has no hue, and must come out grey
    value = np.maximum.reduce(list(image.transpose(2, 0, 1)))[..., None]
    return image * (np.minimum(value + lift, 1) / value)


@_shift((0.4, 0.3, 0.2, 0.1, 0.05))
def contrast(image: Array, rng: Rng, factor: float) -> Array:
    return factor * image + (1 - factor) * image.mean(axis=0).mean(axis=0)


@_shift((12.5, 16.25, 21.25, 25, 30))
def elastic_transform(image: Array, rng: Rng, strength: float) -> Array:
    field = rng.uniform(-1.12, 1.12, (*image.shape[:2], 2)).astype(np.float32)
    return displace(image, strength * _scale(image) * convolve(field, gaussian(2.24 * max(_scale(image), 0.5))))


@_shift((0.6, 0.5, 0.4, 0.3, 0.25))
def pixelate(image: Array, rng: Rng, factor: float) -> Array:
    height, width = image.shape[:2]
    small = resample(image, max(1, int(height * factor)), max(1, int(width * factor)), box=True)
    return resample(small, height, width, box=True)


@_shift((25, 18, 15, 10, 7))
def jpeg_compression(image: Array, rng: Rng, quality: float) -> Array:
    if image.shape[2] not in (1, 3):
        return np.concatenate(
            [jpeg_compression(plane[..., None], rng, quality) for plane in image.transpose(2, 0, 1)], 2
        )
    file = io.BytesIO()
    pixels = _bytes(image)
    Image.fromarray(pixels[..., 0] if image.shape[2] == 1 else pixels).save(file, "JPEG", quality=round(quality))
    return np.asarray(Image.open(file), np.float32).reshape(image.shape) / 255


@_shift((0.5, 0.35, 0.25, 0.15, 0.08), flickers=True)
def low_light(image: Array, rng: Rng, exposure: float) -> Array:
    dim = image * exposure
    return dim + np.sqrt(dim / 600 + 0.008**2) * rng.standard_normal(image.shape, np.float32)  # shot and read noise


@_shift((0.2, 0.35, 0.5, 0.65, 0.8))
def colour_cast(image: Array, rng: Rng, strength: float) -> Array:
    return image * (1 + strength * np.linspace(0.6, -1, image.shape[2], dtype=np.float32))  # towards sodium light


def apply(name: str, pixels: Array, severity: float = 3, seed: int = 0, frame: int = 0) -> Array:
    """Shift a uint8 (height, width, channels) image. Severity runs smoothly from 0, which changes nothing, to 5.

    Frames of one shot share a `seed`, so that fog or frost stays put, while noise is new for each `frame`.
    """
    if name not in SHIFTS:
        raise InputError(f"there is no shift called {name!r}. Choose from: {', '.join(SHIFTS)}")
    if severity <= 0:
        return pixels
    shift = SHIFTS[name]
    settings = [float(np.interp(severity, range(1, MAX_SEVERITY + 1), values)) for values in shift.settings]
    rng = np.random.default_rng([seed, frame * shift.flickers])
    if pixels.dtype != np.uint8:
        if shift.function is not gaussian_noise:
            raise InputError(f"{name} needs an image. The shift for other inputs, such as audio, is gaussian_noise")
        return gaussian_noise(pixels, rng, settings[0] * min(severity, 1) * float(pixels.std()) / _IMAGE_SPREAD)
    image = pixels.astype(np.float32) / 255
    shifted = shift.function(image, rng, *settings)
    return _bytes(shifted if severity >= 1 else image + severity * (np.clip(shifted, 0, 1) - image))
