"""One learning pass: new statistics from a batch of frames, and perhaps a gradient step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Recording, Statistics
from edge_tta_runtime.info import Array, spans

from ... import tasks
from ..batches import count
from ..losses import TINY, Prediction, mean_over
from .evidence import EPSILON, Reference

_MEMORY = 64  # frames that the running statistics stand for, at most
_BROAD = 128  # scenes, from which a stream is taken to cover the classes
_PIXEL_SCENES = 8  # a mask holds many classes, so its frame counts for this many scenes
_CONTENT_GAIN = 0.5  # the variance of `Contrast.log_gain` between clean scenes
_DECAYS = (0.5, 0.95)  # of Adam's moments: short, since a condition may last only a few dozen steps
_EARLY_STEPS, _LATE_STEPS = 12, 200  # between which steps shrink, so that their noise averages out
_SOFTENING = 1.4  # of the logits in the loss, so that answers that are already sure still have something to teach
_INHERITED = 0.75
_PULL = 0.005  # towards the source values, for each 16 frames


class Contrast(NamedTuple):
    """What the first batch norm measured, which depends on the frames alone."""

    log_gain: float  # of its variance over the source's
    mean: Array


@dataclass(frozen=True)
class Learnt:
    """Replaced whole, so that serving never sees half of an update."""

    values: Array
    statistics: Statistics
    settled: Statistics  # from the frames that have been let go; `statistics` also counts those still waiting
    settled_frames: float = 0.0
    frames: float = 0.0
    divergence: float = 0.0
    settled_divergence: float = 0.0
    contrast: Contrast | None = None
    moments: tuple[Array, Array, Array | float, int] | None = None
    boldness: float = 1.0  # a share of the learning rate, halved by each collapse

    def settle(self) -> Learnt:
        return replace(
            self, settled=self.statistics, settled_frames=min(self.frames, _MEMORY), settled_divergence=self.divergence
        )


def sharpening_gradient(logits: Array) -> Array:
    """Of the entropy of the logits with their length held fixed.

    Plain entropy falls fastest by scaling all logits up, which changes no answer and makes the model overconfident.
    Without that direction, confidence stays fit to be compared with the frozen model's.
    """
    prediction = Prediction(logits)
    weights = None
    if logits.ndim > 2:  # the surer half of each class's pixels, with small classes counting for more
        classes = logits.argmax(axis=1)
        sizes = np.maximum(np.bincount(classes.ravel()), 1)
        typical = np.bincount(classes.ravel(), prediction.entropy.ravel()) / sizes
        weights = mean_over(prediction.entropy <= typical[classes]) / np.sqrt(sizes, dtype=np.float32)[classes]
    gradient = prediction.entropy_gradient(weights)
    centred = logits - logits.mean(axis=1, keepdims=True)
    along = (gradient * centred).sum(axis=1, keepdims=True) / ((centred * centred).sum(axis=1, keepdims=True) + TINY)
    return gradient - along * centred


class Teacher:
    """Runs the passes. `backward` is `Method.gradient`."""

    def __init__(
        self, engine: Engine, reference: Reference, lr: float, backward: Callable[[Recording, Batch], Array | None]
    ) -> None:
        self._engine, self._reference, self._backward = engine, reference, backward
        info, trainable = engine.info, engine.plan.trainable
        self._depth = np.linspace(0, 1, len(info.batch_norms))
        self._first = slice(info.batch_norms[0].channels if info.batch_norms else 0)
        # Steps are in proportion to each layer's scale values, which differ tenfold between training recipes.
        self._rates, places = np.ones_like(engine.source_values), spans(trainable)
        scales = {p.layer: np.abs(engine.source_values[places[p.name]]).mean() for p in trainable if p.kind == "scale"}
        lr *= 1 if reference.has_statistics else 0.5
        # A shift is undone in the early layers. What the late ones learn is mostly the classes that have just passed.
        for index, parameter in enumerate(trainable):
            earliness = 2 * (1 - index / len(trainable))
            self._rates[places[parameter.name]] = lr * earliness * scales.get(parameter.layer, 1.0)

    def untaught(self) -> Learnt:
        return Learnt(self._engine.source_values, self._engine.source_statistics, self._engine.source_statistics)

    def inherited(self, earlier: Learnt) -> Learnt:
        """A start for a new condition. Statistics belong to one shift, but much of what steps learn serves for all."""
        source = self._engine.source_values
        if earlier.values is source or not self._reference.has_statistics:
            return self.untaught()
        return replace(self.untaught(), values=source + _INHERITED * (earlier.values - source))

    def unstepped(self, learnt: Learnt) -> Learnt:
        """Back to the source values, to try again with more care. The next batch replaces the statistics."""
        values = self._engine.source_values
        return replace(learnt, values=values, moments=None, boldness=learnt.boldness / 2, settled_frames=0)

    def _shares(self, scenes: float) -> Array:
        """The batch's share of each layer's statistics. Deep layers respond to content, so they wait for variety."""
        scenes *= _PIXEL_SCENES if tasks.of(self._engine.info).dense else 1
        deepest, sample = 0.5 * min(1, scenes / _BROAD), min(scenes, _MEMORY)
        return (sample / (sample + 4 + 12 * self._depth) * (1 - (1 - deepest) * self._depth)).astype(np.float32)

    def _contrast(self, measured: Statistics) -> Contrast:
        source, first = self._engine.source_statistics, self._first
        live = source.var[first] > 10 * EPSILON
        ratios = np.sort(np.log((measured.var[first] + EPSILON) / (source.var[first] + EPSILON))[live])
        # The upper quartile: a loss that most channels share. Blur, which weakens only some, is not to be amplified.
        return Contrast(
            min(0.0, float(ratios[len(ratios) * 3 // 4])) if len(ratios) else 0.0, measured.mean[first].copy()
        )

    def _prior(self, contrast: Contrast | None, scenes: float) -> Statistics:
        """The source statistics, with the first layer's moved to undo whatever loss of contrast content cannot explain.

        A blend that is mostly source hardly undoes such a loss, however plain it is from a single frame.
        """
        source, first = self._engine.source_statistics, self._first
        if contrast is None or scenes * contrast.log_gain**2 <= _CONTENT_GAIN:
            return source
        gain = math.exp(0.9 * (contrast.log_gain - _CONTENT_GAIN / (scenes * contrast.log_gain)))
        mean, var = source.mean.copy(), source.var.copy()
        mean[first] += (contrast.mean - mean[first]) * ((1 - gain) / (1 - math.exp(contrast.log_gain)))
        var[first] *= gain
        return Statistics(mean, var)

    def learn(self, learnt: Learnt, frames: Batch, scenes: float, step: bool) -> Learnt | None:
        """None if the pass was not finite."""
        size, shares = count(frames), self._shares(scenes)
        recording = self._engine.forward(
            frames, learnt.values, self._prior(learnt.contrast, scenes), shares, record=step
        )
        contrast = self._contrast(recording.measured)
        if not step and abs(contrast.log_gain - (learnt.contrast.log_gain if learnt.contrast else 0)) > 1:
            recording = self._engine.forward(frames, learnt.values, self._prior(contrast, scenes), shares, record=False)
        if not all(np.isfinite(part).all() for part in (*recording.used, recording.outputs["logits"])):
            return None
        divergence = self._reference.divergence(recording.measured)
        if size >= 8 and self._reference.is_unlike(divergence, learnt.settled_divergence, size):
            learnt = replace(learnt, settled_frames=min(learnt.settled_frames, size / 4))  # a change that went unseen
        rate, (mean, var) = size / (learnt.settled_frames + size), learnt.settled
        learnt = replace(
            learnt,
            statistics=Statistics(mean + rate * (recording.used.mean - mean), var + rate * (recording.used.var - var)),
            divergence=learnt.settled_divergence + rate * (divergence - learnt.settled_divergence),
            frames=learnt.settled_frames + size,
            contrast=contrast,
        )
        return self._stepped(learnt, recording) if step else learnt

    def _stepped(self, learnt: Learnt, recording: Recording) -> Learnt | None:
        """One step of Adam, whose size does not depend on the scale of a model's logits."""
        first, second, drift, steps = learnt.moments or (0.0, 0.0, 0.0, 0)
        slope = sharpening_gradient(recording.outputs["logits"] / _SOFTENING)
        if not self._reference.has_statistics:
            # Batch norm cancels a push that all frames share. Left in, it ends with one class for everything.
            drift = 0.8 * drift + 0.2 * slope.mean(axis=(0, *range(2, slope.ndim)), keepdims=True)
            slope -= drift
        gradient, size = self._backward(recording, {"logits": slope}), len(slope)
        if gradient is None:
            return None
        first = _DECAYS[0] * first + (1 - _DECAYS[0]) * gradient
        second = _DECAYS[1] * second + (1 - _DECAYS[1]) * gradient * gradient
        steps += 1
        change = first / (np.sqrt(second / (1 - _DECAYS[1] ** steps)) + 1e-10) * self._rates
        youth = 3 * _EARLY_STEPS / (_EARLY_STEPS + min(steps, _LATE_STEPS))
        change *= -learnt.boldness * math.sqrt(youth * size / 16) / (1 - _DECAYS[0] ** steps)
        change += _PULL * size / 16 * (self._engine.source_values - learnt.values)
        return replace(learnt, values=learnt.values + change, moments=(first, second, drift, steps))
