"""Packets to pictures. Memory is asked for before the decoder takes it, and damaged stretches are left out."""

import contextlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import av

from edge_tta_runtime.sizes import MIB

from ...memory import system
from ...preprocess import resizing, video
from . import ffmpeg, headers
from .connection import Connection
from .headers import Header

_HEADER_REACH_BYTES = 4096  # parameter sets come at the start of a packet
_PACKET_COPIES = 3  # the one being read, the one being decoded, and the decoder's unescaped copy
_MOST_SKIPPED = 600  # frames, while waiting for a keyframe: some streams never mark one
_REFUSED_SIZE = re.compile(r"size (\d+)x(\d+) (?:exceeds|is invalid)")
_VP9_PIXEL_BYTES = {"Profile 1": 3.0, "Profile 2": 3.0, "Profile 3": 6.0}
_PRORES_PIXEL_BYTES = {"apco": 4.0, "apcs": 4.0, "apcn": 4.0, "apch": 4.0}  # 4:2:2; the others may have alpha
_DEEPEST_PIXEL_BYTES = 8.0
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders show what is under transparent pixels
_SKIPPING = ("mjpeg", "png", "ffv1", "jpeg2000", "mpeg2video")  # they can read a frame's header and stop there
_SUBSAMPLED = ("h264", "hevc", "mjpeg", "vp8", "vp9", "libdav1d", "mpeg1video", "mpeg2video", "mpeg4", "theora")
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

    def __init__(self, connection: Connection, need: Callable[[int, Header], None]) -> None:
        self._connection, self._need, self._stream = connection, need, connection.stream
        self._codec: str = self._stream.codec_context.name
        if {key.lower(): value for key, value in self._stream.metadata.items()}.get("alpha_mode") == "1":
            self._codec = _WITH_ALPHA.get(self._codec, self._codec)
        self._context: Any = None
        self._owner: Any = None
        self._orientation, self._pixel_aspect, self._cropping = 1, 1.0, connection.cropping()
        self._is_progressive = False
        self.damage = ""  # why frames were just left out; whoever reports it clears it
        self.left_out = 0
        self._broken = connection.live  # frames wait for a keyframe, as they must on joining a live stream
        self._broken_at: int | None = None
        self._concealing = False
        self._frames_seen = self._early = 0
        self._container_aspect = self._stream.sample_aspect_ratio
        self.header = self._first_header()
        self._slots, self._packet_bytes = 0, connection.index.largest_packet_bytes
        shown: list[int] = []
        if self._codec == "rawvideo":
            self._packet_bytes = int(self.header.padded_pixels * self.header.frame_bytes_per_pixel)
        is_known = self._codec in ("rawvideo", "prores") and self._packet_bytes  # and large: a look would cost memory
        for packet in () if is_known else connection.survey():
            self._count(packet)
            shown += [] if packet.pts is None else [packet.pts]
        # Not every H.264 stream states how far its frames are reordered, and the decoder drops one in finding out.
        overtaken = (sum(before > pts for before in shown[max(0, at - 4) : at]) for at, pts in enumerate(shown))
        self._reorder_depth = min(2, max(overtaken, default=0)) if self._codec == "h264" else 0
        if self._packet_bytes > MIB:
            system.release()  # the packets that were looked at
        self._reserve()

    def _new_context(self, **options: str) -> Any:
        """A decoder with the stream's parameters. The stream's own could not be freed when the frame size changes."""
        if self._codec in _WITH_ALPHA.values():
            context: Any = av.CodecContext.create(self._codec, "r")
        else:
            self._owner = av.open(io.BytesIO(), "w", "null")
            context = self._owner.add_stream_from_template(self._stream, opaque=True).codec_context
        with contextlib.suppress(ValueError):
            context.codec_tag = self._stream.codec_context.codec_tag
        context.options, context.thread_count = options, 1  # each further thread would hold further frames
        return context

    def _unknown_pixel_bytes(self) -> float:
        """The most that the codec allows, where only a frame would tell."""
        context = self._stream.codec_context
        if self._codec == "prores":
            return _PRORES_PIXEL_BYTES.get(context.codec_tag, _DEEPEST_PIXEL_BYTES)
        if self._codec in _SUBSAMPLED:
            return _VP9_PIXEL_BYTES.get(context.profile, 1.5)
        return _DEEPEST_PIXEL_BYTES

    def _typical(self, width: int, height: int, layout: av.VideoFormat | None) -> Header:
        pixel_bytes = layout.padded_bits_per_pixel / 8 if layout else self._unknown_pixel_bytes()
        is_intra = self._stream.codec_context.codec.intra_only or self._codec == "png"
        header = headers.typical(self._codec, width, height, pixel_bytes, is_intra)
        copy_bytes = video.copy_bytes_per_pixel(layout) if layout else 0
        has_alpha = video.has_alpha(layout) if layout else pixel_bytes == _DEEPEST_PIXEL_BYTES
        has_alpha = has_alpha or self._codec in _WITH_ALPHA.values()
        return header._replace(table_bytes_per_pixel=header.table_bytes_per_pixel + copy_bytes, has_alpha=has_alpha)

    def _initial_format(self) -> av.VideoFormat | None:
        """Most decoders settle their pixel format as they open, from the stream's parameters."""
        if self._codec in _WITH_ALPHA.values():
            return av.VideoFormat("yuv420p")
        context = self._new_context()
        with ffmpeg.listening(), contextlib.suppress(av.FFmpegError):
            context.open()
        return context.format

    def _probe(self, packet: av.Packet) -> Header | None:
        """Learn the frame size from a decoder that may allocate no frame."""
        kept = self._context, self._owner
        skips = self._codec in _SKIPPING
        probe = self._new_context(**({"skip_frame": "all"} if skips else {"max_pixels": "1"}))
        with ffmpeg.listening() as logs, contextlib.suppress(av.FFmpegError):
            if not skips:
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
        if header is None and context.width and self._codec not in ("h264", "hevc", *_SKIPPING):
            resizing.check_size(context.width, context.height, f"a frame of {self._connection.name}")
            header = self._typical(context.width, context.height, context.format or self._initial_format())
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
        size = header.decoder_bytes + self._connection.index_bytes
        if self._is_progressive:  # every coefficient is kept, in 16 bits; a freed plane of them may stay in the heap
            size += int(2 * header.padded_pixels * (header.frame_bytes_per_pixel + 1))
        self._need(size + _PACKET_COPIES * self._packet_bytes, header)

    def _count(self, packet: av.Packet) -> bool:
        """Whether this packet calls for more memory than those before it."""
        before = self._slots, self._packet_bytes, self._is_progressive
        if self._codec == "vp9":
            self._slots |= headers.vp9_slots(bytes(memoryview(packet)[:4]))
        elif self._codec == "mjpeg":
            self._is_progressive |= headers.is_progressive_jpeg(memoryview(packet))
        if packet.size > self._packet_bytes:
            self._packet_bytes = max(
                packet.size if self._codec == "rawvideo" else packet.size * 5 // 4, self.header.padded_pixels // 12
            )
        return before != (self._slots, self._packet_bytes, self._is_progressive)

    def _start(self) -> None:
        # The limit makes a frame that is larger than was reserved for fail, instead of being allocated.
        # The MPEG decoders hold their scratch buffer, of 280 padded rows, to the same limit.
        limit = max((self.header.width + 64) * (self.header.height + 64), (self.header.width + 256) * 280)
        # Unless it may be unaligned, a crop on the left is not made in full.
        strict = {"err_detect": "explode"} if self._codec == "mjpeg" else {}
        self._context = self._new_context(max_pixels=str(limit), flags="+unaligned", **strict)
        self._context.width = min(self._context.width, self.header.width)  # the stream may have begun larger
        self._context.height = min(self._context.height, self.header.height)
        self._context.reorder_depth = max(self._context.reorder_depth, self._reorder_depth)
        self._frames_seen = 0

    def _change(self, header: Header) -> Iterator[av.VideoFrame]:
        yield from self._decode(None)
        self.close()
        if header[:2] != self.header[:2]:
            self._container_aspect, self._cropping = None, (0, 0, 0, 0)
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
            except MemoryError:  # FFmpeg's, which is no damage
                raise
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
        self._orientation = _orientation(frame)
        self._pixel_aspect = float(self._container_aspect or self._context.sample_aspect_ratio or 1)
        is_deeper = frame.format.padded_bits_per_pixel / 8 > self.header.frame_bytes_per_pixel
        if self._codec not in _WITH_ALPHA.values() and (
            is_deeper or video.copy_bytes_per_pixel(frame.format) > self.header.table_bytes_per_pixel
        ):
            self.header = self._typical(self.header.width, self.header.height, frame.format)
            self._reserve()

    def showing(self, frame: av.VideoFrame) -> resizing.Showing:
        left, right, top, bottom = self._cropping
        if left + right >= frame.width or top + bottom >= frame.height:
            left = right = top = bottom = 0
        size = frame.width - left - right, frame.height - top - bottom
        return resizing.Showing(size, self._orientation, self._pixel_aspect, (left, top))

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
        had_frames, self._context, self._owner = self._context is not None, None, None
        if had_frames:
            system.release()
