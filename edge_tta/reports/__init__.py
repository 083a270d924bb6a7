"""Reports of `run`, `profile` and `eval`. Each is a plain dictionary, shown as a table, as JSON or as a web page."""

import json
import os
from pathlib import Path
from typing import Any

from edge_tta_runtime.container import atomic_write
from edge_tta_runtime.errors import InputError

from .figures import Report
from .terminal import table

__all__ = ["check_path", "table", "to_json", "write"]


def check_path(path: str | os.PathLike[str]) -> None:
    """Refuse a report's path before the work that it is to describe."""
    if Path(path).suffix.lower() not in (".html", ".htm", ".json"):
        raise InputError(f"cannot tell what kind of report {path} should be. End its name with .html or .json")
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise InputError(f"cannot write {path}: give a file name in a folder that exists")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(report: Report) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(json.loads(json.dumps(report, default=_plain), parse_constant=lambda _: None), indent=2) + "\n"


def write(path: str | os.PathLike[str], report: Report) -> None:
    """Write JSON or a self-contained page, as the name's ending says."""
    check_path(path)
    if Path(path).suffix.lower() == ".json":
        text = to_json(report)
    else:
        from .pages import page

        text = page(report)
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))
