"""One JSON line for each frame. However the process ends, a file holds whole lines only."""

import collections
import contextlib
import json
import logging
import os
import stat
import sys
import threading
from typing import TYPE_CHECKING

from edge_tta_runtime.sizes import MIB

from .base import Answer, Sink, write_error

if TYPE_CHECKING:
    from ..stream import Stream

BACKLOG_BYTES = MIB // 2
_LONGEST_LINE_BYTES = MIB
_LAST_WAIT_SECONDS = 1.0


class _File:
    def __init__(self, path: str, append: bool) -> None:
        if path == "-":
            self._descriptor = os.dup(sys.stdout.fileno())
            return
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_APPEND if append else os.O_TRUNC), 0o666)
        if size := os.fstat(self._descriptor).st_size:
            self._mend_last_line(path, size)

    def _mend_last_line(self, path: str, size: int) -> None:
        """A power cut can leave half a record, or zeros, at the end. Anything else there is not ours to remove."""
        with open(path, "rb") as file:
            file.seek(max(0, size - _LONGEST_LINE_BYTES))
            tail = file.read().rpartition(b"\n")[2]
        if b'{"frame"'.startswith(tail.rstrip(b"\0")[:8]):
            os.ftruncate(self._descriptor, size - len(tail))
        else:
            os.write(self._descriptor, b"\n")

    def write(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
            raise

    def close(self) -> None:
        os.close(self._descriptor)


class _Pipe:
    """Written by a thread of its own, since its reader may stall. A recording then waits; a live stream does not."""

    def __init__(self, path: str, name: str) -> None:
        self._path, self._name = path, name
        self._lines: collections.deque[tuple[Stream, bytes]] = collections.deque()
        self._bytes = 0
        self._writing: Stream | None = None
        self._dropped: collections.Counter[Stream] = collections.Counter()  # in this stall
        self._failure: OSError | None = None
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="edge-tta-records", daemon=True).start()

    def _next(self) -> bytes:
        with self._changed:
            self._writing = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._lines or self._closed)
            if not self._lines:
                return b""
            self._writing, line = self._lines.popleft()
            self._bytes -= len(line)
            return line

    def _work(self) -> None:
        try:
            with contextlib.closing(_File(self._path, True)) as file:
                while line := self._next():
                    file.write(line)
        except OSError as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _wait(self, stream: Stream, live: bool) -> bool:
        """For the writer to get on. False if it has not, and should not be waited for again."""
        if self._failure is not None:
            raise self._failure
        return self._changed.wait(_LAST_WAIT_SECONDS) or not (live or stream.stopping.is_set())

    def _drop(self, stream: Stream) -> None:
        if not self._dropped[stream]:
            stream.camera.event("output_stalled", f"{self._name} is not being read; dropping records", logging.WARNING)
        self._dropped[stream] += 1
        stream.dropped_records += 1

    def put(self, stream: Stream, line: bytes, live: bool) -> None:
        with self._changed:
            if self._failure is not None:
                raise self._failure
            while self._bytes > BACKLOG_BYTES:
                if live or not self._wait(stream, live):
                    oldest, dropped = self._lines.popleft()
                    self._bytes -= len(dropped)
                    self._drop(oldest)
            if not self._lines and (count := self._dropped.pop(stream, 0)):
                stream.camera.event("output_resumed", f"{self._name} is being read again; {count} records were dropped")
            self._lines.append((stream, line))
            self._bytes += len(line)
            self._changed.notify_all()

    def close(self, live: bool) -> None:
        with self._changed:
            try:
                while (stream := self._writing or (self._lines and self._lines[0][0])) and self._wait(stream, live):
                    pass
                for stream in filter(None, [self._writing, *(stream for stream, _ in self._lines)]):
                    self._drop(stream)
            finally:
                self._lines.clear()
                self._closed = True
                self._changed.notify_all()


class Records(Sink):
    """Writes to `path`, or with `-` to standard output. The file is not touched until there is a line for it.

    If any of its cameras is live it appends, since those records can never be made again.
    """

    planned_bytes = 2 * BACKLOG_BYTES

    def __init__(self, path: str | os.PathLike[str] = "-") -> None:
        self._path = os.fspath(path)
        self._name = "standard output" if self._path == "-" else self._path
        self._live = False
        self._output: _File | _Pipe | None = None

    def open(self, stream: Stream) -> None:
        self._live |= stream.live

    def _is_pipe(self) -> bool:
        if self._path != "-" and not os.path.exists(self._path):
            return False
        return not stat.S_ISREG(os.stat(sys.stdout.fileno() if self._path == "-" else self._path).st_mode)

    def write(self, answer: Answer) -> None:
        line = (json.dumps(answer.record) + "\n").encode()
        try:
            if self._output is None:
                self._output = _Pipe(self._path, self._name) if self._is_pipe() else _File(self._path, self._live)
            if isinstance(self._output, _Pipe):
                self._output.put(answer.stream, line, self._live)
            else:
                self._output.write(line)
        except OSError as error:
            raise write_error(self._name, error) from error

    def close(self) -> None:
        try:
            if isinstance(self._output, _Pipe):
                self._output.close(self._live)
            elif self._output is not None:
                self._output.close()
        except OSError as error:
            raise write_error(self._name, error) from error
