"""The stream again, with each frame's label, confidence and mask drawn on it."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import av
from PIL import Image, ImageDraw, ImageFont, ImageOps

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo
from edge_tta_runtime.sizes import MIB

from ...preprocess import resizing
from ...tasks.result import Result
from ..sources import Frame
from ..sources.files import suffix
from .masks import palette
from .records import write_error

PREVIEW_SIDE = 640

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
_TICK = Fraction(1, 90000)
_LONGEST_GAP_SECONDS = 10


class AnnotatedVideo:
    def __init__(self, path: str, info: ModelInfo, spec: Input, rate: float | None, live: bool) -> None:
        if suffix(path) not in _FORMATS:
            raise InputError(
                f"cannot tell what kind of video {path} should be. End its name with {', '.join(_FORMATS)}"
            )
        if spec.kind != "image":
            raise InputError(f"--save-video draws on the first source, and the input {spec.name!r} takes no pictures")
        self._path, self._spec, self._rate, self._live = path, spec, rate or 10.0, live
        self.planned_bytes = (31 if suffix(path) == ".webm" else 22) * MIB  # encoder, font and canvas, measured square
        self._palette = palette(info.classes)
        self._font = ImageFont.load_default(18)
        self._container: Any = None
        self._time: float | None = None
        self._seconds = -1 / self._rate

    def _open(self, size: tuple[int, int]) -> None:
        # In fragments, an MP4 file plays even if the power fails. A recording is made an ordinary one at its end.
        flags = "frag_keyframe+empty_moov" if self._live else "frag_keyframe+hybrid_fragmented"
        layout = _FORMATS[suffix(self._path)]
        self._container = av.open(
            f"file:{self._path}", "w", layout, container_options={"movflags": flags} if layout in ("mp4", "mov") else {}
        )
        codec, options = _VP8 if layout == "webm" else _X264
        rate = Fraction(self._rate).limit_denominator(1001)
        self._stream = self._container.add_stream(codec, rate, {**options, "g": str(round(2 * self._rate) + 1)})
        self._stream.width, self._stream.height = size
        self._tick = self._stream.codec_context.time_base = 1 / rate if layout == "avi" else _TICK
        self._stream.codec_context.thread_count = 1
        self._pts = -1

    def _draw_mask(self, canvas: Image.Image, mask: Array) -> None:
        """Over the part of the picture that the model saw."""
        assert self._palette is not None
        width, height = resizing.scaled_size(*canvas.size, self._spec)
        rows, columns = resizing.crop_window(width, height, self._spec)
        left, right = (round(edge * canvas.width / width) for edge in (columns.start, columns.stop))
        top, bottom = (round(edge * canvas.height / height) for edge in (rows.start, rows.stop))
        colours = Image.fromarray(self._palette[mask]).resize((right - left, bottom - top), Image.Resampling.NEAREST)
        canvas.paste(Image.blend(canvas.crop((left, top, right, bottom)), colours, 0.45), (left, top))

    def _draw(self, picture: Array, result: Result) -> Image.Image:
        canvas = Image.fromarray(picture)
        if result.mask is not None:
            self._draw_mask(canvas, result.mask)
        if canvas.size != (self._stream.width, self._stream.height):
            canvas = ImageOps.pad(canvas, (self._stream.width, self._stream.height))
        text = f"{result.confidence:.0%}  {' '.join(result.label.split())[:80]}"
        pen = ImageDraw.Draw(canvas)
        pen.rectangle((0, 0, pen.textlength(text, self._font) + 16, 30), fill="black")
        pen.text((8, 4), text, "white", self._font)
        return canvas

    def write(self, frame: Frame, result: Result) -> None:
        if frame.preview is None:
            return
        # Timestamps start again after a reconnection, and images have none; a video's must only rise.
        step = 0.0 if frame.time is None or self._time is None else frame.time - self._time
        self._seconds += step if 0 < step < _LONGEST_GAP_SECONDS else 1 / self._rate
        self._time = frame.time
        try:
            if self._container is None:
                self._open((frame.preview.shape[1], frame.preview.shape[0]))
            picture = av.VideoFrame.from_image(self._draw(frame.preview, result)).reformat(format="yuv420p", threads=1)
            self._pts = max(self._pts + 1, round(self._seconds / self._tick))
            picture.pts, picture.time_base = self._pts, self._tick
            self._container.mux(self._stream.encode(picture))
        except OSError as error:
            raise write_error(self._path, error) from error

    def close(self) -> None:
        if self._container is not None:
            try:
                with self._container:
                    self._container.mux(self._stream.encode(None))
            except OSError as error:
                raise write_error(self._path, error) from error
