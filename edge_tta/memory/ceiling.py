"""What an adapter may use, and what the system says that it holds."""

import sys
from typing import Any

from edge_tta_runtime.sizes import MIB, parse_size

from . import system

_MACHINE_SPARE_BYTES = 16 * MIB  # left to the kernel and to other programs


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

    def kernel_limit_bytes(self) -> int | None:
        """The tightest cgroup limit on the process, if it has one."""
        return min(filter(None, map(system.limit_bytes, self._groups)), default=None)

    def machine_bytes(self, planned_bytes: int) -> int:
        """The largest plan that the machine has room for, if it replaced the present one of `planned_bytes`."""
        available = system.available_bytes(self._groups) - _MACHINE_SPARE_BYTES
        # A Jetson's GPU shares the machine's memory, and counts the page cache as taken.
        if (
            self._gpu is not None
            and not (cuda := sys.modules["torch"].cuda).get_device_properties(self._gpu).is_integrated
        ):
            available = min(available, cuda.mem_get_info(self._gpu)[0])
        return max(0, available + min(self.usage().private_bytes, planned_bytes))
