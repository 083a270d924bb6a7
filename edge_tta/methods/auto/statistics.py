"""Batch-norm statistics moved by the shift: by how a stream differs from clean frames, and by nothing else.

A model's stored statistics need not be those of its clean input. After fine-tuning they are often the old task's, and
where norms were folded away there are none. So the model is first rewritten as one that computes the same function
with the clean moments as its statistics. Blending those with a batch's then changes nothing for a clean batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Engine, Statistics
from edge_tta_runtime.info import Array, spans


class Weights(NamedTuple):
    """All that tells an adapted model from the frozen one."""

    values: Array
    statistics: Statistics

    @classmethod
    def frozen(cls, engine: Engine) -> Weights:
        return cls(engine.source_values, engine.source_statistics)


def pooled(parts: Sequence[Statistics]) -> Statistics:
    """The moments of several batches of one size, taken together."""
    means, variances = np.array(parts, np.float32).swapaxes(0, 1)
    return Statistics(means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0))


class Basis:
    """Rewrites weights to and from the form in which the frozen model's statistics are `clean`.

    Both ways keep the function. Learning happens inside; what is served and saved is outside, where it does not depend
    on which layers a plan trains.
    """

    def __init__(self, engine: Engine, clean: Statistics) -> None:
        self._trainable, norms = engine.plan.trainable, engine.info.batch_norms
        self._spans = spans(self._trainable)
        places = {(p.layer, p.kind): self._spans[p.name] for p in self._trainable}
        widths = [layer.channels for layer in norms]
        self.epsilon = np.repeat(np.array([layer.epsilon for layer in norms], np.float32), widths)
        self._layers = []  # of those that can be rewritten: their channels, scales and shifts
        self.movable = np.zeros(len(norms), bool)
        source, (mean, var) = engine.source_statistics, (part.copy() for part in engine.source_statistics)
        for index, (layer, channels) in enumerate(engine.info.statistics_spans.items()):
            if (layer, "scale") in places and (layer, "shift") in places:
                self._layers.append((channels, places[layer, "scale"], places[layer, "shift"]))
                mean[channels], var[channels] = clean.mean[channels], clean.var[channels]
            self.movable[index] = np.array_equal(var[channels], clean.var[channels])
        self._stretch = np.sqrt((var + self.epsilon) / (source.var + self.epsilon))
        self._offset = (mean - source.mean) / np.sqrt(source.var + self.epsilon)
        self.frozen = self.inward(Weights.frozen(engine))

    def inward(self, weights: Weights) -> Weights:
        values, (mean, var) = weights.values.copy(), weights.statistics
        for channels, scale, shift in self._layers:
            values[shift] += values[scale] * self._offset[channels]
            values[scale] *= self._stretch[channels]
        spread = var + self.epsilon
        var = np.maximum(spread * self._stretch**2 - self.epsilon, 0)
        return Weights(values, Statistics(mean + self._offset * np.sqrt(spread), var))

    def outward(self, weights: Weights) -> Weights:
        values, (mean, var) = weights.values.copy(), weights.statistics
        for channels, scale, shift in self._layers:
            values[scale] /= self._stretch[channels]
            values[shift] -= values[scale] * self._offset[channels]
        spread = (var + self.epsilon) / self._stretch**2
        return Weights(values, Statistics(mean - self._offset * np.sqrt(spread), np.maximum(spread - self.epsilon, 0)))

    def rates(self, lr: float) -> Array:
        """A learning rate for each value inside, from twice `lr` in the first layer to none in the last.

        A shift is undone in the early layers; what the late ones learn is mostly the classes that have just passed.
        Rates are in proportion to each layer's mean scale, which differs tenfold between training recipes.
        """
        values, rates = self.frozen.values, np.zeros_like(self.frozen.values)
        scales = {p.layer: np.abs(values[self._spans[p.name]]).mean() for p in self._trainable if p.kind == "scale"}
        for index, parameter in enumerate(self._trainable):
            layer_rate = 2 * (1 - index / len(self._trainable))
            rates[self._spans[parameter.name]] = lr * layer_rate * scales.get(parameter.layer, 1.0)
        return rates
