"""What every sink has in common."""

import errno
from typing import TYPE_CHECKING, Any, NamedTuple

from edge_tta_runtime.errors import EdgeTTAError

if TYPE_CHECKING:
    from ...tasks import Result
    from ..sources import Frame
    from ..stream import Stream


class Answer(NamedTuple):
    stream: Stream
    frame: Frame
    result: Result
    record: dict[str, Any]  # the frame's JSON line; a sink may add keys for the sinks after it
    latency_seconds: float


class Sink:
    """Takes the answers of one camera or of several. It is called by the thread that serves, so it must be quick."""

    planned_bytes = 0  # set aside under the ceiling
    preview_side = 0  # if not 0, frames carry a picture of at most this size to draw on

    def open(self, stream: Stream) -> None:
        """Called for each camera, before its first frame."""

    def start(self) -> None:
        """Called once, before the first frame of any camera."""

    def write(self, answer: Answer) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called once, however the run ends."""


def write_error(name: str, error: OSError) -> EdgeTTAError:
    if error.errno == errno.EPIPE:
        return EdgeTTAError(f"cannot write {name}: the pipe was closed by the program that was reading it")
    mend = ". Free some space, or choose another path" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return EdgeTTAError(f"cannot write {name}: {error.strerror}{mend}")
