"""Names of cameras, which users choose and which must stay text."""

import re

from edge_tta_runtime.errors import InputError

UNNAMED = "camera"  # where a name is needed and none was given
LONGEST_NAME_BYTES = 64  # escaped, it still fits in a file's name


def checked_name(name: str) -> str:
    """A refusal does not repeat the name, which may be an address that was given in its place."""
    if "://" in name or not name.strip() or not name.isprintable() or len(name.encode()) > LONGEST_NAME_BYTES:
        raise InputError(f"a camera's name is printable text of 1 to {LONGEST_NAME_BYTES} bytes, and not an address")
    return name


def escaped(name: str) -> str:
    """A name as one part of a path or of an MQTT topic. Different names stay different."""
    return re.sub(r"[^\w-]", lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)
