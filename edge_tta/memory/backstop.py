"""Has the kernel refuse an allocation that nobody planned, before its memory is taken.

RLIMIT_DATA caps the private memory that a process may map. What is mapped is not what is resident, so the cap is moved
as the run goes on: it stands above what is mapped by as much as the ceiling stands above what is resident. It binds the
whole process, and so it is for the command line, not for a host program.
"""

import contextlib
import ctypes
import resource
import threading
import time
from importlib.machinery import ExtensionFileLoader
from typing import Any

import numpy as np

from edge_tta_runtime.sizes import MIB

from . import system

_FOLLOW_SECONDS = 0.25
_SAVING_BYTES = MIB  # kept back, for the state and the report
_STACK_BYTES = MIB  # of a new thread: the usual 8 would be mapped and never touched
_CACHED_STACKS = 32  # glibc keeps 40MiB of them
_LIBRARY_BYTES = 32 * MIB  # of empty tables that a library may map as it loads
_BLAS_SIDE = 104  # a smaller product needs no buffer
_BLAS_SECONDS = 0.02  # several time slices, so that two products overlap on one core too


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
    """OpenBLAS maps a large buffer for each caller at a time, touches little of it, and exits if it is refused."""
    square, until = np.ones((_BLAS_SIDE, _BLAS_SIDE), np.float32), time.monotonic() + _BLAS_SECONDS

    def multiply() -> None:
        while time.monotonic() < until:
            square @ square

    learner = threading.Thread(target=multiply)  # the one thread that may multiply while this one does
    learner.start()
    multiply()
    learner.join()


class Backstop:
    """`threads` is how many the process is expected to have, once all have started."""

    def __init__(self, threads: int) -> None:
        _map_stacks(min(threads, _CACHED_STACKS))
        _map_blas_buffers()
        self._threads, self._armed = threads, True
        self._original = resource.getrlimit(resource.RLIMIT_DATA)
        self._followed, self._due = (0, 0), 0.0
        self._library_bytes = system.status("RssFile")[0] << 10  # no weight is resident yet
        self._lock, self._extra_bytes = threading.RLock(), 0
        self._patches = contextlib.ExitStack()
        self._make_room(ExtensionFileLoader, "create_module", _LIBRARY_BYTES)
        self._make_room(ExtensionFileLoader, "exec_module", _LIBRARY_BYTES)
        # A thread that is refused its first frame dies in silence, and `start` waits for it for ever.
        self._make_room(threading.Thread, "start", 2 * _STACK_BYTES)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def follow(self, ceiling_bytes: int, weight_bytes: int) -> None:
        """Move the cap. `weight_bytes` of the bundle's mapping may become resident, which the cap does not count."""
        with self._lock:
            self._followed, self._due = (ceiling_bytes, weight_bytes), time.monotonic() + _FOLLOW_SECONDS
            mapped, private, files, threads = system.status("VmData", "RssAnon", "RssFile", "Threads")
            resident_bytes = (private << 10) + max(files << 10, self._library_bytes + weight_bytes)
            stacks_bytes = max(0, self._threads - max(threads, _CACHED_STACKS)) * _STACK_BYTES
            room_bytes = max(0, ceiling_bytes - _SAVING_BYTES - resident_bytes) + stacks_bytes + self._extra_bytes
            limit_bytes, (soft, hard) = (mapped << 10) + room_bytes, self._original
            if self._armed and ceiling_bytes:
                limit_bytes = limit_bytes if soft == resource.RLIM_INFINITY else min(limit_bytes, soft)
                resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, hard))

    def _widen(self, extra_bytes: int) -> None:
        with self._lock:
            self._extra_bytes += extra_bytes
            self.follow(*self._followed)

    def _make_room(self, owner: type, name: str, extra_bytes: int) -> None:
        """Raise the cap while that method runs, and no longer: any other allocation could take the room."""
        method = getattr(owner, name)

        def with_room(*arguments: Any) -> Any:
            try:
                self._widen(extra_bytes)
                return method(*arguments)
            finally:
                self._widen(-extra_bytes)

        setattr(owner, name, with_room)
        self._patches.callback(setattr, owner, name, method)

    def lift(self) -> None:
        """For good, so that the state can be saved whatever was refused."""
        with self._lock:
            self._armed = False
            resource.setrlimit(resource.RLIMIT_DATA, self._original)
        self._patches.close()
