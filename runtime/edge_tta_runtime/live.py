"""What has been learnt, as the one small input of an ONNX file that another runtime serves.

The vector holds each batch norm's gain, end to end in running order, then each one's offset, then any other trainable
tensors in the order of their names. A gain and an offset act on the layer's input, statistics included, so the vector
means the same whatever the plan trains and however the bundle was calibrated.
"""

from collections.abc import Sequence

import numpy as np

from .engine import Model, Statistics
from .errors import InputError
from .graph.engine import GraphModel
from .graph.ops import Kind
from .info import Array, Parameter, spans

INPUT = "values"  # its name in the file


def live_values(model: Model, trainable: Sequence[Parameter], values: Array, statistics: Statistics) -> Array:
    """`values` are laid out by `trainable`, as an engine takes them."""
    if not isinstance(model, GraphModel):
        raise InputError("only a bundle gives values for an ONNX file. Export the model, and load that")
    learnt = {name: values[span] for name, span in spans(tuple(trainable)).items()}

    def current(name: str) -> Array:
        return learnt[name] if name in learnt else model.arrays[name].ravel()

    norms = {op.attrs["layer"]: op for op in model.graph.ops if op.kind == Kind.NORM}
    gains, offsets, others = [], [], {parameter.name for parameter in model.info.parameters}
    for layer, span in model.info.statistics_spans.items():
        names = [norms[layer].inputs[role] for role in ("scale", "shift")]
        scale, shift = map(current, names)
        gains.append(scale / np.sqrt(statistics.var[span] + norms[layer].attrs["eps"]))
        offsets.append(shift - statistics.mean[span] * gains[-1])
        others.difference_update(names)
    return np.concatenate([*gains, *offsets, *map(current, sorted(others))], dtype=np.float32)
