"""Keeps the passwords in camera addresses out of everything that is shown or saved."""

from __future__ import annotations

import re

# Up to the last "@": people paste passwords with "@", "/" and "#" in them, unescaped.
_LOGIN = re.compile(r"(?<=://)\S*@|(?<=:/)[^\s/:]*:\S*@")
_SECRET_FIELD = re.compile(
    r"((?:pass(?:word|wd|phrase)?|pwd|pas|token|key|secret|auth|sig(?:nature)?)=)[^&\s'\"]+", re.I
)
_ADDRESS = re.compile(r"\w:/\S+")


def redact(text: str) -> str:
    """`text` with the login, and any password or token field, of each address in it replaced by `***`."""
    return _ADDRESS.sub(lambda address: _SECRET_FIELD.sub(r"\1***", _LOGIN.sub("***@", address[0])), text)


def redact_address(address: str) -> str:
    """The same for a string that is one whole address, whose password may then hold spaces too."""
    return redact(re.sub(r"(?<=://).*@", "***@", address, flags=re.DOTALL))
