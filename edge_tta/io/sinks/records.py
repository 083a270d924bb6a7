"""One JSON line for each frame. However the process ends, the file holds whole lines only."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

from edge_tta_runtime.errors import EdgeTTAError

from ...tasks import Result, Task
from ..sources import Frame

_LONGEST_LINE_BYTES = 1 << 20


def write_error(name: str, error: OSError) -> EdgeTTAError:
    if error.errno == errno.EPIPE:
        return EdgeTTAError(f"cannot write {name}: the pipe was closed by the program that was reading it")
    mend = ". Free some space, or choose another path" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return EdgeTTAError(f"cannot write {name}: {error.strerror}{mend}")


def describe(frame: Frame, result: Result, task: Task, live: bool) -> dict[str, Any]:
    info = task.info
    record = {
        "frame": frame.number,
        "time": None if frame.time is None else round(frame.time, 6),
        **task.record(result),
        "adapted": result.adapted,
    }
    if frame.file is not None:
        record["file"] = frame.file
    if live:
        latency = time.monotonic() - frame.arrived
        record |= {"received": round(time.time() - latency, 3), "latency_ms": round(1000 * latency, 2)}
    if len(frame.pixels) < len(info.inputs) and isinstance(frame.pixels, dict):
        record["missing"] = [spec.name for spec in info.inputs if spec.name not in frame.pixels]
    return record


class Records:
    """Writes to `path`, or with `-` to standard output. The file is not touched until there is a line for it."""

    def __init__(self, path: str, append: bool, stopping: Callable[[], bool]) -> None:
        self._path, self._append, self._stopping = path, append, stopping
        self._name = "standard output" if path == "-" else path
        self._descriptor: int | None = None

    def _open(self) -> int:
        if self._path == "-":
            descriptor = os.dup(sys.stdout.fileno())
        else:
            descriptor = os.open(
                self._path, os.O_WRONLY | os.O_CREAT | (os.O_APPEND if self._append else os.O_TRUNC), 0o666
            )
        status = os.fstat(descriptor)
        self._is_file = stat.S_ISREG(status.st_mode)
        if self._is_file and status.st_size and self._path != "-":
            self._mend_last_line(descriptor, status.st_size)
        return descriptor

    def _mend_last_line(self, descriptor: int, size: int) -> None:
        """A power cut can leave half a record, or zeros, at the end. Anything else there is not ours to remove."""
        with open(self._path, "rb") as file:
            file.seek(max(0, size - _LONGEST_LINE_BYTES))
            tail = file.read().rpartition(b"\n")[2]
        if b'{"frame"'.startswith(tail.rstrip(b"\0")[:8]):
            os.ftruncate(descriptor, size - len(tail))
        else:
            os.write(descriptor, b"\n")

    def write(self, record: dict[str, Any]) -> None:
        line, written = (json.dumps(record) + "\n").encode(), 0
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            while not self._is_file and not select.select([], [self._descriptor], [], 0.1)[1]:
                if self._stopping():  # a reader that has stalled must not make the run impossible to stop
                    return
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError as error:
            if written and self._descriptor is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
            raise write_error(self._name, error) from error

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
