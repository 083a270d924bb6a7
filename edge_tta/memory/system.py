"""The operating system's figures: what this process holds, and what memory and processor time is left for it."""

import ctypes
import gc
import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
_CPU_FILES_V1 = ("cpu.cfs_quota_us", "cpu.cfs_period_us")


class Usage(NamedTuple):
    resident_bytes: int
    peak_bytes: int
    private_bytes: int  # resident, less the pages of files, which the system can take back


class Cgroup(NamedTuple):
    limit: Path
    usage: Path
    prefix: str  # of the fields in memory.stat that count children too


def _field(text: str, name: str) -> int:
    start = text.index(f"\n{name}") + len(name) + 1
    return int(text[start : start + 40].split(None, 1)[0])


def _read(path: Path) -> str:
    return "\n" + path.read_bytes().decode(errors="replace")


_EARLIER_MAPS = frozenset(re.findall(r" (/.*)", _read(PROC / "self/maps")))


def usage() -> Usage:
    return Usage(*(size << 10 for size in status("VmRSS", "VmHWM", "RssAnon")))


def resident_bytes() -> int:
    return usage().resident_bytes


def peak_bytes() -> int:
    return usage().peak_bytes


def _folders(controller: str) -> Iterator[tuple[str, Path]]:
    """This process's cgroups and their parents, with the type of the file system that each is on."""
    if not (PROC / "self/cgroup").exists():
        return
    paths = {}
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for root, point, kind in re.findall(
        r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) ", _read(PROC / "self/mountinfo")
    ):
        if kind in paths:
            # A container may have only its own group mounted, while it is still told the host's path to it.
            inside = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from ((kind, point / folder) for folder in (inside, *inside.parents))


def cores() -> int:
    """How many threads can run at once. More than a cgroup's quota allows would only be throttled."""
    found = len(os.sched_getaffinity(0))
    for kind, folder in _folders("cpu"):
        files = [folder / name for name in (["cpu.max"] if kind == "cgroup2" else _CPU_FILES_V1)]
        if files[0].exists():
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota not in ("max", "-1"):
                found = min(found, math.ceil(int(quota) / int(period)))
    return found


def cgroups() -> list[Cgroup]:
    """Every group whose memory limit binds this process. Stock Raspberry Pi OS has none."""
    found = []
    for kind, folder in _folders("memory"):
        if kind == "cgroup":
            found.append(Cgroup(folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes", "total_"))
        else:  # past memory.high a process is not killed, but it all but stops
            found += [Cgroup(folder / name, folder / "memory.current", "") for name in ("memory.max", "memory.high")]
    return [group for group in found if group.limit.exists()]


def limit_bytes(group: Cgroup) -> int | None:
    """None for a limit that is not under the machine's memory."""
    limit = group.limit.read_text().strip()
    return int(limit) if limit != "max" and int(limit) < _field(_read(PROC / "meminfo"), "MemTotal:") << 10 else None


def available_bytes(groups: list[Cgroup]) -> int:
    """What the process can still take before the machine, or one of its groups, runs out."""
    available = _field(_read(PROC / "meminfo"), "MemAvailable:") << 10
    for group in groups:
        if limit := limit_bytes(group):
            counts = _read(group.usage.with_name("memory.stat"))
            cache = sum(_field(counts, f"{group.prefix}{age}_file ") for age in ("active", "inactive"))
            available = min(available, limit - int(group.usage.read_text()) + cache)
    return available


def status(*names: str) -> list[int]:
    """Fields of /proc/self/status, all read at one moment. Sizes are in kibibytes."""
    text = _read(PROC / "self/status")
    return [_field(text, f"{name}:") for name in names]


def release() -> None:
    """Hand freed memory back to the system, which glibc would otherwise keep for the process."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_libraries() -> None:
    """Python never unloads a library, but the pages of those loaded after this module can go until next used."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", _read(PROC / "self/smaps")):
        found = re.match(r"(\w+)-(\w+) r-[-x]p \S+ \S+ \d+ +(/.*\.so[.\d]*)\n", mapping)
        # A page that the loader has patched is anonymous, and would be lost; any other is read from its file again.
        if found and found[3] not in _EARLIER_MAPS and not _field(mapping, "Anonymous:") + _field(mapping, "Swap:"):
            start, end = int(found[1], 16), int(found[2], 16)
            advise(start, end - start, mmap.MADV_DONTNEED)
