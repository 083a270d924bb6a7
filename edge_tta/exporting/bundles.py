"""The steps from a source to a bundle file."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from edge_tta_runtime import bundle
from edge_tta_runtime.sizes import format_size

from ..methods import preparation
from ..models.inputs import summary
from ..models.opening import Source
from . import calibration, checks, trainable
from .graphs import drop_final_softmax, to_onnx
from .lowering import lower

log = logging.getLogger("edge_tta")


def write(
    source: Source,
    path: str | os.PathLike[str],
    choices: str | Sequence[str] | None,
    precision: Literal["fp32", "int8"],
    calibrate: Any,
    prepare: Sequence[str],
) -> None:
    extra = preparation.extra_trainable(preparation.checked(prepare, calibrate is not None))
    traced = to_onnx(source, prepare)
    chosen = trainable.select(traced.parameters, choices, extra)
    model = lower(traced.proto, traced.info, chosen)
    source.settle(model.info)
    checks.check_rules(model)
    log.info("checking outputs and gradients")
    if traced.module is None:
        checks.check_against_file(model, traced.proto)
    else:
        checks.check_against_module(model, traced.module)
    if drop_final_softmax(traced.proto.graph):
        log.info("the model ends in a softmax; the bundle gives the logits before it")
        model = lower(traced.proto, traced.info, chosen)
    exact = model
    exact.info = info = source.settle(model.info)
    if calibrate is not None or prepare:
        frames, classes = (None, None) if calibrate is None else calibration.read(calibrate, info)
        info = replace(info, prepared=preparation.compute(exact, prepare, frames, classes))
    if precision == "int8":
        model = lower(traced.proto, replace(traced.info, precision=precision), chosen)
        checks.check_int8(model, exact)
    model.info = replace(info, precision=precision)
    bundle.write(path, model)
    values = sum(each.size for each in info.parameters)
    log.info("wrote %s (%s): %d trainable values", os.fspath(path), format_size(os.path.getsize(path)), values)
    log.info("%s", summary(info))
