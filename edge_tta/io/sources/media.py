"""What video and audio sources share: a connection that is made again when a live source is lost."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.info import Input

from .base import Frame, Reading, Source
from .connection import Connection, Lost, display_name

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0


class Media(Source):
    medium: ClassVar[Literal["video", "audio"]]

    def __init__(self, place: str, spec: Input, reading: Reading) -> None:
        super().__init__(display_name(place), spec, reading)
        self._place = place
        try:
            self._connect(brief=True)
        except Lost as lost:
            raise InputError(f"cannot read {self.name}: {lost}") from None
        self.live = self.connection.live
        self.start_seconds = (self.connection.container.start_time or 0) / 1e6
        if self.connection.kind == "file":
            self.files = ["/dev/stdin" if place == "-" else place.removeprefix("file://")]

    def _connect(self, brief: bool = False) -> None:
        self.connection = Connection(self._place, self.medium, self.reading, brief)
        try:
            self.connected()
        except BaseException:
            self.connection.close()
            raise

    def release(self) -> None:
        self.connection.close()

    @abstractmethod
    def connected(self) -> None:
        """Read the header of a new `connection`."""

    @abstractmethod
    def frames(self) -> Iterator[Frame]:
        """Decode `connection` to its end."""

    def _reconnect(self, pause: float, deadline: float) -> float:
        """Try until it works or the source is closed. Returns the pause that the next failure should begin with."""
        while not self.stopping.wait(max(0.0, min(pause, deadline - time.monotonic()))):
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            try:
                self._connect()
            except (InputError, Lost) as error:
                if time.monotonic() >= deadline:
                    raise EdgeTTAError(f"gave up after {self.reading.reconnect_seconds:g} seconds: {error}") from None
            else:
                if not self.connection.has_ended:
                    self.reconnections += 1
                    self.event("reconnected", f"reconnected to {self.name}")
                break
        return pause

    def __iter__(self) -> Iterator[Frame]:
        pause = _FIRST_PAUSE_SECONDS
        if self.connection.is_brief:  # by now its index has been planned for
            self.connection.close()
            self._connect()
        while not self.stopping.is_set():
            reason = ""
            try:
                for frame in self.frames():
                    pause = _FIRST_PAUSE_SECONDS  # only frames show that it works: a server may accept and hang up
                    yield frame
            except Lost as lost:
                reason = str(lost)
            finally:
                self.connection.close()
            if (renew_at := self.connection.renew_at) is not None:
                with contextlib.suppress(InputError, Lost):  # then it counts as lost
                    self._connect()
                    self.connection.resume_at = renew_at
                    continue
            if not self.live or self.connection.kind not in ("network", "camera"):
                if reason:
                    raise EdgeTTAError(f"lost {self.name} before its end: {reason}")
                return
            if not self.reading.reconnect_seconds:
                self.event("disconnected", f"lost {self.name} ({reason or 'the stream ended'})")
                return
            self.event("disconnected", f"lost {self.name} ({reason or 'the stream ended'}); reconnecting")
            pause = self._reconnect(pause, time.monotonic() + self.reading.reconnect_seconds)
            if self.connection.has_ended:
                return self.connection.close()
