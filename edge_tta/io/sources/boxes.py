"""The boxes of ISO/IEC 14496-12, which MP4, QuickTime, HEIC and AVIF files are made of."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .excerpt import read_at, size_of


class Box(NamedTuple):
    file: BinaryIO
    kind: bytes
    header: int
    start: int  # of its content
    stop: int

    @classmethod
    def root(cls, file: BinaryIO) -> Box:
        return cls(file, b"", 0, 0, size_of(file))

    def children(self, skip: int = 0) -> Iterator[Box]:
        """The boxes in its content, after `skip` bytes of fields."""
        at = self.start + skip
        while at + 8 <= self.stop:
            size, kind, large = struct.unpack(">I4sQ", read_at(self.file, at, 16).ljust(16))
            start, stop = (at + 16, at + large) if size == 1 else (at + 8, at + size if size else self.stop)
            if stop < start:
                return
            yield Box(self.file, kind, at, start, min(stop, self.stop))
            at = stop

    def find(self, kind: bytes, *deeper: bytes) -> Iterator[Box]:
        for child in self.children():
            if child.kind == kind:
                yield from child.find(*deeper) if deeper else [child]

    def fields(self, layout: str, offset: int = 0) -> tuple[int, ...]:
        """Raises `struct.error` if the box is too short."""
        start = self.start + offset
        return struct.unpack(
            f">{layout}", read_at(self.file, start, min(struct.calcsize(f">{layout}"), max(0, self.stop - start)))
        )

    def content(self) -> bytes:
        return read_at(self.file, self.start, self.stop - self.start)
