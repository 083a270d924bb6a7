"""HEIC and AVIF stills (ISO/IEC 23008-12). FFmpeg decodes their tiles, and they are put together here."""

import collections
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

import av
import numpy as np

from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.sizes import MIB

from ...preprocess import colour, resizing
from ...preprocess.resizing import Rows, Showing
from ...preprocess.video import Picture
from . import ffmpeg, headers
from .boxes import Box
from .excerpt import read_at
from .pages import Page

_DECODERS = {
    b"hvc1": ("hevc", b"hvcC"),
    b"av01": ("libdav1d", b"av1C"),
    b"avc1": ("h264", b"avcC"),
    b"jpeg": ("mjpeg", b""),
}
_ALPHA = (b"urn:mpeg:hevc:2015:auxid:1\0", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_MOST_DESCRIPTION_BYTES = 4 * MIB


class _Fields:
    def __init__(self, box: Box) -> None:
        self._data, self._at = box.content(), 4
        self.version, self.flags = struct.unpack_from(">B2xB", self._data)

    def take(self, size: int) -> int:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("its description is cut short")
        return int.from_bytes(self._data[self._at - size : self._at], "big")


@dataclass
class _Item:
    kind: bytes = b""
    is_hidden: bool = False
    extents: list[tuple[int, int]] = field(default_factory=list)
    properties: list[Box] = field(default_factory=list)
    parts: list[_Item] = field(default_factory=list)  # what it is derived from
    alpha: _Item | None = None

    def get(self, kind: bytes, *starts: bytes) -> bytes:
        contents = (box.content() for box in self.properties if box.kind == kind)
        return next((content for content in contents if content.startswith(starts or b"")), b"")

    @property
    def size(self) -> tuple[int, int]:
        width, height = struct.unpack_from(">II", self.get(b"ispe"), 4)
        if not width * height:
            raise ValueError("it has no pixels")
        return width, height

    def data(self, file: BinaryIO) -> bytes:
        return b"".join(read_at(file, start, size) for start, size in self.extents)


def _locate(box: Box, items: dict[int, _Item], inline_start: int, file_bytes: int) -> None:
    fields = _Fields(box)
    (offset_size, length_size), (base_size, index_size) = (divmod(fields.take(1), 16) for _ in range(2))
    id_size = 4 if fields.version == 2 else 2
    for _ in range(fields.take(id_size)):
        item, is_inline = items[fields.take(id_size)], fields.version and fields.take(2) & 15 == 1
        fields.take(2)
        base = fields.take(base_size) + inline_start * is_inline
        for _ in range(min(fields.take(2), 1 if not offset_size + length_size else 1 << 16)):
            fields.take(index_size if fields.version else 0)
            start = min(base + fields.take(offset_size), file_bytes)
            item.extents.append((start, min(fields.take(length_size) or file_bytes, file_bytes - start)))


def _describe(box: Box, items: dict[int, _Item]) -> None:
    properties = [each for container in box.find(b"ipco") for each in container.children()]
    for fields in map(_Fields, box.find(b"ipma")):
        size = 1 + fields.flags % 2
        for _ in range(fields.take(4)):
            item = items[fields.take(4 if fields.version else 2)]
            numbers = [fields.take(size) % (1 << 8 * size - 1) for _ in range(fields.take(1))]
            item.properties += [properties[number - 1] for number in numbers if number]


def _relate(box: Box, items: dict[int, _Item]) -> None:
    code = "I" if box.fields("B")[0] else "H"
    for reference in box.children(4):
        number, count = reference.fields(f"{code}H")
        item, others = items[number], [items[each] for each in reference.fields(f"{code}H{count}{code}")[2:]]
        if reference.kind == b"dimg":
            item.parts = others
        for each in others if reference.kind == b"dimg" else [item] * (reference.kind in (b"thmb", b"auxl")):
            each.is_hidden = True
        if reference.kind == b"auxl" and item.get(b"auxC")[4:].startswith(_ALPHA):
            for each in others:
                each.alpha = item


def _shown_items(file: BinaryIO) -> list[_Item]:
    """The primary picture, then any others that are no tile, thumbnail or map of another."""
    root = Box.root(file)
    meta = next(root.find(b"meta"), None)
    if meta is None or meta.stop - meta.start > _MOST_DESCRIPTION_BYTES:
        raise ValueError("it does not describe a picture")
    parts, items = {box.kind: box for box in meta.children(4)}, collections.defaultdict[int, _Item](_Item)
    for entry in parts[b"iinf"].children(8 if parts[b"iinf"].fields("B")[0] else 6):
        fields = _Fields(entry)
        item = items[fields.take(4 if fields.version > 2 else 2)]
        item.kind, item.is_hidden = fields.take(6).to_bytes(6, "big")[2:], bool(fields.flags & 1)
    _locate(parts[b"iloc"], items, parts[b"idat"].start if b"idat" in parts else 0, root.stop)
    _describe(parts[b"iprp"], items)
    if b"iref" in parts:
        _relate(parts[b"iref"], items)
    fields = _Fields(parts[b"pitm"])
    primary = items[fields.take(4 if fields.version else 2)]
    others = (item for item in items.values() if item is not primary and not item.is_hidden)
    return [primary, *(item for item in others if item.kind in (b"grid", *_DECODERS))]


def _showing(item: _Item) -> Showing:
    size, origin, turned = item.size, (0, 0), np.arange(4).reshape(2, 2)
    for box in item.properties:
        if box.kind == b"irot":
            turned = np.rot90(turned, box.fields("B")[0] & 3)
        elif box.kind == b"imir":
            turned = np.flip(turned, box.fields("B")[0] & 1)
        elif box.kind == b"clap":  # a width, a height, and how far the centre is moved, as fractions
            numbers = box.fields("4IiIiI")
            width, height, right, down = (top / bottom for top, bottom in zip(numbers[::2], numbers[1::2], strict=True))
            origin = max(0, int(right + (size[0] - width) / 2)), max(0, int(down + (size[1] - height) / 2))
            size = min(round(width), size[0] - origin[0]), min(round(height), size[1] - origin[1])
    if min(size) < 1:
        raise ValueError("its crop leaves no pixels")
    same = (n for n in range(1, 9) if (resizing.upright(np.arange(4).reshape(2, 2), n) == turned).all())
    return Showing(size, next(same), origin=origin)


class _Grid:
    """One row of tiles is held at a time. A picture that is not tiled is a grid of one."""

    def __init__(self, file: BinaryIO, item: _Item, spec: Input, is_alpha: bool = False) -> None:
        self._file, self._spec, self._width = file, spec, item.size[0]
        nclx = item.get(b"colr", b"nclx")
        item = item.parts[0] if item.kind in (b"iden", b"tmap") else item
        self._tiles, self._columns = (item.parts, item.data(file)[3] + 1) if item.kind == b"grid" else ([item], 1)
        first = self._tiles[0]
        if first.kind not in _DECODERS:
            raise ValueError(f"pictures of the kind {first.kind.decode(errors='replace')!r} are not read")
        self._codec, self._configuration = _DECODERS[first.kind]
        self._tile_size, self._tags = first.size, colour.Tags(is_full_range=True) if is_alpha else None
        if not is_alpha and (nclx := nclx or first.get(b"colr", b"nclx")):
            primaries, transfer, matrix, flags = struct.unpack_from(">3HB", nclx, 4)
            self._tags = colour.Tags(matrix, transfer, primaries, flags >= 0x80)
        self._context: Any = None
        self._configured = b""
        self._band: tuple[int, list[Picture]] = -1, []

    @property
    def held_bytes(self) -> int:
        configuration = self._tiles[0].get(self._configuration)
        if (header := headers.parameter_set(self._codec, configuration)) is None:
            flags = configuration[2] if self._codec == "libdav1d" else 0
            pixel_bytes = (1.5 if flags & 0x0C == 0x0C else 3) * (2 if flags & 0x40 else 1)
            header = headers.typical(self._codec, *self._tile_size, 2 * pixel_bytes, True)  # film grain needs a copy
            header = header._replace(table_bytes_per_pixel=1.0)
        largest = max(sum(size for _, size in tile.extents) for tile in self._tiles)
        return header._replace(frames=self._columns + (len(self._tiles) > 1)).decoder_bytes + 3 * largest

    def _decode(self, tile: _Item) -> Picture:
        configuration = tile.get(self._configuration)
        if self._context is None or configuration != self._configured:
            self._context, self._configured = av.CodecContext.create(self._codec, "r"), configuration
            width, height = self._tile_size
            self._context.options = {"max_pixels": str((width + 128) * (height + 128)), "err_detect": "explode"}
            self._context.extradata, self._context.thread_count = configuration or None, 1
        data = tile.data(self._file)
        with ffmpeg.listening():
            frames = [*self._context.decode(av.Packet(data)), *self._context.decode(None)] if data else []
            self._context.flush_buffers()
        if not frames or frames[-1].width < self._tile_size[0] or frames[-1].height < self._tile_size[1]:
            raise ValueError("a part of it is missing")
        return Picture(frames[-1], self._tags)

    def rows(self, top: int, bottom: int) -> Array:
        width, height = self._tile_size
        parts = []
        for row in range(top // height, (bottom - 1) // height + 1):
            if self._band[0] != row:
                self._band = -1, []
                self._band = row, [self._decode(self._tiles[row * self._columns + x]) for x in range(self._columns)]
            span = max(0, top - row * height), min(height, bottom - row * height)
            parts.append(np.hstack([tile.rows(*span, tile.levels(self._spec))[:, :width] for tile in self._band[1]]))
        return np.vstack(parts)[:, : self._width]


def _load(grids: list[_Grid], showing: Showing) -> tuple[Rows, Showing]:
    def rows(top: int, bottom: int) -> Array:
        colours, *alphas = (grid.rows(top, bottom) for grid in grids)
        return np.dstack([colours, alphas[0][..., :1]]) if alphas else colours

    return rows, showing


def pages(file: BinaryIO, name: str, spec: Input) -> Iterator[Page]:
    """Raises `ValueError`, `LookupError` or `struct.error` for a file that is damaged."""
    for item in _shown_items(file):
        resizing.check_size(*item.size, name=name)
        grids = [_Grid(file, item, spec), *([_Grid(file, item.alpha, spec, True)] if item.alpha else [])]
        yield Page(item.size, sum(grid.held_bytes for grid in grids), partial(_load, grids, _showing(item)))
