"""Several sources as one stream of frames, matched by timestamp."""

import collections
import time
from collections.abc import Mapping

import numpy as np

from .base import Frame, Source
from .reader import Reader
from .tensors import Audio

_SILENT_SECONDS = 0.5  # a source that gives nothing for this much longer than its usual interval has dropped out
_GLANCE_SECONDS = 0.005  # how long a silent source is waited for, before the next is asked
_EPSILON = 1e-3  # Matroska keeps timestamps in milliseconds


class _Track:
    def __init__(self, source: Source) -> None:
        self.source, self.reader = source, Reader(source)
        self.interval = 1 / source.rate if source.rate else 0.0
        self.past: collections.deque[Frame] = collections.deque(maxlen=3)
        self._head: Frame | None = None

    @property
    def head(self) -> Frame | None:
        """The next frame of a recording, or None at its end."""
        while self._head is None and not self.reader.ended:
            self._head = self.reader.take()
        return self._head

    def seconds(self, frame: Frame) -> float:
        return (frame.time or 0.0) - self.source.start_seconds

    @property
    def is_timed(self) -> bool:
        frame = self.past[-1] if self.past else self.head
        return frame is not None and frame.time is not None

    def advance(self, seconds: float | None, number: int) -> None:
        """Pass the frames before this time; or before this number, where either side has no timestamps."""
        by_time = seconds is not None and self.is_timed
        while (head := self.head) and (
            self.seconds(head) < (seconds or 0) - _EPSILON if by_time else head.number < number
        ):
            self.past.append(head)
            self._head = None

    def newest(self) -> Frame | None:
        if (frame := self.reader.take(0)) is not None:
            self.past.append(frame)
        return None if self.is_silent else self.past[-1]

    @property
    def is_silent(self) -> bool:
        interval = 0 if isinstance(self.source, Audio) else self.interval
        return not self.past or time.monotonic() - self.past[-1].arrived > interval + _SILENT_SECONDS

    def _sound(self, audio: Audio, middle: float) -> Frame | None:
        start = middle - self.interval / 2
        self.advance(start, 0)
        window, heard = np.zeros(audio.spec.shape, np.float32), 0
        for frame in [*self.past, *filter(None, [self.head])]:
            offset = round((self.seconds(frame) - start) * audio.sample_rate)
            if (count := audio.length - abs(offset)) > 0:
                samples = np.moveaxis(frame.pixels, audio.time_axis, 0)[max(0, -offset) :][:count]
                np.moveaxis(window, audio.time_axis, 0)[max(0, offset) :][:count] = samples
                heard += count
        return Frame(0, start, window) if heard >= audio.length / 4 else None

    def at(self, seconds: float | None, duration: float, number: int) -> Frame | None:
        if self.source.live:
            return self.newest()
        if seconds is not None and self.is_timed and isinstance(self.source, Audio):
            return self._sound(self.source, seconds + duration / 2)
        self.advance(seconds, number)
        if seconds is None or not self.is_timed:
            return self.head if self.head and self.head.number == number else None
        near = [(abs(self.seconds(f) - seconds), i, f) for i, f in enumerate([*self.past, self.head]) if f is not None]
        distance, _, frame = min(near)
        return frame if distance < (self.interval or _SILENT_SECONDS) - _EPSILON else None


class Aligned:
    """Used like a `Reader`. Each frame's `pixels` is a dictionary of the inputs that are present at that moment.

    The first source sets the pace. While it is silent, or once it has ended, the next one does.
    """

    def __init__(self, sources: Mapping[str, Source], stride: int = 1) -> None:
        self._tracks = {name: _Track(source) for name, source in sources.items()}
        self._live = [track for track in self._tracks.values() if track.source.live]
        self._first = (self._live or list(self._tracks.values()))[0]
        self._recorded = [track for track in self._tracks.values() if not track.source.live]
        self._stride, self._number, self._began = stride, 0, time.monotonic()
        self.ended = False

    @property
    def dropped(self) -> int:
        return self._first.reader.dropped

    def _lead_live(self, seconds: float) -> tuple[_Track, Frame] | None:
        self.ended = all(track.reader.ended for track in self._live)
        for track in self._live:
            if (frame := track.reader.take(_GLANCE_SECONDS if track.is_silent else seconds)) is not None:
                track.past.append(frame)
                return track, frame
            if not track.is_silent or time.monotonic() - self._began < _SILENT_SECONDS:
                break
        return None

    def _lead_recorded(self) -> tuple[_Track, Frame] | None:
        heads = [(track, frame) for track in self._recorded if (frame := track.head)]
        self.ended = not heads
        timed = [(track, frame) for track, frame in heads if frame.time is not None and self._first.is_timed]
        if not timed:
            return min(heads, key=lambda pair: pair[1].number, default=None)
        earliest = min(track.seconds(frame) for track, frame in timed)
        return next((track, frame) for track, frame in timed if track.seconds(frame) <= earliest + _SILENT_SECONDS)

    def take(self, seconds: float = 0.1) -> Frame | None:
        led = self._lead_live(seconds) if self._live else self._lead_recorded()
        if led is None:
            return None
        leader, frame = led
        moment = leader.seconds(frame) if frame.time is not None and (self._live or self._first.is_timed) else None
        number = max(self._number, frame.number) if leader is self._first or moment is None else self._number
        inputs = {
            name: frame if track is leader else track.at(moment, leader.interval, number)
            for name, track in self._tracks.items()
        }
        self._number = number + 1
        for track in self._recorded:
            if track is leader:
                track.advance(None, frame.number + 1)
            elif track is not self._first or moment is None:
                track.advance(None if moment is None else moment + leader.interval, self._number)
        if number % self._stride:
            return None
        present = {name: part for name, part in inputs.items() if part is not None}
        geometry = next((part.geometry for part in present.values() if part.geometry), None)
        pixels = {name: part.pixels for name, part in present.items()}
        return frame._replace(number=number, pixels=pixels, geometry=geometry)

    def close(self) -> None:
        for track in self._tracks.values():
            track.reader.close()
