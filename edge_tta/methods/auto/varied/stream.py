"""A keyframe's way: its condition, perhaps a comparison with the frozen model, admission, and a learning pass."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from edge_tta_runtime.engine import Batch, Statistics
from edge_tta_runtime.info import Array, ModelInfo

from ...base import Method
from ..config import Config
from ..glance import SPREAD, Glance
from ..news import News
from ..statistics import Weights
from .changes import Alarm, Profile
from .comparisons import Comparisons
from .condition import Condition, Waiting, joined, migrated
from .evidence import Answer, Reference, effective_classes, even_classes
from .gate import Gate
from .learning import Learnt, Updater
from .scenes import KNOWN, Keyframe, Watcher

_LASTING = 100  # frames; a condition that was shorter is more likely one odd scene
_POOL = 3  # batches of frames that may wait, so that a batch from footage spans many scenes
_LEAST_SCENE = 0.25  # what must have passed since the last frame that was admitted
_ENOUGH_SCENES = 16  # for a condition to show what is usual
_SETTLING, _IDLING, _LEAST_PACE = 1500, 48, 0.08  # scenes after which learning slows, with and without a gain; a share
_RESERVE = 2  # batches that may be learnt from at once after a change


class VariedStream:
    HELD_BATCHES = _POOL + 2

    @staticmethod
    def bytes_for(info: ModelInfo, config: Config) -> int:
        return (1 + config.remembered) * len(info.inputs) * KNOWN * 4 * 16**2

    def __init__(self, method: Method, config: Config, news: News) -> None:
        self._method, self._config, self._news, self._plan = method, config, news, method.engine.plan
        self._spread, self._frozen = np.tile(SPREAD, len(method.engine.info.inputs)), Weights.frozen(method.engine)
        self._reference = Reference(method.engine, config)
        self._updater, self._gate = Updater(method, self._reference, config), Gate(method.task, self._reference, config)
        self._watcher, self._alarm = Watcher(self._spread), Alarm()
        self.condition = Condition(Profile(self._spread), self._updater.untaught())
        self._earlier: list[Condition] = []
        self._keyframe: Keyframe | None = None  # if the present frame is one
        self._is_fixed = False
        self._credit = float(_RESERVE * self._plan.batch)  # frames that may be learnt from
        self._since_comparison, self._unadmitted = 0, 0.0

    def weights(self, seen: Glance, is_sound: bool, is_fixed: bool) -> Weights | None:
        """The adapted model, if it is to answer this frame."""
        self._keyframe, self._is_fixed = self._watcher(seen) if is_sound else None, is_fixed
        if self._keyframe is not None and self.condition.profile.scenes:
            self._follow(seen.signature, self._keyframe)
        return self.condition.learnt.weights if self.condition.is_open else None

    def _follow(self, signature: Array, keyframe: Keyframe) -> None:
        """Move to another condition if this keyframe and those before it show that it has come."""
        old, alarm = self.condition, self._alarm
        # Looking at the same thing again is no new evidence, until it has lasted long enough to be a condition itself.
        if keyframe.is_new or keyframe.still_frames >= _LASTING:
            is_whole = keyframe.is_cut or not keyframe.is_new
            is_brief = old.frames < 4 * alarm.scenes  # as photographs are, where a shot is seen for long
            alarm.add(old.profile, signature, 3.0 if is_brief else 4.5, 1 if is_whole else self._config.movement)
        if alarm.level < 1 and not keyframe.has_jumped:
            return
        since = (signature, 1.0) if keyframe.has_jumped else alarm.since_change()
        misfit, new = min(((each.profile.misfit(*since), each) for each in (old, *self._earlier)), key=lambda x: x[0])
        if misfit == math.inf:
            self._conclude(old)
            new = Condition(Profile(self._spread), self._updater.untaught(old.learnt))
        self._alarm = Alarm(alarm.scenes if new is old else 0.0)
        if new is not old:
            old.retire()
            lasting = [each for each in (old, *self._earlier) if each is not new and each.frames >= _LASTING]
            self.condition, self._earlier = new, lasting[: self._config.remembered]
            self._credit = max(self._credit, _RESERVE * self._plan.batch)
            if not self._is_fixed:  # else the fixed camera knows better what has changed
                self._news.change(new.frames > 0)

    def _conclude(self, condition: Condition) -> None:
        """Take from a condition that has ended what it showed of clean input."""
        reference, moments = self._reference, condition.learnt.moments
        if condition.scenes < _ENOUGH_SCENES:
            return
        self._gate.knows_camera |= not condition.sign
        usual = 1.2 * condition.uncertainty + 0.02
        if moments is not None and (reference.moments is None or usual < reference.uncertainty):
            reference.borrow(moments, usual)
        elif reference.moments is None:
            reference.uncertainty = min(reference.uncertainty, usual)

    def learn(self, frame: Batch, seen: Glance, logits: Array, is_adapted: bool) -> None:
        """From the frame that `weights` was last asked about, and the answer that it got."""
        condition, keyframe = self.condition, self._keyframe
        condition.frames += 1
        self._since_comparison += 1
        settled = condition.scenes / (_SETTLING if condition.is_open or condition.sign else _IDLING)
        earned = self._config.learnt_share * max(1 / max(settled, 1) ** 2, _LEAST_PACE)
        self._credit = min(self._credit + earned, _RESERVE * self._plan.batch)
        if keyframe is not None:
            given = Answer.of(self._method.task, logits)
            if self._alarm.level < 0.5 and math.isfinite(given.uncertainty):  # else it may be of the next condition
                self._compare(frame, given, is_adapted)
                self._admit(frame, seen, keyframe, given)
        if len(condition.waiting) > condition.measured:
            self._pass(condition)

    def _compare(self, frame: Batch, given: Answer, is_adapted: bool) -> None:
        condition, comparisons = self.condition, self.condition.comparisons
        has_failed = condition.is_open and not is_adapted
        if condition.learnt.frames and (has_failed or self._since_comparison > comparisons.count // 8):
            self._since_comparison = 0
            logits = self._method.engine.predict(frame, *(self._frozen if is_adapted else condition.learnt.weights))
            other = Answer.of(self._method.task, logits["logits"][0])
            frozen, adapted = (other, given) if is_adapted else (given, other)
            if math.isfinite(frozen.uncertainty):
                condition.note_frozen(frozen.uncertainty)
                comparisons.add(frozen, adapted)
        elif not is_adapted:
            condition.note_frozen(given.uncertainty)
        if comparisons.has_collapsed and (condition.is_open or condition.learnt.optimiser):
            self._method.context.event("recovery", "the adapted model had collapsed; its gradient steps were undone")
            condition.learnt, condition.comparisons = self._updater.unstepped(condition.learnt), Comparisons()
        self._gate.review(condition)

    def _admit(self, frame: Batch, seen: Glance, keyframe: Keyframe, given: Answer) -> None:
        condition, config = self.condition, self._config
        is_whole = keyframe.is_cut or not condition.scenes
        weight = 1.0 if is_whole else config.movement
        if keyframe.is_new or not condition.profile.scenes:
            condition.profile.add(seen.signature, weight)
        # What moves through a fixed view leaves most of it as it was.
        if self._plan.level == "frozen" or not condition.known.add(seen.layout) or (self._is_fixed and not is_whole):
            return
        condition.scenes, condition.cuts = condition.scenes + weight, condition.cuts + is_whole
        self._unadmitted += weight
        if self._unadmitted >= _LEAST_SCENE and condition.is_reliable(given.uncertainty, config.kept_share):
            copy = {name: array.copy() for name, array in frame.items()}
            condition.waiting.append(Waiting(copy, given.found, min(self._unadmitted, 1.0)))
            self._unadmitted = 0.0
            if self._is_full(condition.waiting[1:]):
                del condition.waiting[0]

    def _is_full(self, waiting: list[Waiting]) -> bool:
        return len(waiting) >= _POOL * self._plan.batch or sum(each.scenes for each in waiting) >= self._plan.batch

    def _pass(self, condition: Condition) -> None:
        """On a full batch; and before the first is full, whenever the frames that wait have doubled."""
        config, reference, task, base = self._config, self._reference, self._method.task, condition.learnt
        waiting, is_full = condition.waiting, self._is_full(condition.waiting)
        size = min(len(waiting), self._plan.batch)
        has_doubled = len(waiting) >= max(2 * condition.measured, base.settled_frames / 2)
        if self._credit < size or not (is_full or (has_doubled and reference.moments is not None)):
            return
        places = np.linspace(0, len(waiting) - 1, size).round().astype(int).tolist()
        chosen = [waiting[place] for place in places]
        diversity = (effective_classes([each.found for each in chosen]) - 1) / (even_classes(size, task.info.classes) - 1)
        diversity = 1.0 if task.dense else diversity
        step = is_full and self._plan.level == "gradients" and diversity >= config.least_diversity
        if reference.moments is None:
            step = step and condition.sign > 0
        else:
            step = step and condition.scenes >= config.step_scenes and (condition.is_open or condition.sign > 0.5)
        measures = reference.is_borrowed and is_full and (reference.moments is None or not condition.sign)
        if not (step or measures or reference.moments is not None):
            return
        # A part of a batch stands for no more scenes than it holds, however many came before it.
        scenes = condition.scenes if is_full else min(condition.scenes, size)

        def job() -> Learnt | None:
            frames = joined(chosen)
            learnt = self._updater.measure(base, frames) if measures else base
            if learnt is None or not (step or reference.moments is not None):
                return learnt
            return self._updater.learn(learnt, frames, scenes, diversity, step)

        def commit(learnt: Learnt | None) -> None:
            if learnt is not None and condition.learnt is base:
                condition.learnt = learnt.settle() if is_full else learnt
                self._method.context.updates += step

        if self._news.learn(job, commit):
            self._credit -= size
            if is_full:
                condition.waiting = [each for place, each in enumerate(waiting) if place not in places]
            condition.measured = len(condition.waiting)

    def state(self) -> dict[str, Array]:
        reference = self._reference
        state = self.condition.state(self._frozen)
        state["reference"] = np.array([reference.uncertainty, self._gate.knows_camera], float)
        if reference.is_borrowed and reference.moments is not None:
            state["reference.moments"] = np.array(reference.moments)
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        reference, condition = self._reference, Condition(Profile(self._spread), self._updater.untaught())
        condition.restore(migrated(state) if "figures" in state else state, self._method.engine.info, self._plan.batch)
        uncertainty, knows_camera = state["reference"].tolist()
        if uncertainty <= 0:
            raise ValueError("it holds numbers that are out of range")
        if "reference.moments" in state:
            reference.borrow(Statistics(*state["reference.moments"].reshape(2, len(self._frozen[1].mean))), uncertainty)
        self.condition, reference.uncertainty, self._gate.knows_camera = condition, uncertainty, bool(knows_camera)
        condition.sign = self._gate.sign(condition)
