"""What PyAV keeps in global state, or does differently from one version to the next."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import av
from av.sidedata import sidedata

_lock = threading.Lock()
_listeners = 0
_host = contextlib.ExitStack()  # puts the host's settings back
_unasked: list[Any] = []  # from the host's own calls, which would not have been logged


def _restore_level(theirs: int | None) -> None:
    if av.logging.get_level() == av.logging.ERROR:  # unless the host has set another meanwhile
        av.logging.set_level(theirs)


def _listen() -> None:
    global _unasked
    if av.logging.get_skip_repeated():
        av.logging.set_skip_repeated(False)
        _host.callback(av.logging.set_skip_repeated, True)
    if (before := av.logging.get_level()) is None or before < av.logging.ERROR:
        _unasked = _host.enter_context(av.logging.Capture(local=False))  # type: ignore[arg-type]
        av.logging.set_level(av.logging.ERROR)
        _host.callback(_restore_level, before)


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg reports some damage only in its log. Once the block ends, the list holds this thread's errors.

    They are never logged, since they may quote a password. PyAV's settings are the whole process's, so they are
    changed only while such a block runs.
    """
    global _listeners
    with _lock:
        _listeners += 1
        _listen()
    try:
        with av.logging.Capture() as logs:
            yield logs
    finally:
        logs[:] = [entry for entry in logs if entry[0] <= av.logging.ERROR]
        with _lock:
            _listeners -= 1
            _unasked.clear()
            if not _listeners:
                _host.close()


def description(container: Any) -> str:
    """What `ffprobe` would print. It comes through the log."""
    with listening(), _lock:
        before = av.logging.get_level()
        av.logging.set_level(max(before or 0, av.logging.INFO))
        try:
            return str(container.dumps_format())
        finally:
            av.logging.set_level(before)


def display_matrix(frame: av.VideoFrame) -> bytes | None:
    # `frame.side_data` would tie the frame into a cycle, and so hold its pixels until the next collection.
    container: Any = sidedata.SideDataContainer
    matrix = container(frame).get("DISPLAYMATRIX")
    return None if matrix is None else bytes(matrix)
