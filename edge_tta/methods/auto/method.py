"""The path of a frame: a glance, an answer, perhaps a trial against the frozen model, admission, learning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Statistics, Storage
from edge_tta_runtime.info import Array, ModelInfo

from ... import tasks
from ..base import Context, Method
from ..batches import count, take
from ..options import option
from . import pace
from .camera import BYTES_PER_VALUE, Restorer
from .condition import Condition, joined
from .evidence import Answer, Reference, Trials, answer, doubt
from .faults import Faults
from .gate import Gate
from .glance import SPREAD, Glance, glance
from .learning import Learnt, Teacher
from .scenes import View, Watcher
from .tracker import REMEMBERED, Tracker

_STEP_SCENES = 32  # with fewer, a gradient step learns their content
_PLAIN_SHIFT = 0.25  # a benefit from which steps are taken even while the adapted model loses
_LOOKAHEAD = 8  # frames of a batch that are answered together
_LAYOUT_BYTES = 1 << 16  # of the scenes that a condition knows, for each input


class Auto(Method):
    name = "auto"

    @dataclass(frozen=True)
    class Options:
        batch_size: int | None = option(None, at_least=1, at_most=256)
        lr: float = option(4e-3, at_least=0, at_most=1)  # as a share of each layer's mean scale value
        restore: bool = True  # a fixed camera's frames, from its earlier ones

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        # Without batch norm the frames of a batch do not depend on each other, and a mask is a batch of pixels.
        batch = options.batch_size or (16 if info.batch_norms and not tasks.of(info).dense else 4)
        restoring = BYTES_PER_VALUE * info.frame_bytes if options.restore and Restorer.suits(info) else 0
        return Needs(
            "gradients" if options.lr else "statistics",
            batch,
            min(batch, max(2, batch // 2)),
            info.affine if options.lr else (),
            storage=Storage(4),
            half=True,
            value_copies=8 + REMEMBERED,
            held_batches=4,
            bytes_per_frame=7 * 4 * math.prod(info.outputs["logits"]),
            extra_bytes=(1 + REMEMBERED) * len(info.inputs) * _LAYOUT_BYTES + restoring,
            prepared="auto/",
        )

    @classmethod
    def prepare(cls, calibration: Any) -> dict[str, Array]:
        from .evidence import prepare

        return prepare(calibration)

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        spread = np.tile(SPREAD, len(engine.info.inputs))
        self._reference = Reference(engine)
        self._teacher = Teacher(engine, self._reference, options.lr, self.gradient)
        self._tracker = Tracker(spread, self._teacher.untaught(), self._changed)
        self._watcher, self._faults = Watcher(spread), Faults(context.event)
        self._gate, self._pace = Gate(self._reference, self.task.dense, context.event), pace.Pace()
        restores = options.restore and Restorer.suits(engine.info) and engine.plan.level != "frozen"
        self._restorer = Restorer(engine.info.inputs[0]) if restores else None
        self._adapted = False  # whether the adapted model is answering
        self._adapted_share = 0.0  # of recent frames
        self._tried: Learnt | None = None  # what the last trial of this scene was of
        self._since_pass = self._since_trial = 0  # frames

    def __call__(self, inputs: Batch) -> Array:
        frames = _Frames(self.engine, inputs)
        logits = [self._answer(frames, index) for index in range(count(inputs))]
        self.context.gauges["gate"] = self._adapted_share
        return logits[0] if len(logits) == 1 else np.concatenate(logits)

    def _answer(self, frames: _Frames, index: int) -> Array:
        frame, tracker = frames.one(index), self._tracker
        seen = raw = glance(frame)
        if self._restorer:
            ((name, (image,)),) = frame.items()
            if (restored := self._restorer(image, seen)) is not image:
                frame = {name: restored[None]}
                frames, index, seen = _Frames(self.engine, frame), 0, glance(frame)
        learnable = self._faults.passes(raw._replace(fault=seen.fault)) or tracker.wants_a_look
        if seen.fault:
            return frames.logits(index, self.values, self.statistics)
        view = self._watcher(seen, tracker.wants_a_look)
        belongs = view.look and learnable and tracker.follow(seen.signature, view)
        condition = tracker.current
        learnt = condition.learnt
        self._gate.review(condition, self._watcher.home.nearness)
        self._pace.earn(view, self._gate.is_open or self._gate.benefit > 0)
        condition.age += 1
        self._since_pass += 1
        self._since_trial += 1

        if view.fresh:
            self._tried = None
        # A shot starts with the verdict on the whole condition, and in footage a trial then settles it. Masks have no
        # such trials: their confidence says too little.
        by_scene = view.held and self._gate.is_contested and not self.task.dense
        self._serve(self._gate.is_open if view.cut or not by_scene else self._adapted, learnt)
        logits = frames.logits(index, self.values, self.statistics)
        if self._is_due_a_trial(view, learnt, by_scene) or (self._adapted and not np.isfinite(logits).all()):
            logits = self._trial(frame, logits, learnt, by_scene)
        elif view.fresh and not self._adapted:
            condition.note_doubt(doubt(answer(logits)))
        self._adapted_share += (self._adapted - self._adapted_share) / 16

        if view.look and learnt.values is not self.engine.source_values and condition.trials.collapsed:
            self._recover(condition)
        if belongs:
            self._admit(frame, seen, view, answer(logits))
        if tracker.current.stale:
            self._learn(tracker.current)
        return logits

    def _serve(self, adapted: bool, learnt: Learnt) -> None:
        self._adapted = adapted
        if adapted:
            self.values, self.statistics = learnt.values, learnt.statistics
        else:
            self.values, self.statistics = self.engine.source_values, self.engine.source_statistics

    def _changed(self, old: Condition, recalled: bool) -> None:
        self.context.event("change", "conditions changed" + (", to ones seen before" if recalled else ""))
        if not recalled:
            self._tracker.current.learnt = self._teacher.inherited(old.learnt)
        old.retire(self.engine.plan.batch // 4)
        if old.doubts >= _STEP_SCENES:
            self._reference.settle(old.frozen_doubt, old.doubts)
        self._adapted, self._tried = False, None
        self._pace.wake()

    def _is_due_a_trial(self, view: View, learnt: Learnt, by_scene: bool) -> bool:
        if by_scene:
            is_due = view.look or self._tried is not learnt
        else:
            is_due = view.fresh and self._since_trial > self._tracker.current.trials.count // 8
        return is_due and learnt.frames > 0 and self._pace.pays_for_trial()

    def _trial(self, frame: Batch, logits: Array, learnt: Learnt, by_scene: bool) -> Array:
        """Have the other model answer too. The surer of the two, allowing for the head start, takes the scene."""
        condition, gate = self._tracker.current, self._gate
        self._serve(not self._adapted, learnt)
        both = (logits, self.predict(frame)) if self._adapted else (self.predict(frame), logits)
        frozen, adapted = map(answer, both)
        if math.isfinite(frozen.log_confidence) and (self._tried is None or math.isnan(adapted.log_confidence)):
            condition.note_doubt(doubt(frozen))
            condition.trials.add(frozen, adapted)
        self._tried, self._since_trial = learnt, 0
        wins = gate.prefers(adapted, frozen) if by_scene else gate.is_open
        self._serve(wins and math.isfinite(adapted.log_confidence), learnt)
        return both[self._adapted]

    def _recover(self, condition: Condition) -> None:
        self.context.event("recovery", "the adapted model had collapsed; its gradient steps were undone")
        condition.learnt, condition.trials = self._teacher.unstepped(condition.learnt), Trials()
        self._tried = None
        self._serve(False, condition.learnt)
        self._pace.wake()

    def _admit(self, frame: Batch, seen: Glance, view: View, given: Answer) -> None:
        condition, info, plan = self._tracker.current, self.engine.info, self.engine.plan
        scene, is_new = condition.scenes.number(seen.layout, self.task.dense and view.fresh)
        if not is_new:
            condition.take = view.take
        if view.fresh or not condition.profile.scenes:
            condition.profile.add(seen.signature)
        if is_new and self._adapted and not self.task.dense:
            condition.trials.note_served(given)
        if view.fresh and self._pace.is_troubled(doubt(given)):
            self._pace.wake()
            condition.trials = Trials()
        classes = 0 if self.task.dense else info.classes
        if plan.level == "frozen" or (is_new and not condition.selects(given, classes, view.take)):
            return
        if is_new or view.fresh or scene in condition.waiting:
            condition.admit(scene, frame, plan.batch)

    def _learn(self, condition: Condition) -> None:
        size, plan = len(condition.waiting), self.engine.plan
        full = size == plan.batch
        step = full and plan.level == "gradients"
        if self._reference.has_statistics:
            step = (
                step and (self._gate.is_open or self._gate.benefit > _PLAIN_SHIFT) and condition.variety >= _STEP_SCENES
            )
            doubled = size >= 2 * condition.measured and size >= condition.learnt.settled_frames / 2
            if not (full or doubled or self._since_pass >= (8 if size == 1 else 32) * size):
                return
        elif not step or self._gate.benefit <= 0:
            return
        cost = size * (pace.STEP if step else pace.FORWARD)
        if not self._pace.affords(cost):
            return
        # A part of a batch stands for no more scenes than it holds, however many came before it.
        scenes = max(1, condition.variety if full else min(condition.variety, size))
        frames = list(condition.waiting.values())

        def job() -> None:
            learnt = self._teacher.learn(condition.learnt, joined(frames), scenes, step)
            if learnt is not None:
                condition.learnt = learnt.settle() if full else learnt
                self.context.updates += step

        if self.context.learn(job):
            self._pace.credit -= cost
            self._since_pass, condition.stale = 0, False
            condition.waiting, condition.measured = ({}, 0) if full else (condition.waiting, size)

    def state(self) -> dict[str, Array]:
        condition = self._tracker.current.state(self.engine.source_values)
        state = super().state() | condition | {"verdicts": np.array([self._gate.is_open, self._adapted])}
        if self._gate.opening is not None:
            state["home"] = np.array([self._gate.opening, self._watcher.home.nearness])
        return state | (self._restorer.state() if self._restorer else {})

    def restore(self, state: Mapping[str, Array]) -> None:
        condition = self._tracker.new_condition()
        condition.restore(state, self.engine.info, self.engine.plan.batch)
        self._gate.is_open, adapted = state["verdicts"].tolist()
        if condition.learnt.frames:  # else the view to come is the first
            self._gate.opening, self._watcher.home.nearness = np.clip(state.get("home", [0.0, 0.0]), 0, 1).tolist()
        if self._restorer:
            self._restorer.restore(state)
        self._tracker.current = condition
        self._serve(adapted, condition.learnt)


class _Frames:
    """A batch whose frames are decided on one by one, but run several at a time while the decision holds."""

    def __init__(self, engine: Engine, inputs: Batch) -> None:
        self._engine, self._inputs = engine, inputs
        self._start = self._end = 0

    def one(self, index: int) -> Batch:
        return take(self._inputs, slice(index, index + 1))

    def logits(self, index: int, values: Array, statistics: Statistics) -> Array:
        if index >= self._end or values is not self._values or statistics is not self._statistics:
            self._start, self._end = index, index + _LOOKAHEAD
            self._values: Array = values
            self._statistics: Statistics = statistics
            ahead = take(self._inputs, slice(self._start, self._end))
            self._logits = self._engine.predict(ahead, values, statistics)["logits"]
        return self._logits[index - self._start : index - self._start + 1]
