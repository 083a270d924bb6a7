"""Video from files, pipes, cameras and the network."""

import itertools
import time
from collections.abc import Iterator

import av

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Input

from ...preprocess import depth, resizing
from ...preprocess.video import Picture
from . import headers
from .base import Frame, Reading
from .decoder import Decoder
from .media import Media

_WAIT_SECONDS, _BEHIND_SECONDS = 0.001, 1.0


class Video(Media):
    medium = "video"
    shared_bytes = headers.CODE_BYTES
    _decoder: Decoder

    def __init__(self, place: str, spec: Input, reading: Reading) -> None:
        if spec.shape[2] not in (1, 3):
            raise InputError(f"the input {spec.name!r} has {spec.shape[2]} channels, and video has 3. Use a .npy file")
        self._fills_its_depth = False
        self._time: float | None = None  # of the last whole frame
        super().__init__(place, spec, reading)
        stream = self.connection.stream
        self.rate = float(stream.average_rate or stream.guessed_rate or 0) or None
        if self.connection.container.format.name in ("h264", "hevc") and stream.guessed_rate:
            self.rate = float(stream.guessed_rate)  # a bare stream's average is only the demuxer's default
        if self.rate and self.rate >= 1000:
            self.rate = None  # that is the clock of a recording with no steady rate
        self._count_frames()
        self.left_out.update(["further video tracks"] * self.connection.other_tracks)

    def _count_frames(self) -> None:
        connection = self.connection
        frames = connection.index.frames * connection.is_brief or connection.stream.frames
        frames = frames or round((connection.container.duration or 0) / 1e6 * (self.rate or 0))
        self.total = None if self.live else len(range(0, frames, self.reading.stride)) or None

    def connected(self) -> None:
        self._is_avi = self.connection.container.format.name == "avi"
        if hasattr(self, "_decoder"):
            self._decoder.close()
        self.live = self.live or self.connection.live
        self._decoder = Decoder(self.connection, self._need_for_decoder)

    def _need_for_decoder(self, size: int, header: headers.Header) -> None:
        by_rows = self.spec.value_range is not None or header.has_alpha
        self.need(size + self.queued_bytes + resizing.working_bytes(header.width, header.height, self.spec, by_rows))

    def release(self) -> None:
        self._decoder.close()
        super().release()

    def _timestamp(self, picture: av.VideoFrame, arrived: float) -> float:
        # AVI stores the order of decoding only, and FFmpeg's guess at the order of showing is a frame late.
        if picture.pts is not None and not (self._is_avi and self._decoder.reorders):
            return float(picture.pts * self.connection.stream.time_base)
        if self.live:
            return arrived - self._began
        interval = 1 / (self.rate or 25)
        return (self.start_seconds if self._time is None else self._time + interval) + self._decoder.left_out * interval

    def _report_damage(self, resumed: float | None) -> None:
        """Account for the frames that were left out, so that later ones keep their numbers."""
        decoder = self._decoder
        lost = decoder.left_out
        if resumed is not None and self.rate and not self.live:
            before = self.start_seconds - 1 / self.rate if self._time is None else self._time
            lost = max(0, round((resumed - before) * self.rate) - 1)
        if decoder.damage:
            what = f"skipped {lost} frames" if resumed is not None or self.live else "the rest cannot be read"
            self.event("damaged", f"{self.name} is damaged at frame {self.count} ({decoder.damage}); {what}")
            self.count += lost
            self.skipped += lost
        decoder.damage, decoder.left_out = "", 0

    def _fit(self, picture: av.VideoFrame, arrived: float) -> Frame | None:
        decoder = self._decoder
        seconds = self._timestamp(picture, arrived)
        if (decoder.damage or decoder.left_out) and not decoder.is_before_damage:
            self._report_damage(seconds)
        number, self._time = self.count, seconds
        self.count += 1
        if number % self.reading.stride:
            return None
        showing, preview = decoder.showing(picture), None
        try:
            shown = Picture(picture)
        except InputError as error:
            raise InputError(f"cannot read {self.name}: {error}") from None
        if not (shown.states_its_levels or self.spec.value_range or self._fills_its_depth):
            depth.judged(sample := shown.sample(), self.name)
            self._fills_its_depth = sample.min() < sample.max()
        if self.reading.preview_side:
            preview = shown.fit(self.preview_spec(*showing.shape), showing).pixels
        fitted = shown.fit(self.spec, showing)
        return Frame(number, self._time, fitted.pixels, None, preview, arrived, fitted.geometry)

    def _keeping_up(self) -> Iterator[av.Packet]:
        """A live source's packets. A decoder that never has to wait is falling behind, so its backlog is skipped."""
        packets, calm, drained = self.connection.paced(), time.monotonic(), True
        skipping = False
        while True:
            asked, busy = time.monotonic(), time.thread_time()
            if (packet := next(packets, None)) is None:
                return
            now = time.monotonic()
            if now - asked - (time.thread_time() - busy) > _WAIT_SECONDS or now - calm > 2 * _BEHIND_SECONDS:
                calm, drained = now, True
            elif now - calm > _BEHIND_SECONDS:
                skipping, drained = True, False
            skipping = skipping and not (drained and packet.is_keyframe)
            if skipping:
                self.dropped += 1
                self.count += 1
            else:
                yield packet

    def frames(self) -> Iterator[Frame]:
        connection, decoder = self.connection, self._decoder
        self._began = time.monotonic()
        self._count_frames()  # a brief connection may not have known
        for packet in itertools.chain(self._keeping_up() if self.live else connection, [None]):
            arrived = time.monotonic()
            if connection.damage:
                decoder.note_damage(connection.damage, None if packet is None else packet.dts)
                connection.damage = ""
            for picture in decoder.decode(packet):
                frame = self._fit(picture, arrived)
                del picture  # or the decoder would need one more buffer
                if frame is not None:
                    yield frame
            del packet
            if self.stopping.is_set():
                return
        if self._time is None and not self.live:
            raise connection.undecodable()
        self._report_damage(None)
