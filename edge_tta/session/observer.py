"""Learning from frames that something else has answered, in a thread that the host never waits for."""

import threading
from collections.abc import Callable, Hashable

from .scheduler import yield_to_serving


class Observer:
    """Runs each camera's newest piece of work, in the order in which the cameras began to wait."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._thread: threading.Thread | None = None
        self._busy = self._closed = False

    def offer(self, camera: Hashable, work: Callable[[], object]) -> None:
        """Returns at once. Raises what earlier work raised."""
        with self._changed:
            self._raise_failure()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="edge-tta-observer", daemon=True)
                self._thread.start()
            self._waiting[camera] = work
            self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._busy))
            self._raise_failure()

    def close(self) -> None:
        with self._changed:
            self._closed, self._waiting = True, {}
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _work(self) -> None:
        yield_to_serving()
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                work, self._busy = self._waiting.pop(next(iter(self._waiting))), True
            try:
                work()
            except Exception as error:
                self._failure = error
            del work  # and its frame
