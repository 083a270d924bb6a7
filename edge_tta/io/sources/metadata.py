"""Pillow holds all of an image's metadata several times over as it opens it. This finds what it can do without."""

import contextlib
import struct
from dataclasses import dataclass, field
from typing import BinaryIO

from ...preprocess.colour import RGB, Tags
from .excerpt import Edit, read_at, size_of

_SDR = Tags(RGB)
_KEPT_BYTES = 1 << 17
_PNG_PICTURE = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
_WEBP_PICTURE = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
_JPEG_SCAN, _JPEG_JFIF, _JPEG_ADOBE, _JPEG_COMMENT = 0xDA, 0xE0, 0xEE, 0xFE
_TIFF_PICTURE = {273, 279, 320, 324, 325}  # where strips and tiles lie, and the palette


@dataclass
class Trimming:
    edits: list[Edit] = field(default_factory=list)
    stated_bits: int | None = None  # a PNG's sBIT, which Pillow passes over
    tags: Tags = _SDR  # its cICP

    def drop(self, start: int, stop: int) -> None:
        self.edits.append(Edit(self.edits.pop().start if self.edits and self.edits[-1].stop == start else start, stop))


def _png(file: BinaryIO, found: Trimming) -> None:
    at, kind = 8, b""
    while kind != b"IEND":
        size, kind, head = struct.unpack(">I4s3s", read_at(file, at, 11))
        if not kind.isalpha():
            return
        if kind == b"sBIT" and 0 < max(head[:size], default=0) < 16:
            found.stated_bits = max(head[: 1 if size < 3 else 3])
        elif kind == b"cICP":
            found.tags = Tags(RGB, transfer=head[1], primaries=head[0])
        if kind not in _PNG_PICTURE and (kind != b"eXIf" or size > _KEPT_BYTES):
            found.drop(at, at + size + 12)
        at += size + 12


def _jpeg(file: BinaryIO, found: Trimming) -> None:
    at, room, has_exif = 2, _KEPT_BYTES, False
    while True:
        mark, kind, size, head = struct.unpack(">BBH4s", read_at(file, at, 8))
        if mark != 0xFF or kind in (_JPEG_SCAN, 0xFF):
            return
        if head == b"Exif" and not has_exif:
            has_exif = True
        elif _JPEG_JFIF < kind <= _JPEG_COMMENT and kind != _JPEG_ADOBE and (room := room - size) < 0:
            found.drop(at, at + size + 2)
        at += size + 2


def _webp(file: BinaryIO, found: Trimming) -> None:
    at, end = 12, min(size_of(file), 8 + int.from_bytes(read_at(file, 4, 4), "little"))
    while at + 8 <= end:
        kind, size = struct.unpack("<4sI", read_at(file, at, 8))
        stop = min(end, at + 8 + size + size % 2)
        if kind not in _WEBP_PICTURE and size > _KEPT_BYTES:
            found.drop(at, stop)
        at = stop
    if dropped := sum(edit.stop - edit.start for edit in found.edits):
        found.edits.append(Edit(4, 8, struct.pack("<I", end - 8 - dropped)))


def _tiff(file: BinaryIO, found: Trimming) -> None:
    head = read_at(file, 0, 4)
    order, is_big = "<" if head[:2] == b"II" else ">", 43 in head[2:]
    word, count = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
    entry, seen = struct.Struct(f"{order}HH{word.format[1]}{word.size}x"), {0}
    at = word.size
    while (at := word.unpack(read_at(file, at, word.size))[0]) not in seen:
        seen.add(at)
        entries = min(count.unpack(read_at(file, at, count.size))[0], 1 << 16)
        at += count.size
        for tag, _, values in entry.iter_unpack(file.read(entries * entry.size)):
            if values > _KEPT_BYTES and tag not in _TIFF_PICTURE:
                found.edits.append(Edit(at + 4, at + 4 + word.size, word.pack(1)))
            at += entry.size


_WALKS = {b"\x89P": _png, b"\xff\xd8": _jpeg, b"RI": _webp, b"II": _tiff, b"MM": _tiff}


def trimming(file: BinaryIO) -> Trimming:
    found = Trimming()
    if walk := _WALKS.get(read_at(file, 0, 2)):
        with contextlib.suppress(struct.error, OverflowError):  # the decoder will say what is wrong with the rest
            walk(file, found)
    return found
