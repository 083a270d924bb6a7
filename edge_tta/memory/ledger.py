"""Every byte under the ceiling that no plan can change, by use. The planner prices the rest: the engine and the method.

Sources, sinks and hosts state their own sizes and enter them here, through `reserve`.
"""

import math
import numbers
import sys
from collections.abc import Mapping

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.sizes import MIB, parse_size

from .ceiling import Ceiling

MARGIN_BYTES = 4 * MIB  # kept free between a plan and its ceiling
FFMPEG_BYTES = 19 * MIB  # its libraries, which stay loaded after a video
_LEEWAY_BYTES = 2 * MIB  # of the margin, what start-up may use; the rest is for leftovers, reports and state files
_JITTER_BYTES = MIB // 2  # by which start-up differs between runs
_USUAL_RESIZE_BYTES = 2 * MIB
_HISTORY_BYTES = MIB // 3  # a camera's points and events at their fullest, and their copy in a report
# What a usual install holds before the first plan.
_USUAL_PROCESS_BYTES, _USUAL_VIDEO_PROCESS_BYTES = 43 * MIB, 59 * MIB
_USUAL_GROWTH_BYTES = 10 * MIB


def size_in_bytes(size: int | str) -> int:
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 0 <= size <= 2**62:
        raise InputError(f"a reservation in bytes must be a whole number from 0 to {2**62}, not {size!r}")
    return int(size)


def baseline_bytes(ceiling: Ceiling, more_bytes: int = 0) -> int:
    """What is spent before an engine opens. It differs by a few pages between runs; this figure does not."""
    process_bytes = _USUAL_VIDEO_PROCESS_BYTES if "av" in sys.modules else _USUAL_PROCESS_BYTES
    usual_bytes = process_bytes if ceiling.whole_process else _USUAL_GROWTH_BYTES
    measured_bytes = ceiling.usage().resident_bytes + more_bytes - _LEEWAY_BYTES
    if measured_bytes <= usual_bytes:
        return usual_bytes
    step = max(4 * MIB, 1 << (measured_bytes // 32).bit_length() - 1)
    return -(-measured_bytes // step) * step


class Ledger:
    """`result_bytes` is what the task holds for each frame's result."""

    def __init__(
        self,
        info: ModelInfo,
        ceiling: Ceiling,
        result_bytes: int,
        reserved: Mapping[str, int | str] | None = None,
    ) -> None:
        self._info, self._result_bytes = info, result_bytes
        self.baseline_bytes = baseline_bytes(ceiling)
        # Just under a step of the baseline, the next run may be over it. A named ceiling must serve that too.
        self.doubt_bytes = max(0, baseline_bytes(ceiling, _JITTER_BYTES) - self.baseline_bytes)
        # Before the first frame: what frames of the model's own size would take, and what a camera's would.
        self.least_input_bytes = result_bytes // MIB * MIB
        resizes = not ceiling.whole_process and any(spec.kind == "image" for spec in info.inputs)
        self.entries = {name: size_in_bytes(size) for name, size in (reserved or {}).items()}
        self.entries["input"] = self.least_input_bytes + resizes * (_USUAL_RESIZE_BYTES + MIB)

    def count_cameras(self, cameras: int) -> None:
        """The margin covers the first one's history."""
        self.entries.pop("histories", None)
        if cameras > 1:
            self.entries["histories"] = (cameras - 1) * _HISTORY_BYTES

    def fixed(self, changes: Mapping[str, int] | None = None) -> dict[str, int]:
        """All the entries, as they would stand after `changes`."""
        entries = {**self.entries, **(changes or {})}
        return entries | {"libraries": self.baseline_bytes + entries.get("libraries", 0)}

    def input_bytes(self, count: int, copied: int, working_bytes: int) -> int:
        """What a call takes, if `copied` of its frames are fitted at a time. The margin covers the odd part."""
        # A batch is answered in parts, which are then joined.
        result_bytes = self._result_bytes + (count > 1) * 4 * math.prod(self._info.outputs["logits"])
        return working_bytes + (count * result_bytes + copied * self._info.frame_bytes) // MIB * MIB
