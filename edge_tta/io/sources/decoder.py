"""Packets to pictures. Memory is asked for before the decoder takes it, and damaged stretches are left out."""

from __future__ import annotations

import contextlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import av

from ...memory import system
from ...preprocess import resizing
from . import ffmpeg, headers
from .connection import Connection
from .headers import Header

_HEADER_REACH_BYTES = 4096  # parameter sets come at the start of a packet
_PACKET_COPIES = 3  # the one being read, the one being decoded, and the decoder's unescaped copy
_MOST_SKIPPED = 600  # frames, while waiting for a keyframe: some streams never mark one
_REFUSED_SIZE = re.compile(r"size (\d+)x(\d+) (?:exceeds|is invalid)")
_VP9_PIXEL_BYTES = {"Profile 1": 3.0, "Profile 2": 3.0, "Profile 3": 6.0}
# The signs of a display matrix's a, b, c and d, and the EXIF orientation that does the same.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def _orientation(frame: av.VideoFrame) -> int:
    if (data := ffmpeg.display_matrix(frame)) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", data)
    largest = max(map(abs, (a, b, c, d))) or 1
    return _ORIENTATIONS.get(tuple(round(value / largest) for value in (a, b, c, d)), 1)


class Decoder:
    """Reads up to the first header when made. `need` is told the decoder's bytes before they are allocated."""

    def __init__(self, connection: Connection, need: Callable[[int], None]) -> None:
        self._connection, self._need, self._stream = connection, need, connection.stream
        self._codec: str = self._stream.codec_context.name
        self._context: Any = None
        self._owner: Any = None
        self.orientation, self.pixel_aspect = 1, 1.0
        self.damage = ""  # why frames were just left out; whoever reports it clears it
        self.left_out = 0
        self._broken = connection.live  # frames wait for a keyframe, as they must on joining a live stream
        self._broken_at: int | None = None
        self._concealing = False
        self._frames_seen = self._early = 0
        self._container_aspect = self._stream.sample_aspect_ratio
        self.header = self._first_header()
        self._slots = self._packet_bytes = 0
        shown: list[int] = []
        for packet in connection.survey():
            self._count(packet)
            shown += [] if packet.pts is None else [packet.pts]
        # Not every H.264 stream states how far its frames are reordered, and the decoder drops one in finding out.
        overtaken = (sum(before > pts for before in shown[max(0, at - 4) : at]) for at, pts in enumerate(shown))
        self._reorder_depth = min(2, max(overtaken, default=0)) if self._codec == "h264" else 0
        self._reserve()

    def _new_context(self, **options: str) -> Any:
        """A decoder with the stream's parameters. The stream's own could not be freed when the frame size changes."""
        self._owner = av.open(io.BytesIO(), "w", "null")
        context = self._owner.add_stream_from_template(self._stream, opaque=True).codec_context
        with contextlib.suppress(ValueError):
            context.codec_tag = self._stream.codec_context.codec_tag
        context.options, context.thread_count = options, 1  # each further thread would hold further frames
        return context

    def _typical(self, width: int, height: int, layout: av.VideoFormat | None) -> Header:
        context = self._stream.codec_context
        pixel_bytes = layout.padded_bits_per_pixel / 8 if layout else _VP9_PIXEL_BYTES.get(context.profile, 1.5)
        return headers.typical(
            self._codec, width, height, pixel_bytes, context.codec.intra_only or self._codec == "png"
        )

    def _probe(self, packet: av.Packet) -> Header | None:
        """Learn the frame size from a decoder that may allocate no frame."""
        kept = self._context, self._owner
        stills = self._codec in ("mjpeg", "png")
        probe = self._new_context(**({"skip_frame": "all"} if stills else {"max_pixels": "1"}))
        with ffmpeg.listening() as logs, contextlib.suppress(av.FFmpegError):
            if not stills:
                probe.width = probe.height = 0
            probe.decode(packet)
        refused = _REFUSED_SIZE.search(" ".join(message for _, _, message in logs))
        width, height = (int(refused[1]), int(refused[2])) if refused else (probe.width, probe.height)
        header = self._typical(width, height, probe.format if probe.width else None) if width and height else None
        self._context, self._owner = kept
        return header

    def _stated(self, packet: av.Packet) -> Header | None:
        if packet.has_sidedata("new_extradata"):
            return headers.parameter_set(self._codec, bytes(packet.get_sidedata("new_extradata")))
        return headers.parameter_set(self._codec, bytes(memoryview(packet)[:_HEADER_REACH_BYTES]))

    def _first_header(self) -> Header:
        context = self._stream.codec_context
        header = headers.parameter_set(self._codec, context.extradata or b"")
        if header is None and context.width and self._codec not in ("h264", "hevc", "mjpeg", "png"):
            header = self._typical(context.width, context.height, context.format)
        for _, packet in zip(range(0 if header else _MOST_SKIPPED), self._connection, strict=False):
            if header := self._stated(packet) or (self._probe(packet) if packet.is_keyframe else None):
                self._connection.ahead.appendleft(packet)
                break
        if header is None:
            raise self._connection.undecodable()
        return header

    def _reserve(self) -> None:
        resizing.check_size(self.header.width, self.header.height, f"a frame of {self._connection.name}")
        header = self.header
        if self._codec == "vp9":  # the slots that are in use, the keyframe in the others, and the frame being decoded
            header = header._replace(frames=min(header.frames, max(4, self._slots.bit_count() + 2)))
        self._need(header.decoder_bytes + _PACKET_COPIES * self._packet_bytes)

    def _count(self, packet: av.Packet) -> bool:
        """Whether this packet calls for more memory than those before it."""
        before = self._slots, self._packet_bytes
        if self._codec == "vp9":
            self._slots |= headers.vp9_slots(bytes(memoryview(packet)[:4]))
        if packet.size > self._packet_bytes:
            self._packet_bytes = max(packet.size * 5 // 4, self.header.padded_pixels // 12)
        return before != (self._slots, self._packet_bytes)

    def _start(self) -> None:
        # The limit makes a frame that is larger than was reserved for fail, instead of being allocated.
        # The MPEG decoders hold their scratch buffer, of 280 padded rows, to the same limit.
        limit = max((self.header.width + 64) * (self.header.height + 64), (self.header.width + 256) * 280)
        strict = {"err_detect": "explode"} if self._codec == "mjpeg" else {}
        self._context = self._new_context(max_pixels=str(limit), **strict)
        self._context.width = min(self._context.width, self.header.width)  # the stream may have begun larger
        self._context.height = min(self._context.height, self.header.height)
        self._context.reorder_depth = max(self._context.reorder_depth, self._reorder_depth)
        self._frames_seen = 0

    def _change(self, header: Header) -> Iterator[av.VideoFrame]:
        yield from self._decode(None)
        self.close()
        if header[:2] != self.header[:2]:
            self._container_aspect = None
        self.header = header
        self._reserve()
        self._start()

    @property
    def is_before_damage(self) -> bool:
        """Frames come out late, so the first after damage is noticed may still be from before it."""
        return self._broken_at is not None

    @property
    def reorders(self) -> bool:
        return bool(self._context.has_b_frames)

    def note_damage(self, reason: str, timestamp: int | None) -> None:
        if self._broken:
            return
        self.damage = self.damage or reason
        if not self._concealing:
            self._broken, self._broken_at = self._connection.keyframe_follows(timestamp), timestamp
            self._concealing, self._early = not self._broken, 0

    def _is_whole(self, frame: av.VideoFrame) -> bool:
        if frame.is_corrupt:
            self.note_damage("a frame is incomplete", frame.pts)
            return False
        if self._broken_at is not None and frame.pts is not None and frame.pts < self._broken_at and self._early < 16:
            self._early += 1  # counted, since timestamps may also have started again
            return True
        self._broken_at = None
        if frame.key_frame or self.left_out >= _MOST_SKIPPED:
            self._broken = self._concealing = False
        return not self._broken

    def _decode(self, packet: av.Packet | None, may_grow: bool = False) -> Iterator[av.VideoFrame]:
        frames, failure = [], ""
        with ffmpeg.listening() as logs:
            try:
                frames = self._context.decode(packet)
            except av.FFmpegError as error:
                failure = str(error.strerror)
        if self._codec == "hevc" and self._frames_seen:  # this decoder only logs what is wrong with a slice
            failure = failure or next((text.strip() for _, _, text in logs if not re.search("SEI|VPS|VUI", text)), "")
        if failure and packet is not None:
            refused = may_grow and any(_REFUSED_SIZE.search(message) for _, _, message in logs)
            if refused and (header := self._probe(packet)):
                yield from self._change(header)
                yield from self._decode(packet)
                return
            self.note_damage(failure, packet.dts if packet.dts is not None else packet.pts)
            self.left_out += not frames
        while frames:
            if not self._frames_seen:
                self._describe(frames[0])
            self._frames_seen += 1
            if self._is_whole(frames[0]):
                yield frames.pop(0)
            else:
                self.left_out += 1
                del frames[0]

    def _describe(self, frame: av.VideoFrame) -> None:
        self.orientation = _orientation(frame)
        self.pixel_aspect = float(self._container_aspect or self._context.sample_aspect_ratio or 1)
        if frame.format.padded_bits_per_pixel / 8 > self.header.frame_bytes_per_pixel:
            self.header = self._typical(self.header.width, self.header.height, frame.format)
            self._reserve()

    def decode(self, packet: av.Packet | None) -> Iterator[av.VideoFrame]:
        """The frames that this packet completes, or with None the last ones. Drop each before taking the next."""
        if self._context is None:
            self._start()
        if packet is not None and packet.is_keyframe and (header := self._stated(packet)) and header != self.header:
            yield from self._change(header)
        if packet is not None and self._count(packet):
            self._reserve()
        yield from self._decode(packet, may_grow=True)

    def close(self) -> None:
        """Give the frame buffers back to the system, before another decoder takes its own."""
        self._context = self._owner = None
        system.release()
