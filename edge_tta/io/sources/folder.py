"""The pictures and videos of a folder or a glob, one after another."""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input

from ...memory.ledger import FFMPEG_BYTES
from ...preprocess.depth import AmbiguousRange
from . import files
from .base import Frame, Reading, Source

# Headers that are read before the first frame. A later file that needs more is reserved for when it comes.
_SURVEYED_FILES, _SURVEYED_VIDEOS = 256, 16
_NO_PICTURE, _NO_RANGE = "not a picture or video", "in need of --range"
_NEED_FFMPEG = files.VIDEO_SUFFIXES | {".avif", ".heic", ".heif", ".hif", ".npy"}


def open_file(path: str, spec: Input, reading: Reading, survey: bool = True) -> Source:
    """A file of pictures, by what it holds."""
    if (content := _content(path)) == "array":
        from .tensors import Rows

        return Rows(path, spec, reading)
    if content in ("image", "heif"):
        from .images import Images

        return Images(path, spec, reading, survey)
    from .video import Video

    return Video(path, spec, reading)


def _content(path: str) -> str:
    try:
        return files.content(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error


class Folder(Source):
    """Frame numbers run on, and timestamps are each file's own. An image that cannot be read keeps its number."""

    def __init__(self, place: str, spec: Input, reading: Reading) -> None:
        super().__init__(place, spec, reading)
        self._needs_ffmpeg = self._has_video = False
        self.files = listing = files.Listing(place, self._objection)
        self.left_out, self.is_empty = listing.left_out, not len(listing)
        if self._needs_ffmpeg:
            importlib.import_module("av")  # before the start, this makes it part of what the process is measured at
        self._library_bytes, videos, is_one_each = 0, 0, not self._has_video
        for path in itertools.islice(listing, _SURVEYED_FILES):
            is_video = files.suffix(path) not in files.IMAGE_SUFFIXES
            if (videos := videos + is_video) > _SURVEYED_VIDEOS and is_video:
                continue
            with contextlib.suppress(InputError):
                one = open_file(path, spec, replace(reading, stride=1))
                one.release()
                self.decoder_bytes, self.rate = max(self.decoder_bytes, one.decoder_bytes), self.rate or one.rate
                is_one_each = is_one_each and one.total == 1
        self._surveyed_bytes = self.decoder_bytes
        self.total = len(range(0, len(listing), reading.stride)) if is_one_each else None

    def _objection(self, path: str) -> str:
        """A file with no suffix of a picture is tried. Text is not, since a playlist could name any address."""
        suffix = files.suffix(path)
        if suffix not in files.IMAGE_SUFFIXES | files.VIDEO_SUFFIXES:
            try:
                if suffix in files.AUDIO_SUFFIXES or _content(path) == "text":
                    return _NO_PICTURE
                open_file(path, self.spec, self.reading).release()
            except AmbiguousRange:
                return _NO_RANGE
            except InputError as error:
                return "unreadable" if isinstance(error.__cause__, PermissionError) else _NO_PICTURE
        self._needs_ffmpeg |= suffix in _NEED_FFMPEG
        self._has_video |= suffix not in files.IMAGE_SUFFIXES
        return ""

    def _reserve_for_file(self, size: int) -> None:
        self.need(max(size, self._surveyed_bytes) + self._library_bytes)

    def _frames(self, path: str) -> Iterator[Frame]:
        if "av" not in sys.modules and _content(path) != "image":  # its name did not say so
            self._library_bytes = FFMPEG_BYTES
            self._reserve_for_file(0)
        source = open_file(path, self.spec, self.reading, survey=False)
        source.reserve, source.event, source.stopping = self._reserve_for_file, self.event, self.stopping
        source.count = self.count
        try:
            if source.decoder_bytes:
                self._reserve_for_file(source.decoder_bytes)
            for frame in source:
                yield frame._replace(file=path)
        finally:
            source.release()
            self.count, self.skipped = source.count, self.skipped + source.skipped
            self.left_out.update(source.left_out)

    def __iter__(self) -> Iterator[Frame]:
        has_given, failure = False, None
        for path in self.files:
            first, self.current = self.count, path
            try:
                for frame in self._frames(path):
                    has_given = True
                    yield frame
            except InputError as error:
                is_ambiguous = isinstance(error, AmbiguousRange)
                if is_ambiguous and not has_given:  # the others are likely to be the same
                    raise
                failure = str(error)
                self.left_out[_NO_RANGE if is_ambiguous else "unreadable"] += 1
                self.skipped += self.count > first
                self.event(
                    "damaged", f"skipped {f'frame {self.count - 1}' if self.count > first else 'a file'}: {error}"
                )
            if self.stopping.is_set():
                return
        if failure and not has_given:
            raise InputError(f"no file in {self.name} can be read: {failure}")
