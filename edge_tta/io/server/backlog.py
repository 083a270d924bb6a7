"""The requests that a server holds, from their first byte to their answer: which goes next, and which has to leave."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

STALL_SECONDS = 0.5  # an upload that has taken longer is the first to give way


class Refusal(Exception):
    """What a client is told in place of a result."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Request:
    camera: str
    respond: Callable[[dict[str, Any] | Refusal], None]  # with the frame's record, in the listener's thread
    size: int = 0  # bytes of its body so far
    began: float = field(default_factory=time.monotonic)
    picture: bytes | None = None  # once all of it has come
    arrived: float = 0.0


class Backlog:
    """Cameras share the server's time equally, and the camera that holds most is the one refused when it is full.

    All names that are not in `cameras` count as one camera, so a client gains nothing by making names up.
    """

    def __init__(self, most_requests: int, most_bytes: int) -> None:
        self.most_requests, self.most_bytes = most_requests, most_bytes
        self.cameras: Container[str] = ()
        self._held: dict[Request, None] = {}  # oldest first
        self._bytes = 0
        self._taken: Request | None = None
        # Start-time fair queueing: each camera's seconds of service, and those of the camera that was served last.
        self._served: dict[str | None, float] = {}
        self._clock = self._taken_at = 0.0
        self._changed = threading.Condition()

    def _owner(self, request: Request) -> str | None:
        return request.camera if request.camera in self.cameras else None

    def _waiting(self) -> list[Request]:
        return [request for request in self._held if request.picture is not None and request is not self._taken]

    def _of_the_busiest(self, requests: list[Request], weight: Callable[[Request], int]) -> Request:
        """Its oldest, since a camera's newest picture is the one that matters."""
        shares: Counter[str | None] = Counter()
        for request in requests:
            shares[self._owner(request)] += weight(request)
        return max(requests, key=lambda request: shares[self._owner(request)])

    def grow(self, request: Request, size: int) -> list[Request]:
        """Count more of a body. Returns those that had to leave for it, which may include itself."""
        left = []
        with self._changed:
            self._held[request] = None
            request.size += size
            self._bytes += size
            while self._bytes > self.most_bytes:
                others, now = [each for each in self._held if each is not self._taken], time.monotonic()
                stalled = [each for each in others if each.picture is None and now - each.began > STALL_SECONDS]
                left.append(stalled[0] if stalled else self._of_the_busiest(others, lambda each: each.size))
                self.drop(left[-1])
        return left

    def put(self, request: Request, picture: bytes) -> list[Request]:
        """Have it wait for its turn. Returns those that had to leave for it."""
        with self._changed:
            request.picture, request.arrived = picture, time.monotonic()
            waiting = self._waiting()
            left = [self._of_the_busiest(waiting, lambda each: 1)] if len(waiting) > self.most_requests else []
            for each in left:
                self.drop(each)
            self._changed.notify()
        return left

    def drop(self, request: Request) -> None:
        """Forget a request, unless it is being answered."""
        with self._changed:
            if request in self._held and request is not self._taken:
                del self._held[request]
                self._bytes -= request.size
                request.picture = None

    def _due(self, request: Request) -> float:
        return max(self._clock, self._served.get(self._owner(request), 0.0))

    def take(self, seconds: float) -> Request | None:
        """The next to answer, if one comes in time. Call `finish` after it."""
        with self._changed:
            self._taken = min(self._changed.wait_for(self._waiting, seconds), key=self._due, default=None)
            if self._taken is not None:
                self._clock, self._taken_at = self._due(self._taken), time.monotonic()
            return self._taken

    def finish(self, request: Request) -> None:
        with self._changed:
            self._served[self._owner(request)] = self._clock + time.monotonic() - self._taken_at
            self._taken = None
            self.drop(request)
