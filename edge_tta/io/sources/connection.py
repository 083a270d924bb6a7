"""An open file, pipe, camera or network stream, as a series of packets."""

import collections
import contextlib
import itertools
import os
import re
import select
import stat
import time
from collections.abc import Iterator
from typing import Any, Literal

import av

from edge_tta_runtime.errors import InputError

from ..redaction import redact_address
from . import ffmpeg, index
from .base import Reading
from .excerpt import edited

_PROBING = {"probesize": "1000000", "analyzeduration": "300000", "fpsprobesize": "3"}
_SEEK_INDEX_BYTES = 1 << 17  # of the keyframes that are noted as they pass
_SEGMENTED = ("hls", "dash")
_CATCHING_UP = 1.05  # how much faster than they were filmed segments are played, so that a delay does not stay
_LONGEST_STEP_SECONDS = 1.0  # between timestamps; after a longer one, the next packet is not held back
# FFmpeg keeps an entry for every packet of an MP4 stream, so a live one is opened afresh after so many.
_RENEWED_PACKETS, _PACKET_ENTRY_BYTES = 30_000, 250
_MP4_TAGS = ("avc1", "avc3", "hvc1", "hev1", "av01", "vp09")
_OVERLAP_SECONDS = 120  # how far back a playlist may start again
_CROPPING = re.compile(r"^ +Frame [Cc]ropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE)
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would draw a text file as a video
_READ_ERRORS = 1000  # in a row, before a damaged file counts as ended
_SAMPLE_SECONDS, _SAMPLE_BYTES, _RECORDING_SPEED = 0.4, 3 << 20, 6
_KEYFRAME_SECONDS = 12
_SURVEYED_BYTES = 32 << 20


class Lost(Exception):
    """The other end went away or fell silent."""


def display_name(place: str) -> str:
    return "standard input" if place == "-" else redact_address(place)


def _kind(place: str) -> Literal["file", "pipe", "camera", "network"]:
    if "://" in place:
        return "file" if place.startswith("file://") else "network"
    mode = os.stat(0 if place == "-" else place).st_mode
    if place == "-" and os.isatty(0):
        raise InputError("standard input is a terminal. Pipe a video into it, or name a file")
    return "file" if stat.S_ISREG(mode) else "camera" if stat.S_ISCHR(mode) and place != "-" else "pipe"


class Connection:
    """The main video or audio stream at `place`. Raises `InputError` if it cannot be opened.

    With `brief`, a file whose index is large is opened without it, and gives only its first packets.
    """

    def __init__(self, place: str, medium: Literal["video", "audio"], reading: Reading, brief: bool = False) -> None:
        self.place, self.name, self._reading = place, display_name(place), reading
        self._medium = medium
        self.damage = ""  # what the demuxer last complained of; whoever reports it clears it
        self.ahead: collections.deque[av.Packet] = collections.deque()  # read, and not yet handed out
        self.index, self._files = index.Index(), contextlib.ExitStack()
        opened = time.monotonic()
        try:
            self.kind = _kind(place)
            self._path = place.removeprefix("file://") if self.kind == "file" and place != "-" else None
            if self._path:
                with open(self._path, "rb") as file:
                    self.index = index.measure(file, medium)
            self.is_brief = brief and self.index.is_large
            if self.kind == "pipe" and place == "-":
                select.select([0], [], [])
                opened = time.monotonic()
            self.container = self._open(self.is_brief)
        except (av.FFmpegError, OSError) as error:
            self._files.close()
            if isinstance(error, MemoryError):
                raise
            raise InputError(f"cannot open {self.name}: {self._explain(error, time.monotonic() - opened)}") from None
        streams: list[Any] = [s for s in self.container.streams if s.type == medium and s.codec_context is not None]
        streams = [s for s in streams if not s.disposition & s.disposition.attached_pic]
        if not streams or self.container.format.name in _TEXT_FORMATS:
            self.close()
            raise InputError(f"{self.name} holds no {medium} that can be decoded. Check that it is the right source")
        # As a player chooses. An animation may come with a still.
        self.stream: Any = max(streams, key=lambda s: (s.frames != 1, bool(s.disposition & s.disposition.default)))
        if self.stream.frames == 1 and any(s.disposition & s.disposition.dependent for s in streams):
            self.close()
            raise InputError(
                f"{self.name} is a picture in tiles, which only a file can give. Save it, and name the file"
            )
        self._is_segmented = self.container.format.name in _SEGMENTED
        is_one_picture = self._is_segmented or self.container.metadata.get("major_brand") in ("avis", "msf1")
        self.other_tracks = 0 if is_one_picture else len(streams) - 1  # such as a dash camera's rear view
        self.live = self._is_renewed = False
        self.renew_at: int | None = None  # the timestamp of the keyframe at which it stopped, to be opened afresh
        self.resume_at: int | None = None  # that of the connection before it
        self._since_break = 3  # packets
        self._due: int | None = None  # the next packet's timestamp
        self._packets = self._read()
        self.live = self._is_live(opened) if reading.live is None else reading.live
        if self.live and self.kind == "network" and medium == "video":
            with contextlib.suppress(ValueError):  # a tag need not be text
                is_mp4 = self._is_segmented or "mp4" in self.container.format.name
                self._is_renewed = is_mp4 and self.stream.codec_context.codec_tag in _MP4_TAGS

    @property
    def index_bytes(self) -> int:
        """A small index is held twice while a second look is taken at the file."""
        if self._is_renewed:
            return _RENEWED_PACKETS * _PACKET_ENTRY_BYTES
        return self.index.held_bytes * (1 if self.index.is_large else 2)

    @property
    def has_ended(self) -> bool:
        """Whether it is a broadcast that is over, and has become a recording."""
        return self._is_segmented and bool(self.container.duration)

    def cropping(self) -> tuple[int, ...]:
        """The pixels that the container hides at the left, right, top and bottom. PyAV tells them only in words."""
        streams = re.split(r"(?m)^ +Stream #0:", ffmpeg.description(self.container))
        own = next((text for text in streams[1:] if re.match(rf"{self.stream.index}\D", text)), "")
        return tuple(map(int, found.groups())) if (found := _CROPPING.search(own)) else (0, 0, 0, 0)

    def _open(self, brief: bool) -> av.container.InputContainer:
        place: Any = self.place
        options, timeout = {**_PROBING, "fflags": "-genpts", "indexmem": str(_SEEK_INDEX_BYTES)}, None
        if self._medium == "video":  # opening would decode a few frames, before anyone has agreed to their size
            options["codec_whitelist"] = "none"
        if self.kind == "network":
            timeout = self._reading.timeout_seconds
            if place.lower().startswith("rtsp"):
                options["rtsp_transport"] = "tcp"  # a packet lost over UDP smears every frame up to the next keyframe
        elif self.kind == "camera":
            timeout, options["fflags"] = (
                self._reading.timeout_seconds,
                "-genpts+nonblock",
            )  # or a read could never time out
        elif place == "-":
            place = "fd:" if self.kind == "file" else "pipe:0"
        elif self._path and self.index.is_large and (edits := self.index.unwanted + self.index.shortened * brief):
            file = self._files.enter_context(open(self._path, "rb"))  # noqa: SIM115
            place = edited(file, edits)
        else:
            place = f"file:{place.removeprefix('file://')}"  # or a colon in the name would be read as a protocol
            if brief:
                options["seekable"] = "0"  # so the index is not looked for
        if self.kind == "pipe":
            options["formatprobesize"] = "16384"  # a bare MJPEG stream would be studied for many seconds
        options.update(self._reading.demuxer_options)
        layout = options.pop("format", "v4l2" if self.kind == "camera" else None)
        with ffmpeg.listening():
            return av.open(place, "r", layout, container_options=options, timeout=timeout)

    def _explain(self, error: av.FFmpegError | OSError, waited_seconds: float) -> str:
        if ("://" in self.place and waited_seconds >= self._reading.timeout_seconds) or isinstance(error, av.ExitError):
            return f"no answer in {self._reading.timeout_seconds:g} seconds. Check the source, or raise --timeout"
        if isinstance(error, av.InvalidDataError | av.EOFError):
            return "it is empty, damaged, or not media in a known format"
        return f"{error.strerror}. Check the {'address and the login' if '://' in self.place else 'path'}"

    def _is_live(self, opened: float) -> bool:
        if self.kind == "network":
            is_http = self.place.lower().startswith("http")
            if is_http and not self._is_segmented:
                return not 0 < (self.container.size or 0) < 1 << 40
            return not (is_http and self.container.duration)
        if self.kind != "pipe":
            return self.kind == "camera"
        # A pipe may carry a camera or a recording, and only a recording comes much faster than it plays.
        size, start = 0, time.monotonic()
        for packet in self._packets:
            self.ahead.append(packet)
            size += packet.size
            if size > _SAMPLE_BYTES or time.monotonic() - start > _SAMPLE_SECONDS:
                first, last = self.ahead[0].dts, packet.dts
                played = len(self.ahead) / 25 if first is None or last is None else (last - first) * packet.time_base
                return played < _RECORDING_SPEED * (time.monotonic() - opened)
        return False

    def _read(self) -> Iterator[av.Packet]:
        # The other streams are read too: while sound goes on, a wait for video alone would never time out.
        demuxer, errors, heard = self.container.demux(), 0, time.monotonic()
        for count in itertools.count():
            try:
                with ffmpeg.listening() as logs:
                    packet = next(demuxer, None)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                if isinstance(error, BlockingIOError) and time.monotonic() - heard < self._reading.timeout_seconds:
                    time.sleep(0.002)
                elif self.kind in ("network", "camera"):
                    silent = isinstance(error, av.ExitError | BlockingIOError)
                    raise Lost("it fell silent" if silent else error.strerror) from None
                else:
                    self.damage, errors = str(error.strerror), errors + 1
                    if errors > _READ_ERRORS:
                        return
                demuxer = self.container.demux()
                continue
            for _, origin, message in logs:
                if origin == self.container.format.name and self.kind != "camera":
                    self.damage = message.strip()
                elif origin == "http" and "ends prematurely" in message:
                    raise Lost("the server closed the connection")
            if packet is None:
                return
            if packet.size and packet.stream_index == self.stream.index:
                if self._is_renewed and count > _RENEWED_PACKETS and packet.is_keyframe:
                    self.renew_at = packet.dts or 0
                    return
                self._check_continuity(packet)
                yield packet
                del packet
                errors, heard = 0, time.monotonic()
            elif self.live and self.kind != "pipe" and time.monotonic() - heard > self._reading.timeout_seconds:
                raise Lost(f"its {self._medium} stopped")

    def _check_continuity(self, packet: av.Packet) -> None:
        """A transport stream's counters also break where recordings were joined, so time must be missing as well."""
        self._since_break = 0 if packet.is_corrupt else self._since_break + 1
        if packet.dts is not None:
            if self._since_break <= 2 and self._due is not None and packet.dts > self._due + (packet.duration or 0) / 2:
                self.damage = "data is missing"
            self._due = packet.dts + packet.duration if packet.duration else None

    def __iter__(self) -> Iterator[av.Packet]:
        while self.ahead:
            yield self.ahead.popleft()
        for packet in self._packets:  # `yield from` would close the demuxer with this iterator
            yield packet
            del packet  # before the next is read

    def _was_given(self, packet: av.Packet) -> bool:
        if self.resume_at is None or packet.dts is None:
            return False
        return bool(0 < (self.resume_at - packet.dts) * packet.time_base < _OVERLAP_SECONDS)

    def paced(self) -> Iterator[av.Packet]:
        """Live segments arrive whole, seconds of video at once. This hands them on as they were filmed."""
        if not self._is_segmented:
            yield from self
            return
        due = asked = time.monotonic()
        last = None
        for packet in itertools.dropwhile(self._was_given, self):
            now = time.monotonic()
            step = 0.0 if last is None or packet.dts is None else float((packet.dts - last) * packet.time_base)
            # Time spent waiting for a segment is not made up for at once, but time spent decoding is.
            due += min(max(step, 0), _LONGEST_STEP_SECONDS) / _CATCHING_UP
            due = max(due, min(now, due + now - asked))
            time.sleep(max(0.0, due - now))
            last = packet.dts
            yield packet
            asked = time.monotonic()

    def undecodable(self) -> InputError:
        needs_seeking = self.kind == "pipe" and "mp4" in self.container.format.name
        mend = "Most MP4 files cannot be read from a pipe: name the file" if needs_seeking else "Is it damaged?"
        return InputError(f"{self.name} holds no frame that can be decoded. {mend}")

    def survey(self) -> Iterator[av.Packet]:
        """A look at the first packets, which leaves them still to come."""
        yield from self.ahead
        if self._path:
            size = 0
            with (
                contextlib.suppress(av.FFmpegError, IndexError),
                ffmpeg.listening(),
                self._open(self.index.is_large) as second,
            ):
                for packet in itertools.islice(second.demux(second.streams[self.stream.index]), index.BRIEF_FRAMES):
                    yield packet
                    if (size := size + packet.size) > _SURVEYED_BYTES:
                        return

    def keyframe_follows(self, timestamp: int | None) -> bool:
        """Whether a keyframe comes soon after `timestamp`. Where the source cannot be read ahead, one is expected."""
        if not self._path or timestamp is None or self.stream.codec_context.codec.intra_only:
            return True
        if self.index.is_large:
            entries = self.stream.index_entries
            at = entries.search_timestamp(timestamp + 1, backward=False)
            return at >= 0 and (entries[at].timestamp - timestamp) * self.stream.time_base <= _KEYFRAME_SECONDS
        try:
            with ffmpeg.listening(), self._open(False) as second:
                stream = second.streams[self.stream.index]
                second.seek(timestamp, stream=stream)
                for packet in second.demux(stream):
                    ahead = (packet.pts or packet.dts or 0) - timestamp
                    if ahead * self.stream.time_base > _KEYFRAME_SECONDS:
                        break
                    if packet.is_keyframe and ahead > 0:
                        return True
        except av.FFmpegError:
            return True
        return False

    def close(self) -> None:
        self.ahead.clear()
        with self._files, ffmpeg.listening():
            self.container.close()
