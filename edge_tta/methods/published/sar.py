"""SAR (Niu et al., ICLR 2023): a sharpness-aware step on reliable samples, and a reset when entropy collapses."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Needs, Recording
from edge_tta_runtime.info import Array, ModelInfo, Parameter

from ..batched import Descent
from ..losses import TINY, Prediction, mean_over, reliable
from ..options import option


def ascent(gradient: Array, rho: float) -> Array:
    """The offset of length `rho` that raises the loss most."""
    return gradient * (rho / (float(np.linalg.norm(gradient)) + TINY))


class Sar(Descent):
    name = "sar"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        margin: float = option(0.4, at_least=0, at_most=1)
        rho: float = option(0.05, at_least=0, at_most=10)
        reset_below: float | None = option(None, at_least=0)  # 0.2 at 1,000 classes, in proportion to ln(classes)

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        """All but the top of the network: a ResNet's last stage, or else the last quarter of the norm layers."""
        layers = list(dict.fromkeys(parameter.layer for parameter in info.affine))
        lower = [layer for layer in layers if "layer4" not in layer.split(".")]
        if len(lower) in (0, len(layers)):
            lower = layers[: max(1, 3 * len(layers) // 4)]
        return tuple(parameter for parameter in info.affine if parameter.layer in lower)

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = super().needs(info, options)
        return replace(needs, value_copies=needs.value_copies + 3, bytes_per_frame=needs.bytes_per_frame * 3 // 2)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**super().shapes(), "running_loss": ()}

    def screen(self, logits: Array) -> tuple[Array, Array]:
        """The reliable samples, and the gradient of their mean entropy."""
        prediction = Prediction(logits)
        passed = reliable(prediction, self.options.margin)
        self.context.gauges["selected"] = float(passed.mean())
        return passed, prediction.entropy_gradient(mean_over(passed))

    def adapt(self, inputs: Batch) -> Array:
        first = self.forward(inputs)
        logits = first.outputs["logits"]
        passed, slope = self.screen(logits)
        if not passed.any():
            return logits
        gradient = self.gradient(first, {"logits": slope})
        if gradient is not None:
            second = self.forward(inputs, self.values + ascent(gradient, self.options.rho))
            if found := self.sharp_gradient(second, passed):
                self.step(first, found[0])
                self.watch(found[1])
        return logits

    def sharp_gradient(self, second: Recording, passed: Array) -> tuple[Array, float] | None:
        """The gradient and the loss of the samples that are still reliable under the offset values."""
        prediction = Prediction(second.outputs["logits"])
        passed = passed & reliable(prediction, self.options.margin)
        if not passed.any():
            return None
        gradient = self.gradient(second, {"logits": prediction.entropy_gradient(mean_over(passed))})
        return None if gradient is None else (gradient, float(prediction.entropy[passed].mean()))

    def watch(self, loss: float) -> None:
        """Go back to the source values when the running loss is so low that the model must have collapsed."""
        before, floor = float(self.learnt.get("running_loss", 0)), self.options.reset_below
        running = 0.9 * before + 0.1 * loss if before else loss
        self.learnt["running_loss"] = np.array(running)
        if running < (0.2 * math.log(self.engine.info.classes, 1000) if floor is None else floor):
            self.values = self.engine.source_values
            self.learnt.update({key: np.zeros_like(array) for key, array in self.learnt.items()})
            self.context.event("recovery", f"the running entropy fell to {running:.2g}; back to the source values")
