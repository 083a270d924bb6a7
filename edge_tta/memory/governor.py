"""Decides which plan is in force, as reservations change and as memory grows tight or comes free."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace

from edge_tta_runtime import planner
from edge_tta_runtime.engine import Level, Model, Needs, Plan
from edge_tta_runtime.errors import CeilingError
from edge_tta_runtime.sizes import MIB, format_size

from . import system
from .ceiling import Ceiling
from .ledger import MARGIN_BYTES, Ledger, size_in_bytes

CHECK_SECONDS = 0.25
CALM_SECONDS = 10.0  # the machine must have had room for this long before a step up
CALM_FRAMES = 100  # a smaller reservation waits this long; frames, not seconds, so that a file's results repeat
FEW_THREADS = 4


def default_threads(limit_bytes: int) -> int:
    """Every core, unless their scratch memory would crowd learning out of a small ceiling."""
    return min(system.cores(), max(FEW_THREADS, limit_bytes // (64 * MIB)))


def same_work(first: Plan, second: Plan) -> bool:
    return replace(first, parts={}, summary="") == replace(second, parts={}, summary="")


class Governor:
    def __init__(self, model: Model, needs: Needs, threads: int | None, ceiling: Ceiling, ledger: Ledger) -> None:
        self.model, self._needs, self.ceiling, self.ledger = model, needs, ceiling, ledger
        ledger.count_cameras(needs.cameras)
        self._shrinking: dict[str, tuple[int, int]] = {}  # by name: the frame from which it may shrink, and to what
        self._machine_bytes = ceiling.machine_bytes(ledger.baseline_bytes)
        self._seen_peak_bytes = ceiling.usage().peak_bytes
        self._next_check = self._last_short = time.monotonic()
        self.threads = threads or default_threads(self.limit_bytes)
        if threads is None and self.threads > FEW_THREADS and self.smallest_ceilings()["frozen"] > self.limit_bytes:
            self.threads = FEW_THREADS  # as under the lower ceiling whose refusal may have named this one
        self._refuse_if_passed()
        try:
            self.plan = self._choose(self.ledger.fixed())
        except CeilingError:  # it names a ceiling that suits any camera, though frames that need no resizing need less
            ledger.entries["input"] = ledger.least_input_bytes
            if self.smallest_ceilings()["frozen"] > self.limit_bytes:
                raise
            self.plan = self._choose(self.ledger.fixed())

    @property
    def limit_bytes(self) -> int:
        return min(self.ceiling.explicit_bytes or self._machine_bytes, self._machine_bytes)

    def smallest_ceilings(self) -> dict[Level, int]:
        smallest = planner.smallest_ceilings(self.model, self._needs, self.ledger.fixed(), self.threads)
        return {level: size + MARGIN_BYTES for level, size in smallest.items()}

    def rank(self, plan: Plan) -> int:
        """A plan's place among all that could be chosen; the best is 0."""
        return next(n for n, other in enumerate(planner.ladder(self.model, self._needs)) if same_work(plan, other))

    def _refuse_if_passed(self) -> None:
        """Loading a PyTorch model can take more for a moment than running it does."""
        needed = self._seen_peak_bytes + 2 * MIB
        if self._seen_peak_bytes > self.limit_bytes and needed > self.smallest_ceilings()["frozen"]:
            raise CeilingError(
                f"loading {self.model.info.name} takes more than {format_size(self.limit_bytes)}. "
                f"The smallest ceiling that works is {format_size(needed)}",
                needed,
            )

    def _choose(self, fixed: Mapping[str, int], limit_bytes: int | None = None) -> Plan:
        limit_bytes = limit_bytes or self.limit_bytes
        with contextlib.suppress(CeilingError):
            return planner.choose(self.model, self._needs, limit_bytes - MARGIN_BYTES, fixed, self.threads)
        try:  # to be refused again, with the margin in the ceilings that are named
            fixed = {**fixed, "": MARGIN_BYTES + self.ledger.doubt_bytes}
            return planner.choose(self.model, self._needs, limit_bytes, fixed, self.threads)
        except CeilingError as error:
            if self.limit_bytes == self.ceiling.explicit_bytes:
                raise
            raise CeilingError(
                f"{error}. The machine or its cgroup has only {format_size(self._machine_bytes)} to spare: free some",
                error.needed_bytes,
            ) from None

    def _choose_or_leanest(self) -> Plan:
        """Once frames flow, predicting in too little room is better than not predicting."""
        return self._choose(self.ledger.fixed(), max(self.limit_bytes, self.smallest_ceilings()["frozen"]))

    def count_cameras(self, cameras: int) -> None:
        """Plan for at least so many, or raise and change nothing."""
        before = self._needs
        if cameras > before.cameras:
            self._needs = replace(before, cameras=cameras)
            self.ledger.count_cameras(cameras)
            try:
                self.plan = self._choose(self.ledger.fixed())
            except BaseException:
                self._needs = before
                self.ledger.count_cameras(before.cameras)
                raise

    def reserve(self, name: str, size: int | str, frame: int, at_once: bool = False) -> None:
        """Plan for more at once, or raise and change nothing. Less takes effect later, in case more comes back."""
        size_bytes, held_bytes = size_in_bytes(size), self.ledger.entries.get(name, 0)
        if size_bytes < held_bytes and not at_once:
            due, largest = self._shrinking.get(name, (frame + CALM_FRAMES, 0))
            self._shrinking[name] = (due, max(largest, size_bytes))
            return
        if size_bytes != held_bytes:
            self.plan = self._choose(self.ledger.fixed({name: size_bytes}))
            self.ledger.entries[name] = size_bytes
        self._shrinking.pop(name, None)

    def review(self, frame: int) -> str | None:
        """Called before every frame. Returns the reason, if `plan` was chosen afresh."""
        for name, (due, size_bytes) in self._shrinking.items():
            if frame >= due:
                del self._shrinking[name]
                self.ledger.entries[name] = size_bytes
                self.plan = self._choose_or_leanest()
                return f"the {name} needs less memory"
        now = time.monotonic()
        if now < self._next_check:
            return None
        self._next_check = now + CHECK_SECONDS
        reason = self._overrun() or self._pressure(now)
        if reason:
            self.plan = self._choose_or_leanest()
        return reason

    def _overrun(self) -> str | None:
        """The last defence, should a plan be wrong. A host program's growth may be its own, so it is left alone."""
        if not self.ceiling.whole_process:
            return None
        peak_bytes = self.ceiling.usage().peak_bytes
        risen, self._seen_peak_bytes = peak_bytes > self._seen_peak_bytes, peak_bytes
        if not risen or peak_bytes <= max(self.plan.planned_bytes, self.limit_bytes - MIB):
            return None
        excess_bytes = peak_bytes - self.plan.planned_bytes
        self.ledger.entries["unplanned"] = self.ledger.entries.get("unplanned", 0) + excess_bytes + MARGIN_BYTES
        return f"the process took {format_size(excess_bytes)} more than was planned"

    def _pressure(self, now: float) -> str | None:
        room_bytes = self.ceiling.machine_bytes(self.plan.planned_bytes)
        if room_bytes < self.plan.planned_bytes:
            leanest = self._machine_bytes < self.plan.planned_bytes  # nothing fitted last time either
            self._machine_bytes, self._last_short = max(1, room_bytes), now
            return None if leanest else "the machine is short of memory"
        limited = self.limit_bytes != self.ceiling.explicit_bytes
        if not limited or room_bytes < self._machine_bytes * 1.1:
            self._last_short = now
        elif now - self._last_short >= CALM_SECONDS:
            self._machine_bytes = room_bytes
            return "the machine has memory to spare again"
        return None
