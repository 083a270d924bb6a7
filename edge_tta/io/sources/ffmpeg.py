"""What PyAV keeps in global state, or does differently from one version to the next."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import av
from av.filter import Graph
from av.sidedata import sidedata

_VERSION = int(av.__version__.partition(".")[0])
# Before version 19, a title that is not UTF-8 fails the opening unless this is given.
LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if _VERSION < 19 else {}
_SIDE_DATA_TYPES = 32  # of FFmpeg 8, which PyAV 17 comes with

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


def pixel_format(context: Any) -> av.VideoFormat | None:
    """What a decoder has settled on."""
    if _VERSION < 18:  # 17.0 looks again only when the size is set, which later versions refuse
        context.width = context.width
    return context.format  # not `pix_fmt`, which crashes 17.1 while there is none


def _without_unknown_side_data(frame: av.VideoFrame) -> Any:
    graph = Graph()
    source = graph.add("buffer", video_size=f"{frame.width}x{frame.height}", pix_fmt=frame.format.name, time_base="1")
    unknown = set(range(_SIDE_DATA_TYPES)) - {kind.value for kind in sidedata.Type}
    filters = [graph.add("sidedata", mode="delete", type=str(kind)) for kind in unknown]
    graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


def display_matrix(frame: av.VideoFrame) -> bytes | None:
    # `frame.side_data` would tie the frame into a cycle, and so hold its pixels until the next collection.
    container: Any = sidedata.SideDataContainer
    try:
        side_data = container(frame)
    except ValueError:  # PyAV 17 has no name for some kinds, such as a JPEG's EXIF
        side_data = container(_without_unknown_side_data(frame))
    matrix = side_data.get("DISPLAYMATRIX")
    return None if matrix is None else bytes(matrix)
