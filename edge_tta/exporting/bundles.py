"""The steps from a source to a bundle file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from edge_tta_runtime import bundle
from edge_tta_runtime.graph.engine import GraphModel
from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.sizes import format_size

from .. import tasks
from ..methods import preparation
from ..models import calibration
from ..models.inputs import summary
from ..models.opening import OpenedModel
from . import checks, folded, graphs, trainable
from .lowering import lower

log = logging.getLogger("edge_tta")


def write(
    source: OpenedModel,
    path: str | os.PathLike[str],
    choices: str | Sequence[str] | None,
    precision: Literal["fp32", "int8"],
    calibrate: Any,
    prepare: Sequence[str],
) -> None:
    extra = preparation.extra_trainable(preparation.checked(prepare, calibrate is not None))
    traced = graphs.to_onnx(source, prepare)
    chosen = trainable.select(traced.parameters, choices, extra)
    model = lower(traced.proto, traced.info, chosen)
    activation = graphs.final_activation(traced.proto.graph)
    info = source.settle(model.info, activation)
    source = replace(source, task=info.task)
    frames, classes = (None, None) if calibrate is None else calibration.read(calibrate, info)
    checks.check(model, traced)

    def lowered(precision: Literal["fp32", "int8"] = "fp32") -> GraphModel:
        model = lower(traced.proto, replace(traced.info, precision=precision), chosen)
        model.info = source.settle(model.info)
        return model

    model.info = info
    if activation in tasks.of(info).drops:
        log.info("the model ends in a %s; the bundle gives the logits before it", activation)
        graphs.drop_final_activation(traced.proto.graph)
        model = lowered()
    if frames is not None and (measured := folded.calibrated(traced, model, frames)) is not traced:
        log.info("recorded the clean statistics of the layers whose norms were folded away")
        traced = measured
        model = lowered()
    prepared = preparation.compute(model, prepare, frames, classes)
    if precision == "int8":
        exact, model = model, lowered(precision)
        checks.check_int8(model, exact)
    model.info = replace(model.info, prepared=prepared)
    bundle.write(path, model)
    _report(model.info, path)


def _report(info: ModelInfo, path: str | os.PathLike[str]) -> None:
    values = sum(each.size for each in info.parameters)
    log.info("wrote %s (%s): %d trainable values", os.fspath(path), format_size(os.path.getsize(path)), values)
    for key, array in info.prepared.items():
        if array.dtype == np.uint8 and array.ndim == 4:
            log.warning(
                "the bundle holds %d of your calibration pictures, for %s. Whoever has the file can see them",
                len(array),
                key.partition("/")[0],
            )
    log.info("%s", summary(info))
