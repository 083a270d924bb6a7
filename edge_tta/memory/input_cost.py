"""What a call takes outside the engine and the method: resizing its frames, and the results that it returns."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.sizes import MIB

from ..preprocess import frames
from .ceiling import FFMPEG_BYTES

_USUAL_RESIZE_BYTES = 2 * MIB


def _count(frame: Any) -> int:
    if isinstance(frame, Mapping):
        return max(map(_count, frame.values()), default=1)
    return len(frame) if isinstance(frame, list | tuple) or getattr(frame, "ndim", 0) == 4 else 1


class InputCost:
    def __init__(self, info: ModelInfo, result_bytes: int, bgr: bool, whole_process: bool) -> None:
        self._info, self._bgr = info, bgr
        self._resizer_bytes = 0 if whole_process and "av" in sys.modules else FFMPEG_BYTES
        self._loaded_bytes = 0
        self._result_bytes = result_bytes
        # Before the first frame: what a camera's frames would take, and what frames of the model's own size would.
        self.least_bytes = self._result_bytes // MIB * MIB
        resizes = not whole_process and any(spec.kind == "image" for spec in info.inputs)
        self.likely_bytes = self.least_bytes + resizes * (FFMPEG_BYTES + _USUAL_RESIZE_BYTES + MIB)

    def bytes_for(self, frame: Any) -> int:
        """The margin of every plan covers the odd part of a mebibyte."""
        working_bytes = frames.working_bytes(frame, self._info)
        if working_bytes:
            self._loaded_bytes = self._resizer_bytes
        copied_bytes = self._info.frame_bytes if working_bytes or self._bgr else 0
        return self._loaded_bytes + working_bytes + _count(frame) * (self._result_bytes + copied_bytes) // MIB * MIB
