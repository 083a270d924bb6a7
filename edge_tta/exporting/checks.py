"""Compares a lowered model's outputs and gradients with its source's, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from edge_tta_runtime.engine import Plan
from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.graph.engine import GraphModel
from edge_tta_runtime.graph.gradients import NoGradientRule
from edge_tta_runtime.graph.ir import leading_to
from edge_tta_runtime.graph.segments import open_session
from edge_tta_runtime.info import Array, spans

from ..models.inputs import examples, normalised

_OUTPUT_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 2e-2  # a few activations near a kink fall on its other side
_DIFFERENCE_TOLERANCE = 5e-2
_INT8_TOLERANCE = 0.5  # on stand-in images, which a network is far less sure of than of real ones


def _distance(ours: Array, theirs: Array) -> float:
    return float(np.linalg.norm(ours.ravel() - theirs.ravel()) / max(float(np.linalg.norm(theirs)), 1e-30))


def _require(
    what: str, distance: float, tolerance: float, mend: str = "`edge_tta.wrap` runs it without export"
) -> None:
    if not distance <= tolerance:
        raise EdgeTTAError(
            f"the export's {what} differ from the model's by {distance:.2g} (relative), so nothing was written. {mend}"
        )


def check_rules(model: GraphModel) -> None:
    """Refuses a graph in which some trainable tensor lies before an operator that has no gradient rule."""
    try:
        model.schedule(Plan("gradients", 1, model.info.parameters, tuple(model.info.outputs)), "record")
    except NoGradientRule as error:
        blocked = {name for op in leading_to(model.graph.ops, error.op.outputs.values()) for name in op.reads()}
        layers = list(dict.fromkeys(each.layer for each in model.info.parameters if each.name not in blocked))
        listed = ",".join(layers) if len(layers) <= 6 else f"last:{len(layers)}"
        advice = (
            f"The {len(layers)} layer(s) after it, from {layers[0]!r} on, could still adapt: give --trainable {listed}"
            if layers
            else "No trainable layer comes after it"
        )
        raise InputError(f"{error}. {advice}. `edge_tta.wrap` adapts any PyTorch module whole") from error


def _run(model: GraphModel) -> tuple[Array, Array, Array]:
    """The logits, the weights of a sum of them, and that sum's gradient."""
    engine = model.open(Plan("gradients", 1, model.info.parameters), 2)
    state = examples(model.info.inputs), engine.source_values, engine.source_statistics
    logits = engine.predict(*state)["logits"]
    weights = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    gradient = engine.backward(engine.forward(*state, share=0.0), {"logits": weights})
    engine.close()
    return logits, weights, gradient


def check_against_module(model: GraphModel, module: Any) -> None:
    import torch

    logits, weights, gradient = _run(model)
    known = dict(module.model.named_parameters(remove_duplicate=False))
    tensors = [known[each.name].requires_grad_() for each in model.info.parameters]
    # PyTorch's batch-norm gradient can be wrong for a single frame whose gradient arrives channels-last.
    copies = 1 if isinstance(module.model, torch.fx.GraphModule) else 2
    inputs = [array.repeat(copies, axis=0) for array in normalised(model.info.inputs, examples(model.info.inputs))]
    with torch.enable_grad():
        expected = module(*map(torch.from_numpy, inputs))[0][:1]
        total = (expected * torch.from_numpy(weights).reshape(expected.shape)).sum()
        gradients = torch.autograd.grad(total, tensors, materialize_grads=True)
    _require("outputs", _distance(logits, expected.detach().numpy()), _OUTPUT_TOLERANCE)
    _require("gradients", _distance(gradient, torch.cat([g.ravel() for g in gradients]).numpy()), _GRADIENT_TOLERANCE)


def check_against_file(model: GraphModel, source: onnx.ModelProto) -> None:
    """ONNX Runtime has no gradients, so ours are compared with central differences along a random direction."""
    logits, weights, gradient = _run(model)
    places = spans(model.info.parameters)
    fed = onnx.ModelProto()
    fed.CopyFrom(source)
    stored = {tensor.name: tensor for tensor in fed.graph.initializer}
    names = [value.name for value in fed.graph.input if value.name not in stored]
    inputs = dict(zip(names, normalised(model.info.inputs, examples(model.info.inputs)), strict=True))
    start = {name: numpy_helper.to_array(stored[name]) for name in places}
    declared = {value.name for value in fed.graph.input}
    for name in places:
        fed.graph.initializer.remove(stored[name])
        if name not in declared:
            fed.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, start[name].shape))
    for value in fed.graph.input:
        if value.name in inputs:
            value.type.tensor_type.ClearField("shape")
    session = open_session(fed.SerializeToString())
    outputs = [value.name for value in fed.graph.output]

    def answer(offset: Array) -> Array:
        values: Mapping[str, Array] = {
            name: start[name] + offset[at].reshape(start[name].shape) for name, at in places.items()
        }
        return session.run(["logits" if "logits" in outputs else outputs[0]], {**inputs, **values})[0].ravel()

    _require("outputs", _distance(logits, answer(0 * gradient)), _OUTPUT_TOLERANCE)
    # The gradient's own signs keep the terms from cancelling, and the steps span what rounding and curvature allow.
    direction = np.sign(gradient) * np.random.default_rng(1).random(len(gradient), np.float32)
    slopes = [
        np.array((answer(step * direction) - answer(-step * direction)) @ weights.ravel() / (2 * step))
        for step in (1e-3, 1e-4, 1e-5)
    ]
    _require(
        "gradients", min(_distance(np.array(gradient @ direction), slope) for slope in slopes), _DIFFERENCE_TOLERANCE
    )


def check_int8(quantised: GraphModel, exact: GraphModel) -> None:
    _require("int8 outputs", _distance(_run(quantised)[0], _run(exact)[0]), _INT8_TOLERANCE, "Use --precision fp32")
