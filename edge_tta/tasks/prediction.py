"""Class probabilities, and the gradients of losses on them with respect to logits.

Classes lie on axis 1. A *sample* is whatever is left without that axis: a frame, a pixel or a box. A loss is a weighted
sum over samples, so that filters and means are both just weights.
"""

import math

import numpy as np

from edge_tta_runtime.info import Array

TINY = 1e-12


def sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def mean_over(selected: Array) -> Array:
    """The weights that average over the selected samples."""
    return selected.astype(np.float32) / max(1, int(np.count_nonzero(selected)))


class Prediction:
    """The softmax of some logits, and what follows from it.

    `most_entropy` is that of an even guess. `counted` marks the samples that are real, where a frame has room for more.
    """

    def __init__(self, logits: Array) -> None:
        with np.errstate(invalid="ignore"):  # a frame that is not finite is dealt with where its gradient is used
            self.log_p = logits - logits.max(axis=1, keepdims=True)
        self.p = np.exp(self.log_p)
        total = self.p.sum(axis=1, keepdims=True)
        self.p /= total
        self.log_p -= np.log(total)
        self.entropy = -np.einsum("nc...,nc...->n...", self.p, self.log_p)
        self.most_entropy = math.log(logits.shape[1])
        self.counted = np.ones(self.entropy.shape, bool)

    def _weighted(self, gradient: Array, weights: Array | float | None) -> Array:
        weights = 1 / self.entropy.size if weights is None else weights
        gradient *= np.expand_dims(weights, 1) if np.ndim(weights) else weights
        return gradient

    def mean(self, weights: Array | None = None) -> Array:
        """The weighted sum of the samples' probabilities. Here and below, no weights means the plain mean."""
        weights = np.full_like(self.entropy, 1 / self.entropy.size) if weights is None else weights
        frames, classes = self.p.shape[:2]
        return np.einsum("ncs,ns->c", self.p.reshape(frames, classes, -1), weights.reshape(frames, -1))

    def cosine(self, direction: Array) -> Array:
        """Each sample's cosine with a vector of class probabilities."""
        lengths = np.sqrt(np.einsum("nc...,nc...->n...", self.p, self.p)) * np.linalg.norm(direction)
        return np.einsum("nc...,c->n...", self.p, direction) / np.maximum(lengths, TINY)

    def certainty_weights(self, selected: Array, limit: float) -> Array:
        """EATA's weights: a mean over the selected samples, in which the more certain count for more."""
        return mean_over(selected) * np.exp(limit - self.entropy)

    def through_softmax(self, slope: Array, weights: Array | float | None = None) -> Array:
        """Carry each sample's gradient with respect to its probabilities back to its logits."""
        gradient = self.p * slope
        gradient -= self.p * gradient.sum(axis=1, keepdims=True)
        return self._weighted(gradient, weights)

    def entropy_gradient(self, weights: Array | float | None = None) -> Array:
        gradient = -self.entropy[:, None] - self.log_p
        gradient *= self.p
        return self._weighted(gradient, weights)

    def cross_entropy_gradient(self, target: Array, weights: Array | float | None = None) -> Array:
        """Of the cross-entropy against fixed probabilities."""
        return self._weighted(self.p - target, weights)

    def label_gradient(self, labels: Array) -> Array:
        """Of the mean cross-entropy against class ids."""
        classes = np.arange(self.p.shape[1]).reshape(-1, *[1] * (self.p.ndim - 2))
        return self.cross_entropy_gradient(labels[:, None] == classes)

    def balance_gradient(self) -> Array:
        """Of minus the entropy of the mean prediction, which is least when all classes are predicted equally often."""
        slope = np.log(np.maximum(self.mean(), TINY))
        return self.through_softmax(slope.reshape(-1, *[1] * (self.p.ndim - 2)))


class Independent(Prediction):
    """Each class's own sigmoid. A sample's entropy is the sum over its classes."""

    def __init__(self, logits: Array) -> None:
        self._logits, self.p = logits, sigmoid(logits)
        with np.errstate(invalid="ignore"):
            self.entropy = (np.logaddexp(0, logits) - self.p * logits).sum(axis=1)
        # Most classes of a long list are plainly absent, so the scale is that of a choice among them, or of none.
        self.most_entropy = math.log(logits.shape[1] + 1)
        self.counted = np.ones(self.entropy.shape, bool)

    def entropy_gradient(self, weights: Array | float | None = None) -> Array:
        return self._weighted(-self._logits * self.p * (1 - self.p), weights)
