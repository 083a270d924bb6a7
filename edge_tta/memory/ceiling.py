"""The accounts of one adapter: what it may use, what it held before planning, and what it holds now."""

from __future__ import annotations

import sys
from typing import Any

from edge_tta_runtime.sizes import MIB, parse_size

from . import system

MARGIN_BYTES = 4 * MIB  # kept free between a plan and its ceiling
_LEEWAY_BYTES = 2 * MIB  # of the margin, what start-up may use; the rest is for leftovers, reports and state files
_MACHINE_SPARE_BYTES = 16 * MIB  # left to the kernel and to other programs
# What a usual install holds before the first plan.
_USUAL_PROCESS_BYTES = 37 * MIB
_USUAL_GROWTH_BYTES = 10 * MIB
FFMPEG_BYTES = 19 * MIB  # its libraries, which stay loaded after a video, or a frame that needs resizing


def _steady(measured_bytes: int, usual_bytes: int) -> int:
    """A start-up size differs by a few pages from run to run. This does not, so neither does the plan."""
    if measured_bytes <= usual_bytes:
        return usual_bytes
    step = max(4 * MIB, 1 << (measured_bytes // 32).bit_length() - 1)
    return -(-measured_bytes // step) * step


class Ceiling:
    """Counts the whole process, or else its growth from the moment that this is made."""

    def __init__(self, size: int | str | None, whole_process: bool = False) -> None:
        self.explicit_bytes = None if size is None else parse_size(size)
        self.whole_process = whole_process
        self._origin = system.Usage(0, 0, 0) if whole_process else system.usage()
        self._groups = system.cgroups()
        self._gpu: Any = None
        self._gpu_origin_bytes = 0
        self._peak_bytes = 0

    def count_device(self, device: str, held_bytes: int = 0) -> None:
        """Count `held_bytes` on a GPU, and what PyTorch takes there from now on. None of it shows as resident."""
        if device.startswith("cuda"):
            cuda = sys.modules["torch"].cuda
            self._gpu = int(device.partition(":")[2] or cuda.current_device())
            self._gpu_origin_bytes = cuda.memory_reserved(self._gpu) - held_bytes

    def _gpu_bytes(self) -> int:
        return 0 if self._gpu is None else sys.modules["torch"].cuda.memory_reserved(self._gpu) - self._gpu_origin_bytes

    def usage(self) -> system.Usage:
        now, gpu_bytes = system.usage(), self._gpu_bytes()
        # The system's peak says nothing about us while it still stands where a host program left it.
        highest = now.peak_bytes if now.peak_bytes > self._origin.peak_bytes else now.resident_bytes
        self._peak_bytes = max(self._peak_bytes, highest - self._origin.resident_bytes + gpu_bytes)
        return system.Usage(
            max(0, now.resident_bytes - self._origin.resident_bytes + gpu_bytes),
            self._peak_bytes,
            max(0, now.private_bytes - self._origin.private_bytes + gpu_bytes),
        )

    def baseline_bytes(self) -> int:
        """What is spent before an engine opens."""
        process_bytes = _USUAL_PROCESS_BYTES + FFMPEG_BYTES * ("av" in sys.modules)
        usual_bytes = process_bytes if self.whole_process else _USUAL_GROWTH_BYTES
        return _steady(self.usage().resident_bytes - _LEEWAY_BYTES, usual_bytes)

    def machine_bytes(self, planned_bytes: int) -> int:
        """The largest plan that the machine has room for, if it replaced the present one of `planned_bytes`."""
        available = system.available_bytes(self._groups) - _MACHINE_SPARE_BYTES
        if self._gpu is not None and (free := system.gpu_available_bytes(self._gpu)) is not None:
            available = min(available, free)
        return max(0, available + min(self.usage().private_bytes, planned_bytes))
