"""Has the kernel refuse an allocation that nobody planned, before its memory is taken.

RLIMIT_DATA caps the private memory that a process may map. What is mapped is not what is resident, so the cap is moved
as the run goes on: it stands above what is mapped by as much as the ceiling stands above what is resident. It binds the
whole process, and so it is for the command line, not for a host program.
"""

from __future__ import annotations

import ctypes
import resource
import sys
import time
from typing import Any

import numpy as np

from edge_tta_runtime.sizes import MIB

from . import system

_FOLLOW_SECONDS = 0.25
_SAVING_BYTES = MIB  # kept back, for the state and the report
_STACK_BYTES = MIB  # of a new thread: the usual 8 would be mapped and never touched
_CACHED_STACKS = 32  # glibc keeps 40MiB of them
_LIBRARY_BYTES = 32 * MIB  # of empty tables that a library may map as it loads
_BLAS_CALLERS = 4  # threads that may multiply matrices at once


def _map_stacks(count: int) -> None:
    """The stacks of threads that have ended stay mapped, and later threads take them over."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_uint64 * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)
    threads = [ctypes.c_ulong() for _ in range(count)]
    for thread in [each for each in threads if not libc.pthread_create(ctypes.byref(each), None, libc.getpid, None)]:
        libc.pthread_join(thread, None)


def _map_blas_buffers() -> None:
    """OpenBLAS maps a large buffer for each caller on first use, touches little of it, and exits if it is refused."""
    blas = ctypes.CDLL(np.linalg._umath_linalg.__file__)  # type: ignore[attr-defined]
    if hasattr(blas, "blas_memory_alloc"):
        blas.blas_memory_alloc.restype = ctypes.c_void_p
        for buffer in [blas.blas_memory_alloc(0) for _ in range(_BLAS_CALLERS)]:
            blas.blas_memory_free(ctypes.c_void_p(buffer))


class Backstop:
    """`threads` is how many the process is expected to have, once all have started."""

    def __init__(self, threads: int) -> None:
        _map_stacks(min(threads, _CACHED_STACKS))
        _map_blas_buffers()
        self._threads, self._armed = threads, True
        self._original = resource.getrlimit(resource.RLIMIT_DATA)
        self._limit_bytes, self._due = 0, 0.0
        self._library_bytes = system.status("RssFile")[0] << 10  # no weight is resident yet
        sys.addaudithook(self._make_room_for_library)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def follow(self, ceiling_bytes: int, weight_bytes: int) -> None:
        """Move the cap. `weight_bytes` of the bundle's mapping may become resident, which the cap does not count."""
        mapped, private, files, threads = system.status("VmData", "RssAnon", "RssFile", "Threads")
        resident_bytes = (private << 10) + max(files << 10, self._library_bytes + weight_bytes)
        stacks_bytes = max(0, self._threads - max(threads, _CACHED_STACKS)) * _STACK_BYTES
        self._set((mapped << 10) + max(0, ceiling_bytes - _SAVING_BYTES - resident_bytes) + stacks_bytes)
        self._due = time.monotonic() + _FOLLOW_SECONDS

    def _set(self, limit_bytes: int) -> None:
        soft, hard = self._original
        if self._armed:
            self._limit_bytes = limit_bytes if soft == resource.RLIM_INFINITY else min(limit_bytes, soft)
            resource.setrlimit(resource.RLIMIT_DATA, (self._limit_bytes, hard))

    def _make_room_for_library(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[1] and self._limit_bytes:  # only an extension module comes with its file
            self._set(self._limit_bytes + _LIBRARY_BYTES)
            self._due = 0.0

    def lift(self) -> None:
        """For good, so that the state can be saved whatever was refused."""
        self._armed = False
        resource.setrlimit(resource.RLIMIT_DATA, self._original)
