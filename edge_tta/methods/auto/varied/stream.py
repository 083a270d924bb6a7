"""A keyframe's way: its condition, perhaps a comparison with the frozen model, admission, and a learning pass."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from edge_tta_runtime.engine import Batch, Statistics
from edge_tta_runtime.info import Array, ModelInfo

from ...base import Method
from ..config import Config
from ..glance import SPREAD, Glance
from ..news import News
from ..statistics import Weights
from . import saving
from .changes import Profile
from .comparisons import Comparisons
from .condition import VariedCondition
from .evidence import Reference, Verdict, effective_classes, even_classes
from .gate import Gate
from .learning import AdaptedModel, Updater
from .reservoir import BATCHES, Waiting, joined
from .scenes import KNOWN, Novelty, Watcher
from .tracker import Tracker

_ENOUGH_SCENES = 16  # for a condition to show what is usual
_CHOOSY_SCENES = 48  # until then, every scene is needed for the statistics
_SETTLING, _IDLING = 1500, 48  # scenes after which learning slows: with a gain or a sign of shift, and without
_LEAST_PACE = 0.08
_RESERVE = 2  # batches that may be learnt from at once after a change
_GUESSING, _KNOWING = 0.15, 0.35  # mean confidences, between which what a model has taught itself is worth passing on


class VariedStream:
    HELD_BATCHES = BATCHES + 2

    @staticmethod
    def bytes_for(info: ModelInfo, config: Config) -> int:
        return (1 + config.remembered) * len(info.inputs) * KNOWN * 4 * 16**2

    def __init__(self, method: Method, config: Config, news: News) -> None:
        self._method, self._config, self._news, self._plan = method, config, news, method.engine.plan
        self._spread, self._frozen = np.tile(SPREAD, len(method.engine.info.inputs)), Weights.frozen(method.engine)
        self._reference = Reference(method.engine, config)
        self._updater, self._gate = Updater(method, self._reference, config), Gate(method.task, self._reference, config)
        self._watcher = Watcher(self._spread, config, method.task.dense)
        self._track([VariedCondition(Profile(self._spread), self._updater.untaught())])
        self._keyframe: Novelty | None = None  # if the present frame is one that is to be learnt from
        self._is_fixed = False
        self._credit = float(_RESERVE * self._plan.batch)  # frames that may be learnt from
        self._since_comparison = 0

    def _track(self, conditions: Sequence[VariedCondition]) -> None:
        self._tracker = Tracker(conditions, self._config, self._successor, self._report)

    @property
    def condition(self) -> VariedCondition:
        return self._tracker.current

    @property
    def _conditions(self) -> list[VariedCondition]:
        """The present one, and then those that are remembered."""
        return [self.condition, *self._tracker.earlier]

    def remembered(self) -> list[tuple[str, Array, Statistics]]:
        """For `Method.conditions`."""
        adapted = (each for each in self._conditions if each.is_open)
        return [(f"varied frames, {each.scenes:.0f} scenes", *each.learnt.weights) for each in adapted]

    def weights(self, seen: Glance, is_sound: bool, is_fixed: bool) -> Weights | None:
        """The adapted model, if it is to answer this frame."""
        keyframe, old = self._watcher(seen) if is_sound else None, self.condition
        belongs = keyframe is not None and self._tracker.follow(seen.signature, keyframe)
        self._keyframe, self._is_fixed = keyframe if belongs else None, is_fixed
        if self.condition is not old:
            self._credit = _RESERVE * self._plan.batch
            # A condition that is resumed may only look the same, so its evidence is renewed.
            self.condition.comparisons.renew()
            self.condition.answers = min(self.condition.answers, 2)
        return self._tracker.likeliest.weights if self._tracker.likeliest else None

    def _report(self, is_known: bool) -> None:
        if not self._is_fixed:  # else the fixed camera knows better what has changed
            self._news.change(is_known)

    def _successor(self, old: VariedCondition) -> VariedCondition:
        """A new condition, after taking from the one that has ended what it showed of clean input."""
        reference, moments, usual = self._reference, old.learnt.moments, Reference.usual(old.uncertainty)
        if old.scenes >= _ENOUGH_SCENES:
            self._gate.knows_camera |= old.sign < 0.5 and not old.is_open
            if moments is not None and (reference.moments is None or usual < reference.uncertainty):
                reference.borrow(moments, usual)
            elif reference.moments is None:
                reference.uncertainty = min(reference.uncertainty, usual)
        worth = min(max((old.adapted_confidence - _GUESSING) / (_KNOWING - _GUESSING), 0), 1)
        return VariedCondition(
            Profile(self._spread), self._updater.inheriting(old.learnt, worth * self._config.inherited)
        )

    def learn(self, frame: Batch, seen: Glance, logits: Array, is_adapted: bool) -> None:
        """From the frame that `weights` was last asked about, and the answer that it got."""
        condition, keyframe = self.condition, self._keyframe
        condition.frames += 1
        self._since_comparison += 1
        settled = condition.scenes / (_SETTLING if condition.is_open or condition.sign else _IDLING)
        earned = self._config.learnt_share * max(1 / max(settled, 1) ** 2, _LEAST_PACE)
        self._credit = min(self._credit + earned, _RESERVE * self._plan.batch)
        # A condition's first statistics are compared at once: the next keyframe may be seconds away.
        is_untried = condition.learnt.frames and not condition.comparisons.count
        if keyframe is not None or (is_untried and self._tracker.likeliest is condition):
            given = Verdict.of(self._method.task, logits)
            if math.isfinite(given.uncertainty):
                self._compare(frame, given, is_adapted)
                if keyframe is not None and self._plan.level != "frozen":
                    self._admit(frame, seen, keyframe, given)
        if len(condition.reservoir.waiting) > condition.reservoir.measured:
            self._pass(condition)

    def _answer(self, frame: Batch, weights: Weights) -> Verdict:
        return Verdict.of(self._method.task, self._method.engine.predict(frame, *weights)["logits"][0])

    def _compare(self, frame: Batch, given: Verdict, is_adapted: bool) -> None:
        """Have the other model answer too: at every keyframe at first, and less often as the verdict firms."""
        condition, comparisons = self.condition, self.condition.comparisons
        weights, has_failed = condition.learnt.weights, condition.is_open and not is_adapted
        if condition.learnt.frames and (has_failed or self._since_comparison > comparisons.count // 8):
            self._since_comparison = 0
            other = self._answer(frame, self._frozen if is_adapted else weights)
            frozen, adapted = (other, given) if is_adapted else (given, other)
            if math.isfinite(frozen.uncertainty):
                condition.note_frozen(frozen.uncertainty)
                comparisons.add(frozen, adapted)
            if weights.values is not self._frozen.values and comparisons.suspects(adapted, condition.scenes):
                unstepped = self._answer(frame, weights._replace(values=self._frozen.values))
                comparisons.check(adapted, unstepped, condition.scenes)
        elif not is_adapted:
            condition.note_frozen(given.uncertainty)
        if comparisons.has_collapsed:
            self._method.context.event("recovery", "the adapted model had collapsed; its gradient steps were undone")
            condition.learnt, condition.comparisons = self._updater.unstepped(condition.learnt), Comparisons()
        self._gate.review(condition)

    def _admit(self, frame: Batch, seen: Glance, keyframe: Novelty, given: Verdict) -> None:
        condition, config = self.condition, self._config
        is_whole, is_dense = keyframe.is_cut or not condition.scenes, self._method.task.dense
        # What moves through a fixed view leaves most of it as it was, unless it fills the view as on a belt.
        if self._is_fixed and not is_whole and (is_dense or keyframe.variation < 0.5):
            return
        # One street looks much like the next, and yet each gives a mask thousands of new pixels to learn from.
        is_whole = is_whole or (is_dense and keyframe.is_new)
        if not (condition.known.add(seen.layout, keyframe.variation) or (is_dense and is_whole)):
            return
        weight = 1.0 if is_whole else config.movement
        condition.scenes, condition.cuts = condition.scenes + weight, condition.cuts + is_whole
        self._gate.note_scene(weight)
        share = config.kept_share if condition.scenes >= _CHOOSY_SCENES else 1
        condition.reservoir.offer(Waiting(frame, given.found, weight), given.uncertainty, share, self._plan.batch)

    def _diversity(self, chosen: Sequence[Waiting]) -> float:
        """0 if all the answers are one class, and 1 if they are as varied as when all classes are equally likely."""
        task = self._method.task
        if task.dense:
            return 1.0
        classes = effective_classes([each.found for each in chosen])
        return (classes - 1) / (even_classes(len(chosen), task.info.classes) - 1)

    def _pass(self, condition: VariedCondition) -> None:
        """On a full batch; and before the first is full, whenever the frames that wait have doubled."""
        config, reference, reservoir, base = self._config, self._reference, condition.reservoir, condition.learnt
        has_moments, is_full = reference.moments is not None, reservoir.is_full(self._plan.batch)
        has_doubled = len(reservoir.waiting) >= max(2 * reservoir.measured, base.settled_frames / 2)
        size = min(len(reservoir.waiting), self._plan.batch)
        if self._credit < size or not (is_full or (has_doubled and has_moments)):
            return
        chosen = reservoir.sample(size)
        diversity = self._diversity(chosen)
        step = is_full and self._plan.level == "gradients" and diversity >= config.least_diversity
        if has_moments:
            step = step and condition.scenes >= config.step_scenes and (condition.is_open or condition.sign > 0.5)
        else:
            step = step and condition.sign > 0
        measures = reference.is_borrowed and is_full and not (has_moments and condition.sign)
        if not (step or measures or has_moments):
            return
        # A part of a batch stands for no more scenes than it holds, however many came before it.
        scenes = condition.scenes if is_full else min(condition.scenes, size)

        def job() -> AdaptedModel | None:
            frames = joined(chosen)
            learnt = self._updater.measure(base, frames) if measures else base
            if learnt is None or not (step or has_moments):
                return learnt
            return self._updater.learn(learnt, frames, scenes, diversity, step)

        def commit(learnt: AdaptedModel | None) -> None:
            if learnt is not None and condition.learnt is base:
                condition.learnt = learnt.settle() if is_full else learnt
                self._method.context.updates += step

        if self._news.learn(job, commit):
            self._credit -= size
            reservoir.remove(chosen if is_full else ())

    def state(self) -> dict[str, Array]:
        reference, gate, conditions = self._reference, self._gate, self._conditions
        state = {
            "varied": np.array([len(conditions), reference.uncertainty, gate.knows_camera, gate.experience], float)
        }
        for index, condition in enumerate(conditions):
            state |= saving.arrays_of(condition, f"varied{index}", self._frozen)
        if reference.is_borrowed and reference.moments is not None:
            state["varied.moments"] = np.array(reference.moments)
        if waiting := self.condition.reservoir.waiting:
            state |= {f"frames/{name}": frames for name, frames in joined(waiting).items()}
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        """On a stream that has seen nothing yet."""
        reference, gate = self._reference, self._gate
        # Keys that a method does not know travel on from file to file, so they are read only while nothing is newer.
        if "figures" in state and not state["varied0.figures"].any():
            state = saving.migrated(state)
        number, reference.uncertainty, knows_camera, gate.experience = state["varied"].tolist()
        gate.knows_camera = bool(knows_camera)
        if number < 1 or reference.uncertainty <= 0:
            raise ValueError(saving.OUT_OF_RANGE)
        if "varied.moments" in state:
            moments = Statistics(*state["varied.moments"].reshape(2, len(self._frozen.statistics.mean)))
            reference.borrow(moments, reference.uncertainty)
        conditions = []
        for index in range(min(int(number), 1 + self._config.remembered)):
            conditions.append(condition := VariedCondition(Profile(self._spread), self._updater.untaught()))
            saving.resume(condition, f"varied{index}", state)
            condition.sign = gate.sign(condition)
        reservoir = conditions[0].reservoir
        reservoir.waiting = saving.waiting_frames(state, self._method.engine.info, self._plan.batch - 1)
        reservoir.measured = len(reservoir.waiting)
        self._track(conditions)
