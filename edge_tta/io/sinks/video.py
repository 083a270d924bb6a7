"""One camera's stream again, with each answer drawn on it."""

import contextlib
import os
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import av
from PIL import Image, ImageOps

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.sizes import MIB

from ..sources.files import suffix
from .base import Answer, Sink, write_error
from .drawing import UNIFONT_BYTES, draw

_X264 = ("libx264", {"preset": "ultrafast", "tune": "zerolatency", "crf": "23"})
_VP8 = ("libvpx", {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "b": "2M"})
_FORMATS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".ts": "mpegts",
    ".avi": "avi",
    ".webm": "webm",
}
# A container's index grows by the frame until the file is closed, so only a short recording gets one.
INDEXED_FRAMES = 10_000
# In fragments, an MP4 file plays even if the power fails. With an index, it is made an ordinary one at its end.
_INDEXED = "frag_keyframe+hybrid_fragmented"
_UNINDEXED = "frag_keyframe+empty_moov+skip_trailer"
_TICK = Fraction(1, 90000)
_LONGEST_GAP_SECONDS = 10


class AnnotatedVideo(Sink):
    """With `compare`, as the adapter was given it, the frozen answer is on the left and the served one on the right."""

    preview_side = 640

    def __init__(self, path: str | os.PathLike[str], info: ModelInfo, compare: bool = False) -> None:
        self._path, self._compare = os.fspath(path), compare
        if suffix(self._path) not in _FORMATS:
            raise InputError(
                f"cannot tell what kind of video {path} should be. End its name with {', '.join(_FORMATS)}"
            )
        self._layout = _FORMATS[suffix(self._path)]
        # Measured on square frames: the libraries and the font, then an encoder and canvas for each picture.
        self.planned_bytes = (12 + (22 if self._layout == "webm" else 13) * (1 + compare)) * MIB
        self.planned_bytes += UNIFONT_BYTES * (not all(map(str.isascii, info.labels)))
        self._container: Any = None
        self._closing = contextlib.ExitStack()
        self._time: float | None = None

    def _open(self, answer: Answer, size: tuple[int, int]) -> None:
        feed = answer.stream.feed
        assert feed is not None and feed.first is not None
        self._rate = feed.first.rate / feed.reading.stride if feed.first.rate else 10.0
        self._seconds, self._pts = -1 / self._rate, -1
        file: Any = self._closing.enter_context(open(self._path, "wb", 0))  # noqa: SIM115
        flags = _INDEXED
        if not feed.total or feed.total > INDEXED_FRAMES:  # most muxers keep no index where they cannot seek
            file, flags = SimpleNamespace(write=file.write), _UNINDEXED
        options = {"movflags": flags} if self._layout in ("mp4", "mov") else {}
        self._container = self._closing.enter_context(av.open(file, "w", self._layout, container_options=options))
        codec, options = _VP8 if self._layout == "webm" else _X264
        rate = Fraction(self._rate).limit_denominator(1001)
        self._stream = self._container.add_stream(codec, rate, {**options, "g": str(round(2 * self._rate) + 1)})
        self._size, self._canvas, encoder = size, (size[0] * (1 + self._compare), size[1]), self._stream.codec_context
        encoder.width, encoder.height = self._canvas
        self._tick = encoder.time_base = 1 / rate if self._layout == "avi" else _TICK
        encoder.thread_count = 1

    def _draw(self, answer: Answer, picture: Array) -> Image.Image:
        result, task = answer.result, answer.stream.camera.task
        panels = [("", result)]
        if self._compare:
            panels = [("frozen: ", result.frozen or result), ("adapted: " if result.adapted else "unchanged: ", result)]
        canvas = Image.new("RGB", self._canvas)
        for index, (title, shown) in enumerate(panels):
            panel = draw(picture, task.overlay(shown), result.geometry, title)
            canvas.paste(
                panel if panel.size == self._size else ImageOps.pad(panel, self._size), (index * self._size[0], 0)
            )
        return canvas

    def write(self, answer: Answer) -> None:
        frame = answer.frame
        if frame.preview is None:
            return
        try:
            if self._container is None:
                self._open(answer, (frame.preview.shape[1], frame.preview.shape[0]))
            # Timestamps start again after a reconnection, and images have none; a video's must only rise.
            step = 0.0 if frame.time is None or self._time is None else frame.time - self._time
            self._seconds += step if 0 < step < _LONGEST_GAP_SECONDS else 1 / self._rate
            self._time = frame.time
            picture = av.VideoFrame.from_image(self._draw(answer, frame.preview)).reformat(format="yuv420p", threads=1)
            self._pts = max(self._pts + 1, round(self._seconds / self._tick))
            picture.pts, picture.time_base = self._pts, self._tick
            self._container.mux(self._stream.encode(picture))
        except OSError as error:
            raise write_error(self._path, error) from error

    def close(self) -> None:
        try:
            with self._closing:
                if self._container is not None:
                    self._container.mux(self._stream.encode(None))
        except OSError as error:
            raise write_error(self._path, error) from error
