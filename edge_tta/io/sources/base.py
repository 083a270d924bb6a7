"""What every source has in common."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edge_tta_runtime.info import Array, Input

from ...preprocess.geometry import Fitted, Geometry

log = logging.getLogger("edge_tta")

QUEUED_FRAMES = 4  # decoded ahead of the model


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
    files: Sequence[str] = ()
    decoder_bytes = 0

    def __init__(self, name: str, spec: Input, reading: Reading) -> None:
        self.name, self.spec, self.reading = name, spec, reading
        self.skipped = self.dropped = self.reconnections = 0
        self.reserve: Callable[[int], None] = lambda size: None
        self.event: Callable[[str, str], None] = lambda kind, message: log.warning("%s", message)
        self.stopping = threading.Event()

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...

    def need(self, size: int) -> None:
        if size != self.decoder_bytes:
            self.reserve(size)
            self.decoder_bytes = size

    def preview_spec(self, width: float, height: float) -> Input:
        """The size to keep a picture at for drawing on: even, as video encoders need."""
        scale = min(self.reading.preview_side / max(width, height), max(1.0, 320 / max(width, height)))
        rows, columns = (max(2, round(side * scale / 2) * 2) for side in (height, width))
        return Input(f"{self.spec.name} preview", (rows, columns, 3), resize="stretch")

    def close(self) -> None:
        self.stopping.set()

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
