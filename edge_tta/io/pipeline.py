"""The serving loop: frames in, answers out, and every camera's state kept safe however it ends."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.sizes import format_size

from ..preprocess import frames
from ..session.adapter import Adapter
from .feed import Feed, Place, memory_for, planned_bytes, total_bytes
from .names import checked_name
from .progress import Progress
from .redaction import redact
from .sinks import Answer, Sink
from .sources import Frame
from .stream import COUNTS, Stream

log = logging.getLogger("edge_tta")

POLL_SECONDS = 0.1


def distinct(sinks: Iterable[Sequence[Sink]]) -> list[Sink]:
    """Cameras may share a sink."""
    return list({id(sink): sink for own in sinks for sink in own}.values())


def reservations(feeds: Sequence[Feed], sinks: Iterable[Sequence[Sink]]) -> dict[str, int]:
    """What these will take, for an adapter's `reserve`. It waits for the feeds to open."""
    return {"decoder": planned_bytes(feeds), "outputs": sum(sink.planned_bytes for sink in distinct(sinks))}


def preview_side(sinks: Sequence[Sink]) -> int:
    return max((sink.preview_side for sink in sinks), default=0)


def _stream_keys(streams: Sequence[Stream]) -> dict[str, Any]:
    counts = [stream.counts() for stream in streams]
    return {
        "source": ", ".join(dict.fromkeys(stream.source for stream in streams)),
        "live": any(stream.live for stream in streams),
        **{name: sum(own[name] for own in counts) for name in COUNTS},
        "left_out": dict(sum((stream.feed.left_out() for stream in streams if stream.feed), Counter())),
    }


class Pipeline:
    """Serves the cameras of an adapter in turn, in the thread that calls `run`.

    With `backstop`, the whole process is refused any allocation past the ceiling while it runs.
    """

    def __init__(
        self, adapter: Adapter, *, state_interval: float = 60.0, state_frames: bool = False, backstop: bool = False
    ) -> None:
        self.adapter, self._backstop = adapter, backstop
        self.streams: list[Stream] = []
        self.stopping = threading.Event()
        self._state_interval, self._state_frames = state_interval, state_frames
        self._ready = threading.Event()
        self._latest: Answer | None = None
        self._failure: BaseException | None = None
        self._shared_sinks: Sequence[Sink] = ()  # that are there before any camera is

    def add(
        self,
        source: Place | Mapping[str, Place] | Feed | None,
        sinks: Sequence[Sink] = (),
        *,
        camera: str | None = None,
        state: Place | None = None,
        crop: Sequence[int] | None = None,
        **reading: Any,
    ) -> Stream:
        """Serve `source` through the camera of this name, or through the adapter itself.

        `state` is resumed from if it exists, and saved to. `reading` holds the fields of `sources.Reading`.
        """
        if any(stream.camera.name == camera for stream in self.streams):
            raise InputError("each source needs a camera of its own. Give each another name, as camera=")
        own = self.adapter if camera is None else self.adapter.camera(checked_name(camera))
        if source is not None and not isinstance(source, Feed):
            region = own.crop if crop is None else frames.region(crop)
            reading = {"preview_side": preview_side(sinks), **reading}
            reading.setdefault("value_range", own.value_range)
            source = Feed(own.info, source, crop=region, patient=camera is not None, **reading)
        self.streams.append(Stream(own, source, sinks, state, self.stopping))
        return self.streams[-1]

    def stop(self) -> None:
        """End `run` after this frame. Any thread, or a signal handler, may call it."""
        self.stopping.set()

    def run(self, max_frames: int | None = None) -> None:
        """Serve until every source has ended or given `max_frames`, or until `stop`. Then save, and close the sinks.

        A camera whose source fails is left behind, and its error is raised once the others have finished.
        """
        self._attempt(partial(self._serve, max_frames))
        for stream in self.streams:
            self._attempt(partial(stream.save, self._state_frames))
        for close in [feed.close for feed in self._feeds] + [sink.close for sink in self._sinks]:
            self._attempt(close)
        if self._failure is not None:
            raise self._failure

    def report(self) -> dict[str, Any]:
        """The adapter's report, with what became of the streams."""
        report = {**self.adapter.report(), **_stream_keys(self.streams), "stopped": self.stopping.is_set()}
        report["error"] = self._failure and redact(str(self._failure) or type(self._failure).__name__)
        for stream in self.streams:
            if stream.camera.name is not None:
                own = {**_stream_keys([stream]), "stopped": report["stopped"], "error": stream.error}
                report["cameras"][stream.camera.name] |= own
        return report

    @property
    def _feeds(self) -> list[Feed]:
        return [stream.feed for stream in self.streams if stream.feed]

    @property
    def _sinks(self) -> list[Sink]:
        return distinct([*(stream.sinks for stream in self.streams), self._shared_sinks])

    def _attempt(self, step: Callable[[], None]) -> None:
        """Each step is tried whatever went wrong before it, and the first failure is the one that is raised."""
        try:
            step()
        except BaseException as error:
            if self._failure is not None and str(error) != str(self._failure):
                log.error("%s", error)
            self._failure = self._failure or error

    def _guarded(self, sources: int) -> contextlib.AbstractContextManager[None]:
        return self.adapter.backstop(sources) if self._backstop else contextlib.nullcontext()

    def _reserve_decoder(self, feed: Feed, size: int) -> None:
        self.adapter.reserve("decoder", total_bytes(self._feeds) - feed.decoder_bytes + size)

    def _prepare(self, reserved: Mapping[str, int]) -> None:
        for name, size in reserved.items():
            self.adapter.reserve(name, size)
        for stream in self.streams:
            stream.open_sinks()
        for sink in self._sinks:
            sink.start()

    def _serve(self, max_frames: int | None) -> None:
        self._prepare(reservations(self._feeds, [self._sinks]))
        totals = [min(filter(None, [feed.total, max_frames]), default=0) for feed in self._feeds]
        active = {stream: stream.feed for stream in self.streams if stream.feed}
        sources = sum(len(feed.sources) or 1 for feed in self._feeds) + len(self._sinks)
        with (
            memory_for(f"serving {', '.join(feed.name for feed in self._feeds)}"),
            self._guarded(sources),
            self._progress(sum(totals) if all(totals) else None) as progress,
        ):
            for stream, feed in active.items():
                feed.start(partial(self._reserve_decoder, feed), stream.camera.event, self._ready)
            while active and not self.stopping.is_set():
                self._ready.clear()
                answered, alone = 0, len(active) == 1
                for stream, feed in list(active.items()):
                    if (frame := self._take(stream, feed, POLL_SECONDS if alone else 0)) is not None:
                        self._answer(stream, frame)
                        answered += 1
                    if feed.ended or stream.frames == max_frames:
                        active.pop(stream).close()
                    if self.stopping.is_set():
                        break
                progress.advance(answered)
                self._save_one()
                if not answered and not alone:
                    self._ready.wait(POLL_SECONDS if all(len(feed.sources) < 2 for feed in self._feeds) else 0.002)

    def _take(self, stream: Stream, feed: Feed, seconds: float) -> Frame | None:
        try:
            return feed.take(seconds)
        except Exception as error:
            if len(self.streams) == 1:
                raise
            feed.ended, self._failure = True, self._failure or error
            stream.error = redact(str(error) if isinstance(error, EdgeTTAError) else repr(error))
            stream.camera.event("failed", f"{stream.error}; going on with the other cameras", logging.WARNING)
            return None

    def _answer(self, stream: Stream, frame: Frame) -> Answer:
        with memory_for(f"frame {frame.number} of {frame.file or stream.source}"):
            self._latest = None  # first, since a detector's raw output is large
            self._latest = stream.answer(frame)
        return self._latest

    def _save_one(self) -> None:
        """One at a time, since all of them together could keep a slow card busy for seconds."""
        oldest = min(self.streams, key=lambda stream: stream.unsaved_since, default=None)
        if oldest is not None and time.monotonic() - oldest.unsaved_since >= self._state_interval:
            oldest.save(self._state_frames)

    def _progress(self, total: int | None) -> Progress:
        began = time.monotonic()

        def status() -> str:
            rate = sum(stream.frames for stream in self.streams) / (time.monotonic() - began)
            parts = [f"{rate:.1f} fps", f"peak {format_size(self.adapter.peak_bytes)}"]
            parts.append(f"{sum(stream.camera.context.updates for stream in self.streams)} updates")
            counts = _stream_keys(self.streams)
            parts += [
                f"{counts[name]} {name.removesuffix('_frames').replace('_', ' ')}" for name in COUNTS if counts[name]
            ]
            if self._latest is not None and len(self.streams) == 1:
                parts.append(self.adapter.task.overlay(self._latest.result).caption)
            return "  ".join(parts)

        return Progress("frame", total, status)
