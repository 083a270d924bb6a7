"""Byte sizes as people type and read them."""

import math
import re

from .errors import InputError

MIB = 1 << 20
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `256MiB`, `256M`, `256 mb` or `0.25GiB`. Every unit is binary; a bare number counts bytes."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise InputError(f"cannot read the size {size!r}. Write it like 256MiB or 0.5GiB")
    count = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if match[2] is None and 0 < count < MIB:
        raise InputError(f"the size {size!r} has no unit, so it would mean bytes. Write it like {count}MiB")
    if count == 0:
        raise InputError(f"the size {size!r} is zero. Write it like 256MiB, or leave it out for no ceiling")
    return count


def format_size(count: float) -> str:
    """Whole mebibytes, rounded up, so that a ceiling named in a message is enough."""
    return f"{math.ceil(count / MIB)}MiB"
