"""Keeps the process's resident size near what its tensors really take.

PyTorch frees large blocks between small ones that live on. glibc can neither reuse nor return most of them, so that
ResNet-50's learning pass grows to four times its live size. Changing glibc's settings would change the host program's,
so freed pages are handed back instead, whenever a pass has outgrown its allowance.
"""

import ctypes
import mmap

_IDLE_SLACK_BYTES = 4 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE


class Allowance:
    """Trimming takes milliseconds, so it is done only when there is something to gain."""

    def __init__(self) -> None:
        self._idle_bytes = _resident_bytes() + _IDLE_SLACK_BYTES
        self._growth_bytes = self._limit_bytes = 0

    def grant(self, growth_bytes: int) -> None:
        """Let the process grow by this much from now on."""
        self._growth_bytes, self._limit_bytes = growth_bytes, _resident_bytes() + growth_bytes

    def check(self) -> None:
        if self._limit_bytes and _resident_bytes() > self._limit_bytes:
            trim()
            self._limit_bytes = max(self._limit_bytes, _resident_bytes() + self._growth_bytes // 8)

    def settle(self) -> None:
        """At the end of a pass."""
        if _resident_bytes() > self._idle_bytes:
            trim()
