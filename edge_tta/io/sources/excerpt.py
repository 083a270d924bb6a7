"""A file with parts left out or replaced, so that a library never reads what it would hold in memory for nothing."""

import bisect
import io
import itertools
import os
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple


class Edit(NamedTuple):
    start: int
    stop: int
    replacement: bytes = b""


def read_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def size_of(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


class _Excerpt(io.RawIOBase):
    def __init__(self, file: BinaryIO, edits: Iterable[Edit]) -> None:
        self._file, self._at, kept = file, 0, 0
        pieces: list[range | bytes] = []
        for edit in sorted(edits):
            pieces += [range(kept, edit.start), edit.replacement]
            kept = max(kept, edit.stop)
        self._pieces = [piece for piece in (*pieces, range(kept, size_of(file))) if piece]
        self._starts = [0, *itertools.accumulate(map(len, self._pieces))]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._starts[-1])[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._starts[-1]:
            return 0
        index = bisect.bisect(self._starts, self._at) - 1
        piece = self._pieces[index][self._at - self._starts[index] :][: len(buffer)]
        if isinstance(piece, range):
            self._file.seek(piece.start)
            count: int = self._file.readinto(memoryview(buffer)[: len(piece)])  # type: ignore[attr-defined]
        else:
            count = len(piece)
            buffer[:count] = piece
        self._at += count
        return count


def edited(file: BinaryIO, edits: list[Edit]) -> BinaryIO:
    """From its start. `file` stays the caller's to close."""
    file.seek(0)
    return io.BufferedReader(_Excerpt(file, edits)) if edits else file
