"""FFmpeg holds an entry for every frame of an MP4 or AVI file as soon as it opens it. This counts them first."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from edge_tta_runtime.sizes import MIB

from .boxes import Box
from .excerpt import Edit, read_at, size_of

BRIEF_FRAMES = 300
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"styp")
_HANDLERS = {"video": b"vide", "audio": b"soun"}
_TABLES = (b"stts", b"ctts", b"stss", b"stco", b"co64")
# As measured, at the peak: an edit list has the entries copied.
_SAMPLE_BYTES, _TABLE_COPIES, _FRAGMENT_BYTES, _RUN_SAMPLE_BYTES, _AVI_ENTRY_BYTES = 80, 2, 256, 48, 32
_WALKED_FRAGMENTS = 50_000  # the rest of the file is taken to be as dense
_SIZES_AT_ONCE = 1 << 14


@dataclass
class Index:
    held_bytes: int = 0
    frames: int = 0
    largest_packet_bytes: int = 0
    unwanted: list[Edit] = field(default_factory=list)  # these hide the tracks of other media
    shortened: list[Edit] = field(default_factory=list)  # and these all but the first frames, where that can be done
    has_raw_frames: bool = False  # opening reads the first, which may take more than an index does

    @property
    def is_large(self) -> bool:
        return self.held_bytes > MIB or self.has_raw_frames


def _count_edit(box: Box, offset: int, most: int) -> Edit:
    return Edit(box.start + offset, box.start + offset + 4, struct.pack(">I", min(most, *box.fields("I", offset))))


def _largest(sizes: Box, count: int) -> int:
    starts = range(sizes.start + 12, min(sizes.stop, sizes.start + 12 + 4 * count) - 3, 4 * _SIZES_AT_ONCE)
    parts = (read_at(sizes.file, start, min(4 * _SIZES_AT_ONCE, (starts.stop + 3 - start) & ~3)) for start in starts)
    return max((int(np.frombuffer(part, ">u4").max()) for part in parts), default=0)


def _add_track(track: Box, found: Index) -> None:
    for table in (box for tables in track.find(b"mdia", b"minf", b"stbl") for box in tables.children()):
        if table.kind == b"stsz":
            size, count = table.fields("II", 4)
            is_packed = 0 < size <= 16  # uncompressed sound, which is indexed by the chunk
            found.held_bytes += _SAMPLE_BYTES * (count // 1024 if is_packed else count)
            found.frames = max(found.frames, count)
            found.largest_packet_bytes = max(found.largest_packet_bytes, size or _largest(table, count))
            found.shortened.append(_count_edit(table, 8, BRIEF_FRAMES))
        elif table.kind == b"stsc":
            firsts = table.fields("I8x" * min(BRIEF_FRAMES, *table.fields("I", 4)), 8)
            found.shortened.append(_count_edit(table, 4, sum(first <= BRIEF_FRAMES for first in firsts)))
        elif table.kind in _TABLES:
            found.shortened.append(_count_edit(table, 4, BRIEF_FRAMES))
        if table.kind in (b"stsc", *_TABLES):
            found.held_bytes += _TABLE_COPIES * (table.stop - table.start)


def _fragment_bytes(root: Box) -> int:
    size, walked = 0, root.stop
    for number, fragment in enumerate(root.find(b"moof")):
        size += _FRAGMENT_BYTES + _RUN_SAMPLE_BYTES * sum(
            run.fields("I", 4)[0] for run in fragment.find(b"traf", b"trun")
        )
        if number == _WALKED_FRAGMENTS:
            walked = fragment.stop * 4 // 5
            break
    return size * root.stop // walked


def _mp4(file: BinaryIO, medium: str, found: Index) -> None:
    root = Box.root(file)
    for movie in itertools.islice(root.find(b"moov"), 1):
        is_fragmented = any(movie.find(b"mvex"))
        for track in movie.find(b"trak"):
            handlers = [box.content()[8:12] for box in track.find(b"mdia", b"hdlr")]
            if is_fragmented or _HANDLERS[medium] in handlers:
                _add_track(track, found)
            else:
                found.unwanted.append(Edit(track.header + 4, track.header + 8, b"free"))
        if is_fragmented:
            found.frames, found.shortened = 0, []
            found.held_bytes += _fragment_bytes(root)


def _chunks(file: BinaryIO, at: int, stop: int, depth: int = 0) -> Iterator[tuple[bytes, int, int]]:
    """An AVI's chunks, with those in the lists of its header: each one's name, start and size."""
    while at + 12 <= stop:
        kind, size, name = struct.unpack("<4sI4s", read_at(file, at, 12))
        if kind == b"LIST" and name in (b"hdrl", b"strl") and depth < 2:
            yield from _chunks(file, at + 12, at + 8 + size, depth + 1)
        yield kind, at + 8, size
        at += 8 + size + size % 2


def _avi(file: BinaryIO, found: Index) -> None:
    entries = {b"idx1": 0, b"indx": 0}  # the old index, or OpenDML's list of indexes
    stop = min(size_of(file), 8 + int.from_bytes(read_at(file, 4, 4), "little"))
    for kind, start, size in _chunks(file, 12, stop):
        if kind == b"idx1":
            entries[kind] = min(size, stop - start) // 16
        elif kind == b"indx":
            listed = read_at(file, start + 24, min(max(0, size - 24), MIB) & ~15)
            entries[kind] += sum(part_bytes // 8 for (part_bytes,) in struct.iter_unpack("<8xI4x", listed))
    found.held_bytes = _AVI_ENTRY_BYTES * max(entries.values())


def measure(file: BinaryIO, medium: str) -> Index:
    found, head = Index(), read_at(file, 0, 12)
    with contextlib.suppress(struct.error):  # FFmpeg will say what is wrong with it
        if head[4:8] in _FIRST_BOXES:
            _mp4(file, medium, found)
        elif head[8:] == b"AVI ":
            _avi(file, found)
        elif head.startswith(b"YUV4MPEG2"):
            found.has_raw_frames = True
            found.shortened.append(Edit(read_at(file, 0, 512).find(b"\n") + 1, size_of(file)))
    return found
