"""SWR+NSP (Choi et al., ECCV 2022): train every layer, damp those that shifts leave alone, follow source prototypes.

What it needs from source data is made by `swr_nsp_source.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs
from edge_tta_runtime.info import Array, ModelInfo, Parameter
from edge_tta_runtime.sizes import MIB

from .. import augment
from ..base import Context
from ..batched import Descent, unprepared
from ..losses import TINY, Prediction
from ..options import option

if TYPE_CHECKING:
    from ..calibration import Calibration

TEMPERATURE = 0.1
GREY_CHANCE = 0.2


class NearestPrototype:
    """Class probabilities from the cosines between projected features and the source's prototypes."""

    def __init__(self, features: Array, prepared: Mapping[str, Array]) -> None:
        self._first, self._second = prepared["swr-nsp/first"], prepared["swr-nsp/second"]
        self._prototypes = prepared["swr-nsp/prototypes"]  # of length 1
        self._hidden = np.maximum(features @ self._first + prepared["swr-nsp/first_bias"], 0)
        projected = self._hidden @ self._second + prepared["swr-nsp/second_bias"]
        self._length = np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), TINY)
        self._direction = projected / self._length
        self.prediction = Prediction(self._direction @ self._prototypes.T / TEMPERATURE)

    def backward(self, gradient: Array) -> Array:
        """From the gradient of these logits to that of the features."""
        slope = gradient @ self._prototypes / TEMPERATURE
        slope = (slope - self._direction * (slope * self._direction).sum(axis=1, keepdims=True)) / self._length
        return (slope @ self._second.T * (self._hidden > 0)) @ self._first.T


def _information_gradient(prediction: Prediction, certainty: float, balance: float) -> Array:
    return certainty * prediction.entropy_gradient() + balance * prediction.balance_gradient()


class SwrNsp(Descent):
    name = "swr-nsp"
    needs_calibration = True
    also_trains = ("*",)
    paper_optimiser = "adam"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        entropy_weight: float = option(0.2, at_least=0)
        prototype_weight: float = option(0.8, at_least=0)
        balance_weight: float = option(0.25, at_least=0)
        consistency_weight: float = option(0.1, at_least=0)
        penalty_weight: float = option(250.0, at_least=0)

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        if "swr-nsp/prototypes" not in info.prepared:
            flags = "--prepare swr-nsp --calibrate LABELLED_IMAGES"
            raise unprepared(info, "swr-nsp", "layer penalties and source prototypes", flags)
        return info.parameters

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = super().needs(info, options)
        widths = sum(info.prepared["swr-nsp/first"].shape) + info.prepared["swr-nsp/second"].shape[1]
        return replace(
            needs,
            min_batch=8,  # the balance terms need a mix of classes
            outputs=("logits", "features"),
            prepared="swr-nsp/",
            value_copies=needs.value_copies + 3,
            held_batches=needs.held_batches + 1,
            bytes_per_frame=2 * needs.bytes_per_frame + 32 * widths,
            job_bytes=augment.working_bytes(info) + 4 * MIB,
        )

    @classmethod
    def prepare(cls, calibration: Calibration) -> dict[str, Array]:
        from .swr_nsp_source import prepare

        return prepare(calibration)

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        trainable, prepared = engine.plan.trainable, engine.info.prepared
        penalties = np.array([prepared[f"swr-nsp/penalty/{each.name}"].item() for each in trainable], np.float32)
        self._damping = np.repeat(2 * options.penalty_weight * penalties, [each.size for each in trainable] or 0)

    def adapt(self, inputs: Batch) -> Array:
        options, info = self.options, self.engine.info
        recording = self.forward(inputs)
        logits, nearest = recording.outputs["logits"], NearestPrototype(recording.outputs["features"], info.prepared)
        slope = _information_gradient(nearest.prediction, options.prototype_weight, options.balance_weight)
        main = _information_gradient(Prediction(logits), options.entropy_weight, options.balance_weight)
        gradient = self.gradient(recording, {"logits": main, "features": nearest.backward(slope)})
        if gradient is None:
            return logits
        if options.consistency_weight:  # its target is fixed, so this pass can wait until the first has been let go
            second = self.forward(augment.augmented(inputs, info, self.context.rng, GREY_CHANCE))
            other = NearestPrototype(second.outputs["features"], info.prepared)
            slope = options.consistency_weight * other.prediction.cross_entropy_gradient(nearest.prediction.p)
            more = self.gradient(second, {"features": other.backward(slope)})
            if more is None:
                return logits
            gradient += more
            del more
        gradient += self._damping * self.learnt.get("values.last_step", 0)
        before = self.values
        self.step(recording, gradient)
        self.learnt["values.last_step"] = self.values - before
        return logits
