"""Compares a lowered model's outputs and gradients with its source's, before anything is written."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from edge_tta_runtime.engine import Plan, Statistics
from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.graph.engine import GraphModel
from edge_tta_runtime.graph.gradients import NoGradientRule
from edge_tta_runtime.graph.ir import leading_to
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.graph.segments import INSTALL, open_session
from edge_tta_runtime.info import Array, spans
from edge_tta_runtime.live import live_values

from ..models.inputs import examples, normalised
from .graphs import Traced, logits_of
from .lowering.walk import way_round

log = logging.getLogger("edge_tta")
_OUTPUT_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 2e-2  # a few activations near a kink fall on its other side
_DIFFERENCE_TOLERANCE = 5e-2
_STEPS = 1e-3, 1e-4, 1e-5, 1e-6
_DIRECTIONS = 4  # each moves one stretch of layers, so that a fault among small gradients shows too
_INT8_TOLERANCE = 0.5  # on stand-in images, which a network is far less sure of than of real ones
_OTHER_WAY = "Export the model from another form, such as the PyTorch module that the file was saved from"


def _distance(ours: Array, theirs: Array) -> float:
    return float(np.linalg.norm(ours.ravel() - theirs.ravel()) / max(float(np.linalg.norm(theirs)), 1e-30))


def _output_distance(ours: Array, theirs: Array) -> float:
    """In a large output one wrong channel or row is lost in the whole, above all beside others of larger values."""
    theirs, worst = theirs.reshape(ours.shape), _distance(ours, theirs)
    for axis in range(1, ours.ndim if ours.ndim > 2 else 0):
        others = tuple(other for other in range(ours.ndim) if other != axis)
        errors, sizes = (np.sqrt(np.square(x, dtype=np.float64).sum(others)) for x in (ours - theirs, theirs))
        worst = max(worst, 0.1 * float(np.max(errors / (sizes + 1e-2 * sizes.mean() + 1e-30))))
    return worst


def _require(what: str, distance: float, tolerance: float, mend: str) -> None:
    if not distance <= tolerance:
        raise EdgeTTAError(
            f"the export's {what} differ from the model's by {distance:.2g} (relative), so nothing was written. {mend}"
        )


def check_rules(model: GraphModel, mend: str) -> None:
    """Refuses a graph in which some trainable tensor lies before an operator that has no gradient rule."""
    free, errors = model.info.parameters, []
    while free:
        try:
            model.schedule(Plan("gradients", 1, free, tuple(model.info.outputs)), "record")
            break
        except NoGradientRule as error:
            blocked = {name for op in leading_to(model.graph.ops, error.op.outputs.values()) for name in op.reads()}
            free = tuple(each for each in free if each.name not in blocked)
            errors.append(error)
    if not errors:
        return
    layers = list(dict.fromkeys(each.layer for each in free if each.is_affine))
    every = list(dict.fromkeys(each.layer for each in model.info.affine))
    choice = f"last:{len(layers)}" if len(layers) > 6 and layers == every[-len(layers) :] else ",".join(layers)
    advice = f"The {len(layers)} layer(s) after it could still adapt: give --trainable {choice}"
    raise InputError(f"{errors[0]}. {advice if layers else 'No norm layer comes after it'}. {mend}")


def _predict(model: GraphModel) -> Array:
    with contextlib.closing(model.open(Plan("frozen", 1), 2)) as engine:
        return engine.predict(examples(model.info.inputs), engine.source_values, engine.source_statistics)["logits"]


def _run(model: GraphModel) -> tuple[Array, Array, Array]:
    """The logits, the weights of a sum of them, and that sum's gradient."""
    with contextlib.closing(model.open(Plan("gradients", 1, model.info.parameters), 2)) as engine:
        state = examples(model.info.inputs), engine.source_values, engine.source_statistics
        logits = engine.predict(*state)["logits"]
        weights = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
        return logits, weights, engine.backward(engine.forward(*state, share=0.0), {"logits": weights})


def check_against_module(model: GraphModel, module: Any, mend: str) -> None:
    """Gradients are compared only if all that is trainable is the module's own, which a restored norm is not."""
    import torch

    logits, weights, gradient = _run(model)
    known = dict(module.model.named_parameters(remove_duplicate=False))
    tensors = [known[each.name].requires_grad_() for each in model.info.parameters if each.name in known]
    # PyTorch's batch-norm gradient can be wrong for a single frame whose gradient arrives channels-last.
    copies = 1 if isinstance(module.model, torch.fx.GraphModule) else 2
    inputs = [array.repeat(copies, axis=0) for array in normalised(model.info.inputs, examples(model.info.inputs))]
    with torch.enable_grad():
        expected = module(*map(torch.from_numpy, inputs))[0].reshape(copies, -1)[:1]
        _require("outputs", _output_distance(logits, expected.detach().numpy()), _OUTPUT_TOLERANCE, mend)
        if len(tensors) == len(model.info.parameters):
            total = (expected * torch.from_numpy(weights).reshape(expected.shape)).sum()
            theirs = torch.cat([g.ravel() for g in torch.autograd.grad(total, tensors, materialize_grads=True)])
            _require("gradients", _distance(gradient, theirs.numpy()), _GRADIENT_TOLERANCE, mend)


def _as_function(model: GraphModel, source: onnx.ModelProto) -> Callable[[Array], Array]:
    """The file's logits on ONNX Runtime, as a function of an offset to the trainable values."""
    places = spans(model.info.parameters)
    fed = onnx.ModelProto()
    fed.CopyFrom(source)
    stored = {tensor.name: tensor for tensor in fed.graph.initializer}
    names = [value.name for value in fed.graph.input if value.name not in stored]
    inputs = dict(zip(names, normalised(model.info.inputs, examples(model.info.inputs)), strict=True))
    start = {name: numpy_helper.to_array(stored[name]) for name in places}
    declared = {value.name for value in fed.graph.input}
    for index in reversed(range(len(fed.graph.initializer))):
        if fed.graph.initializer[index].name in places:
            del fed.graph.initializer[index]
    for name in places.keys() - declared:
        fed.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, start[name].shape))
    for value in fed.graph.input:
        if value.name in inputs:
            value.type.tensor_type.ClearField("shape")
    try:
        session, output = open_session(fed.SerializeToString()), logits_of(fed.graph).name
    except ValueError as error:
        raise InputError(f"the file is not sound ONNX: {error}. Save it again, with a newer opset") from error

    def answer(offset: Array) -> Array:
        values = {name: start[name] + offset[at].reshape(start[name].shape) for name, at in places.items()}
        return session.run([output], {**inputs, **values})[0].ravel().astype(np.float64)

    return answer


def _gap(first: float, second: float, least: float) -> float:
    return abs(first - second) / max(abs(second), least)


def check_against_file(model: GraphModel, source: onnx.ModelProto) -> None:
    """ONNX Runtime has no gradients, so ours are compared with central differences along random directions."""
    logits, weights, gradient = _run(model)
    answer = _as_function(model, source)
    _require("outputs", _output_distance(logits, answer(0 * gradient)), _OUTPUT_TOLERANCE, _OTHER_WAY)
    # The gradient's own signs keep the terms from cancelling, and the steps span what rounding and curvature allow.
    signs = np.copysign(np.random.default_rng(1).random(len(gradient), np.float32), gradient)
    names, places = zip(*spans(model.info.parameters).items(), strict=True)
    for part in np.array_split(np.arange(len(places)), min(_DIRECTIONS, len(places))):
        direction, span = np.zeros_like(signs), slice(places[part[0]].start, places[part[-1]].stop)
        direction[span] = signs[span]
        ours, least, slopes = float(gradient @ direction), max(1e-2 * float(gradient @ signs), 1e-30), []
        for step in _STEPS:
            slopes.append(float((answer(step * direction) - answer(-step * direction)) @ weights.ravel()) / (2 * step))
            if (error := _gap(ours, slopes[-1], least)) <= _DIFFERENCE_TOLERANCE:
                break
        else:
            # Differences that do not agree with each other say nothing. A network with random weights can be so rough.
            if all(_gap(*pair, least) > _DIFFERENCE_TOLERANCE for pair in itertools.pairwise(slopes)):
                log.warning("the model is too sensitive for the gradients from %s on to be checked", names[part[0]])
                continue
        _require("gradients", error, _DIFFERENCE_TOLERANCE, _OTHER_WAY)


def check(model: GraphModel, traced: Traced) -> None:
    """Refuses a model unless it can learn, and its outputs and gradients are those of what it was lowered from."""
    check_rules(model, way_round(traced.proto))
    log.info("checking outputs and gradients")
    if traced.module is not None:
        check_against_module(model, traced.module, way_round(traced.proto))
    if traced.module is None or not all(layer.has_statistics for layer in model.info.layers):
        check_against_file(model, traced.proto)
    if operators := sorted({op.attrs["type"] for op in model.graph.ops if op.kind == Kind.ONNX}):
        log.warning("there is no kernel for %s, so the device needs %s", ", ".join(operators), INSTALL)


def check_live(model: GraphModel, file: onnx.ModelProto) -> None:
    """`file` takes the model's values as an input."""
    statistics = Statistics(model.arrays["mean"], model.arrays["var"])
    arrays = [
        *normalised(model.info.inputs, examples(model.info.inputs)),
        live_values(model, (), np.zeros(0), statistics),
    ]
    inputs = {value.name: array for value, array in zip(file.graph.input, arrays, strict=True)}
    (theirs,) = open_session(file.SerializeToString()).run([logits_of(file.graph).name], inputs)
    _require("outputs", _output_distance(_predict(model), theirs), _OUTPUT_TOLERANCE, _OTHER_WAY)


def check_int8(quantised: GraphModel, exact: GraphModel) -> None:
    _require("int8 outputs", _distance(_predict(quantised), _predict(exact)), _INT8_TOLERANCE, "Use --precision fp32")
