"""A camera's way in: its sources, opened and read in other threads so that it never holds up another camera."""

import contextlib
import errno
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.errors import CeilingError, EdgeTTAError, InputError
from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.sizes import MIB

from ..preprocess.frames import viewed
from .redaction import redact, redact_address
from .sources import Frame, Reading, Source, open_source
from .sources.reader import Reader

if TYPE_CHECKING:
    from .sources.alignment import Aligned

Place = str | os.PathLike[str]

GRACE_SECONDS = 2.0  # how long cameras that are ready wait for the others, so that one plan can cover them all
_USUAL_DECODER_BYTES = 16 * MIB
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_NO_ROOM_PAUSE_SECONDS = 60.0  # each try makes a plan, and that takes time from the other cameras


def _may_come_later(place: str) -> bool:
    is_device = place.startswith("/dev/v") or (place.isdecimal() and not os.path.exists(place))
    return is_device or ("://" in place and not place.startswith("file://")) or Path(place).is_fifo()


@contextlib.contextmanager
def memory_for(what: str) -> Iterator[None]:
    """An allocation that is refused in this block becomes a `CeilingError` that names `what`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        is_refusal = getattr(error, "errno", None) == errno.ENOMEM or "start new thread" in str(error)
        if not (is_refusal or isinstance(error, MemoryError)):
            raise
        raise CeilingError(f"{what} needs memory that the ceiling has no room for. Raise --memory") from error


class Feed:
    """`source` is a place, or one for each of a model's inputs. `reading` holds the fields of `sources.Reading`.

    With `patient`, a device or address that cannot be opened, or whose frames cannot be served, is tried again.
    """

    def __init__(
        self,
        info: ModelInfo,
        source: Place | Mapping[str, Place],
        *,
        crop: tuple[int, int, int, int] | None = None,
        value_range: tuple[float, float] | None = None,
        patient: bool = False,
        **reading: Any,
    ) -> None:
        pictures_first = sorted(info.inputs, key=lambda spec: spec.kind != "image")
        places = source if isinstance(source, Mapping) else {pictures_first[0].name: source}
        self._places = {name: os.fspath(place) for name, place in places.items()}
        self._specs = {spec.name: viewed(spec, crop, value_range) for spec in info.inputs}
        self.reading = Reading(**reading)
        self.name = ", ".join(map(redact_address, self._places.values()))
        self.sources: dict[str, Source] = {}  # empty while it is not open
        self.decoder_bytes = self.shared_bytes = 0  # as in `Source`
        self.ended = False
        self._patient = patient and all(map(_may_come_later, self._places.values()))
        self._reader: Reader | Aligned | None = None
        self._past: Counter[str] = Counter()  # of sources that were given up on
        self._first_number = self._next_number = 0
        self._trouble, self._lost_at, self._retry_at, self._pause = "", math.inf, 0.0, _FIRST_PAUSE_SECONDS
        self.opened_at = self._heard = math.inf
        self._attempt = self._begin_opening() if self._patient else None
        if not self._patient:
            self._adopt(self._open())

    @property
    def first(self) -> Source | None:
        """The source that sets the pace, and whose picture is drawn on."""
        return next(iter(self.sources.values()), None)

    @property
    def live(self) -> bool:
        return any(source.live for source in self.sources.values()) or not self.sources

    @property
    def total(self) -> int | None:
        """The frames that it will give, where that is known."""
        total = self.first.total if self.first else None
        return total and -(-total // (self.reading.stride if len(self.sources) > 1 else 1))

    def counts(self) -> Counter[str]:
        sources, reader = list(self.sources.values()), self._reader
        return self._past + Counter(
            dropped_frames=reader.dropped if reader else 0,
            skipped_frames=sum(source.skipped for source in sources),
            reconnections=sum(source.reconnections for source in sources),
        )

    def left_out(self) -> Counter[str]:
        """Files that were passed over, by reason. Each count is copied, since a reading thread adds to it."""
        return sum((Counter(dict(source.left_out)) for source in self.sources.values()), Counter())

    def _open(self) -> dict[str, Source]:
        sources = {}
        for index, (name, place) in enumerate(self._places.items()):
            stride = self.reading.stride if len(self._places) == 1 else 1  # several are strided once they are aligned
            reading = replace(self.reading, stride=stride, preview_side=0 if index else self.reading.preview_side)
            sources[name] = open_source(place, self._specs[name], **vars(reading))
        return sources

    def _begin_opening(self) -> Future[dict[str, Source]]:
        attempt: Future[dict[str, Source]] = Future()

        def work() -> None:
            try:
                attempt.set_result(self._open())
            except BaseException as error:
                attempt.set_exception(error)

        # Not an executor's thread, which the process would wait for at its end.
        threading.Thread(target=work, name="edge-tta-opener", daemon=True).start()
        return attempt

    def _adopt(self, sources: dict[str, Source]) -> None:
        self.sources, self.opened_at = sources, time.monotonic()
        self.name = ", ".join(source.name for source in sources.values())
        self.decoder_bytes = sum(source.decoder_bytes for source in sources.values())
        self.shared_bytes = max(source.shared_bytes for source in sources.values())

    def is_opening(self) -> bool:
        if self._attempt is None or not self._attempt.done():
            return self._attempt is not None
        if self._attempt.exception() is None:
            self._adopt(self._attempt.result())
            self._attempt = None
        return False

    def start(
        self, reserve: Callable[[int], None], event: Callable[[str, str, int], None], ready: threading.Event
    ) -> None:
        """`reserve` is asked before `decoder_bytes` changes. `ready` is set when a lone source gives something."""
        self._reserve, self._on_event, self._ready = reserve, event, ready
        if self.sources:
            self._read()

    def _event(self, kind: str, message: str) -> None:
        self._on_event(kind, redact(message), logging.INFO if kind == "reconnected" else logging.WARNING)

    def _need(self, size: int, cause: str) -> None:
        try:
            self._reserve(size)
        except CeilingError as error:
            raise CeilingError(f"{cause}: {error}", error.needed_bytes) from error
        self.decoder_bytes = size

    def _read(self) -> None:
        held = {name: source.decoder_bytes for name, source in self.sources.items()}

        def reserve(name: str, size: int) -> None:
            self._need(sum({**held, name: size}.values()), f"a larger frame came from {self.sources[name].current}")
            held[name] = size

        for name, source in self.sources.items():
            source.reserve, source.event = partial(reserve, name), self._event
        if len(self.sources) > 1:
            from .sources.alignment import Aligned

            self._reader = Aligned(self.sources, self.reading.stride)
        else:
            self._reader = Reader(next(iter(self.sources.values())), self._ready)
        self._heard = time.monotonic()

    def _reopen(self) -> None:
        if self._attempt is None and time.monotonic() >= self._retry_at:
            self._attempt = self._begin_opening()
        if self._attempt is not None and self._attempt.done():
            attempt, self._attempt = self._attempt, None
            sources = attempt.result()
            self._need(sum(source.decoder_bytes for source in sources.values()), f"there is no room for {self.name}")
            self.sources, self._first_number = sources, self._next_number
            self._read()

    def _wait_to_retry(self, error: EdgeTTAError) -> None:
        now = time.monotonic()
        self._lost_at = min(self._lost_at, now)
        if not self._patient or now - self._lost_at >= self.reading.reconnect_seconds:
            raise error
        self._past = self.counts()
        self.close()
        self._reader, self.sources, self._heard = None, {}, math.inf
        if str(error) != self._trouble:
            self._trouble = str(error)
            self._event("disconnected", f"{error}; trying again")
        self._retry_at = now + (_NO_ROOM_PAUSE_SECONDS if isinstance(error, CeilingError) else self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _note(self, frame: Frame | None) -> None:
        now = time.monotonic()
        if frame is not None:
            if self._trouble:
                self._past["reconnections"] += 1
                self._event("reconnected", f"connected to {self.name}")
            self._heard, self._trouble, self._lost_at, self._pause = now, "", math.inf, _FIRST_PAUSE_SECONDS
        elif now - self._heard > 1.5 * self.reading.timeout_seconds:
            self._event("silent", f"no frame has come from {self.name} for {now - self._heard:.0f} seconds; waiting")
            self._heard = math.inf

    def take(self, seconds: float) -> Frame | None:
        """The next frame, or None if there is none within `seconds` or it has `ended`."""
        try:
            with memory_for(f"reading {self.name}"):
                if self._reader is None:
                    self._reopen()
                if self._reader is None:
                    time.sleep(seconds)
                    return None
                frame = self._reader.take(seconds)
        except (InputError, CeilingError) as error:
            self._wait_to_retry(error)
            return None
        self.ended = self._reader.ended
        self._note(frame)
        if frame is None:
            return None
        self._next_number = self._first_number + frame.number + 1
        is_one_of_several = len(self.sources) == 1 < len(self._specs)
        pixels = dict.fromkeys(self.sources, frame.pixels) if is_one_of_several else frame.pixels
        return frame._replace(number=self._next_number - 1, pixels=pixels)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


def total_bytes(feeds: Sequence[Feed]) -> int:
    """What they take together, where the code that they share counts once."""
    shared = [feed.shared_bytes for feed in feeds]
    return sum(feed.decoder_bytes for feed in feeds) - sum(shared) + max(shared, default=0)


def planned_bytes(feeds: Sequence[Feed]) -> int:
    """What decoding will take, once the feeds have opened. One that is late is taken to be like the others."""
    while sum(feed.is_opening() for feed in feeds):
        if time.monotonic() > min(feed.opened_at for feed in feeds) + GRACE_SECONDS:
            break
        time.sleep(0.02)
    known = sorted((feed.decoder_bytes, feed.shared_bytes) for feed in feeds if feed.sources)
    for feed in feeds:
        if not feed.sources:
            feed.decoder_bytes, feed.shared_bytes = known[(len(known) - 1) // 2] if known else (_USUAL_DECODER_BYTES, 0)
    return total_bytes(feeds)
