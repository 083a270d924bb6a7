"""Rehearsal: show the model clear frames as they would look now, and train it to answer as it did then."""

import math
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import islice, starmap
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch, Recording
from edge_tta_runtime.info import Array, spans

from ....preprocess.geometry import Geometry
from ...base import Method
from ...optimisers import Optimiser
from ..config import Config
from ..statistics import Basis, Weights, pooled
from .lessons import Lesson, Lessons
from .view import Window

_PAIRS = 2  # of frames, for statistics
_RIVALS = 3  # other lessons that an answer is held against
_BETAS = (0.8, 0.95)
_STEPS_A_JOB = 4
REMEMBERED_BYTES = 1 << 20  # of the frozen model's answers to keyframes, each of which saves a pass
_FULL_PIXELS, _MOST_LONGER = 640 * 640, 2  # for `Config.most_steps`


class Marks(NamedTuple):
    """Means over the lessons that are held out."""

    agreement: float
    loss: float
    contrast: float  # by how much an answer agrees better with its own lesson's than with others'


class _Answer(NamedTuple):
    """The frozen model's, to a clear frame."""

    target: Array
    features: Array | None  # the input of a linear head
    confidence: float


def _falling(layers: int, depth: float) -> Array:
    """From 1 in the first layer to 0 at that share of the way through."""
    return np.maximum(1 - np.arange(layers, dtype=np.float32) / (depth * max(layers, 1)), 0)


class Rehearsal:
    """The passes of one course. It pauses after every few, so that each stretch is a short learning job."""

    def __init__(self, method: Method, config: Config, window: Window, lessons: Lessons) -> None:
        self._method, self._engine, self._task, self._config = method, method.engine, method.task, config
        self._window, self._lessons, self.frozen = window, lessons, Weights.frozen(method.engine)
        self._matches_features = config.matches_features and "features" in method.engine.plan.outputs
        self._answers = [self._answer(clear) for clear in lessons.held()]
        self.clear_confidences = [answer.confidence for answer in self._answers]
        self._remembered: dict[Hashable, _Answer] = {}
        self.steps = 0
        self._length = min(max(_FULL_PIXELS / math.prod(window.spec.shape[:2]), 1), _MOST_LONGER)

    def _frame(self, picture: Array) -> Batch:
        return {self._window.spec.name: self._window.padded(picture)[None]}

    def _forward(self, picture: Array, weights: Weights, share: float | Array = 0.0, record: bool = False) -> Recording:
        return self._engine.forward(self._frame(picture), *weights, share, record=record)

    def _outputs(self, picture: Array, weights: Weights) -> Batch:
        return self._engine.predict_aside(self._frame(picture), *weights)

    def _answer(self, clear: Array) -> _Answer:
        outputs = self._outputs(clear, self.frozen)
        logits = outputs["logits"][0]
        return _Answer(self._task.target(logits), outputs.get("features"), self._task.confidence(logits))

    def _loss(self, outputs: Batch, answer: _Answer) -> tuple[float, Batch]:
        """With its gradient. A head's input says far more than a few logits do, and favours no class that was kept."""
        if self._matches_features and answer.features is not None:
            gap, size = outputs["features"] - answer.features, float(np.square(answer.features).sum()) + 1e-12
            return float(np.square(gap).sum()) / size, {"features": 2 * gap / size}
        loss, slope = self._task.distillation(outputs["logits"][0], answer.target)
        return loss, {"logits": slope[None]}

    def confidence(self, pictures: Iterable[Array], weights: Weights) -> float:
        """The mean."""
        return float(np.mean([self._task.confidence(self._outputs(each, weights)["logits"][0]) for each in pictures]))

    def examine(self, weights: Weights) -> Marks:
        def marks(place: int, lesson: Lesson) -> Marks:
            task, outputs = self._task, self._outputs(lesson.shifted, weights)
            logits = outputs["logits"][0]
            if not np.isfinite(logits.sum()):
                return Marks(0.0, np.inf, 0.0)
            answers = [*self._answers[place:], *self._answers[:place]][: 1 + _RIVALS]
            agreements = [task.agreement(logits, answer.target) for answer in answers]
            contrast = agreements[0] - float(np.mean(agreements))
            return Marks(agreements[0], self._loss(outputs, answers[0])[0], contrast)

        return Marks(*np.mean(list(starmap(marks, enumerate(self._lessons.held_out()))), axis=0).tolist())

    def _moved(self) -> tuple[Basis, Weights]:
        """Statistics moved by the shift between clear frames and their lessons, which differ in nothing else."""
        if not self._engine.info.batch_norms:
            return Basis(self._engine, self.frozen.statistics), self.frozen
        pairs = [self._lessons.plain() for _ in range(_PAIRS)]
        basis = Basis(self._engine, pooled([self._forward(pair.clear, self.frozen).measured for pair in pairs]))
        shares = self._config.paired_share * _falling(len(basis.movable), 0.5) * basis.movable
        used = pooled([self._forward(pair.shifted, basis.frozen, shares).used for pair in pairs])
        return basis, basis.outward(Weights(basis.frozen.values, used))

    def _rates(self, basis: Basis, intact: float) -> Array:
        """In proportion to each layer's mean scale, which differs tenfold between training recipes."""
        trainable, values = self._engine.plan.trainable, basis.frozen.values
        layers = list(dict.fromkeys(parameter.layer for parameter in self._engine.info.affine))
        # Late layers are where classes are forgotten, and there is more to forget if the shift has left more `intact`.
        power = 1 + self._config.spares_late_layers * self._unseen * intact
        falling = _falling(len(layers), 1) ** power * math.sqrt((power + 1) / 2)
        # Adam strides as far under a mild shift as under a severe one, and what it does not need it spends on the view.
        falling *= 1 - self._config.slows * self._unseen * intact**2
        layer_rate, places = dict(zip(layers, falling, strict=True)), spans(trainable)
        scales = {p.layer: np.abs(values[places[p.name]]).mean() for p in trainable if p.kind == "scale"}
        rates = np.array([layer_rate[p.layer] * scales.get(p.layer, 1.0) for p in trainable], np.float32)
        return np.repeat(rates * (self._config.rehearsal_lr * self._method.options.lr), [p.size for p in trainable])

    @cached_property
    def _unseen(self) -> float:
        """The share of the model's classes that the clear view never showed, and so could be forgotten."""
        task, whole, seen = self._task, Geometry.whole(*self._window.spec.shape[1::-1]), set[str]()
        for clear in self._lessons.examples():
            seen.update(task.found(task.result(self._outputs(clear, self.frozen)["logits"][0], whole)))
        return 1 - len(seen) / max(len(self._engine.info.labels), 1)

    def _gradient(self, weights: Weights) -> Array | None:
        # Where answers have places, the view's own layout is worth learning. Elsewhere, more examples are.
        mirrors = self._config.mirrors and not self._task.spatial
        lesson = self._lessons.varied(self._config.collages * self._unseen, mirrors)
        answer = self._remembered.get(lesson.key) or self._answer(lesson.clear)
        if lesson.key is not None and (len(self._remembered) + 1) * self._task.target_bytes <= REMEMBERED_BYTES:
            self._remembered[lesson.key] = answer
        recording = self._forward(lesson.shifted, weights, record=True)
        del lesson
        return self._method.gradient(recording, self._loss(recording.outputs, answer)[1])

    def _descent(self, basis: Basis, start: Weights, rates: Array) -> Iterator[Weights]:
        """Adam, one lesson a step. It yields a moving average of the values, which is far less noisy."""
        values, statistics = basis.inward(start)
        optimiser, average, first = Optimiser("adam", betas=_BETAS), values, self.steps
        while (gradient := self._gradient(Weights(values, statistics))) is not None:
            values = optimiser.step(values, gradient, rates)
            values += self._config.rehearsal_pull / self._length * (basis.frozen.values - values)
            self.steps += 1
            self._method.context.updates += 1
            average = average + (values - average) / (1 + self._config.averaging * (self.steps - first))
            yield Weights(average, statistics)

    def improve(self, before: Marks, known: Weights | None) -> Iterator[tuple[Weights, Marks] | None]:
        """Yields weights whenever they are the best so far. It ends once rounds of steps have gained little."""
        config, best, start = self._config, before, self.frozen

        def is_blunted(marks: Marks) -> bool:
            """Long steps can break a model, whose loss then falls as it learns to give one answer to everything."""
            return marks.contrast < best.contrast - config.contrast_slack

        basis, moved = self._moved()
        for weights in (moved, known):
            if weights is not None and weights is not self.frozen:
                marks = self.examine(weights)
                if marks.loss < best.loss and not is_blunted(marks):
                    best, start = marks, weights
                yield (weights, marks) if best is marks else None
        if self._engine.plan.level != "gradients" or not self._engine.plan.trainable:
            return
        most, rates = int(config.most_steps * self._length), self._rates(basis, before.agreement)
        # So few lessons give a noisy mark, so one round without progress is forgiven, unless the start was rehearsed.
        descent, had_stalled = self._descent(basis, start, rates), start is known
        while self.steps < most:
            due = min(max(2 * self.steps, config.round_steps), most)
            for inner in islice(descent, due - self.steps):
                weights = inner
                if self.steps < due and not self.steps % _STEPS_A_JOB:
                    yield None
            if weights is None or self.steps < due:  # a gradient was not finite
                return
            weights, earlier = basis.outward(weights), best
            marks = self.examine(weights)
            if is_blunted(marks):
                rates = rates / 2
                descent = self._descent(basis, start, rates)
            elif marks.loss < best.loss:
                best, start = marks, weights
            yield (weights, marks) if best is marks else None
            has_stalled = marks.loss > (1 - config.least_progress) * earlier.loss
            if has_stalled and had_stalled:
                return
            had_stalled = has_stalled
