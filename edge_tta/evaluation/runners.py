"""Methods at work, here or in a child process. They hand back raw outputs, and all decoding is the caller's."""

import os
import pickle
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import EdgeTTAError
from edge_tta_runtime.info import Array, ModelInfo

from .. import api, tasks
from ..methods.batches import count, take
from ..models.names import is_bundle
from .child import Child, fail


class Runner:
    """A method in this process."""

    def __init__(self, model: Any, task: Any, method: Any, options: Mapping[str, Any]) -> None:
        if is_bundle(model):
            if task is not None:
                tasks.find(task)  # a user's class must be loaded before a bundle can name it
            self._adapter = api.load(model, method, **options)
        else:
            self._adapter = api.wrap(model, method, task=task, **options)
        self._seconds = 0.0

    def describe(self) -> tuple[ModelInfo, tasks.Settings]:
        return replace(self._adapter.info, prepared={}), self._adapter.task.settings

    def outputs(self, frames: Batch, batch: int, timed: bool = True) -> list[Array]:
        """Each frame's `logits`, fed `batch` frames at a time."""
        start = time.perf_counter()
        parts = [self._adapter(take(frames, slice(at, at + batch))).logits for at in range(0, count(frames), batch)]
        self._seconds += timed * (time.perf_counter() - start)
        return [np.asarray(logits) for part in parts for logits in part]

    def report(self) -> dict[str, Any]:
        return self._adapter.report() | {"seconds": self._seconds}

    def close(self) -> None:
        self._adapter.close()


class Worker:
    """A `Runner` in a child process, with the same methods."""

    def __init__(self, model: Any, task: Any, method: Any, options: Mapping[str, Any]) -> None:
        self._child = Child(__name__, (), f"the process that ran {method}", piped=True)
        try:
            self._call("open", model, task, method, {**options, "whole_process": True})
        except BaseException:
            self.close()
            raise

    def _call(self, name: str, *arguments: Any) -> Any:
        process = self._child.process
        assert process.stdin and process.stdout
        try:
            pickle.dump((name, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            self._child.wait()
            raise EdgeTTAError("a method ended its process before the last frame") from error

    def describe(self) -> tuple[ModelInfo, tasks.Settings]:
        return self._call("describe")

    def outputs(self, frames: Batch, batch: int, timed: bool = True) -> list[Array]:
        # Frames cross a batch at a time, so that the child's peak holds no more of them than a live run's would.
        parts = (take(frames, slice(at, at + batch)) for at in range(0, count(frames), batch))
        return [logits for part in parts for logits in self._call("outputs", part, batch, timed)]

    def report(self) -> dict[str, Any]:
        return self._call("report")

    def close(self) -> None:
        self._child.close()


def _serve() -> None:
    """The child's side of a `Worker`."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a method that prints must not write into the replies

    def reply(value: Any) -> None:
        pickle.dump(value, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    runner = Runner(*pickle.load(sys.stdin.buffer)[1])
    reply(None)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, arguments = pickle.load(sys.stdin.buffer)
        reply(getattr(runner, name)(*arguments))


if __name__ == "__main__":
    try:
        _serve()
    except Exception as error:
        fail(error)
