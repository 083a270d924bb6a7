"""Finding the media in folders and globs, and telling what a file holds."""

import collections
import fnmatch
import glob
import heapq
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import IO, Literal

from .boxes import Box


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGE_SUFFIXES = _suffixes(
    "apng avif bmp gif heic heif hif ico j2k jfif jp2 jpe jpeg jpg mpo pbm pcx pgm png pnm ppm qoi tga tif tiff webp"
)
VIDEO_SUFFIXES = _suffixes(
    "264 265 3g2 3gp asf avi dav dv f4v flv h264 h265 hevc ivf m2ts m2v m4v mjpeg mjpg mkv mov mp4 mpeg mpg mts mxf "
    "ogv ts vob webm wmv y4m"
)
AUDIO_SUFFIXES = _suffixes("aac aif aiff flac m4a mp3 oga ogg opus wav")
_CLUTTER = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails that other systems leave beside pictures
_DIGITS = re.compile(r"\d+")
_STILL = re.compile(rb"\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP", re.DOTALL)
_HEIF = re.compile(rb"....ftyp(?:....)*?(?:mif[12]|hei[cxms]|avif)", re.DOTALL)
_TEXT = re.compile(rb"(?!YUV4MPEG2|P[1-7]\s)(?:\xff\xfe[^\xff]*|[^\x00-\x08\x0e-\x1a]*)")
_RUN_BYTES = 1 << 18  # of names, sorted at a time


def suffix(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1].lower()


def natural_key(path: str) -> str:
    """Sorts `frame2` before `frame10`, whatever the case."""
    return _DIGITS.sub(lambda digits: f"0{len(str(int(digits[0]))):03}{int(digits[0])}", path.casefold())


def is_heif(head: bytes) -> bool:
    return bool(_HEIF.match(head))


def content(path: str) -> Literal["image", "heif", "array", "text", "other"]:
    """By its first bytes, and by its name where those leave a doubt: a JPEG may be the first of a stream of them."""
    with open(path, "rb") as file:
        head = file.read(512)
        if head[4:8] == b"ftyp":
            return "heif" if is_heif(head[:64]) and not any(Box.root(file).find(b"moov")) else "other"
    if suffix(path) == ".npy":
        return "array"
    if suffix(path) in VIDEO_SUFFIXES | AUDIO_SUFFIXES:
        return "other"
    if suffix(path) in IMAGE_SUFFIXES or _STILL.match(head):
        return "image"
    return "text" if _TEXT.fullmatch(head) else "other"


def _matches(folder: str, parts: list[str]) -> Iterator[str]:
    """As `glob.iglob`, which would hold all of a folder's names at once."""
    if not parts:
        yield from [folder] * os.path.lexists(folder)
    elif not glob.has_magic(parts[0]):
        yield from _matches(os.path.join(folder, parts[0]), parts[1:])
    elif parts == ["**"]:
        yield from [folder or "."] * os.path.isdir(folder or ".")
    elif os.path.isdir(folder or ".") and os.access(folder or ".", os.R_OK):
        if parts[0] == "**":
            yield from _matches(folder, parts[1:])
        with os.scandir(folder or ".") as entries:
            for entry in entries:
                path = os.path.join(folder, entry.name)
                if entry.name.startswith(".") and not parts[0].startswith("."):
                    continue
                if parts[0] == "**":
                    if entry.is_dir() and not _leads_back(entry):
                        yield from _matches(path, parts)
                elif fnmatch.fnmatchcase(entry.name, parts[0]):
                    yield from _matches(path, parts[1:])


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether it is a link to a folder that it was reached through, or to one that holds such a folder."""
    if not entry.is_symlink():
        return False
    target, path = os.path.realpath(entry.path), os.path.abspath(entry.path)
    while path != (path := os.path.dirname(path)):
        if os.path.commonpath([target, os.path.realpath(path)]) == target:
            return True
    return False


def _walk(folder: str, left_out: collections.Counter[str]) -> Iterator[str]:
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(_CLUTTER):
                    left_out["hidden"] += 1
                elif not entry.is_dir():
                    yield entry.path
                elif not _leads_back(entry):
                    yield from _walk(entry.path, left_out)
    except OSError:
        left_out["unreadable"] += 1


def _found(place: str | os.PathLike[str], left_out: collections.Counter[str]) -> Iterator[str]:
    """The files in a folder and beneath it, or that a glob matches and in the folders that it matches."""
    if os.path.isdir(place):
        yield from _walk(os.fspath(place), left_out)
        return
    pattern = os.path.expanduser(place)
    parts = pattern.lstrip("/").split("/")
    for path in _matches("/" * pattern.startswith("/"), parts):
        if not os.path.isdir(path):
            yield path
        elif "**" not in parts[:-1]:  # that would reach what it holds anyway
            yield from _walk(path, left_out)


def list_files(place: str | os.PathLike[str], suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[str]:
    """The files with these suffixes that a glob matches, or in a folder and those beneath it, in natural order."""
    return list(Listing(place, lambda path: "" if suffix(path) in suffixes else "unwanted"))


class Listing:
    """The files of a folder or glob in natural order, less those that `objection` gives a reason against.

    Many names are sorted in runs, which wait in a temporary file, so that memory does not grow with their number.
    """

    def __init__(self, place: str | os.PathLike[str], objection: Callable[[str], str]) -> None:
        self.left_out: collections.Counter[str] = collections.Counter()
        self._count, self._ends, size = 0, [0], 0
        self._names: list[str] = []
        self._spilt: IO[bytes] | None = None
        for path in _found(place, self.left_out):
            if reason := objection(path) if os.path.isfile(path) else "not a file":
                self.left_out[reason] += 1
                continue
            self._names.append(path)
            self._count, size = self._count + 1, size + len(path) + 64
            if size > _RUN_BYTES:
                import tempfile  # only now: it loads OpenSSL

                self._spilt, size = self._spilt or tempfile.TemporaryFile(), 0  # noqa: SIM115
                self._spilt.writelines(os.fsencode(name) + b"\0" for name in sorted(self._names, key=_order))
                self._spilt.flush()
                self._ends.append(self._spilt.tell())
                self._names.clear()
        self._names.sort(key=_order)

    def _run(self, start: int, stop: int) -> Iterator[str]:
        assert self._spilt is not None
        rest = b""
        for at in range(start, stop, 1024):
            *names, rest = (rest + os.pread(self._spilt.fileno(), min(1024, stop - at), at)).split(b"\0")
            yield from map(os.fsdecode, names)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return heapq.merge(*itertools.starmap(self._run, itertools.pairwise(self._ends)), self._names, key=_order)

    def __del__(self) -> None:
        if self._spilt is not None:
            self._spilt.close()


def _order(path: str) -> tuple[str, str]:
    return natural_key(path), path
