"""The path of a frame: a glance, the choice of a model, the answer, and what is learnt from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Statistics, Storage
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.screened import Logits, is_finite, joined

from ... import tasks
from ..base import Context, Method
from ..batches import count, take
from ..options import option
from .config import Config
from .fixed import ClearView, Course, FixedCamera
from .glance import glance
from .news import News
from .statistics import Weights
from .varied import VariedStream, prepare

if TYPE_CHECKING:
    from ..calibration import Calibration

_LOOKAHEAD = 8  # frames of a batch that are answered together


class Auto(Method):
    name = "auto"
    screens = True
    config: ClassVar[Config] = Config()

    @dataclass(frozen=True)
    class Options:
        batch_size: int | None = option(None, at_least=1, at_most=256)
        lr: float = option(4e-3, at_least=0, at_most=1)  # as a share of each layer's mean scale value
        restore: bool = True  # a fixed camera's answers, by rehearsal

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        task, output_bytes = tasks.of(info), 4 * math.prod(info.outputs["logits"])
        rehearses = options.restore and FixedCamera.suits(info)
        if not (task.self_taught or rehearses):
            return Needs("frozen")
        spec = info.inputs[0]
        held, in_a_job = (ClearView.bytes_for(spec), Course.bytes_for(spec, task)) if rehearses else (0, 0)
        # Without batch norm the frames of a batch do not depend on each other, and a mask is a batch of pixels.
        batch = (options.batch_size or (16 if info.batch_norms and not task.dense else 4)) if task.self_taught else 1
        return Needs(
            "gradients" if options.lr else "statistics",
            batch,
            min(batch, max(2, batch // 2)),
            info.affine,
            ("logits", "features") if rehearses and "features" in info.outputs and not task.dense else ("logits",),
            storage=Storage(4),
            bf16=True,
            last_batch=6,
            prefers="early",
            keeps_values=True,
            value_copies=12 + cls.config.remembered * (2 * task.self_taught + rehearses),
            held_batches=VariedStream.HELD_BATCHES if task.self_taught else 1,
            bytes_per_frame=(7 if task.self_taught else 1) * output_bytes,
            extra_bytes=held + task.self_taught * VariedStream.bytes_for(info, cls.config),
            job_bytes=in_a_job,
            prepared="auto/",
        )

    @classmethod
    def prepare(cls, calibration: Calibration) -> dict[str, Array]:
        return prepare(calibration) if tasks.of(calibration.model.info).self_taught else {}

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        self.frozen, self._news = Weights.frozen(engine), News(context, self.config.starved_after)
        learns = engine.plan.level != "frozen"
        rehearses = learns and options.restore and FixedCamera.suits(engine.info)
        self._fixed = FixedCamera(self, self.config, self._news) if rehearses else None
        self._varied = VariedStream(self, self.config, self._news) if self.task.self_taught else None
        self._parts: list[FixedCamera | VariedStream] = [part for part in (self._fixed, self._varied) if part]

    def __call__(self, inputs: Batch) -> Logits:
        frames = _Frames(self.engine, inputs)
        logits, self.adapted = zip(*(self._answer(frames, index) for index in range(count(inputs))), strict=True)
        return joined(logits)

    def _answer(self, frames: _Frames, index: int) -> tuple[Logits, bool]:
        frame, fixed, varied = frames.one(index), self._fixed, self._varied
        seen = glance(frame, self.engine.info)
        is_sound = self._news.is_sound(seen)
        if seen.fault:
            fixed = varied = None
        weights = fixed.weights(seen) if fixed else None
        if weights is not None or (fixed and fixed.is_clear):
            varied = None
        elif varied:
            weights = varied.weights(seen, is_sound, fixed is not None and fixed.is_watching)
        logits = frames.logits(index, weights or self.frozen)
        if weights is not None and not is_finite(logits[0]):
            weights, logits = None, frames.logits(index, self.frozen)
        if not seen.fault:
            self.values, self.statistics = weights or self.frozen
        self._news.answered(weights is not None)
        if fixed:
            fixed.learn(next(iter(frame.values()))[0], logits[0])
        if varied:
            varied.learn(frame, seen, np.asarray(logits[0]), weights is not None)
        return logits, weights is not None

    def conditions(self) -> list[tuple[str, Array, Statistics]]:
        return (self._fixed.conditions() if self._fixed else []) + (self._varied.remembered() if self._varied else [])

    def state(self) -> dict[str, Array]:
        state = super().state()
        for part in self._parts:
            state |= part.state()
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        if not all(np.isfinite(array).all() for array in state.values()):
            raise ValueError("it holds numbers that are out of range")
        super().restore(state)
        for part in self._parts:
            part.restore(state)


class _Frames:
    """A batch whose frames are decided on one by one, but run several at a time while the decision holds."""

    def __init__(self, engine: Engine, inputs: Batch) -> None:
        self._engine, self._inputs = engine, inputs
        self._start = self._end = 0
        self._weights: Weights | None = None

    def one(self, index: int) -> Batch:
        return take(self._inputs, slice(index, index + 1))

    def logits(self, index: int, weights: Weights) -> Logits:
        if index >= self._end or weights is not self._weights:
            self._start, self._end, self._weights = index, index + _LOOKAHEAD, weights
            self._logits = self._engine.serve(take(self._inputs, slice(self._start, self._end)), *weights)
        return self._logits[index - self._start : index - self._start + 1]
