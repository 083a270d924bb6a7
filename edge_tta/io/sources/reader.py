"""Decoding in a thread of its own, beside inference."""

import collections
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from .base import Frame, Source

_POLL_SECONDS = 0.1


class Reader:
    """Reads ahead of the caller. A recording waits for it; a live source keeps only its newest frame.

    The source's `reserve` and `event` are called in the caller's thread, at their place among the frames, so that
    results do not depend on how far ahead the decoder was.
    """

    def __init__(self, source: Source, ready: threading.Event | None = None) -> None:
        self.source = source
        self._ready = ready  # set whenever there is something to take, for a caller that reads several
        self._replaced, self._depth = 0, source.queued_frames
        self.ended = False
        self._items: collections.deque[Frame | Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()
        self._reserve, self._event = source.reserve, source.event
        source.reserve = self._reserve_in_turn
        source.event = lambda kind, message: self._put(partial(self._event, kind, message))
        self._thread = threading.Thread(target=self._read, name="edge-tta-decoder", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._replaced + self.source.dropped

    def _put(self, item: Frame | Callable[[], None]) -> None:
        with self._changed:
            if self.source.live and isinstance(item, Frame):
                kept = [waiting for waiting in self._items if not isinstance(waiting, Frame)]
                self._replaced += len(self._items) - len(kept)
                self._items = collections.deque(kept)
            else:
                while not self.source.live and len(self._items) >= self._depth and not self.source.stopping.is_set():
                    self._changed.wait()
            self._items.append(item)
            self._changed.notify()
        if self._ready is not None:
            self._ready.set()

    def _reserve_in_turn(self, size: int) -> None:
        granted = threading.Event()

        def ask() -> None:
            self._reserve(size)
            granted.set()

        self._put(ask)
        while not granted.wait(_POLL_SECONDS):
            if self.source.stopping.is_set():
                raise InterruptedError

    def _read(self) -> None:
        failure: BaseException | None = None
        try:
            for frame in self.source:
                self._put(frame)
                if self.source.stopping.is_set():
                    break
        except BaseException as error:
            failure = error

        def finish() -> None:
            self.ended = True
            if failure is not None:
                raise failure

        self._put(finish)

    def take(self, seconds: float = _POLL_SECONDS) -> Frame | None:
        """The next frame, or None if none comes in time or the source has `ended`."""
        deadline = time.monotonic() + seconds
        while not self.ended:
            with self._changed:
                if not self._items and not self._changed.wait_for(lambda: self._items, deadline - time.monotonic()):
                    return None
                item = self._items.popleft()
                if len(self._items) <= self._depth // 2:  # waking the decoder for each frame costs more than a few
                    self._changed.notify()
            if isinstance(item, Frame):
                return item
            item()
        return None

    def __iter__(self) -> Iterator[Frame]:
        try:
            while not self.ended:
                if (frame := self.take()) is not None:
                    yield frame
        finally:
            self.close()

    def close(self) -> None:
        """Stop. A read that is blocked on the network is not waited for."""
        self.source.close()
        with self._changed:
            self._changed.notify()
        self._thread.join(_POLL_SECONDS)
