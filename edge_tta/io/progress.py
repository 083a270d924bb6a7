"""Standard error: log lines, and one status line that stays beneath them on a terminal."""

import contextlib
import io
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized

from .redaction import redact

log = logging.getLogger("edge_tta")

_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 30.0
_STALL_SECONDS = 0.5


class _Console(logging.Handler):
    status = ""
    _is_stalled = False

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        self.show(self.status, f"{prefix}{redact(record.getMessage())}\n")

    def _can_write(self) -> bool:
        """A reader that has stalled is waited for once; after that, lines are left out until it reads again."""
        with contextlib.suppress(io.UnsupportedOperation):  # it is no file, so it cannot stall
            self._is_stalled = not select.select([], [sys.stderr], [], 0 if self._is_stalled else _STALL_SECONDS)[1]
        return not self._is_stalled

    def show(self, status: str, above: str = "") -> None:
        # A log that cannot be written must not stop the predictions.
        with _lock, contextlib.suppress(OSError, ValueError):
            if not self._can_write():
                return
            erase = "\r\x1b[K" if self.status else ""
            self.status = status
            sys.stderr.write(erase + _printable(above) + _printable(status))
            sys.stderr.flush()


_lock = threading.RLock()
_console = _Console()


def _printable(text: str) -> str:
    """File names and labels are text: an escape sequence in one must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


@contextlib.contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Send the `edge_tta` logger to standard error."""
    log.setLevel(log.level or logging.INFO)
    log.addHandler(_console)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(_console)
        log.setLevel(logging.NOTSET)
        log.propagate = True


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class Progress:
    """A line that is redrawn on a terminal, and logged twice a minute elsewhere. Use it in a `with` block.

    `detail` is called only when the line is drawn, so it may be slow.
    """

    def __init__(self, title: str, total: int | None = None, detail: Callable[[], str] | None = None) -> None:
        self.title, self.total, self.done, self._detail = title, total, 0, detail
        self._terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._due = self._start + (0 if self._terminal else _LOG_SECONDS)

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now < self._due or not log.isEnabledFor(logging.INFO):
            return
        self._due = now + (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
        parts = [f"{self.title} {self.done}"]
        if self.total and 0 < self.done <= self.total:
            parts[0] += f"/{self.total}"
            parts.append(f"{clock((now - self._start) * (self.total / self.done - 1))} left")
        line = "  ".join([*parts, self._detail()] if self._detail else parts)
        if self._terminal:
            _console.show(line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1])
        else:
            log.info("%s", line)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        _console.show("")


def track[T](items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Iterate with a `Progress`."""
    with Progress(title, len(items) if total is None and isinstance(items, Sized) else total) as progress:
        progress.advance(0)
        for item in items:
            yield item
            progress.advance()
