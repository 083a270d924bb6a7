"""What the published methods share: they work on batches, while a camera gives single frames."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Recording
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo, Parameter

from .. import tasks
from .base import Context, Method
from .batches import Collector, count, take
from .losses import Prediction
from .optimisers import Kind, Optimiser
from .options import option

MIN_BATCH = 8  # fewer frames give statistics too noisy to learn with
_LEAST_VALUES = MIN_BATCH * 7 * 7  # that a channel of a batch norm should see: eight frames' worth in a ResNet


def by_classes(classes: int, published: Mapping[int, float]) -> float:
    """A setting that its paper gives for a few class counts, interpolated on logarithmic axes."""
    return math.exp(np.interp(math.log(classes), np.log(list(published)), np.log(list(published.values()))))


def batch_shares(info: ModelInfo, share: float) -> float | Array:
    """A layer that never normalised anything in training would be ruined by normalising with a batch."""
    measured = [layer.has_statistics for layer in info.batch_norms]
    return share if all(measured) else np.float32(share) * np.array(measured, np.float32)


def _least_batch(info: ModelInfo) -> int:
    """Large frames give each channel enough values with fewer of them."""
    values = [layer.input_size // layer.channels for layer in info.batch_norms if layer.has_statistics]
    return next((size for size in (2, 4) if size * min(values) >= _LEAST_VALUES), MIN_BATCH) if values else 1


def unprepared(info: ModelInfo, method: str, lack: str, flags: str) -> InputError:
    """The error for a model that was not exported with what a method needs."""
    return InputError(
        f"{method} needs {lack}, which {info.name} does not have. Export it with: edge-tta export MODEL {flags} "
        "(wrap takes the same settings as keywords)"
    )


class Batched(Method):
    """A whole batch is answered as the paper does. Fewer frames are answered at once, and collected into a batch."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        batch_size: int = option(64, at_least=1, at_most=4096)
        share: float = option(1.0, at_least=0, at_most=1)  # of the batch in the statistics; the rest is the source's

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        return Needs(
            "statistics",
            options.batch_size,
            _least_batch(info),
            held_batches=3,  # one being collected, one being learnt from, and one on offer
            bytes_per_frame=2 * 4 * math.prod(info.outputs["logits"]),
        )

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        self.learnt: dict[str, Array] = {}  # whatever is put here is saved, restored and reset
        self._waiting = Collector(engine.plan.batch, "frames.waiting")

    def __call__(self, inputs: Batch) -> Array:
        plan = self.engine.plan
        if plan.level == "frozen":
            return self.predict(inputs)
        answers, start, frames = [], 0, count(inputs)
        self._flags: list[bool] = []
        while start < frames:
            whole = frames - start >= min(plan.batch, MIN_BATCH)
            stop = start + (plan.batch if whole else self._waiting.room or frames)
            part = take(inputs, slice(start, stop))
            answers.append(self._answer_batch(part) if whole else self._answer_and_collect(part))
            start = stop
        self.adapted = self._flags
        return answers[0] if len(answers) == 1 else np.concatenate(answers)

    def _answer_batch(self, inputs: Batch) -> Array:
        own = {name: frames.copy() for name, frames in inputs.items()}
        answers: list[Array] = []
        self.learn_on_copy(lambda twin: twin.answer(own), answers.append)
        if not answers:  # the job was refused, or runs in the background
            return self._answer_as_served(inputs)
        self._flags += [True] * count(inputs)
        return answers[0]

    def _answer_as_served(self, inputs: Batch) -> Array:
        self._flags += [self.differs_from_source()] * count(inputs)
        return self.predict(inputs)

    def _answer_and_collect(self, inputs: Batch) -> Array:
        logits = self._answer_as_served(inputs)
        self._waiting.add(inputs)
        if not self._waiting.room:
            batch = self._waiting.frames
            if self.learn_on_copy(lambda twin: twin._learn(batch)):
                self._waiting.clear()
        return logits

    def answer(self, inputs: Batch) -> Array:
        """Learn from a whole batch, and return the logits that the paper scores."""
        return self._learn(inputs)

    def _learn(self, inputs: Batch) -> Array:
        if self.engine.plan.level == "gradients":
            return self.adapt(inputs)
        recording = self.forward(inputs, record=False)
        self.serve_statistics(recording)
        return recording.outputs["logits"]

    def adapt(self, inputs: Batch) -> Array:
        """One step of the method on one batch, returning the logits. Called only if gradient steps were granted."""
        raise NotImplementedError

    def forward(self, inputs: Batch, values: Array | None = None, **settings: Any) -> Recording:
        """A pass with batch statistics. `settings` go to `Engine.forward`."""
        values = self.values if values is None else values
        shares = batch_shares(self.engine.info, self.options.share)
        return self.engine.forward(inputs, values, self.engine.source_statistics, shares, **settings)

    def serve_statistics(self, recording: Recording) -> None:
        """Answer single frames with this pass's statistics from now on."""
        if all(np.isfinite(part).all() for part in recording.used):
            self.statistics = recording.used

    def state(self) -> dict[str, Array]:
        return {**super().state(), **self.learnt, **self._waiting.state()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What `restore` should insist on for arrays in `learnt`, other than those laid out like the values."""
        return {"steps": ()}

    def restore(self, state: Mapping[str, Array]) -> None:
        for key, shape in self.shapes().items():
            if key in state and state[key].shape != shape:
                raise ValueError(f"{key!r} has shape {state[key].shape}, not {shape}")
        super().restore(state)
        served = Method.state(self)
        self.learnt.clear()
        self.learnt.update({key: state[key] for key in state if key not in served and not key.startswith("frames")})
        self._waiting.restore(state, self.engine.info)


class Descent(Batched):
    """A method that takes a gradient step for each batch. A subclass defines `adapt`."""

    @dataclass(frozen=True)
    class Options(Batched.Options):
        lr: float | None = option(None, at_least=0, at_most=10)  # the paper's, scaled to the batch, if not given
        optimizer: Kind | None = None  # the paper's if not given
        momentum: float = option(0.9, at_least=0, below=1)  # of SGD

    paper_optimiser: ClassVar[Kind] = "sgd"

    @classmethod
    def suits(cls, task: tasks.Task, options: Any) -> bool:
        """Most losses are written for a softmax. A method that goes through `task.prediction` can say more."""
        return task.softmax

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        return info.affine

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        trainable = cls.trainable(info, options)
        if not trainable:
            raise InputError(
                f"{info.name} has no norm layer with affine values for {cls.name} to train. "
                "Export it with a wider --trainable, or use the method frozen"
            )
        needs = replace(super().needs(info, options), level="gradients", trainable=trainable, value_copies=9)
        # Besides the logits: their softmax and its logarithm, a gradient, and temporaries. Boxes need only a gradient.
        task = tasks.of(info)
        return replace(needs, bytes_per_frame=(3 if task.softmax or task.dense else 1) * needs.bytes_per_frame)

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser(self.options.optimizer or self.paper_optimiser, self.options.momentum, self.learnt)

    @abstractmethod
    def adapt(self, inputs: Batch) -> Array: ...

    def paper_rate(self) -> tuple[float, int]:
        """The learning rate, and the batch size under which it is scaled down."""
        if self.optimiser.kind == "adam":
            return 1e-3, 200
        convolutional = any(layer.kind in ("batch_norm", "group_norm") for layer in self.engine.info.layers)
        return (2.5e-4, 32) if convolutional else (1e-3, 64)

    def rate(self, frames: int) -> float:
        """A rate that the user gave is scaled only as far as the ceiling has cut their batch."""
        rate, full_batch = self.paper_rate()
        if self.options.lr is not None:
            rate, frames, full_batch = self.options.lr, self.engine.plan.batch, min(full_batch, self.options.batch_size)
        # Adam divides by the gradient's noise, which already accounts for one square root of the batch.
        return rate * min(1, frames / full_batch) ** (0.5 if self.optimiser.kind == "adam" else 1)

    def step(self, recording: Recording, gradient: Array, values: Array | None = None) -> None:
        """Move the values, or `values`, against `gradient`, and serve them with the statistics of `recording`."""
        values = self.values if values is None else values
        self.values = self.optimiser.step(values, gradient, self.rate(len(recording.outputs["logits"])))
        self.serve_statistics(recording)
        self.context.updates += 1

    def in_pieces(self, inputs: Batch, loss: Callable[[Prediction], Array | None]) -> tuple[Recording, Array | None]:
        """For a loss that is a sum over frames: the whole batch's pass, and its gradient if it has a finite one.

        Without batch norm the frames go through a few at a time. `loss` gives the gradient of their logits, or None.
        """
        size, logits, parts = self.engine.plan.recompute or count(inputs), [], []
        for start in range(0, count(inputs), size):
            recording = self.forward(take(inputs, slice(start, start + size)))
            logits.append(recording.outputs["logits"])
            upstream = loss(self.task.prediction(logits[-1]))
            if upstream is not None:
                parts.append(self.gradient(recording, {"logits": upstream}))
        finite = [part for part in parts if part is not None]
        gradient = np.sum(finite, axis=0) if parts and len(finite) == len(parts) else None
        return replace(recording, outputs={"logits": np.concatenate(logits)}) if logits[1:] else recording, gradient

    def summed_gradient(self, passes: Sequence[tuple[Recording, Array]]) -> Array | None:
        """For a loss over several passes, each with the gradient of its logits. None unless all are finite."""
        total = np.zeros_like(self.values)
        for recording, slope in passes:
            gradient = self.gradient(recording, {"logits": slope})
            if gradient is None:
                return None
            total += gradient
        return total

    def descend(self, recording: Recording, **gradients: Array) -> None:
        """Back-propagate gradients of the named outputs, and step unless the result is not finite."""
        gradient = self.gradient(recording, gradients)
        if gradient is not None:
            self.step(recording, gradient)
