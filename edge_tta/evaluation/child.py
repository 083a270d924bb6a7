"""A module of this package in a process of its own, so that its peak memory is its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.errors import CeilingError, EdgeTTAError, InputError

from .. import tasks

_ERRORS = {kind.exit_status: kind for kind in (InputError, CeilingError)}
_ERROR_MARK = "error: "


def task_class(bundle: str | os.PathLike[str], task: Any) -> type[tasks.Task]:
    """The class of a bundle's task, once the one that the user named is loaded."""
    if task is not None:
        tasks.find(task)
    return type(tasks.of(Bundle(bundle).info))


def importable_name(kind: type) -> str | None:
    """What a child can import a class by. None for one that was made in a script or a function."""
    if kind.__module__ == "__main__" or "." in kind.__qualname__:
        return None
    return f"{kind.__module__}:{kind.__name__}"


class Child:
    """It imports from where this process does. It fails as the command line does, with a last line and a status."""

    def __init__(
        self, module: str, arguments: Sequence[str | os.PathLike[str]], doing: str, piped: bool = False
    ) -> None:
        # Not multiprocessing: a fork would start from this process's size, and a spawn runs the caller's script again.
        self._doing, self._stack = doing, contextlib.ExitStack()
        self._said = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE if piped else None,
            stdout=subprocess.PIPE if piped else subprocess.DEVNULL,
            stderr=self._said,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            start_new_session=piped,  # Ctrl-C is then for the parent alone, which closes this one
        )

    def _taken(self) -> str:
        self._said.seek(0)
        said = self._said.read()
        self._said.truncate(0)
        return said

    def wait(self) -> None:
        """For its end. Its failure is raised here as it was there."""
        if status := self.process.wait():
            _, marked, message = self._taken().rpartition(_ERROR_MARK)
            if not marked:
                advice = "If the machine ran out of memory, give a ceiling, or compare fewer methods at once"
                message = f"{self._doing} ended with status {status}. {advice}"
            raise _ERRORS.get(status, EdgeTTAError)(message.strip())

    def close(self) -> None:
        with self._stack:
            with contextlib.suppress(BrokenPipeError), self.process:
                self.process.kill()
            sys.stderr.write(self._taken())  # its warnings

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def fail(error: Exception) -> None:
    """End a child so that its parent raises this error."""
    known = isinstance(error, EdgeTTAError)
    print(f"{_ERROR_MARK}{'' if known else f'{type(error).__name__}: '}{error}", file=sys.stderr)
    sys.exit(getattr(error, "exit_status", 1))
