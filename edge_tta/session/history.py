"""A record of a run, for reports. It takes the same memory after a year as after a minute."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from ..tasks import Result, Task

POINTS = 256
EVENTS = 200
_BINS_PER_DOUBLING = 32  # latencies are read to within about 1%
_log = logging.getLogger("edge_tta")


class History:
    def __init__(self, sample: Callable[[], dict[str, int]], name: str | None = None) -> None:
        self.frames = self.adapted_frames = self.compared_frames = self.changed_frames = 0
        self.found: Counter[str] = Counter()  # by label
        self._sample, self._name = sample, name
        self._start = self._end = 0.0
        self._points: list[dict[str, Any]] = []
        self._width = 1  # calls to a point; it doubles whenever the points fill up
        self._calls = self._point_frames = self._point_adapted = 0
        self._confidence = 0.0
        self._latencies: Counter[int] = Counter()
        self._events: deque[dict[str, Any]] = deque(maxlen=EVENTS)
        self.event_counts: Counter[str] = Counter()
        self.listeners: list[Callable[[dict[str, Any]], None]] = []  # hear each event, in the thread that raises it

    @property
    def seconds(self) -> float:
        """From the first frame's arrival to the last frame's answer."""
        return self._end - self._start

    def answered(self, results: Sequence[Result], task: Task, start: float, end: float) -> None:
        frames = len(results)
        if not self.frames:
            self._start = start
        self._end = end
        self.frames += frames
        self._latencies[round(math.log2(end - start + 1e-9) * _BINS_PER_DOUBLING)] += frames
        self._point_frames += frames
        for result in results:
            self.found.update(task.found(result))
            self.adapted_frames += result.adapted
            self._point_adapted += result.adapted
            if result.confidence is not None and math.isfinite(result.confidence):
                self._confidence += result.confidence
        self._calls += 1
        if self._calls >= self._width:
            self._points.append(self._point())
            self._calls, self._point_frames, self._point_adapted, self._confidence = 0, 0, 0, 0.0
            if len(self._points) == POINTS:
                self._points = [_merged(*pair) for pair in zip(self._points[::2], self._points[1::2], strict=True)]
                self._width *= 2

    def compared(self, frames: int, changed: int) -> None:
        """Of so many frames that the frozen model answered too, so many had another answer."""
        self.compared_frames += frames
        self.changed_frames += changed

    def _point(self) -> dict[str, Any]:
        means = {
            "confidence": self._confidence / self._point_frames,
            "adapted": self._point_adapted / self._point_frames,
        }
        return {"frames": self.frames, "seconds": self.seconds, **means, **self._sample()}

    def event(self, kind: str, message: str, level: int = logging.INFO) -> None:
        seconds = time.perf_counter() - self._start if self.frames else 0.0
        event = {"frame": self.frames, "seconds": seconds, "kind": kind, "message": message}
        self._events.append(event if self._name is None else event | {"camera": self._name})
        self.event_counts[kind] += 1
        _log.log(level, "%sframe %d: %s", "" if self._name is None else f"{self._name}: ", self.frames, message)
        for listener in self.listeners:
            listener(event)

    @classmethod
    def total(cls, parts: Sequence[History]) -> History:
        """Several cameras as one. Its points are those of the camera with most frames, counted over all."""
        longest, used = max(parts, key=lambda part: part.frames), [part for part in parts if part.frames]
        total = cls(longest._sample)
        for name in (
            "frames",
            "adapted_frames",
            "compared_frames",
            "changed_frames",
            "found",
            "event_counts",
            "_latencies",
        ):
            setattr(total, name, sum((getattr(part, name) for part in parts), getattr(total, name)))
        total._start = min((part._start for part in used), default=0.0)
        total._end = max(part._end for part in parts)
        share = total.frames / max(1, longest.frames)
        total._points = [point | {"frames": round(share * point["frames"])} for point in longest._all_points()]
        total._events.extend(
            sorted((event for part in parts for event in list(part._events)), key=lambda event: event["seconds"])
        )
        return total

    def _all_points(self) -> list[dict[str, Any]]:
        return [dict(point) for point in self._points] + ([self._point()] if self._calls else [])

    def _latency_ms(self, share: float) -> float | None:
        passed = 0
        for index, count in sorted(self._latencies.items()):
            passed += count
            if passed >= share * self.frames:
                return float(1000 * 2 ** (index / _BINS_PER_DOUBLING))
        return None

    def report(self) -> dict[str, Any]:
        shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
        return {
            "frames": self.frames,
            "adapted_frames": self.adapted_frames,
            "compared_frames": self.compared_frames,
            "changed_frames": self.changed_frames,
            "found": dict(self.found.most_common()),
            "seconds": self.seconds,
            "frames_per_second": self.frames / self.seconds if self.frames else 0.0,
            "latency_ms": {name: self._latency_ms(share) for name, share in shares.items()},
            "history": self._all_points(),
            "events": [dict(event) for event in list(self._events)],
            "event_counts": dict(self.event_counts),
        }


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {
        **second,
        **{key: (first[key] + second[key]) / 2 for key in ("confidence", "adapted")},
        "resident_bytes": max(first["resident_bytes"], second["resident_bytes"]),
    }
