"""Operations on uint8 pictures of (height, width, 1 or 3), none of which holds more than a few planes of floats."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from edge_tta_runtime.info import Array

_ALIGNED_SIDE = 320  # pixels; larger pictures are aligned on every second or third one
_REACH = 8  # a picture may have moved by one part in this many
SPECK = 6  # pixels; what stands out over a square of this side is a thing, and not noise
_BAND = 32  # rows


def _image(picture: Array) -> Image.Image:
    return Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)


def blurred(picture: Array, sigma: float) -> Array:
    if not sigma:
        return picture
    return np.asarray(_image(picture).filter(ImageFilter.GaussianBlur(sigma))).reshape(picture.shape)


def resized(picture: Array, shape: tuple[int, ...]) -> Array:
    """Also takes one plane of float32."""
    image = _image(picture).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*shape[:2], *picture.shape[2:])


def compressed(picture: Array, quality: int) -> Array:
    file = io.BytesIO()
    _image(picture).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file, formats=["JPEG"])).reshape(picture.shape)


def grey(picture: Array) -> Array:
    return np.asarray(_image(picture).convert("L"))


def to_bytes(plane: Array) -> Array:
    return (plane + 0.5).clip(0, 255).astype(np.uint8)


def cell_means(plane: Array, side: int) -> Array:
    """Of a plane of any type, over squares of `side` pixels. Those at the far edges may be smaller."""
    return np.asarray(Image.fromarray(plane.astype(np.float32, copy=False)).reduce(side))


def around(grid: Array) -> Array:
    """Each entry of a plane and its eight neighbours, on a new first axis."""
    padded, (rows, columns) = np.pad(grid, 1, "edge"), grid.shape
    return np.stack([padded[top : top + rows, left : left + columns] for top in range(3) for left in range(3)])


def stands_out(gap: Array) -> Array:
    """From 0 to 1 for each pixel of a plane of differences: whether it is on or beside something unusually large."""
    sizes = np.abs(cell_means(gap, SPECK))
    unusual = sizes > 5 * np.sort(sizes, axis=None)[sizes.size // 2] + 1
    return resized(around(unusual).any(axis=0).astype(np.float32), gap.shape)


def aligned(picture: Array, reference: Array) -> Array:
    """`picture`, moved by whole pixels to lie over `reference`. Phase correlation is blind to gain and blur."""
    step = -(-max(picture.shape) // _ALIGNED_SIDE)
    planes = [cell_means(grey(each), step) for each in (reference, picture)]
    window = np.outer(*(np.hanning(side) for side in planes[0].shape))
    cross = np.fft.rfft2((planes[0] - planes[0].mean()) * window)
    cross *= np.fft.rfft2((planes[1] - planes[1].mean()) * window).conj()
    # Whitening only part of the way keeps frequencies that hold nothing but noise from having an equal say.
    likeness = np.fft.irfft2(cross / (np.abs(cross) ** 0.75 + 1e-9), window.shape)
    moves = [np.arange(-(side // _REACH), side // _REACH + 1) for side in window.shape]
    near = likeness[np.ix_(*moves)]
    if near.max() <= 1.25 * likeness[0, 0]:  # what moves through the view has a peak of its own
        return picture
    for axis, index in enumerate(np.unravel_index(near.argmax(), near.shape)):
        picture = picture.take(np.arange(picture.shape[axis]) - step * moves[axis][index], axis, mode="clip")
    return picture


def median(pictures: Sequence[Array]) -> Array:
    """Each pixel's, by a partial bubble sort: whole-array minima are far faster than `np.median`."""
    result = np.empty_like(pictures[0])
    for top in range(0, len(result), _BAND):
        bands = [picture[top : top + _BAND] for picture in pictures]
        for _ in range(len(bands) // 2 + 1):
            for index in range(len(bands) - 1):
                pair = bands[index : index + 2]
                bands[index : index + 2] = np.minimum(*pair), np.maximum(*pair)
            largest = bands.pop()
        result[top : top + _BAND] = largest
    return result


def _scrap(pictures: Sequence[Array], shape: Array, zoom: float, rng: np.random.Generator) -> Array:
    """A part of one of the pictures, from anywhere in it and perhaps mirrored, enlarged to `shape`."""
    size = np.array(pictures[0].shape[:2])
    taken = np.clip(shape / zoom, 2, size).astype(int)
    top, left = rng.integers(size - taken + 1)
    scrap = pictures[rng.integers(len(pictures))][top : top + taken[0], left : left + taken[1]]
    return resized(scrap[:, :: rng.choice([-1, 1])], tuple(shape))


def crowded(pictures: Sequence[Array], background: Array, rng: np.random.Generator) -> Array:
    """One of the pictures with what moved in some others laid over it, mirrored or not, so that few make many."""
    first, *others = (pictures[index] for index in rng.permutation(len(pictures))[:3])
    result = first.copy()

    def moved(picture: Array) -> Array:
        return stands_out(np.subtract(grey(picture), grey(background), dtype=np.float32)) > 0

    taken = moved(first)
    for other in others:
        step = rng.integers(-np.array(taken.shape) // 12, np.array(taken.shape) // 12 + 1)
        where = np.roll(moved(other), step, (0, 1))
        np.copyto(result, np.roll(other, step, (0, 1)), where=(where & ~taken)[..., None])
        taken |= where
    return result[:, :: rng.choice([-1, 1])]


def collage(pictures: Sequence[Array], rng: np.random.Generator) -> Array:
    """One of the pictures, covered with things that were never in view: scraps of them in other sizes and colours."""
    result = pictures[rng.integers(len(pictures))].copy()
    size, channels = np.array(result.shape[:2]), result.shape[2]
    for largest in np.geomspace(0.7, 0.08, 40):
        shape = np.maximum(size * largest * rng.uniform(0.3, 1, 2), 2).astype(int)
        scrap = _scrap(pictures, shape, rng.uniform(0.7, 2.5), rng)[:: rng.choice([-1, 1]), :, rng.permutation(channels)]
        contrast = rng.uniform(0.7, 1.5)
        offset = rng.uniform(40, 200) + rng.normal(0, 15, channels) - contrast * scrap[::4, ::4].mean(axis=(0, 1))
        scrap = to_bytes(scrap * np.float32(contrast) + offset.astype(np.float32))
        down, across = (np.abs(np.linspace(-1, 1, side, dtype=np.float32)) ** rng.uniform(1, 5) for side in shape)
        row, column = rng.integers(size - shape + 1)
        np.copyto(result[row : row + shape[0], column : column + shape[1]], scrap, where=(down[:, None] + across < 1)[..., None])
    return result
