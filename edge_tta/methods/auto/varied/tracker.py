"""Following a stream from one condition to the next, and back to those that it has been in before."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from edge_tta_runtime.info import Array

from ..config import Config
from .changes import Alarm
from .condition import VariedCondition
from .scenes import Novelty

_NOTICEABLE = 1.5  # in spreads between scenes: a smaller change is followed, but not reported
_LASTING = 100  # frames; a condition that was shorter is more likely one odd scene


def _fitting(conditions: Sequence[VariedCondition], signature: Array, scenes: float) -> VariedCondition | None:
    """The one that best explains the mean signature of some scenes, if any does."""
    misfits = {each: each.profile.misfit(signature, scenes) for each in conditions}
    return min((each for each in conditions if misfits[each] < math.inf), key=misfits.__getitem__, default=None)


class Tracker:
    """`successor` makes a new condition to follow one that has ended. `report` is told whether a change is a return."""

    def __init__(
        self,
        conditions: Sequence[VariedCondition],
        config: Config,
        successor: Callable[[VariedCondition], VariedCondition],
        report: Callable[[bool], None],
    ) -> None:
        self.current, *self.earlier = conditions
        self.likeliest: VariedCondition | None = (
            self.current
        )  # for the latest keyframe; None if it is like none of them
        self._reported, self._is_confirmed = self.current.profile, True
        self._config, self._successor, self._report = config, successor, report
        self._alarm, self._arrival = Alarm(), 0  # the current condition's count of frames when it was moved to
        self._scenes = 0.0  # since then

    def follow(self, signature: Array, keyframe: Novelty) -> bool:
        """Whether the keyframe surely belongs to `current`, which this may have changed."""
        weight = 1.0 if keyframe.is_cut or not keyframe.is_new else self._config.movement
        # Looking at the same thing again is no new evidence, until it has lasted long enough to be a condition itself.
        if self.current.profile.scenes and (keyframe.is_new or keyframe.still_frames >= _LASTING):
            is_brief = self.current.frames - self._arrival < 4 * self._scenes  # as photographs are
            self._alarm.add(self.current.profile, signature, 3.0 if is_brief and keyframe.is_cut else 6.0, weight)
            self._scenes += weight
            if keyframe.has_jumped:
                self._choose(signature, 1.0)
            elif self._alarm.level >= 1:
                self._choose(*self._alarm.since_change())
        if self._alarm.level >= 0.5:
            self.likeliest = _fitting((self.current, *self.earlier), signature, 1)
            return False
        if keyframe.is_new or not self.current.profile.scenes:
            self.current.profile.add(signature, weight)
        if not self._is_confirmed:
            self._confirm()
        self.likeliest = self.current
        return True

    def _choose(self, signature: Array, scenes: float) -> None:
        new = _fitting((self.current, *self.earlier), signature, scenes) or self._successor(self.current)
        if new is self.current:
            self._alarm = Alarm(self._alarm.scenes)
        else:
            self._move_to(new)

    def _move_to(self, new: VariedCondition) -> None:
        self.current.retire()
        lasting = [each for each in (self.current, *self.earlier) if each is not new and each.frames >= _LASTING]
        self.current, self.earlier = new, lasting[: self._config.remembered]
        self._alarm, self._arrival, self._scenes, self._is_confirmed = Alarm(), new.frames, 0.0, False

    def _confirm(self) -> None:
        """A few odd scenes raise the alarm too. What follows them tells whether to report a change or take it back."""
        now = self.current
        if self._scenes < self._config.confirming_scenes and now.frames - self._arrival < 2 * _LASTING:
            return
        known = None if self._arrival else _fitting(self.earlier, now.profile.mean, now.profile.scenes)
        if known is not None:
            now.frames = 0  # so that it is not remembered
            self._move_to(known)
            return
        self._is_confirmed = True
        if np.abs(self._reported.surprise(now.profile.mean)).max() >= _NOTICEABLE:
            self._reported = now.profile
            self._report(self._arrival > 0)
