"""Rehearsal: show the model clear frames as they would look now, and train it to answer as it did then."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Recording, Statistics
from edge_tta_runtime.info import Array

from ...base import Method
from ...optimisers import Optimiser
from ..config import Config
from ..statistics import Basis, Weights, pooled
from . import pictures
from .imitation import Imitation
from .view import Window

_HELD_OUT = 4  # one clear frame in this many is never trained on
_BETAS = (0.8, 0.95)
_TINY = 1e-12


class Marks(NamedTuple):
    """On the lessons that are held out."""

    agreement: float
    loss: float


class Rehearsal:
    """The passes of one course. Its generators pause after every few, so that each stretch is a short learning job."""

    def __init__(
        self, method: Method, config: Config, window: Window, clear: Sequence[Array], imitation: Imitation, seed: int
    ) -> None:
        self._method, self._engine, self._task, self._config = method, method.engine, method.task, config
        self._window, self._clear, self._imitation, self._seed = window, clear, imitation, seed
        self._rng, self.frozen = np.random.default_rng(seed), Weights.frozen(method.engine)
        self._held = range(1, len(clear), _HELD_OUT)
        self._taught = [frame for index, frame in enumerate(clear) if index not in self._held]
        self._targets: dict[int, Array] = {}
        self._moments: list[Statistics] = []

    def _forward(self, picture: Array, weights: Weights, share: float | Array = 0.0, record: bool = False) -> Recording:
        frame = {self._window.spec.name: self._window.padded(picture)[None]}
        return self._engine.forward(frame, *weights, share, record=record)

    def _logits(self, picture: Array, weights: Weights) -> Array:
        return self._forward(picture, weights).outputs["logits"][0]

    def _target(self, index: int) -> Array:
        if index not in self._targets:
            recording = self._forward(self._clear[index], self.frozen)
            self._targets[index] = self._task.target(recording.outputs["logits"][0])
            self._moments = [*self._moments[-3:], recording.measured]
        return self._targets[index]

    def confidence(self, frames: Sequence[Array], weights: Weights) -> float:
        return float(np.mean([self._task.confidence(self._logits(frame, weights)) for frame in frames]))

    def examine(self, weights: Weights) -> Marks:
        rng, marks = np.random.default_rng(self._seed), []  # the same lessons every time, so that marks are paired
        for index in self._held:
            target = self._target(index)
            logits = self._logits(self._imitation.shown(self._clear[index], rng, harder=True), weights)
            marks.append((self._task.agreement(logits, target), self._task.distillation(logits, target)[0]))
            del logits
        agreement, loss = np.mean(marks, axis=0).tolist()
        return Marks(agreement, loss) if np.isfinite(loss) else Marks(0.0, np.inf)

    def _moved(self, share: float) -> Weights:
        """Statistics moved by the shift between a clear frame and its lesson, which differ in nothing else."""
        clear = self._taught[0]
        paired = Basis(self._engine, self._forward(clear, self.frozen).measured)
        depth = np.linspace(0, 1, len(paired.movable))
        shares = (share * np.maximum(1 - 2 * depth, 0) * paired.movable).astype(np.float32)
        used = self._forward(self._imitation.shown(clear, self._rng, harder=False), paired.frozen, shares).used
        return paired.outward(Weights(paired.frozen.values, used))

    def _gradient(self, weights: Weights, is_collage: bool) -> Array | None:
        """Of the task's loss on a lesson of the view; or, on a collage, of the squared error of every output."""
        if is_collage:
            picture = pictures.collage(self._taught, self._rng)
            wanted = self._logits(picture, self.frozen)
        else:
            picture = pictures.crowded(self._taught, self._imitation.clear, self._rng)
            wanted = self._task.target(self._logits(picture, self.frozen))
        recording = self._forward(self._imitation.shown(picture, self._rng, harder=True), weights, record=True)
        logits = recording.outputs["logits"][0]
        if is_collage:
            slope = np.subtract(logits, wanted, out=wanted)
            slope /= slope.size
        else:
            slope = self._task.distillation(logits, wanted)[1]
        return self._method.gradient(recording, {"logits": slope[None]})

    def _steps(self, basis: Basis, start: Weights) -> Iterator[Weights]:
        config, (values, statistics) = self._config, basis.inward(start)
        optimiser, rates = Optimiser("adam", betas=_BETAS), basis.rates(config.rehearsal_lr * self._method.options.lr)
        sizes: dict[bool, float] = {}
        for step in range(config.rounds * config.round_steps):
            is_collage = int((step + 1) * config.collages) > int(step * config.collages)
            gradient = self._gradient(Weights(values, statistics), is_collage)
            if gradient is None:
                return
            # The two losses have unrelated scales, so each kind of gradient is divided by its own usual size.
            size = float(np.sqrt(np.square(gradient * rates).sum())) + _TINY
            sizes[is_collage] = 0.8 * sizes.get(is_collage, size) + 0.2 * size
            decay = config.round_steps / (config.round_steps + step)
            values = optimiser.step(values, gradient / sizes[is_collage], rates * decay)
            self._method.context.updates += 1
            yield Weights(values, statistics)

    def improve(self, before: Marks, known: Weights | None) -> Generator[tuple[Weights, Marks] | None, None, None]:
        """Yields weights whenever they are the best so far. It ends once a round of steps has gained next to nothing."""
        config, best, start = self._config, before, self.frozen
        basis = Basis(self._engine, pooled(self._moments))
        moved = [self._moved(config.paired_share)] if basis.movable.any() and config.paired_share else []
        for weights in [*moved, *([known] if known else [])]:
            marks = self.examine(weights)
            is_better = marks.loss < best.loss
            best, start = (marks, weights) if is_better else (best, start)
            yield (weights, marks) if is_better else None
        if self._engine.plan.level != "gradients":
            return
        for step, inner in enumerate(self._steps(basis, start), 1):
            if step % config.round_steps:
                yield None
                continue
            weights, earlier = basis.outward(inner), best
            marks = self.examine(weights)
            best = min(best, marks, key=lambda each: each.loss)
            yield (weights, marks) if best is marks else None
            if marks.loss > (1 - config.least_progress) * earlier.loss and (step > config.round_steps or start is known):
                return
