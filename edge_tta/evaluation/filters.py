"""Image operations that the shifts are built from. Images are float32 (height, width, channels)."""

import math

import numpy as np
from PIL import Image

from edge_tta_runtime.info import Array


def convolve(image: Array, kernel: Array) -> Array:
    """Filter each channel with a square kernel of odd side, mirroring the image at its edges."""
    reach = len(kernel) // 2
    height, width = image.shape[:2]
    # Sides that are multiples of 16 keep the transform clear of large prime factors, which are slow.
    pads = [(reach, reach + -(side + 2 * reach) % 16) for side in (height, width)]
    padded = np.pad(image.transpose(2, 0, 1), [(0, 0), *pads], mode="symmetric")
    shape = padded.shape[1:]
    spectrum = np.fft.rfft2(padded) * np.fft.rfft2((kernel / kernel.sum()).astype(np.float32), shape)
    return np.fft.irfft2(spectrum, shape)[:, 2 * reach :, 2 * reach :][:, :height, :width].transpose(1, 2, 0)


def box_blur(planes: Array, radius: float) -> Array:
    """Average (channels, height, width) over squares. The rim counts in part, so the blur grows smoothly."""
    reach, (_, height, width) = int(radius) + 1, planes.shape
    padded = np.pad(planes, [(0, 0), (reach, reach), (reach, reach)], "edge")
    blurred = np.empty(planes.shape, np.float32)
    for index, plane in enumerate(padded):  # one flat plane at a time, which stays in the cache
        flat = np.append(plane, plane[-1, : 2 * reach])
        for stride in (1, plane.shape[1]):
            taps = [flat[tap * stride : len(flat) - (2 * reach - tap) * stride] for tap in range(2 * reach + 1)]
            flat = (taps[0] + taps[-1]) * (radius % 1)
            for tap in taps[1:-1]:
                flat += tap
        blurred[index] = flat.reshape(height, -1)[:, :width] / (2 * radius + 1) ** 2
    return blurred


def _squared_distances(reach: int) -> Array:
    steps = np.arange(-reach, reach + 1) ** 2
    return steps[:, None] + steps


def gaussian(sigma: float) -> Array:
    return np.exp(-_squared_distances(math.ceil(3 * sigma)) / (2 * sigma**2 + 1e-9))


def disk(radius: float) -> Array:
    """Pixels on the rim count in part, so that the blur grows smoothly with the radius."""
    return np.clip(radius + 0.5 - np.sqrt(_squared_distances(math.ceil(radius))), 0, 1)


def streak(length: float, sigma: float, degrees: float) -> Array:
    """A trail that starts at the centre and fades."""
    reach = math.ceil(length)
    steps = np.linspace(0, length, 4 * reach + 1)
    rows, columns = (np.rint(reach + steps * part(math.radians(degrees))).astype(int) for part in (math.sin, math.cos))
    kernel = np.zeros((2 * reach + 1, 2 * reach + 1))
    np.add.at(kernel, (rows, columns), np.exp(-(steps**2) / (2 * sigma**2 + 1e-9)))
    return kernel


def resample(image: Array, height: int, width: int, zoom: float = 1.0, box: bool = False) -> Array:
    """Scale the central `1 / zoom` of an image to a size, bilinearly or by averaging boxes."""
    rows, columns = image.shape[:2]
    top, left = rows * (1 - 1 / zoom) / 2, columns * (1 - 1 / zoom) / 2
    region = (left, top, columns - left, rows - top)
    mode = Image.Resampling.BOX if box else Image.Resampling.BILINEAR
    planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
    return np.stack([np.asarray(Image.fromarray(plane).resize((width, height), mode, region)) for plane in planes], -1)


def displace(image: Array, offsets: Array) -> Array:
    """Take each pixel from `offsets` (rows, columns) away, bilinearly."""
    height, width = image.shape[:2]
    rows = np.clip(np.arange(height)[:, None] + offsets[..., 0], 0, height - 1)
    columns = np.clip(np.arange(width) + offsets[..., 1], 0, width - 1)
    top, left = rows.astype(int), columns.astype(int)
    down, across = (rows - top).astype(np.float32)[..., None], (columns - left).astype(np.float32)[..., None]
    pixels, right = image.reshape(height * width, -1), np.minimum(left + 1, width - 1)
    upper, lower = (
        pixels.take(row * width + left, 0) * (1 - across) + pixels.take(row * width + right, 0) * across
        for row in (top, np.minimum(top + 1, height - 1))
    )
    return upper * (1 - down) + lower * down


def clouds(height: int, width: int, decay: float, rng: np.random.Generator) -> Array:
    """Fractal noise in [0, 1], one channel. Each octave is `decay` times weaker than the one before."""
    field, cells, amplitude = rng.uniform(-1, 1, (3, 3, 1)), 2, 1.0
    while cells < max(height, width) / 2:
        cells, amplitude = cells * 2, amplitude / decay
        field = resample(field, cells + 1, cells + 1) + amplitude * rng.uniform(-1, 1, (cells + 1, cells + 1, 1))
    field = resample(field, height, width)
    return (field - field.min()) / (np.ptp(field) + 1e-9)
