"""What users are told: events and gauges, with none repeated faster than a person could read them."""

from collections.abc import Callable
from typing import Any

from ..base import Context
from .glance import Glance

_STANDING = 32  # frames for which a verdict must stand
_ONE_CHANGE = 64  # frames within which two signs of change are taken for one
_FAULT_RUNS = {"blank": 1, "garbled": 1, "frozen": 30}  # codecs repeat a few frames in the normal course
_QUIET = 300  # frames; a fault that comes and goes is reported no more often


class News:
    def __init__(self, context: Context, starved_after: int) -> None:
        self._context, self._starved_after = context, starved_after
        self._frames = self._refusals = self._against = self._fault_run = 0
        self._quiet_until: dict[str, int] = {}
        self._adapted, self._digest, self._fault = False, b"", ""
        context.gauges.clear()
        context.gauges["gate"] = 0.0

    def _tell(self, topic: str, quiet: int, kind: str, message: str) -> None:
        if self._frames >= self._quiet_until.get(topic, 0):
            self._quiet_until[topic] = self._frames + quiet
            self._context.event(kind, message)

    def is_sound(self, seen: Glance) -> bool:
        """Whether a frame is a picture, and a new one."""
        digest = seen.layout.tobytes() + seen.signature.tobytes()
        fault = seen.fault or ("frozen" if digest == self._digest else "")
        self._fault_run = self._fault_run + 1 if fault == self._fault else 1
        self._digest, self._fault = digest, fault
        if self._fault_run == _FAULT_RUNS.get(fault):
            self._tell(fault, _QUIET, "bad_frame", f"the picture is {fault}; nothing is learnt from it")
        return not fault

    def answered(self, adapted: bool) -> None:
        self._frames += 1
        self._context.gauges["gate"] += (adapted - self._context.gauges["gate"]) / 16
        self._against = 0 if adapted == self._adapted else self._against + 1
        if self._against >= _STANDING:
            self._adapted = adapted
            if adapted:
                self._context.event("shift", "the input has shifted, and the adapted model answers")
            else:
                self._context.event("clear", "adaptation shows no gain, so the frozen model answers")

    def change(self, is_known: bool) -> None:
        self._tell("change", _ONE_CHANGE, "change", "conditions changed" + ", to ones seen before" * is_known)

    def scores(self, before: float, after: float) -> None:
        self._context.gauges.update(rehearsal_before=before, rehearsal_after=after)

    def rehearsed(self, before: float, after: float, steps: int, seconds: float) -> None:
        gain = f"agreement with the clear view's answers rose from {before:.0%} to {after:.0%}"
        self._context.event("rehearsal", f"{gain}, in {steps} steps and {seconds:.1f} s")

    def learn(self, job: Callable[[], Any], commit: Callable[[Any], None], gain: float = 1.0) -> bool:
        """`Context.learn`, with an event if it is refused for long."""
        is_taken = self._context.learn(job, commit, gain)
        self._refusals = 0 if is_taken else self._refusals + 1
        if self._refusals == self._starved_after:
            self._context.event(
                "starved",
                f"learning has had no turn for {self._refusals} frames. Raise adapt_budget, or lower the frame rate",
            )
        return is_taken
