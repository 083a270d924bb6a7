"""What every source has in common."""

import collections
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from edge_tta_runtime.info import Array, Input

from ...preprocess.geometry import Fitted, Geometry

log = logging.getLogger("edge_tta")

_QUEUED_FRAMES, _QUEUED_BYTES = 4, 2 << 20  # decoded ahead of the model: so many, or two if they would take more


class Frame(NamedTuple):
    number: int  # its index in the source
    time: float | None  # the stream's own timestamp in seconds
    pixels: Any  # as the model takes them; from several sources, a dictionary by input name
    file: str | None = None
    preview: Array | None = None  # the whole picture, for drawing on
    arrived: float = 0.0  # `time.monotonic()` when its last byte was read
    geometry: Geometry | None = None  # where `pixels` lie in the picture; None for what is no picture

    @property
    def fitted(self) -> Fitted:
        """What to call an adapter with."""
        return Fitted(self.pixels, self.geometry)


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    stride: int = 1
    live: bool | None = None  # None: judge from the source
    timeout_seconds: float = 10.0
    reconnect_seconds: float = float("inf")  # how long a lost live source is waited for
    preview_side: int = 0  # the longest side of `Frame.preview`; 0 for none
    sample_rate: int | None = None  # of audio, as the model expects it
    demuxer_options: tuple[tuple[str, str], ...] = ()


class Source(ABC):
    """Frames, fitted to one input of a model. Making one reads its header and decodes nothing.

    `decoder_bytes` is the most that reading will hold. Before that changes, `reserve` is called with the new figure,
    and may raise to refuse it. `event(kind, message)` hears of damage and reconnections.
    """

    live = False
    total: int | None = None  # frames that it will give, where the header says
    rate: float | None = None  # frames a second
    start_seconds = 0.0  # the timestamp at which it begins
    files: Iterable[str] = ()
    decoder_bytes = 0
    shared_bytes = 0  # the part of `decoder_bytes` that is code, which a process holds once

    def __init__(self, name: str, spec: Input, reading: Reading) -> None:
        self.name, self.spec, self.reading = name, spec, reading
        self.current = name  # of a folder, the file that is being read
        self.count = 0  # the next frame's number: it counts those that are strided over or damaged too
        self.skipped = self.dropped = self.reconnections = 0
        self.left_out: collections.Counter[str] = collections.Counter()  # files that were passed over, by reason
        self.reserve: Callable[[int], None] = lambda size: None
        self.event: Callable[[str, str], None] = lambda kind, message: log.warning("%s", message)
        self.stopping = threading.Event()

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...

    @property
    def queued_frames(self) -> int:
        return 1 if self.live else _QUEUED_FRAMES if _QUEUED_FRAMES * self.spec.frame_bytes <= _QUEUED_BYTES else 2

    @property
    def queued_bytes(self) -> int:
        """With the frame that is being made, and the one that is being answered."""
        return (self.queued_frames + 2) * (self.spec.frame_bytes + 3 * self.reading.preview_side**2)

    def need(self, size: int) -> None:
        if size != self.decoder_bytes:
            self.reserve(size)
            self.decoder_bytes = size

    def preview_spec(self, width: float, height: float) -> Input:
        """The size to keep a picture at for drawing on: even, as video encoders need."""
        scale = min(self.reading.preview_side / max(width, height), max(1.0, 320 / max(width, height)))
        rows, columns = (max(2, round(side * scale / 2) * 2) for side in (height, width))
        return Input(
            f"{self.spec.name} preview", (rows, columns, 3), resize="stretch", value_range=self.spec.value_range
        )

    def release(self) -> None:  # noqa: B027
        """Close what making it opened, if it will not be read to its end. Not for another thread than the reader's."""

    def close(self) -> None:
        self.stopping.set()

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
