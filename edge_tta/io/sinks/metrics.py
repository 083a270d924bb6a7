"""Prometheus metrics over HTTP. `http.server` is not used, since importing it takes several mebibytes."""

from __future__ import annotations

import bisect
import itertools
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.sizes import MIB

from ...memory.system import resident_bytes
from ...session.adapter import Adapter

METRICS_BYTES = 1 * MIB

_LATENCY_SECONDS = (0.005, 0.01, 0.02, 0.033, 0.05, 0.067, 0.1, 0.25, 0.5, 1.0)
_COUNTS = {
    "dropped_frames": "Live frames that a newer one replaced before the model was free.",
    "skipped_frames": "Frames left out because they were damaged.",
    "reconnections": "Times that a lost source was connected to again.",
}


def _labels(**labels: str) -> str:
    escaped = {k: v.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") for k, v in labels.items()}
    return "{" + ",".join(f'{key}="{value}"' for key, value in escaped.items()) + "}"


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


class Metrics:
    """Listens on `PORT`, which is on loopback, or on `HOST:PORT`."""

    def __init__(self, address: str, adapter: Adapter, method: str, counts: Callable[[], Mapping[str, int]]) -> None:
        host, _, port = address.rpartition(":")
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
        self._adapter, self._method, self._counts = adapter, method, counts
        self._buckets = [0] * (len(_LATENCY_SECONDS) + 1)
        self._latency_seconds = self._confidence = self._last_frame = 0.0
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="edge-tta-metrics", daemon=True).start()

    def observe(self, latency_seconds: float, confidence: float) -> None:
        self._buckets[bisect.bisect_left(_LATENCY_SECONDS, latency_seconds)] += 1
        self._latency_seconds += latency_seconds
        self._confidence += confidence
        self._last_frame = time.time()

    def page(self) -> str:
        adapter, lines = self._adapter, []

        def add(name: str, kind: str, meaning: str, values: float | Mapping[str, float]) -> None:
            lines.extend([f"# HELP edge_tta_{name} {meaning}", f"# TYPE edge_tta_{name} {kind}"])
            series = values if isinstance(values, Mapping) else {"": values}
            lines.extend(f"edge_tta_{name}{labels} {float(value)!r}" for labels, value in series.items())

        totals = list(itertools.accumulate(self._buckets))
        what = _labels(model=adapter.info.name, method=self._method, level=adapter.plan.level)
        add("info", "gauge", "What is running, and the level of adaptation that the ceiling allows.", {what: 1})
        add("frames_total", "counter", "Frames answered.", totals[-1])
        add("confidence_total", "counter", "Sum of confidences; divide its rate by that of frames.", self._confidence)
        add("last_frame_timestamp_seconds", "gauge", "When the latest frame was answered.", self._last_frame)
        for name, count in self._counts().items():
            add(f"{name}_total", "counter", _COUNTS[name], count)
        add("updates_total", "counter", "Optimiser steps.", adapter.context.updates)
        add("backward_frames_total", "counter", "Frames back-propagated.", adapter.context.backward_frames)
        gauges = {_labels(name=name): value for name, value in list(adapter.context.gauges.items())}
        add("method_value", "gauge", "The method's own figures, such as the gate of auto.", gauges)
        add("resident_bytes", "gauge", "Memory held now.", resident_bytes())
        add("peak_bytes", "gauge", "The most memory held so far.", adapter.peak_bytes)
        add("ceiling_bytes", "gauge", "The memory ceiling.", adapter.ceiling_bytes)
        edges = [*map(str, _LATENCY_SECONDS), "+Inf"]
        buckets = {f"_bucket{_labels(le=edge)}": total for edge, total in zip(edges, totals, strict=True)}
        latency = {**buckets, "_sum": self._latency_seconds, "_count": totals[-1]}
        add("latency_seconds", "histogram", "From a frame's arrival to its result.", latency)
        return "\n".join(lines) + "\n"

    def close(self) -> None:
        self._server.server_close()
        threading.Thread(target=self._server.shutdown, daemon=True).start()  # a slow client must not delay the exit
