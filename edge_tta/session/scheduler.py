"""When and where learning jobs run: in line with the frames, or beside them."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

_BURST_SECONDS = 1.0  # unused budget is kept up to this much, so that a quiet hour does not pay for a long stall
_PATIENCE_SECONDS = 1.0  # a camera that has not asked again within this long no longer wants a turn

Job = Callable[[], Any]
Commit = Callable[[Any], None]


class _Pending(NamedTuple):
    owner: Hashable
    future: Future[Any]
    commit: Commit | None


def yield_to_serving() -> None:
    # Threads that this one starts inherit its priority, so the learning pass's workers give way too.
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class UpdateScheduler:
    """Runs the jobs of all cameras one at a time, keeping their share of all compute time under `budget`.

    A job only computes. What it returns is committed by the thread that serves, so no answer sees half of an update.
    """

    def __init__(self, budget: float, background: bool) -> None:
        self.budget = budget
        self.seconds = 0.0
        self.inline_seconds = 0.0  # the part of `seconds` that held predictions up
        self._credit_seconds = 0.0
        self._thread = ThreadPoolExecutor(1, "edge-tta-learner", yield_to_serving) if background else None
        self._pending: _Pending | None = None
        self._claims: dict[Hashable, tuple[float, float]] = {}  # by owner: gain owed, and when it last asked

    def served(self, seconds: float) -> None:
        """Earn time for learning from time spent on predictions."""
        if self.budget < 1:
            earned = seconds * self.budget / (1 - self.budget)
            self._credit_seconds = min(self._credit_seconds + earned, _BURST_SECONDS)

    def submit(self, owner: Hashable, job: Job, commit: Commit | None = None, gain: float = 1.0) -> bool:
        """Run `job`, unless another is at work, the budget is spent, or another owner is owed more gain."""
        now = time.monotonic()
        self._claims = {key: claim for key, claim in self._claims.items() if now - claim[1] < _PATIENCE_SECONDS}
        self._claims[owner] = self._claims.get(owner, (0.0, now))[0] + gain, now
        is_busy = self._pending is not None or (self.budget < 1 and self._credit_seconds <= 0)
        if is_busy or self._claims[owner] < max(self._claims.values()):
            return False
        # Smooth weighted round robin: a turn costs what everybody has been owed since the last one.
        self._claims[owner] = self._claims[owner][0] - sum(owed for owed, _ in self._claims.values()), now
        if self._thread is not None:
            self._pending = _Pending(owner, self._thread.submit(self._timed, job), commit)
            return True
        outcome = self._timed(job)
        self.inline_seconds = self.seconds
        if commit is not None:
            commit(outcome)
        return True

    def _timed(self, job: Job) -> Any:
        start = time.perf_counter()
        outcome = job()
        spent = time.perf_counter() - start
        self.seconds += spent
        self._credit_seconds -= spent
        return outcome

    def collect(self) -> None:
        """Commit the job in the background if it has finished, or raise what it raised. Called between frames."""
        if self._pending is not None and self._pending.future.done():
            self.wait()

    def wait(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            outcome = pending.future.result()
            if pending.commit is not None:
                pending.commit(outcome)

    def abandon(self, owner: Hashable | None = None) -> None:
        """Wait for the job of `owner`, or of anyone, and drop its outcome: the state that it began from is going."""
        if self._pending is not None and owner in (None, self._pending.owner):
            self._pending.future.exception()
            self._pending = None

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
