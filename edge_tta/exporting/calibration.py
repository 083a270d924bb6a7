"""Reads the clean images that `--calibrate` names."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from ..io import sources, tables
from ..io.progress import track
from ..preprocess import frames

log = logging.getLogger("edge_tta")
MAX_BYTES = 1 << 30  # of decoded images; a larger set is sampled


def read(source: Any, info: ModelInfo) -> tuple[Batch, Array | None]:
    """From a folder or a `file,label` CSV; or from frames as an adapter takes them, alone or paired with labels."""
    if not isinstance(source, str | os.PathLike):
        given, classes = source if isinstance(source, tuple) else (source, None)
        batch = frames.as_batch(given if isinstance(given, Mapping) else np.asarray(given), info)[0]
        return batch, None if classes is None else np.asarray(classes)
    if len(info.inputs) != 1 or info.inputs[0].kind != "image":
        raise InputError(
            "files can calibrate only a model of one image. From Python, give calibrate= its inputs by name"
        )
    dataset, spec = tables.read_dataset(source, info.labels), info.inputs[0]
    order = np.random.default_rng(0).permutation(len(dataset.files))[: max(1, MAX_BYTES // spec.frame_bytes)]
    images = np.empty((len(order), *spec.shape), np.uint8)
    for place, index in enumerate(track(order, "reading calibration images")):
        images[place] = sources.read_image(dataset.files[index], spec)
    log.info("calibrating on %d of %d images", len(order), len(dataset.files))
    return {spec.name: images}, None if dataset.labels is None else np.asarray(dataset.labels)[order]
