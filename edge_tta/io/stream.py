"""A camera at work: each frame is answered and handed to its sinks, and its state is kept saved."""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..session import state
from ..session.camera import Camera
from ..tasks import Result
from .feed import Feed, Place
from .sinks import Answer, Sink
from .sources import Frame

log = logging.getLogger("edge_tta")

COUNTS = ("dropped_frames", "skipped_frames", "reconnections", "dropped_records")


class Stream:
    """Made by `Pipeline.add`. With no `feed`, frames are brought to it."""

    def __init__(
        self, camera: Camera, feed: Feed | None, sinks: Sequence[Sink], path: Place | None, stopping: threading.Event
    ) -> None:
        self.camera, self.feed, self.sinks, self.path, self.stopping = camera, feed, sinks, path, stopping
        self.frames = 0
        self.dropped_records = 0
        self.unanswered = Counter(dropped_frames=0, skipped_frames=0)  # of those that were brought to it
        self.error: str | None = None
        self.saved_frames, self.saved_at = 0, time.monotonic()
        self._missing: list[str] = []
        if path is not None and state.exists(path):
            camera.load_state(path)
            log.info("resumed from %s", path)
        elif path is not None and os.path.exists(path):
            log.warning("the state file %s is empty; starting afresh", path)

    @property
    def live(self) -> bool:
        return self.feed is None or self.feed.live

    @property
    def source(self) -> str:
        return "HTTP" if self.feed is None else self.feed.name

    def counts(self) -> dict[str, int]:
        counts = (self.feed.counts() if self.feed else self.unanswered) + Counter(dropped_records=self.dropped_records)
        return {name: counts[name] for name in COUNTS}

    def open_sinks(self) -> None:
        for sink in self.sinks:
            sink.open(self)

    def _record(self, frame: Frame, result: Result, latency_seconds: float) -> dict[str, Any]:
        task = self.camera.task
        record: dict[str, Any] = {"frame": frame.number, "time": None if frame.time is None else round(frame.time, 6)}
        if self.camera.name is not None:
            record["camera"] = self.camera.name
        record |= {**task.record(result), "adapted": result.adapted}
        if result.frozen is not None:
            record["frozen"] = task.record(result.frozen)
        if frame.file is not None:
            record["file"] = frame.file
        if self.live:
            record["received"] = round(time.time() - latency_seconds, 3)
            record["latency_ms"] = round(1000 * latency_seconds, 2)
        if isinstance(frame.pixels, dict) and len(frame.pixels) < len(task.info.inputs):
            record["missing"] = [spec.name for spec in task.info.inputs if spec.name not in frame.pixels]
        return record

    def answer(self, frame: Frame) -> Answer:
        started = frame.arrived if self.live else time.monotonic()
        result = self.camera(frame.fitted)
        self.frames += 1
        latency_seconds = time.monotonic() - started
        answer = Answer(self, frame, result, self._record(frame, result, latency_seconds), latency_seconds)
        if (missing := answer.record.get("missing", [])) != self._missing:
            self.camera.event("inputs", f"going on without {', '.join(missing)}" if missing else "every input is back")
            self._missing = missing
        for sink in self.sinks:
            sink.write(answer)
        return answer

    @property
    def unsaved_since(self) -> float:
        return math.inf if self.path is None or self.frames == self.saved_frames else self.saved_at

    def save(self, include_frames: bool) -> None:
        if self.path is not None and self.frames != self.saved_frames:
            path, self.path = self.path, None  # if this fails, it is not tried again on the way out
            self.camera.save_state(path, frames=include_frames)
            self.path, self.saved_frames, self.saved_at = path, self.frames, time.monotonic()
