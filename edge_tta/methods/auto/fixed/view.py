"""The clear view: some frames of it that differ, which are all that rehearsal knows of right answers."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array, Input

from ..glance import picture
from .pictures import decoded, encoded

MOST_KEPT = 32
_QUALITY = 90  # of JPEG, which makes a frame about a tenth of its size
_LEAST_BYTES = 5 << 19
_SKETCH_SIDE = 64  # pixels that are compared along the longer side
_OTHER_ANSWER = 255.0  # how far apart two frames count as when different things were found in them


class Window(NamedTuple):
    """Where the picture lies in the model's input, between the bars of a letterbox."""

    spec: Input
    rows: slice
    columns: slice

    @classmethod
    def of(cls, image: Array, spec: Input) -> Window:
        return cls(spec, *picture(image, spec))

    def picture(self, image: Array) -> Array:
        return image[self.rows, self.columns]

    def padded(self, picture: Array) -> Array:
        image = np.full(self.spec.shape, self.spec.fill, np.uint8)
        image[self.rows, self.columns] = picture
        return image


class Keyframe(NamedTuple):
    jpeg: bytes
    sketch: Array
    answer: int  # a checksum of the kinds of thing that the frozen model found in it


def _sketch(picture: Array) -> Array:
    """Of one contrast, so that frames differ by what is in them and not by their light."""
    step = -(-max(picture.shape) // _SKETCH_SIDE)
    plane = picture[::step, ::step, picture.shape[2] // 2].astype(np.float32)
    return ((plane - plane.mean()) * (50 / (plane.std() + 1))).astype(np.int16)


class ClearView:
    """Keeps the frames that lie farthest apart, so that rare things stay and an empty hour takes one place."""

    @staticmethod
    def bytes_for(spec: Input) -> int:
        return min(max(_LEAST_BYTES, 2 * spec.frame_bytes), MOST_KEPT * spec.frame_bytes)

    def __init__(self, window: Window) -> None:
        self.window, self.keyframes = window, list[Keyframe]()
        self.frames = 0  # for which it has been seen
        self._gaps = np.zeros((0, 0))  # between each two keyframes
        self._is_full = False

    @property
    def stride(self) -> int:
        """How many frames apart those should be that are offered."""
        return 5 if self._is_full else 2

    def lacks(self, answer: int) -> bool:
        return sum(each.answer == answer for each in self.keyframes) < 2

    def offer(self, picture: Array, answer: int, jpeg: bytes = b"") -> None:
        sketch, gaps = _sketch(picture), np.full(len(self.keyframes) + 1, math.inf)
        if self.keyframes:
            _, sketches, answers = zip(*self.keyframes, strict=True)
            gaps[:-1] = np.sqrt(np.square(np.array(sketches) - sketch, dtype=np.float32).mean(axis=(1, 2)))
            gaps[:-1] += _OTHER_ANSWER * (np.array(answers) != answer)
        if self._is_full and gaps.min() <= self._gaps.min():
            return
        kept = [*self.keyframes, Keyframe(jpeg or encoded(picture, _QUALITY), sketch, answer)]
        self._gaps, room = np.pad(self._gaps, (0, 1)), self.bytes_for(self.window.spec)
        self._gaps[-1] = self._gaps[:, -1] = gaps
        while len(kept) > MOST_KEPT or sum(len(each.jpeg) + each.sketch.nbytes for each in kept) > room:
            nearest = int(self._gaps.min(axis=1).argmin())
            self._gaps, self._is_full = np.delete(np.delete(self._gaps, nearest, 0), nearest, 1), True
            del kept[nearest]
        self.keyframes = kept

    def state(self) -> dict[str, Array]:
        (spec, rows, columns), kept = self.window, self.keyframes
        edges = [*rows.indices(spec.shape[0])[:2], *columns.indices(spec.shape[1])[:2]]
        return {
            "frames.view": np.array(
                [self.frames, *edges, *(n for each in kept for n in (len(each.jpeg), each.answer))]
            ),
            "frames.view.jpeg": np.frombuffer(b"".join(each.jpeg for each in kept), np.uint8),
        }

    @classmethod
    def restored(cls, state: Mapping[str, Array], spec: Input) -> ClearView:
        frames, top, bottom, left, right, *table = map(int, state["frames.view"][: 5 + 2 * MOST_KEPT])
        view, start = cls(Window(spec, slice(top, bottom), slice(left, right))), 0
        view.frames, shape = frames, view.window.picture(np.broadcast_to(0, spec.shape)).shape
        for size, answer in zip(table[::2], table[1::2], strict=True):
            jpeg, start = state["frames.view.jpeg"][start : start + size].tobytes(), start + size
            try:
                view.offer(decoded(jpeg, shape), answer, jpeg)
            except (OSError, SyntaxError) as error:
                raise ValueError("a frame of its clear view is damaged") from error
        return view
