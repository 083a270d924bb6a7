"""DPAL (Tang et al., ACM MM 2024): shift tokens estimate a transformer's domain shift, and lifting steps remove it.

The tokens and the lifting steps are part of the model: `lifting.py` adds them before it is exported or wrapped.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs
from edge_tta_runtime.info import Array, ModelInfo, Parameter, spans

from ..base import Context
from ..batched import unprepared
from ..optimisers import Optimiser
from .sar import Sar, ascent


def dissimilarity(shifts: Array) -> tuple[float, Array]:
    """Minus the mean cosine between frames' predicted shifts, shaped (frames, blocks, width), and its gradient."""
    lengths = np.linalg.norm(shifts, axis=2, keepdims=True)
    inverse = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 1e-8)  # every shift starts at zero
    directions = shifts * inverse
    mean = directions.mean(axis=0)
    slope = -2 * mean / (shifts.shape[0] * shifts.shape[1])
    gradient = (slope - directions * (directions * slope).sum(axis=2, keepdims=True)) * inverse
    return -float(np.square(mean).sum(axis=1).mean()), gradient


def first_tokens(info: ModelInfo) -> dict[str, Array]:
    """The paper's random start. It harms predictions until it has been trained, so it is not part of the model."""
    tokens = [parameter for parameter in info.parameters if parameter.name.endswith(".shift_token")]
    norm = next(layer for layer in info.layers if layer.name.startswith(f"{tokens[0].layer}."))
    patch = info.frame_bytes / (norm.input_size / norm.channels - 2)  # values in one; two tokens are not patches
    rng, bound = np.random.default_rng(0), math.sqrt(6 / (patch + norm.channels))
    return {token.name: rng.uniform(-bound, bound, token.size).astype(np.float32) for token in tokens}


class Dpal(Sar):
    name = "dpal"
    also_trains = ("*.shift_token", "*.lift_*")

    @dataclass(frozen=True)
    class Options(Sar.Options):
        predictor: bool = False  # train the paper's predictor, where the authors' code trains only its last bias

    @classmethod
    def modify(cls, module: Any, options: Any) -> Any:
        from .lifting import lifted

        return lifted(module, options.predictor)

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        names = [parameter.name for parameter in info.parameters]
        blocks = [name.removesuffix("shift_token") for name in names if name.endswith(".shift_token")]
        if options.predictor and "shifts" not in info.outputs:
            raise unprepared(info, "dpal with predictor=true", "shift predictors", "--prepare dpal-predictor")
        if not blocks:
            raise unprepared(info, "dpal", "shift tokens in a vision transformer", "--prepare dpal")
        lower = tuple(blocks[: max(1, 3 * len(blocks) // 4)])
        return tuple(
            parameter
            for parameter in info.parameters
            if parameter.name.endswith((".shift_token", ".lift_offset"))
            or (options.predictor and ".lift_" in parameter.name)
            or (parameter.is_affine and parameter.name.startswith(lower))
        )

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = super().needs(info, options)
        outputs = ("logits", "shifts") if options.predictor else ("logits",)
        return replace(needs, outputs=outputs, value_copies=needs.value_copies + 3)

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        trainable, self._first_tokens = engine.plan.trainable, first_tokens(engine.info)
        self._lifts = np.repeat([".lift_" in each.name for each in trainable], [each.size for each in trainable] or 0)

    def paper_rate(self) -> tuple[float, int]:
        return (0.01, 64) if self.optimiser.kind == "sgd" else super().paper_rate()

    def _started(self) -> Array:
        """The values, with the random start in place of each token that has not been trained yet."""
        values = self.values.copy()
        for name, span in spans(self.engine.plan.trainable).items():
            if name in self._first_tokens and not values[span].any():
                values[span] = self._first_tokens[name]
        return values

    def adapt(self, inputs: Batch) -> Array:
        values = self._started()
        first = self.forward(inputs, values)
        logits = first.outputs["logits"]
        reliable, slope = self.screen(logits)
        if not reliable.any():
            return logits
        gradients = {"logits": slope}
        if self.options.predictor:
            gradients["shifts"] = float(reliable.mean()) * dissimilarity(first.outputs["shifts"])[1]
        gradient = self.gradient(first, gradients)
        if gradient is None:
            return logits
        # The second pass sees the lifting steps already moved. The move is made for good only with the other group's.
        trial = Optimiser(self.optimiser.kind, self.optimiser.momentum, dict(self.learnt))
        offset = values + ascent(gradient * ~self._lifts, self.options.rho)
        offset = np.where(self._lifts, trial.step(values, gradient, self.rate(len(logits))), offset)
        second = self.forward(inputs, offset)
        if found := self.sharp_gradient(second, reliable):
            self.step(first, np.where(self._lifts, gradient, found[0]), values)
            self.watch(found[1])
        return second.outputs["logits"]
