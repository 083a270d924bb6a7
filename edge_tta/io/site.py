"""A site file: TOML that describes one box and its cameras. Every fault in it is named by its line."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from edge_tta_runtime.errors import InputError

LARGEST_BYTES = 64 << 10
Keys = tuple[str, ...]  # the way to a value, such as ("cameras", "gate", "source")


def _holds(table: Any, keys: Keys) -> bool:
    return not keys or (isinstance(table, dict) and keys[0] in table and _holds(table[keys[0]], keys[1:]))


class SiteFile:
    """`settings` holds its top-level keys, and `cameras` each `[cameras.NAME]` table."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                data = file.read(LARGEST_BYTES + 1)
            if len(data) > LARGEST_BYTES:
                raise InputError(f"{path} is over {LARGEST_BYTES >> 10}KiB, too large for a site file. Check the path")
            self._text = data.decode("utf-8-sig")
            self.settings = tomllib.loads(self._text + "\n")
        except OSError as error:
            raise InputError(f"cannot read the site file {path}: {error.strerror}. Check the path") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            cause, _, place = str(error).rpartition(" (at ")
            line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else self._text.rstrip().count("\n") + 1
            raise InputError(f"{path}, line {line}: this is not TOML ({cause}). Text goes in quotes") from None
        self.cameras: dict[str, dict[str, Any]] = self.settings.pop("cameras", {})
        mend = "give each camera a table of its own, headed like [cameras.gate]"
        if not isinstance(self.cameras, dict):
            raise self.error(("cameras",), mend)
        for name, table in self.cameras.items():
            if not isinstance(table, dict):
                raise self.error(("cameras", name), mend)

    def error(self, keys: Keys, message: str) -> InputError:
        """`tomllib` keeps no positions, so the file is read again, a line more each time, until the value appears."""
        lines, start = self._text.split("\n"), 1
        for count in range(1, len(lines) + 1):
            with contextlib.suppress(tomllib.TOMLDecodeError):  # in the middle of a value of several lines
                if _holds(tomllib.loads("\n".join([*lines[:count], ""])), keys):
                    break
                start = count + 1
        return InputError(f"{self.path}, line {start}: {message}")

    @contextlib.contextmanager
    def at(self, keys: Keys) -> Iterator[None]:
        """An `InputError` in this block is the fault of that value."""
        try:
            yield
        except InputError as error:
            raise self.error(keys, str(error)) from None

    def place(self, text: str) -> str:
        """A relative path starts from the site file's folder. Whatever is no path is left as it is."""
        is_path = not (text == "-" or text.isdecimal() or ":" in text.partition("/")[0])
        return os.path.join(os.path.dirname(self.path), os.path.expanduser(text)) if is_path else text


def as_text(value: Any) -> str:
    """A value as it would be typed after an option, with each `${NAME}` taken from the environment."""

    def variable(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(f"the environment variable {found[1]} is not set")
        return os.environ[found[1]]

    if isinstance(value, dict):
        raise InputError("a single value belongs here, not a table")
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else str(value).lower()
