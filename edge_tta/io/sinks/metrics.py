"""Prometheus metrics over HTTP. `http.server` is not used, since importing it takes several mebibytes."""

import bisect
import itertools
import math
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.sizes import MIB

from ...memory.system import resident_bytes
from .base import Answer, Sink

if TYPE_CHECKING:
    from ..stream import Stream

_LATENCY_SECONDS = (0.005, 0.01, 0.02, 0.033, 0.05, 0.067, 0.1, 0.25, 0.5, 1.0)
_MEANINGS = {
    "info": "What is running, and the level of adaptation that the ceiling allows.",
    "resident_bytes": "Memory held now.",
    "peak_bytes": "The most memory held so far.",
    "ceiling_bytes": "The memory ceiling.",
    "frames_total": "Frames answered.",
    "adapted_frames_total": "Frames that anything but the frozen model answered.",
    "compared_frames_total": "Frames that the frozen model answered too, with --compare.",
    "changed_frames_total": "Compared frames whose two answers differ.",
    "found_total": "Things found, by class.",
    "events_total": "Events, by kind.",
    "confidence_total": "Sum of confidences; divide its rate by that of frames.",
    "last_frame_timestamp_seconds": "When the latest frame was answered.",
    "dropped_frames_total": "Live frames that a newer one replaced before the model was free.",
    "skipped_frames_total": "Frames left out because they were damaged.",
    "reconnections_total": "Times that a lost source was connected to again.",
    "dropped_records_total": "Records that were not written because their reader had stalled.",
    "updates_total": "Optimiser steps.",
    "backward_frames_total": "Frames back-propagated.",
    "method_value": "The method's own figures, such as the gate of auto.",
    "latency_seconds": "From a frame's arrival to its result.",
}

Sample = tuple[str, Mapping[str, str], float]  # name, labels, value


def _labels(labels: Mapping[str, str]) -> str:
    escaped = {k: v.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") for k, v in labels.items()}
    return "{" + ",".join(f'{key}="{value}"' for key, value in escaped.items()) + "}" if labels else ""


class _Handler(socketserver.StreamRequestHandler):
    timeout = 2
    server: _Server

    def handle(self) -> None:
        request = self.rfile.readline(4096).split()
        for _ in range(100):
            if not self.rfile.readline(4096).strip():
                break
        found = len(request) > 1 and request[0] == b"GET" and request[1].partition(b"?")[0] in (b"/", b"/metrics")
        body = self.server.page().encode(errors="replace") if found else b"Try /metrics\n"
        head = f"HTTP/1.0 {'200 OK' if found else '404 Not Found'}\r\nContent-Length: {len(body)}\r\n"
        self.wfile.write(f"{head}Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n".encode() + body)


class _Server(socketserver.TCPServer):
    allow_reuse_address = True
    page: Callable[[], str]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is its own affair."""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Tally:
    """The figures of one camera."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._buckets = [0] * (len(_LATENCY_SECONDS) + 1)
        self._latency_seconds = self._confidence = self._last_frame = 0.0

    def add(self, answer: Answer) -> None:
        self._buckets[bisect.bisect_left(_LATENCY_SECONDS, answer.latency_seconds)] += 1
        self._latency_seconds += answer.latency_seconds
        if answer.result.confidence is not None and math.isfinite(answer.result.confidence):
            self._confidence += answer.result.confidence
        self._last_frame = time.time()

    def samples(self) -> Iterator[Sample]:
        history, context = self.stream.camera.history, self.stream.camera.context
        totals = list(itertools.accumulate(self._buckets))
        counters = {
            "frames": totals[-1],
            "adapted_frames": history.adapted_frames,
            "compared_frames": history.compared_frames,
            "changed_frames": history.changed_frames,
            "confidence": self._confidence,
            "updates": context.updates,
            "backward_frames": context.backward_frames,
            **self.stream.counts(),
        }
        yield from ((f"{name}_total", {}, value) for name, value in counters.items())
        yield "last_frame_timestamp_seconds", {}, self._last_frame
        for name, label, values in (
            ("found_total", "class", history.found),
            ("events_total", "kind", history.event_counts),
            ("method_value", "name", context.gauges),
        ):  # copied, since the thread that serves adds to them
            yield from ((name, {label: key}, value) for key, value in dict(values).items())
        for edge, total in zip([*map(str, _LATENCY_SECONDS), "+Inf"], totals, strict=True):
            yield "latency_seconds_bucket", {"le": edge}, total
        yield "latency_seconds_sum", {}, self._latency_seconds
        yield "latency_seconds_count", {}, totals[-1]


class Metrics(Sink):
    """Listens on `PORT`, which is on loopback, or on `HOST:PORT`."""

    planned_bytes = MIB

    def __init__(self, address: str | int) -> None:
        host, _, port = str(address).rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise InputError(
                f"cannot read --metrics {address}. Write it like 9464, or 0.0.0.0:9464 for every interface"
            )
        try:
            self._server = (_Server6 if ":" in host else _Server)(
                (host.strip("[]") or "127.0.0.1", int(port)), _Handler
            )
        except OSError as error:
            raise InputError(f"cannot serve metrics on {address}: {error.strerror}. Choose another port") from error
        self._server.page = self.page
        self.url = f"http://{host or '127.0.0.1'}:{self._server.server_address[1]}/metrics"
        self._tallies: dict[Stream, _Tally] = {}
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="edge-tta-metrics", daemon=True).start()

    def open(self, stream: Stream) -> None:
        self._method = stream.camera.method.name
        self._tallies[stream] = _Tally(stream)

    def write(self, answer: Answer) -> None:
        self._tallies[answer.stream].add(answer)

    def _samples(self) -> Iterator[Sample]:
        tallies = list(self._tallies.values())
        yield "resident_bytes", {}, resident_bytes()
        for camera in [tally.stream.camera for tally in tallies[:1]]:  # these are the same for all
            yield "info", {"model": camera.info.name, "method": self._method, "level": camera.plan.level}, 1
            yield "peak_bytes", {}, camera.peak_bytes
            yield "ceiling_bytes", {}, camera.ceiling_bytes
        for tally in tallies:
            own = {} if tally.stream.camera.name is None else {"camera": tally.stream.camera.name}
            yield from ((name, {**own, **labels}, value) for name, labels, value in tally.samples())

    def page(self) -> str:
        families = {}
        for name, meaning in _MEANINGS.items():
            kind = "histogram" if name == "latency_seconds" else "counter" if name.endswith("_total") else "gauge"
            families[name] = [f"# HELP edge_tta_{name} {meaning}", f"# TYPE edge_tta_{name} {kind}"]
        for name, labels, value in self._samples():
            family = name if name in families else name.rpartition("_")[0]
            families[family].append(f"edge_tta_{name}{_labels(labels)} {float(value)!r}")
        return "\n".join(itertools.chain.from_iterable(families.values())) + "\n"

    def close(self) -> None:
        self._server.server_close()
        threading.Thread(target=self._server.shutdown, daemon=True).start()  # a slow client must not delay the exit
