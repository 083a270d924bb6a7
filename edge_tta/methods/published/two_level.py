"""2LTTA (Lei and Pernkopf, 2024): for a model of several modalities, one of which is corrupted.

One loss sharpens the corrupted encoder's output; the other keeps the fused predictions spread over the classes.
"""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo, Parameter

from ..batched import Descent, unprepared
from ..losses import Prediction, entropy_limit
from ..options import option

# Attention's tensors as timm, torch.nn and Hugging Face name them.
_PROJECTIONS = ("*att*.proj.weight", "*att*.out_proj.weight", "*att*.o_proj.weight", "*att*.output.dense.weight")
_QUERY_KEY_VALUE = (
    "*att*.qkv.*",
    "*att*.in_proj_*",
    "*att*.[qkv]_proj.*",
    "*att*.query.*",
    "*att*.key.*",
    "*att*.value.*",
)
TRAINABLE = _PROJECTIONS + _QUERY_KEY_VALUE
_SHALLOW_BLOCKS = 5


def _matching(info: ModelInfo, part: str, patterns: tuple[str, ...]) -> list[Parameter]:
    return [
        parameter
        for parameter in info.parameters
        if part in parameter.name and any(fnmatchcase(parameter.name, pattern) for pattern in patterns)
    ]


def _corrupted(info: ModelInfo, options: Any) -> str:
    names = [spec.name for spec in sorted(info.inputs, key=lambda spec: spec.kind != "image")]
    if len(names) < 2:
        raise InputError(f"2ltta is for models with several inputs, and {info.name} has one. Use sar or auto")
    name = options.corrupted or names[0]
    if name not in names:
        raise InputError(f"{info.name} has no input {name!r}. Set corrupted to one of {', '.join(names)}")
    if f"{name}_features" not in info.outputs:
        raise InputError(
            f"2ltta needs the output of the {name} encoder. Make the module return a dict with it under "
            f"'{name}_features', beside 'logits', and run edge-tta export MODEL --prepare 2ltta"
        )
    return str(name)


def encoder_loss(encoded: Array, limit: float) -> tuple[float, Array]:
    """The mean entropy over axis 1, weighted by certainty, and its gradient."""
    prediction = Prediction(encoded)
    weights = np.exp(limit - prediction.entropy) / prediction.entropy.size
    return float((weights * prediction.entropy).sum()), prediction.entropy_gradient(weights)


class TwoLevel(Descent):
    name = "2ltta"
    also_trains = TRAINABLE
    paper_optimiser = "adam"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        corrupted: str | None = None  # an input's name; the first image if not given
        encoder: str | None = None  # what the names of its encoder's parameters contain; the input's name if not given
        fusion: str = "fus"  # what the names of the fusion block's parameters contain
        axis: Literal["tokens", "elements"] = "tokens"  # of the encoder's entropy: the authors' code, or their paper
        balance_weight: float = option(0.5, at_least=0)

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        encoder = options.encoder or _corrupted(info, options)
        if info.parameters == info.affine and any(layer.kind == "layer_norm" for layer in info.layers):
            raise unprepared(info, "2ltta", "trainable attention weights", "--prepare 2ltta")
        shallow = _matching(info, encoder, _PROJECTIONS)[:_SHALLOW_BLOCKS]
        chosen = {*info.affine, *shallow, *_matching(info, options.fusion, TRAINABLE)}
        return tuple(parameter for parameter in info.parameters if parameter in chosen)

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        output = f"{_corrupted(info, options)}_features"
        needs = super().needs(info, options)
        bytes_per_frame = needs.bytes_per_frame + 24 * math.prod(info.outputs[output])
        return replace(needs, min_batch=8, outputs=("logits", output), bytes_per_frame=bytes_per_frame)

    def paper_rate(self) -> tuple[float, int]:
        return (1e-4, 64) if self.optimiser.kind == "adam" else super().paper_rate()

    def adapt(self, inputs: Batch) -> Array:
        recording, output = self.forward(inputs), self.engine.plan.outputs[1]
        logits, encoded = recording.outputs["logits"], recording.outputs[output]
        if self.options.axis == "tokens":
            slope = encoder_loss(encoded, entropy_limit(self.engine.info.classes))[1]
        else:
            slope = encoder_loss(encoded.reshape(len(encoded), -1), entropy_limit(encoded[0].size))[1]
        balance = self.options.balance_weight * Prediction(logits).balance_gradient()
        self.descend(recording, logits=balance, **{output: slope.reshape(encoded.shape)})
        return logits

    def answer(self, inputs: Batch) -> Array:
        """The paper scores a second pass, made after the update."""
        super().answer(inputs)
        return self.forward(inputs, record=False).outputs["logits"]
