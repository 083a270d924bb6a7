"""One learning pass: statistics moved by the shift that a batch shows, and perhaps a step on its entropy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch, Recording, Statistics
from edge_tta_runtime.info import Array

from ....tasks import Task
from ....tasks.prediction import Prediction
from ...base import Method
from ...batches import count
from ...losses import TINY, mean_over
from ...optimisers import Optimiser
from ..config import Config
from ..statistics import Basis, Weights
from .evidence import Reference

_MEMORY = 64  # frames that the running statistics stand for, at most
_BROAD = 128  # scenes, from which a stream is taken to cover the classes
_PIXEL_SCENES = 8  # a mask holds many classes, so its frame counts for this many scenes
_CONTENT_GAIN = 0.5  # the variance of `Contrast.log_gain` between clean scenes
_PREDICTIONS = 256  # frames that the running mean prediction stands for; no batch is larger
_BETAS = (0.5, 0.95)  # short, since a condition may last only a few dozen steps
_EARLY_STEPS, _LATE_STEPS = 12, 200  # between which steps shrink, so that their noise averages out


class Contrast(NamedTuple):
    """What the first batch norm measured, which depends on the frames alone."""

    log_gain: float  # of its variance over the clean one
    mean: Array


@dataclass(frozen=True)
class AdaptedModel:
    """Replaced whole, so that serving never sees half of an update."""

    weights: Weights
    contrast: Contrast
    settled: Statistics  # from the frames that have been let go; `weights` also counts those still waiting
    settled_frames: float = 0.0
    frames: float = 0.0
    divergence: float = 0.0
    settled_divergence: float = 0.0
    moments: Statistics | None = None  # as measured in the frozen model, where that is all that a pass did
    optimiser: Mapping[str, Array] = field(default_factory=dict)
    rate: float = 1.0  # a share of the learning rate, halved by each collapse

    def settle(self) -> AdaptedModel:
        frames, statistics = min(self.frames, _MEMORY), self.weights.statistics
        return replace(self, settled=statistics, settled_frames=frames, settled_divergence=self.divergence)


def sharpening_gradient(task: Task, logits: Array) -> Array:
    """Of the entropy of the logits with their length held fixed.

    Plain entropy falls fastest by scaling all logits up, which changes no answer and makes the model overconfident.
    Without that direction, confidence stays fit to be compared with the frozen model's.
    """
    prediction, weights = task.prediction(logits), None
    if task.dense:  # the surer half of each class's pixels, with small classes counting for more
        classes = logits.argmax(axis=1) if task.softmax else (logits[:, 0] > 0).astype(int)
        sizes = np.maximum(np.bincount(classes.ravel()), 1)
        typical = np.bincount(classes.ravel(), prediction.entropy.ravel()) / sizes
        weights = mean_over(prediction.entropy <= typical[classes]) / np.sqrt(sizes, dtype=np.float32)[classes]
    gradient = prediction.entropy_gradient(weights)
    # With one or two classes, a frame's logits have no direction but their length. Then it is held over the batch.
    axes = 1 if logits.shape[1] > 2 else None
    centred = logits - logits.mean(axis=1, keepdims=True) if task.softmax else logits
    along = (gradient * centred).sum(axes, keepdims=True) / ((centred * centred).sum(axes, keepdims=True) + TINY)
    return gradient - along * centred


def balanced(logits: Array, state: dict[str, Array], strength: float, most_lead: float) -> Array:
    """The logits, less a share of the logarithm of their running mean prediction, which is kept in `state`.

    Sharpening favours whichever class is ahead. Where most answers are wrong, that ends with one class for everything.
    Whatever `strength` is, a class loses all of its lead beyond `most_lead` times a typical class's share.
    """
    even, rate = 1 / logits.shape[1], len(logits) / _PREDICTIONS
    mean = state["prediction"] = (1 - rate) * state.get("prediction", even) + rate * Prediction(logits).p.mean(axis=0)
    typical = np.exp(mean @ np.log(mean + TINY))
    return logits - np.float32(strength) * np.log(mean + even / 5) - np.log(np.maximum(mean / (most_lead * typical), 1))


def _mixed(old: Statistics, new: Statistics, rate: float) -> Statistics:
    return Statistics(*(first + rate * (second - first) for first, second in zip(old, new, strict=True)))


class Updater:
    def __init__(self, method: Method, reference: Reference, config: Config) -> None:
        self._method, self._engine, self._reference, self._config = method, method.engine, reference, config
        norms = method.engine.info.batch_norms
        self._depth, self._first = np.linspace(0, 1, len(norms)), slice(norms[0].channels if norms else 0)
        self._frozen = Weights.frozen(method.engine)

    def untaught(self) -> AdaptedModel:
        statistics = self._frozen.statistics
        return AdaptedModel(self._frozen, Contrast(0.0, statistics.mean[self._first]), statistics)

    def inheriting(self, earlier: AdaptedModel, share: float) -> AdaptedModel:
        """A start for a new condition. Statistics belong to one shift, but much of what steps learn serves for all."""
        values, statistics = self._frozen
        if self._reference.moments is None or earlier.weights.values is values or not share:
            return self.untaught()
        return replace(self.untaught(), weights=Weights(values + share * (earlier.weights.values - values), statistics))

    def unstepped(self, learnt: AdaptedModel) -> AdaptedModel:
        """Back to the frozen values, to try again with more care. The next batch replaces the statistics."""
        return replace(learnt, weights=self._frozen, optimiser={}, rate=learnt.rate / 2, frames=0, settled_frames=0)

    def _shares(self, scenes: float, diversity: float) -> Array:
        """The batch's share of each layer's statistics. Deep layers respond to content, so they wait for variety."""
        scenes *= _PIXEL_SCENES if self._method.task.dense else 1
        deepest, sample = 0.5 * min(1, scenes / _BROAD) * min(1, 2 * diversity), min(scenes, _MEMORY)
        shares = sample / (sample + 4 + 12 * self._depth) * (1 - (1 - deepest) * self._depth)
        return (shares * self._reference.basis.movable).astype(np.float32)

    def _contrast(self, basis: Basis, measured: Statistics) -> Contrast:
        clean, var, epsilon = (part[self._first] for part in (basis.frozen.statistics.var, measured.var, basis.epsilon))
        ratios = np.sort(np.log((var + epsilon) / (clean + epsilon))[clean > 10 * epsilon])
        # The upper quartile: a loss that most channels share. Blur, which weakens only some, is not to be amplified.
        log_gain = min(0.0, float(ratios[len(ratios) * 3 // 4])) if len(ratios) else 0.0
        return Contrast(log_gain * self._config.undoes_contrast, measured.mean[self._first].copy())

    def _prior(self, basis: Basis, contrast: Contrast, scenes: float) -> Statistics:
        """The clean statistics, with the first layer's moved to undo whatever loss of contrast content cannot explain.

        A blend that is mostly clean hardly undoes such a loss, however plain it is from a single frame.
        """
        clean, first = basis.frozen.statistics, self._first
        if scenes * contrast.log_gain**2 <= _CONTENT_GAIN:
            return clean
        gain = math.exp(0.9 * (contrast.log_gain - _CONTENT_GAIN / (scenes * contrast.log_gain)))
        mean, var = clean.mean.copy(), clean.var.copy()
        mean[first] += (contrast.mean - mean[first]) * ((1 - gain) / (1 - math.exp(contrast.log_gain)))
        var[first] *= gain
        return Statistics(mean, var)

    def measure(self, learnt: AdaptedModel, frames: Batch) -> AdaptedModel | None:
        """Only note the moments of the frozen model, for a reference that has none of its own."""
        measured = self._engine.forward(frames, *self._frozen, 0.0, record=False).measured
        if not all(np.isfinite(part).all() for part in measured):
            return None
        return replace(learnt, moments=_mixed(learnt.moments, measured, 0.3) if learnt.moments else measured)

    def learn(
        self, learnt: AdaptedModel, frames: Batch, scenes: float, diversity: float, step: bool
    ) -> AdaptedModel | None:
        """None if the pass was not finite."""
        basis, size, has_moments = self._reference.basis, count(frames), self._reference.moments is not None
        values, shares = basis.inward(learnt.weights).values, self._shares(scenes, diversity) * has_moments

        def forward(contrast: Contrast) -> Recording:
            return self._engine.forward(frames, values, self._prior(basis, contrast, scenes), shares, record=step)

        recording = forward(learnt.contrast)
        contrast = self._contrast(basis, recording.measured) if has_moments else learnt.contrast
        if not step and abs(contrast.log_gain - learnt.contrast.log_gain) > 1:
            recording = forward(contrast)
        if not all(np.isfinite(part).all() for part in (*recording.used, recording.outputs["logits"])):
            return None
        divergence, earlier = self._reference.divergence(recording.measured), learnt.settled_divergence
        if size >= 8 and max(divergence, earlier) > 1.6 * min(divergence, earlier) + self._config.clean_divergence / 2:
            learnt = replace(learnt, settled_frames=min(learnt.settled_frames, size / 4))  # a change that went unseen
        if step:
            if (stepped := self._stepped(learnt, values, recording, diversity)) is None:
                return None
            values, learnt = stepped[0], replace(learnt, optimiser=stepped[1])
        values, used = basis.outward(Weights(values, recording.used))
        values = values if step else learnt.weights.values  # the way in and out would add rounding errors
        rate = size / (learnt.settled_frames + size)
        return replace(
            learnt,
            weights=Weights(values, _mixed(learnt.settled, used, rate)),
            divergence=earlier + rate * (divergence - earlier),
            frames=learnt.settled_frames + size,
            contrast=contrast,
        )

    def _stepped(
        self, learnt: AdaptedModel, values: Array, recording: Recording, diversity: float
    ) -> tuple[Array, dict[str, Array]] | None:
        config, basis, state = self._config, self._reference.basis, dict(learnt.optimiser)
        task, logits = self._method.task, recording.outputs["logits"] / config.temperature
        if task.softmax and not task.dense:
            logits = balanced(logits, state, config.balance * min(diversity, 1), config.most_lead)
        slope = sharpening_gradient(task, logits)
        lr = self._method.options.lr * learnt.rate
        if self._reference.moments is None:
            # Batch statistics cancel a push that all frames share. Left in, it ends with one class for everything.
            shared = slope.mean(axis=(0, *range(2, slope.ndim)), keepdims=True)
            state["drift"] = 0.8 * state.get("drift", 0.0) + 0.2 * shared
            slope, lr = slope - state["drift"], lr / 2
        gradient, size = self._method.gradient(recording, {"logits": slope}), len(slope) / 16
        if gradient is None:
            return None
        decay = 3 * _EARLY_STEPS / (_EARLY_STEPS + min(int(state.get("steps", 0)) + 1, _LATE_STEPS))
        rates = basis.rates(lr * math.sqrt(decay * size))
        values = Optimiser("adam", state=state, betas=_BETAS).step(values, gradient, rates)
        return values + config.pull * size * (basis.frozen.values - values), state
