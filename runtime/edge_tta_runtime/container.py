"""The file layout that bundles and state files share: a checksummed JSON header, then checksummed arrays."""

import errno
import fcntl
import json
import math
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from . import _cpu  # type: ignore[attr-defined]
from .errors import EdgeTTAError, InputError
from .info import Array

_PREFIX = struct.Struct("<8sIIQ")  # magic, version, header CRC-32, header length
_PAGE = 1 << 16  # the largest page that 64-bit Arm kernels use
_READ_BYTES = 1 << 18
_MAX_HEADER_BYTES = 64 << 20
_DTYPES = {"bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"}


class Format(NamedTuple):
    magic: bytes
    version: int
    noun: str
    mend: str


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _locked(partial: Path) -> IO[bytes]:
    """Open it empty, once no other writer has it. A fixed name means that crashes leave one such file at most."""
    while True:
        file = os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb")
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), partial.stat()):
                file.truncate(0)
                return file
        file.close()  # the writer before us has moved it into place


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write beside `path` and move into place, so that a crash or a full disk leaves the old file whole."""
    target = Path(path).resolve()
    if (target.exists() and not target.is_file()) or not target.parent.is_dir():
        raise InputError(f"cannot write {path}: give the name of an ordinary file, in a folder that exists")
    partial = target.with_name(f".{target.name}.partial")
    try:
        with _locked(partial) as file:
            try:
                if target.exists():
                    os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        mend = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise EdgeTTAError(f"cannot write {path}: {error.strerror}. {mend} another path") from error


def write(path: str | os.PathLike[str], form: Format, meta: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    flat = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in arrays.items()}
    table: dict[str, list[Any]] = {}
    end = 0
    for name, array in arrays.items():
        end = _round_up(end, 64)
        table[name] = [array.dtype.name, array.shape, end, zlib.crc32(flat[name].data)]
        end += array.nbytes
    header = json.dumps({"meta": meta, "arrays": table}, separators=(",", ":")).encode()
    start = _round_up(_PREFIX.size + len(header), _PAGE)
    with atomic_write(path) as file:
        file.write(_PREFIX.pack(form.magic, form.version, zlib.crc32(header), len(header)) + header)
        for name, data in flat.items():
            file.write(bytes(start + table[name][2] - file.tell()))
            file.write(data.data)


class Container:
    """An open file: `meta`, and `arrays` as read-only views of one mapping. Checking it leaves no page resident."""

    def __init__(self, path: str | os.PathLike[str], form: Format) -> None:
        self._name = f"{form.noun} {path}"
        try:
            if Path(path).exists() and not Path(path).is_file():
                raise InputError(f"{path} is not a file. {form.mend}")
            with open(path, "rb") as file:
                self._read(file, path, form)
        except OSError as error:
            raise InputError(f"cannot read the {form.noun} {path}: {error.strerror}. Check the path") from error
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"the {form.noun} {path} is damaged or cut short ({error}). {form.mend}") from error

    def _read(self, file: IO[bytes], path: str | os.PathLike[str], form: Format) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._stamp_now()
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(form.magic):
            raise InputError(f"{path} is not an edge-tta {form.noun}. {form.mend}")
        _, self.version, checksum, length = _PREFIX.unpack(prefix)
        if not 1 <= self.version <= form.version:
            raise InputError(
                f"{path} has format version {self.version} and this edge-tta reads up to {form.version}. "
                "Upgrade edge-tta"
            )
        header = file.read(length) if length <= _MAX_HEADER_BYTES else b""
        if zlib.crc32(header) != checksum:
            raise ValueError("the header fails its checksum")
        content = json.loads(header)
        self.meta: dict[str, Any] = dict(content["meta"])
        self.checksum: int = checksum
        self.arrays: dict[str, Array] = {}
        self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._guard = _cpu.MappingGuard(np.frombuffer(self._map, np.uint8).ctypes.data, len(self._map))
        self._checksums: dict[str, tuple[int, int, int]] = {}  # by array: where it starts and ends, and its CRC-32
        start = end = _round_up(_PREFIX.size + length, _PAGE)
        for name, (dtype, shape, offset, expected) in content["arrays"].items():
            if dtype not in _DTYPES or min(shape, default=0) < 0 or start + offset < end or offset % 64:
                raise ValueError(f"the entry of {name!r} is impossible")
            array = np.frombuffer(self._map, dtype, math.prod(shape), start + offset).reshape(shape)
            end = start + offset + array.nbytes
            self.arrays[name], self._checksums[name] = array, (start + offset, end, expected)
        if damaged := self._first_damaged():
            raise ValueError(f"{damaged} fails its checksum")

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _first_damaged(self) -> str | None:
        for name, (start, end, expected) in self._checksums.items():
            found = 0
            for offset in range(start, end, _READ_BYTES):
                found = zlib.crc32(os.pread(self._descriptor, min(_READ_BYTES, end - offset), offset), found)
            if found != expected:
                return repr(name)
        return None

    def check(self) -> None:
        """Raise if the file has been written over, in which case whatever was just computed from `arrays` is wrong."""
        stamp = self._stamp_now()
        if self._guard.tripped() or (stamp != self._stamp and self._first_damaged()):
            raise EdgeTTAError(
                f"the {self._name} was overwritten while in use. Start again; "
                "to update it without a stop, copy the new file beside it and `mv` that into place"
            )
        self._stamp = stamp  # it was only touched

    def release(self) -> None:
        """Return the mapped pages to the system. The arrays stay valid, and are read again when touched."""
        self._map.madvise(mmap.MADV_DONTNEED)
