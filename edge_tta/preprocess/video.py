"""Decoded frames of video. Their planes are read where they lie, with no full-size RGB copy."""

import functools
import re
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edge_tta_runtime.info import Array, Input

from . import colour, depth, resizing
from .geometry import Fitted
from .resizing import Planes, Showing

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame

_FULL_RANGE = 2
_PLANAR = re.compile(r"(yuv[aj]?4[0-4][0-4]p|gbra?p|gray)(\d+le)?")
# The samples of each plane that has several, in their order in memory.
_INTERLEAVED = {
    **{name: [name] for name in ("rgba", "bgra", "argb", "abgr", "rgb0", "bgr0", "0rgb", "0bgr")},
    **{"rgb24": ["rgb"], "bgr24": ["bgr"], "rgb48le": ["rgb"], "rgba64le": ["rgba"], "ya8": ["ya"], "ya16le": ["ya"]},
    **{"nv12": ["y", "uv"], "nv21": ["y", "vu"], "yuyv422": ["yuyv"], "uyvy422": ["uyvy"], "yvyu422": ["yvyu"]},
}


class _Layout(NamedTuple):
    planes: list[str]
    bits: int
    chroma_shifts: tuple[int, int]  # along rows and columns


@functools.cache
def _layout(name: str) -> _Layout | None:
    """None for a pixel format that the kernel cannot read."""
    from av import VideoFormat

    planar = _PLANAR.fullmatch(name)
    if not planar and name not in _INTERLEAVED:
        return None
    described = VideoFormat(name, 16, 16)
    count, last = len(described.components), described.components[:3][-1]
    planes = list(("gbra" if described.is_rgb else "yuva")[:count]) if planar else _INTERLEAVED[name]
    rows, columns = (described.chroma_height(16), described.chroma_width(16)) if count > 2 else (16, 16)
    return _Layout(planes, last.bits, (5 - rows.bit_length(), 5 - columns.bit_length()))


def _readable(described: VideoFormat) -> str:
    """The nearest pixel format that the kernel reads."""
    if _layout(twin := re.sub("be$", "le", described.name)):
        return twin
    count, is_deep = len(described.components), described.components[0].bits > 8
    if described.has_palette:
        return "rgba"
    if count == 1:
        return "gray16le" if is_deep else "gray"
    if described.is_rgb or count == 2 or described.name.startswith("xyz"):
        return ("rgb48le" if is_deep else "rgb24") if count == 3 else "rgba64le" if is_deep else "rgba"
    return ("yuv444p" if count == 3 else "yuva444p") + "16le" * is_deep


def copy_bytes_per_pixel(described: VideoFormat) -> float:
    """What `Picture` holds beside a frame in this format."""
    name = _readable(described)
    return 0.0 if name == described.name else type(described)(name).padded_bits_per_pixel / 8


def has_alpha(described: VideoFormat) -> bool:
    return described.has_palette or len(described.components) in (2, 4)


def _samples(frame: VideoFrame, layout: _Layout) -> dict[str, tuple[Array, int, int]]:
    """Each kind of sample, as a view that keeps its plane alive. Rows may run backwards, so it is made by address."""
    found, size = {}, 1 + (layout.bits > 8)
    for plane, letters in zip(frame.planes, layout.planes, strict=False):
        for letter in set(letters):
            shifts = layout.chroma_shifts if letter in "uv" else (0, 0)
            interface = {
                "data": (plane.buffer_ptr + size * letters.index(letter), True),
                "shape": (-(-frame.height >> shifts[0]), -(-frame.width >> shifts[1]), 1),
                "strides": (plane.line_size, size * len(letters) // letters.count(letter), size),
                "typestr": f"<u{size}",
                "version": 3,
            }
            found[letter] = np.asarray(SimpleNamespace(plane=plane, __array_interface__=interface)), *shifts
    return found


class Picture:
    """A frame with what is needed to show it. `tags` take the place of its own."""

    def __init__(self, frame: VideoFrame, tags: colour.Tags | None = None) -> None:
        own, name = frame.format, _readable(frame.format)
        is_full = frame.color_range == _FULL_RANGE or own.name.startswith("yuvj")
        tags = tags or colour.Tags(frame.colorspace, frame.color_trc, frame.color_primaries, is_full)
        self.is_interlaced = frame.interlaced_frame and frame.height > 3
        if name != own.name:
            frame.colorspace = frame.color_trc = frame.color_primaries = colour.UNTAGGED  # libswscale refuses rare ones
            frame = frame.reformat(format=name, threads=1)
        layout = _layout(name)
        assert layout is not None
        self.width, self.height, self.bits = frame.width, frame.height, layout.bits
        samples = _samples(frame, layout)
        self._alpha = samples.get("a")
        if self._alpha is not None:
            alpha = self._alpha[0]
            if alpha.min() == 2**self.bits - 1 or (own.name == "bgra" and not alpha.any()):  # Windows pads with zeros
                self._alpha = None
        self._arrays = [samples[letter] for letter in "yuvrgb" if letter in samples]
        if "u" not in samples:
            tags = tags._replace(matrix=colour.RGB, is_full_range=True)
        elif tags.matrix == colour.RGB:  # as a muxer leaves it when frames were converted from RGB
            tags = tags._replace(matrix=colour.UNTAGGED)
        self._tags = tags
        is_hdr = colour.conversion(tags, len(self._arrays), self.bits)[1] is not None
        # Sixteen bits of grey or RGB are often a container for fewer.
        self.states_its_levels = own.components[0].bits != 16 or "u" in samples or "f16" in own.name or is_hdr

    def sample(self) -> Array:
        rows, columns = depth.sampling_step(self.height), depth.sampling_step(self.width)
        return np.concatenate([array[::rows, ::columns] for array, _, _ in self._arrays])

    def levels(self, spec: Input) -> depth.Levels | None:
        return spec.value_range if self.bits > 8 else None

    def _planes(self, levels: depth.Levels | None, step: int) -> Planes:
        matrix, shade = colour.conversion(self._tags, len(self._arrays), self.bits, levels)
        return Planes([(array[::step], *shifts) for array, *shifts in self._arrays], matrix, shade)  # type: ignore[misc]

    def rows(self, top: int, bottom: int, levels: depth.Levels | None = None, step: int = 1) -> Array:
        """As RGB or RGBA, of every `step`th row."""
        colours = resizing.converted(self._planes(levels, step), top, bottom, self.width)
        if self._alpha is None:
            return colours
        return np.concatenate([colours, depth.eight_bits(self._alpha[0][::step][top:bottom], (0, 2**self.bits - 1))], 2)

    def fit(self, spec: Input, showing: Showing) -> Fitted:
        levels, step = self.levels(spec), 1
        if self.is_interlaced:  # the two fields were filmed at different times, so only the upper one is used
            x, y = showing.origin
            showing, step = showing._replace(origin=(x, y / 2 + 0.25), scale=(1, 0.5)), 2
        if self._alpha is None and levels is None:
            return resizing.fit_planes(self._planes(None, step), showing, spec)
        return resizing.fit_rows(lambda top, bottom: self.rows(top, bottom, levels, step), showing, spec)
