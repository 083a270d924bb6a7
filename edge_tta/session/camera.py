"""One stream of frames, with what has been learnt from it."""

import copy
import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng  # now, so that its libraries are counted before the plan is made

from edge_tta_runtime.engine import Plan, Statistics
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo, Parameter
from edge_tta_runtime.screened import Logits, joined

from ..methods import Context, Method
from ..methods.batches import completed
from ..preprocess import frames
from ..preprocess.geometry import Geometry
from ..tasks import Result, Task
from ..tasks.result import beside, stacked
from . import report, state
from .adapted_state import AdaptedState
from .history import History
from .runtime import Runtime

_FITTED_AT_ONCE = 16  # frames of a batch, or the next multiple of the plan's
_SAMPLE_SECONDS = 0.05  # asking the system for the memory in use takes a tenth of a small model's frame


class _Answered(NamedTuple):
    logits: Logits
    frozen_logits: Logits
    adapted: Sequence[bool]
    geometries: list[Geometry]
    single: bool


class Camera:
    """Made by `adapter.camera(name)`; an adapter is also a camera itself. Any thread may call it; calls take turns."""

    def __init__(
        self,
        runtime: Runtime,
        name: str | None,
        seed: int,
        bgr: bool,
        compare: bool,
        crop: Sequence[int] | None,
        value_range: Sequence[float] | None = None,
    ) -> None:
        self.crop = None if crop is None else frames.region(crop)
        self.value_range = None if value_range is None else frames.value_range(value_range)
        self.name, self.seed, self.compare = name, seed, compare
        self._runtime, self._bgr = runtime, bgr
        self.history = History(self._sample, name)
        self.context = Context(default_rng(seed), self.event, partial(runtime.scheduler.submit, self))
        self.context.shared = runtime.shared
        self._method: Method | None = None
        # With no method, all that has been learnt. With one, what it learnt under earlier plans and cannot use now.
        self._resting = AdaptedState()
        self._served: tuple[tuple[Parameter, ...], Array, Statistics] | None = None  # read without the lock
        self._live: tuple[object, Array] | None = None
        self._last_report: dict[str, Any] = {}
        self._usage: tuple[float, Any] = -math.inf, None  # when it was read
        self._input_bytes: tuple[object, int, bool] = None, 0, False  # for frames like the last, and if they are copied

    @property
    def info(self) -> ModelInfo:
        return self._runtime.info

    @property
    def task(self) -> Task:
        return self._runtime.task

    @property
    def options(self) -> Any:
        return self._runtime.options

    @property
    def threads(self) -> int:
        return self._runtime.governor.threads

    @property
    def plan(self) -> Plan:
        return self._runtime.governor.plan

    @property
    def frames(self) -> int:
        return self.history.frames

    @property
    def ceiling_bytes(self) -> int:
        """The ceiling that was asked for, or else what the machine has room for."""
        return self._runtime.ceiling.explicit_bytes or self._runtime.governor.limit_bytes

    @property
    def spare_bytes(self) -> int:
        """How much more can be reserved before the plan falls to a lower level of adaptation."""
        with self._runtime.turn():
            governor = self._runtime.governor
            return governor.limit_bytes - governor.smallest_ceilings()[self.plan.level]

    @property
    def peak_bytes(self) -> int:
        """The measured peak, counted as the ceiling is."""
        if self._last_report and not self._runtime.ceiling.whole_process:
            return int(self._last_report["peak_bytes"])
        return self._runtime.ceiling.usage().peak_bytes

    @property
    def method(self) -> Method:
        """The method at work, under the plan in force."""
        with self._runtime.turn():
            if self not in self._runtime.cameras:
                self._runtime.admit(self)
            return self._method or self._start(self._resting)

    @property
    def values(self) -> Array:
        """What is being served, as the input `values` of the model's live ONNX file. It never waits for learning."""
        from edge_tta_runtime.live import live_values

        self._runtime.check()
        while (served := self._served) is None:
            _ = self.method
        if (live := self._live) is None or live[0] is not served:
            live = self._live = served, live_values(self._runtime.governor.model, *served)
            live[1].flags.writeable = False
        return live[1]

    def __call__(self, frame: Any) -> Result:
        """Answer a frame, a batch of frames, or a mapping of input names to either, and adapt on it."""
        runtime, scheduler = self._runtime, self._runtime.scheduler
        with runtime.turn():
            start = time.perf_counter()
            scheduler.collect()
            parts = self._reserve_for(frame)
            method, stalled = self.method, scheduler.inline_seconds
            answered = [self._answer(method, part) for part in parts]
            self._publish(method)
            logits, single = joined([part.logits for part in answered]), answered[0].single
            places = (pair for part in answered for pair in zip(part.geometries, part.adapted, strict=True))
            results = [self._result(raw, *place) for raw, place in zip(logits, places, strict=True)]
            answer = results[0] if single else stacked(results, logits)
            if self.compare:
                answer = self._beside_frozen(answer, results, joined([part.frozen_logits for part in answered]), single)
            end = time.perf_counter()
            scheduler.served(end - start - (scheduler.inline_seconds - stalled))
            runtime.frames += len(results)
            runtime.move_backstop(at_once=runtime.frames <= 2)
            self.history.answered(results, self.task, start, end)
            return answer

    def _reserve_for(self, frame: Any) -> Iterable[Any]:
        """Returns the parts to answer it in: a large batch that has to be copied is not copied all at once."""
        runtime = self._runtime

        def parts() -> list[Any]:
            return list(frames.parts(frame, -(-_FITTED_AT_ONCE // max(1, self.plan.batch)) * max(1, self.plan.batch)))

        kind: object = object()
        if type(frame) is np.ndarray:
            kind = frame.shape, frame.strides, frame.dtype, self.crop, self.value_range, self.plan.batch
        if kind != self._input_bytes[0]:
            specs = [frames.viewed(spec, self.crop, self.value_range) for spec in self.info.inputs]
            is_copied = frames.is_copied(frame, specs, self._bgr)
            copies = (frames.count(parts()[0]), frames.working_bytes(frame, specs)) if is_copied else (0, 0)
            self._input_bytes = kind, runtime.ledger.input_bytes(frames.count(frame), *copies), is_copied
        _, size, is_copied = self._input_bytes
        runtime.governor.reserve("input", size, runtime.frames, not runtime.frames)
        runtime.follow_plan(runtime.governor.review(runtime.frames) or "a larger input arrived")
        return parts() if is_copied else [frame]

    def _answer(self, method: Method, frame: Any) -> _Answered:
        batch, geometries, single = frames.prepare(frame, self.info, self._bgr, self.crop, self.value_range)
        if self.plan.screen and frames.is_lent(frame, batch):  # a result may need its frame again, for its `logits`
            batch = {name: array.copy() for name, array in batch.items()}
        logits, adapted = method.answer_any(batch)
        frozen, engine = logits, method.engine
        if self.compare and any(adapted):
            frozen = engine.serve(completed(batch, self.info), engine.source_values, engine.source_statistics)
        return _Answered(logits, frozen, adapted, geometries, single)

    def _result(self, logits: Any, geometry: Geometry, adapted: bool) -> Result:
        result = self.task.result(logits, geometry)
        return dataclasses.replace(result, logits=logits, adapted=bool(adapted), geometry=geometry)

    def _beside_frozen(self, answer: Result, results: list[Result], logits: Logits, single: bool) -> Result:
        if not any(result.adapted for result in results):
            self.history.compared(len(results), 0)
            return beside(answer, answer)
        frozen = [self._result(raw, own.geometry, False) for raw, own in zip(logits, results, strict=True)]
        self.history.compared(len(results), sum(map(self.task.differ, results, frozen, strict=True)))
        return beside(answer, frozen[0] if single else stacked(frozen, logits))

    def observe(self, frame: Any, *, wait: bool = False) -> None:
        """Learn from a frame that the host answers itself. It returns at once, unless told to `wait`.

        A frame that has not been looked at yet gives way to a newer one.
        """
        self._runtime.check()
        own = copy.deepcopy(frame)  # the host may fill its buffer again

        def look() -> None:
            size = sum(np.asarray(part).nbytes for part in (own.values() if isinstance(own, Mapping) else [own]))
            self.reserve(f"observed frames of {self.name or 'the adapter'}", 3 * size)  # in work, waiting, and new
            self(own)

        self._runtime.observer.offer(self, look)
        if wait:
            self._runtime.observer.wait()

    def stream(self, source: Iterable[Any]) -> Iterator[Result]:
        """Answer each frame of any iterable."""
        return map(self, source)

    def event(self, kind: str, message: str, level: int = logging.INFO) -> None:
        """Log something that happened, and show it in reports."""
        self.history.event(kind, message, level)

    def reserve(self, name: str, size: int | str) -> None:
        """Set bytes aside under the ceiling, before taking them. Steps down to make room, or raises `CeilingError`."""
        with self._runtime.turn():
            self._runtime.governor.reserve(name, size, self._runtime.frames)
            self._runtime.follow_plan(f"the {name} needs more memory")
            self._runtime.move_backstop(at_once=True)

    def reset(self) -> None:
        """Forget all that has been learnt."""
        with self._runtime.turn():
            self._runtime.scheduler.abandon(self)
            self.context.rng = default_rng(self.seed)
            self._method, self._resting, self._served = None, AdaptedState(), None

    def save_state(self, path: str | os.PathLike[str], *, frames: bool = False) -> None:
        """Write what has been learnt, atomically. Camera frames that the method holds go in only with `frames`."""
        with self._runtime.turn():
            if not self._resting.arrays:
                _ = self.method
            learnt = self._learnt()
            details = {"parameters": [parameter.name for parameter in learnt.parameters]}
            state.save(path, self.info, self._runtime.method.name, learnt.arrays, details, include_frames=frames)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save_state` wrote for the same model and method, under any ceiling."""
        with self._runtime.turn():
            _ = self.method
            saved = state.load(path, self.info, self._runtime.method.name)
            self._runtime.scheduler.abandon(self)
            try:
                self._start(AdaptedState.named(saved.arrays, saved.details["parameters"], self.info))
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"the state in {path} does not suit these options ({error}). Use those that it was saved with"
                ) from error

    def report(self) -> dict[str, Any]:
        """Figures of the run so far, ready for JSON or `edge_tta.reports.write`. It still works after `close`."""
        with self._runtime.turn(even_closed=True):
            return {**(self._last_report or report.describe(self, self._runtime)), "peak_bytes": self.peak_bytes}

    def __repr__(self) -> str:
        doing = "closed" if self._runtime.closed else self.plan.summary
        return f"<edge_tta.{type(self).__name__} {self._runtime.method.name} on {self.info.name}: {doing}>"

    def park(self) -> None:
        """Put what has been learnt aside, in a form that no engine is needed for."""
        self._resting, self._method = self._learnt(), None

    def retire(self) -> None:
        self._last_report = Camera.report(self)
        self._method, self._resting = None, AdaptedState()

    def _learnt(self) -> AdaptedState:
        if self._method is None:
            return self._resting
        learnt = AdaptedState(self._method.state(), self._method.engine.plan.trainable)
        known = {*learnt.parameters, *self._resting.parameters}
        if len(known) == len(learnt.parameters):
            return learnt.over(self._resting, learnt.parameters)
        return learnt.over(self._resting, tuple(parameter for parameter in self.info.parameters if parameter in known))

    def _start(self, learnt: AdaptedState) -> Method:
        engine = self._runtime.engine()
        method = self._runtime.method(engine, self.options, self.context)
        if learnt.arrays:
            fresh = AdaptedState(method.state(), engine.plan.trainable).without_frames()
            method.restore(learnt.over(fresh, engine.plan.trainable).arrays)
        # Whole weight matrices are what a step down has to be rid of; everything else is small enough to keep.
        resting = learnt.without_frames().only({p for p in learnt.parameters if p.kind != "weight"})
        self._method, self._resting = method, resting
        self._publish(method)
        return method

    def _publish(self, method: Method) -> None:
        if self._served is None or self._served[1] is not method.values or self._served[2] is not method.statistics:
            self._served = method.engine.plan.trainable, method.values, method.statistics

    def _sample(self) -> dict[str, int]:
        if (now := time.monotonic()) > self._usage[0] + _SAMPLE_SECONDS:
            self._usage = now, self._runtime.ceiling.usage()
        usage = self._usage[1]
        return {"resident_bytes": usage.resident_bytes, "peak_bytes": usage.peak_bytes, "updates": self.context.updates}
