"""Operations on uint8 pictures of (height, width, 1 or 3), none of which holds more than a few planes of floats."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_tta_runtime.info import Array

if TYPE_CHECKING:
    from PIL import Image

_BILINEAR = 2  # Pillow's name for it; that is imported only once a view proves to be fixed
SPECK = 8  # pixels; what stands out over a square of this side is a thing, and not noise
_ALIGNED_SIDE = 320  # pixels; larger pictures are aligned on every second or third one
_REACH = 8  # a picture may have moved by one part in this many
_BAND = 32  # rows


def _image(picture: Array) -> Image.Image:
    from PIL import Image

    return Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)


def resized(picture: Array, shape: Sequence[int]) -> Array:
    """Also takes one plane of float32."""
    image = _image(picture).resize((int(shape[1]), int(shape[0])), _BILINEAR)
    return np.asarray(image).reshape(*shape[:2], *picture.shape[2:])


def encoded(picture: Array, quality: int) -> bytes:
    file = io.BytesIO()
    _image(picture).save(file, "JPEG", quality=quality)
    return file.getvalue()


def decoded(jpeg: bytes, shape: tuple[int, ...] | None = None) -> Array:
    """With a `shape`, a picture of any other is refused before it takes memory."""
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(jpeg))
    if shape not in (None, (image.height, image.width, len(image.getbands()))):
        raise ValueError("a frame of its clear view has the wrong shape")
    return np.atleast_3d(np.asarray(image))


def photograph(file: Path, room: Array, channels: int) -> Array:
    """As large as fits in `room`, which is a height and a width."""
    from PIL.JpegImagePlugin import JpegImageFile

    with JpegImageFile(str(file)) as image:
        scale, mode = min(room / image.size[::-1]), "L" if channels == 1 else "RGB"
        size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        image.draft(mode, size)
        return np.atleast_3d(np.asarray(image.convert(mode).resize(size, _BILINEAR)))


def faded(picture: Array, other: Array, share: float) -> Array:
    """That share of the way to `other`."""
    from PIL import Image

    return np.atleast_3d(np.asarray(Image.blend(_image(picture), _image(other), share)))


def mirrored(picture: Array) -> Array:
    from PIL import ImageOps

    return np.atleast_3d(np.asarray(ImageOps.mirror(_image(picture))))


def softened(picture: Array) -> Array:
    """Without any detail that is finer than a speck."""
    small = _image(picture).reduce(SPECK)
    return np.atleast_3d(np.asarray(small.resize(picture.shape[1::-1], _BILINEAR)))


def smudged(picture: Array, shares: Array) -> Array:
    """Each cell of `shares` goes that share of the way to `softened`."""
    from PIL import Image

    mask = _image((255 * shares).astype(np.uint8)).resize(picture.shape[1::-1], _BILINEAR)
    return np.atleast_3d(np.asarray(Image.composite(_image(softened(picture)), _image(picture), mask)))


def grey(picture: Array) -> Array:
    return np.asarray(_image(picture).convert("L"))


def cell_means(plane: Array, side: int) -> Array:
    """Of a plane of any type, over squares of `side` pixels. Those at the far edges may be smaller."""
    return np.asarray(_image(plane.astype(np.float32, copy=False)).reduce(side))


def around(grid: Array, reach: int = 1) -> Array:
    """Each entry of a plane and its neighbours, on a new first axis."""
    padded, (rows, columns), steps = np.pad(grid, reach, "edge"), grid.shape, range(2 * reach + 1)
    return np.stack([padded[top : top + rows, left : left + columns] for top in steps for left in steps])


def quantile(values: Array, share: float) -> float:
    """NumPy's own imports megabytes of code."""
    return float(np.sort(values, axis=None)[int(values.size * share)])


def specks(picture: Array) -> Array:
    """The means of each channel, on the first axis: a red part may be just as bright as the grey belt under it."""
    return np.array([cell_means(picture[..., index], SPECK) for index in range(picture.shape[2])])


def enlarged(grid: Array, shape: tuple[int, ...]) -> Array:
    """From a value for each speck to one for each byte of a picture. Broadcasting over three channels is slow."""
    return grid.repeat(SPECK * shape[2], 1)[:, : shape[1] * shape[2]].repeat(SPECK, 0)[: shape[0]].reshape(shape)


def tiled(picture: Array) -> Array:
    """A view of its whole specks, with their rows and columns first. The picture may be of any type."""
    rows, columns = (side // SPECK for side in picture.shape[:2])
    return picture[: rows * SPECK, : columns * SPECK].reshape(rows, SPECK, columns, SPECK, -1).swapaxes(1, 2)


def patch(picture: Array, missing: Array, donors: Array, rng: np.random.Generator) -> None:
    """Fill the whole specks that are `missing` with some of the `donors`, at random."""
    tiles = tiled(picture)
    missing, donors = (each[: len(tiles), : tiles.shape[1]] for each in (missing, donors & ~missing))
    if donors.any():
        tiles[missing] = tiles[tuple(rng.choice(np.argwhere(donors), missing.sum()).T)]


def spectrum(plane: Array) -> Array:
    tapers = [np.minimum(25 * np.hanning(side), 1).astype(np.float32) for side in plane.shape]
    return np.fft.rfft2((plane - plane.mean()) * tapers[0][:, None] * tapers[1]).astype(np.complex64, copy=False)


def aligned(pictures: list[Array], reference: Array) -> None:
    """Move each picture of the list to lie over `reference`. Phase correlation is blind to gain and blur."""
    step = -(-max(reference.shape) // _ALIGNED_SIDE)
    plane = cell_means(grey(reference), step)
    wanted, moves = spectrum(plane), [np.arange(-(side // _REACH), side // _REACH + 1) for side in plane.shape]
    for place, picture in enumerate(pictures):
        cross = wanted * spectrum(cell_means(grey(picture), step)).conj()
        # Whitening only part of the way keeps frequencies that hold nothing but noise from having an equal say.
        likeness = np.fft.irfft2(cross / (np.abs(cross) ** 0.75 + 1e-9), plane.shape)
        near = likeness[np.ix_(*moves)]
        if near.max() > max(1.25 * likeness[0, 0], 8 * likeness.std()):  # what passes has peaks of its own
            for axis, index in enumerate(np.unravel_index(near.argmax(), near.shape)):
                places = np.arange(picture.shape[axis]) - step * moves[axis][index]
                pictures[place] = pictures[place].take(places, axis, mode="clip")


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
