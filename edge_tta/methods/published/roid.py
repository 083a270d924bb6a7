"""ROID (Marsden et al., WACV 2024): learn from certain and unusual samples, and stay blended with the source."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.info import Array, ModelInfo

from ...tasks import Task
from .. import augment
from ..batched import Descent
from ..batches import take
from ..losses import TINY, Prediction
from ..options import option

_MOST_PROBABILITY, _EPSILON = 0.99, 1e-5  # of the soft likelihood ratio


def _spread(values: Array) -> Array:
    """From 0 at the least to 1 at the most."""
    return (values - values.min()) / max(float(np.ptp(values)), TINY)


def sample_weights(prediction: Prediction, running: Array, temperature: float) -> Array:
    """More for answers that are certain and unlike recent ones; nothing for those of less than average diversity."""
    diversity = _spread(1 - prediction.cosine(running))
    return np.exp(diversity * _spread(-prediction.entropy) / temperature) * (diversity >= diversity.mean())


def likelihood_ratio_gradient(prediction: Prediction, weights: Array) -> Array:
    """Of -sum p ln(p / (1 - p)). Unlike entropy's, it does not vanish as an answer grows sure."""
    p = np.minimum(prediction.p, _MOST_PROBABILITY)
    odds = p / (1 - p) + _EPSILON
    slope = -np.log(odds) - p / (odds * (1 - p) ** 2)
    return prediction.through_softmax(slope * (prediction.p <= _MOST_PROBABILITY), weights)


def _symmetric_gradient(own: Prediction, other: Prediction, weights: Array) -> Array:
    """Of the mean of the two cross-entropies between `own` and `other`, with respect to the logits of `own`."""
    return own.cross_entropy_gradient(other.p, weights / 2) + own.through_softmax(-other.log_p, weights / 2)


def prior_corrected(logits: Array) -> Array:
    """The logits, weighted by the batch's smoothed class frequencies. An even batch leaves them as they are."""
    frames, classes = logits.shape
    prior = Prediction(logits).mean()
    smoothing = max(1 / frames, 1 / classes) / prior.max()
    return logits * ((prior + smoothing) * classes / (1 + smoothing * classes)) if np.isfinite(smoothing) else logits


class Roid(Descent):
    name = "roid"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        temperature: float = option(1 / 3, at_least=0.05)
        source_rate: float = option(0.01, at_least=0, at_most=1)  # the source's share in the values after each step
        consistency: bool = True
        prior_correction: bool = True

    @classmethod
    def suits(cls, task: Task, options: Any) -> bool:
        return task.softmax and not task.spatial

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = replace(super().needs(info, options), min_batch=8)  # samples are weighted against each other
        if not options.consistency:
            return needs
        return replace(
            needs,
            recordings=2,
            held_batches=needs.held_batches + 2,
            bytes_per_frame=2 * needs.bytes_per_frame,
            job_bytes=augment.working_bytes(info),
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**super().shapes(), "running_prediction": (self.engine.info.classes,)}

    def adapt(self, inputs: Batch) -> Array:
        info, recording = self.engine.info, self.forward(inputs)
        logits = recording.outputs["logits"]
        prediction = Prediction(logits)
        running = self.learnt.get("running_prediction", np.full(info.classes, 1 / info.classes, np.float32))
        weights = sample_weights(prediction, running, self.options.temperature) / len(logits)
        slope, passes = likelihood_ratio_gradient(prediction, weights), []
        chosen = np.flatnonzero(weights > 0)
        if self.options.consistency and len(chosen):  # the symmetric cross-entropy with an augmented view
            second = self.forward(augment.augmented(take(inputs, chosen), info, self.context.rng), slot=1)
            plain, changed = Prediction(logits[chosen]), Prediction(second.outputs["logits"])
            slope[chosen] += _symmetric_gradient(plain, changed, weights[chosen])
            passes.append((second, _symmetric_gradient(changed, plain, weights[chosen])))
        gradient = self.summed_gradient([*passes, (recording, slope)])
        if gradient is not None:
            self.step(recording, gradient)
            self.values = self.values + self.options.source_rate * (self.engine.source_values - self.values)
            self.learnt["running_prediction"] = 0.9 * running + 0.1 * prediction.mean()
        return prior_corrected(logits) if self.options.prior_correction else logits
