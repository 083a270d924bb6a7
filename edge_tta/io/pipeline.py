"""The loop of `edge-tta run`: frames in, results out, and the state kept safe however it ends."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.errors import CeilingError, EdgeTTAError
from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.sizes import format_size

from ..session.adapter import Adapter
from ..tasks.result import Result
from .progress import Progress
from .redaction import redact
from .sinks.records import Records, describe
from .sources import Frame, Source
from .sources.reader import Reader

if TYPE_CHECKING:
    from .sinks.masks import Masks
    from .sinks.metrics import Metrics
    from .sinks.video import AnnotatedVideo
    from .sources.alignment import Aligned

log = logging.getLogger("edge_tta")


@contextlib.contextmanager
def signal_handlers(handler: Any) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as `nohup` sets it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class Run:
    def __init__(self, info: ModelInfo, sources: Mapping[str, Source], output: str | None) -> None:
        self.info, self.sources = info, sources
        self.first = next(iter(sources.values()))
        self.name = ", ".join(source.name for source in sources.values())
        self.live = any(source.live for source in sources.values())
        self.masks: Masks | None = None
        self.video: AnnotatedVideo | None = None
        self.metrics: Metrics | None = None
        self.stopping = False
        # A live stream's records can never be made again, so a restart must not wipe them.
        self._records = Records(output, self.live, lambda: self.stopping) if output else None
        self._feed: Reader | Aligned | None = None
        self._latest: Result | None = None
        self._state: str | None = None
        self._save_due = math.inf
        self._saved_frames = -1
        self._missing: list[str] = []

    @property
    def decoder_bytes(self) -> int:
        return sum(source.decoder_bytes for source in self.sources.values())

    def counts(self) -> dict[str, int]:
        return {
            "dropped_frames": self._feed.dropped if self._feed else 0,
            "skipped_frames": sum(source.skipped for source in self.sources.values()),
            "reconnections": sum(source.reconnections for source in self.sources.values()),
        }

    def on_signal(self, number: int, frame: object) -> None:
        """Stop after this frame. Ctrl-C pressed again does not wait; a state file survives that too."""
        if self.stopping and number == signal.SIGINT and time.monotonic() > self._stop_asked + 0.5:
            os._exit(128 + number)
        self._stop_asked: float = time.monotonic()
        self.stopping = True

    def save_to(self, path: str, interval_seconds: float, include_frames: bool) -> None:
        self._state, self._save_seconds, self._save_frames = path, interval_seconds, include_frames
        self._save_due = time.monotonic() + interval_seconds

    def _save(self, adapter: Adapter) -> None:
        if self._state is not None:
            path, self._state = self._state, None  # if this fails, it is not tried again on the way out
            adapter.save_state(path, frames=self._save_frames)
            self._state, self._saved_frames = path, adapter.frames
            self._save_due = time.monotonic() + self._save_seconds

    def _start_reading(self, adapter: Adapter, stride: int) -> Reader | Aligned:
        held = {name: source.decoder_bytes for name, source in self.sources.items()}

        def reserve(name: str, size: int) -> None:
            try:
                adapter.reserve("decoder", sum({**held, name: size}.values()))
            except CeilingError as error:
                raise CeilingError(
                    f"a larger frame came from {self.sources[name].name}: {error}", error.needed_bytes
                ) from error
            held[name] = size

        def event(kind: str, message: str) -> None:
            adapter.event(kind, redact(message), logging.INFO if kind == "reconnected" else logging.WARNING)

        for name, source in self.sources.items():
            source.reserve, source.event = partial(reserve, name), event
        if len(self.sources) == 1:
            return Reader(self.first)
        from .sources.alignment import Aligned

        return Aligned(self.sources, stride)

    def _answer(self, adapter: Adapter, frame: Frame) -> None:
        if len(self.sources) == 1 < len(self.info.inputs):
            frame = frame._replace(pixels={self.first.spec.name: frame.pixels})
        started = time.monotonic()
        result = self._latest = adapter(frame.pixels)
        if self.metrics:
            self.metrics.observe(time.monotonic() - (frame.arrived if self.live else started), result.confidence)
        record = describe(frame, result, adapter.task, self.live)
        if (missing := record.get("missing", [])) != self._missing:
            adapter.event("inputs", f"going on without {', '.join(missing)}" if missing else "every input is back")
            self._missing = missing
        if self.masks and result.mask is not None:
            stamp = f"{record['received']:.3f}-" if self.live else ""  # numbers start again after a restart
            record["mask"] = self.masks.write(f"{stamp}{frame.number:06}", result.mask)
        if self._records:
            self._records.write(record)
        if self.video:
            self.video.write(frame, result)

    def _status(self, adapter: Adapter, began: float) -> str:
        parts = [f"{adapter.frames / (time.monotonic() - began):.1f} fps", f"peak {format_size(adapter.peak_bytes)}"]
        parts.append(f"{adapter.context.updates} updates")
        parts += [f"{count} {name.partition('_')[0]}" for name, count in self.counts().items() if count]
        if self._latest is not None:
            parts.append(f"{self._latest.confidence:.0%} {self._latest.label}")
        return "  ".join(parts)

    def _loop(self, adapter: Adapter, feed: Reader | Aligned, total: int | None, max_frames: int | None) -> None:
        heard = time.monotonic()
        with Progress("frame", total, partial(self._status, adapter, heard)) as progress:
            while not (self.stopping or feed.ended or progress.done == max_frames):
                frame = feed.take()
                if frame is not None:
                    self._answer(adapter, frame)
                progress.advance(frame is not None)
                now = time.monotonic()
                if frame is not None:
                    heard = now
                elif now - heard > 1.5 * self.first.reading.timeout_seconds:
                    log.warning("no frame has come from %s for %.0f seconds; still waiting", self.name, now - heard)
                    heard = math.inf
                if now >= self._save_due and adapter.frames != self._saved_frames:
                    self._save(adapter)

    def serve(self, adapter: Adapter, stride: int, max_frames: int | None) -> None:
        total = self.first.total and -(-self.first.total // (stride if len(self.sources) > 1 else 1))
        feed = self._feed = self._start_reading(adapter, stride)
        total = min(filter(None, [total, max_frames]), default=None)
        steps: list[Callable[[], None]] = [partial(self._loop, adapter, feed, total, max_frames)]
        steps += [lambda: self._save(adapter) if adapter.frames else None, feed.close]
        steps += [sink.close for sink in (self._records, self.video) if sink is not None]
        # Each step is tried whatever went wrong before it, and the first failure is the one that sets the status.
        failure: Exception | None = None
        for step in steps:
            try:
                step()
            except Exception as error:
                if failure is not None and isinstance(error, EdgeTTAError) and str(error) != str(failure):
                    log.error("%s", error)
                failure = failure or error
        if failure is not None:
            raise failure

    def finish(self, adapter: Adapter, report_path: str | None) -> None:
        from .. import reports

        report = {**adapter.report(), "source": self.name, "live": self.live, "stopped": self.stopping, **self.counts()}
        if report_path:
            reports.write(report_path, report)
        log.info("%s", ("stopped\n" if self.stopping else "") + reports.table(report))
        if self._state and adapter.frames:
            log.info("state saved to %s", self._state)
