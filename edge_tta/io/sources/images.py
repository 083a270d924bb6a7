"""Image files: every page or frame of one, or its first alone."""

import contextlib
import errno
import io
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.sizes import MIB

from ...preprocess import resizing, stills
from ...preprocess.depth import AmbiguousRange
from ...preprocess.geometry import Fitted, place
from . import pages
from .base import Frame, Reading, Source
from .excerpt import read_at
from .files import is_heif
from .pages import Page

_SURVEYED_PAGES = 256
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, ZeroDivisionError, struct.error)


@contextlib.contextmanager
def _reading(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError, InterruptedError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is over the limit of {resizing.MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:
        if (
            "out of memory" in str(error) or getattr(error, "errno", None) == errno.ENOMEM
        ):  # as Pillow's decoders say it
            raise MemoryError from error
        if not isinstance(error, _DAMAGE) and not hasattr(error, "strerror"):  # FFmpeg's errors have one
            raise
        cause = "it is damaged" if isinstance(error, LookupError | TypeError | struct.error) else error
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else cause
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or cause}") from error


def _pages(file: BinaryIO, name: str, spec: Input) -> Iterator[Page]:
    if not is_heif(read_at(file, 0, 64)):
        return pages.pages(file, name, spec)
    if spec.shape[2] not in (1, 3):
        raise InputError(f"the model takes {spec.shape[2]} channels, and {name} has 3")
    from . import heif

    return heif.pages(file, name, spec)


def _held_bytes(page: Page, spec: Input) -> int:
    return page.held_bytes + resizing.working_bytes(*page.size, spec, by_rows=True)


def read_fitted(path: str | os.PathLike[str], spec: Input) -> Fitted:
    with _reading(path), open(path, "rb") as file:
        return resizing.fit_rows(*next(_pages(file, str(path), spec)).load(), spec)


def load_decoders() -> None:
    """Import now what `decode_image` may need, so that a plan counts it."""
    Image.preinit()


def decode_image(data: bytes, spec: Input, reserve: Callable[[int], None], name: str = "the picture") -> Fitted:
    """An image file's content. `reserve` is told what decoding will hold, and may raise to refuse it."""
    with _reading(name):
        page = next(pages.pages(io.BytesIO(data), name, spec, pages.COMMON_FORMATS))
    reserve(_held_bytes(page, spec))
    with _reading(name):
        return resizing.fit_rows(*page.load(), spec)


def read_mask(path: str | os.PathLike[str], spec: Input) -> Array:
    """An image of class numbers, scaled and cropped as `read_image` does its picture: (height, width)."""
    with _reading(path), Image.open(path, formats=pages.FORMATS) as image:
        resizing.check_size(*image.size, name=str(path))
        classes = resizing.upright(np.asarray(image), stills.orientation(image))
    if classes.ndim == 3:
        if (classes[..., :3] != classes[..., :1]).any():
            raise InputError(f"{path} is in colour. A mask holds class numbers, in a greyscale or palette image")
        classes = classes[..., 0]
    placement = place(classes.shape[1], classes.shape[0], spec)
    classes, mask = classes[placement.region], np.full(spec.shape[:2], -1, np.int64)
    rows, columns = (
        ((np.arange(kept.start, kept.stop) + 0.5) * side / scaled).astype(int)
        for kept, side, scaled in zip(placement.kept, classes.shape, placement.size, strict=True)
    )
    mask[placement.target] = classes[np.ix_(rows, columns)]
    return mask


class Images(Source):
    """One frame for each page of a file. A page that cannot be read is reported, and keeps its number.

    Without `survey`, nothing is read until the first frame is asked for.
    """

    def __init__(self, path: str, spec: Input, reading: Reading, survey: bool = True) -> None:
        super().__init__(path, spec, reading)
        self.files = [path]
        if survey:
            self._survey()

    def _survey(self) -> None:
        count = 0
        try:
            with _reading(self.name), open(self.name, "rb") as file:
                for page in itertools.islice(_pages(file, self.name, self.spec), _SURVEYED_PAGES):
                    self._reserve_for(page)
                    if page.time is not None:  # going on would decode it
                        return
                    count += 1
        except InputError:
            if not count:
                raise
        self.total = len(range(0, count, self.reading.stride)) if count < _SURVEYED_PAGES else None

    def _reserve_for(self, page: Page) -> None:
        size = _held_bytes(page, self.spec) + self.queued_bytes + 3 * self.reading.preview_side * page.size[1]
        self.need(max(self.decoder_bytes, -(-size // MIB) * MIB))

    def _read(self, number: int, page: Page) -> Frame:
        with _reading(self.name):
            rows, showing = page.load()
            fitted, preview = resizing.fit_rows(rows, showing, self.spec), None
            if self.reading.preview_side:
                preview = resizing.fit_rows(rows, showing, self.preview_spec(*showing.shape)).pixels
        return Frame(number, page.time, fitted.pixels, self.name, preview, geometry=fitted.geometry)

    def _outcomes(self) -> Iterator[Frame | InputError | None]:
        """For each page in turn: None if it is strided over."""
        try:
            with _reading(self.name), open(self.name, "rb") as file:
                for page in _pages(file, self.name, self.spec):
                    is_wanted = self.count % self.reading.stride == 0
                    if is_wanted or page.time is not None:
                        self._reserve_for(page)
                    try:
                        yield self._read(self.count, page) if is_wanted else None
                    except InputError as error:
                        if page.time is not None or isinstance(error, AmbiguousRange):
                            raise
                        yield error.with_traceback(None)
        except InputError as error:
            yield error

    def __iter__(self) -> Iterator[Frame]:
        first, failure = self.count, None
        for outcome in self._outcomes():
            if failure is not None:
                self._skip(failure)
            self.count += 1
            failure = outcome if isinstance(outcome, InputError) else None
            if isinstance(outcome, Frame):
                yield outcome
        if failure is not None:
            if self.count - first == self.skipped + 1 or isinstance(failure, AmbiguousRange):
                raise failure
            self._skip(failure)

    def _skip(self, error: InputError) -> None:
        self.skipped += 1
        self.event("damaged", f"skipped frame {self.count - 1}: {error}")
