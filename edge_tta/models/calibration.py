"""Reads the clear photos or clips that `--calibrate` names."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input, ModelInfo

from .. import tasks
from ..io import sources, tables
from ..io.progress import track
from ..io.sources.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix
from ..preprocess import frames

log = logging.getLogger("edge_tta")
MAX_BYTES = 1 << 30  # of decoded frames; a larger set is sampled
_CLIP_FRAMES = 512  # neighbouring frames are much alike, so more would add only time
_TABLES = (".csv", ".tsv", ".txt")
_TRUTH = re.compile(r"masks?|labels?|annotations?|gt|gtfine|depths?|segmentation\w*|\w+annot", re.IGNORECASE)
_FORMS = "Give a folder of clear photos, a clear video clip, or a file,label CSV"


def check(source: Any) -> None:
    """Finds a mistaken path before the long work."""
    if not isinstance(source, str | os.PathLike):
        return
    if not (os.path.isdir(source) or os.path.isfile(source)):
        raise InputError(f"--calibrate names no file or folder. {_FORMS}")  # it may be an address with a password
    if suffix(source) in (".json", ".xml", ".yaml", ".yml"):
        raise InputError(f"{source} holds no pictures, and calibration needs no annotations. {_FORMS}")


def _listed(source: Any, info: ModelInfo) -> tuple[list[Path], Sequence[int] | None]:
    """The files, and their classes where the task has one for each picture."""
    task = tasks.of(info)
    has_classes = task.softmax and not task.dense
    if os.path.isfile(source) and suffix(source) not in _TABLES:
        return [Path(source)], None
    if os.path.isfile(source) and not has_classes:
        return tables.read_listing(source).files, None
    files, classes, _ = tables.read_dataset(source, info.labels, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    if task.dense:  # a dataset's masks and depth maps are images too
        files = [file for file in files if not any(map(_TRUTH.fullmatch, file.relative_to(source).parts[:-1]))]
    if not files:
        raise InputError(f"the folder {source} holds only masks. {_FORMS}")
    return files, classes if has_classes else None


def _spread(clip: Path, spec: Input, limit: int) -> list[Array]:
    """At most `limit` frames, evenly spaced. A header's count of frames is not relied on."""
    kept: list[Array] = []
    step = 1
    with sources.open_source(clip, spec) as source:
        for index, frame in enumerate(source):
            if index % step == 0:
                kept.append(frame.pixels.copy())
            if len(kept) > limit:
                kept, step = kept[::2], 2 * step
    return kept


def read(source: Any, info: ModelInfo) -> tuple[Batch, Array | None]:
    """From a folder, a clip or a table; or from frames as an adapter takes them, alone or paired with labels."""
    check(source)
    if not isinstance(source, str | os.PathLike):
        given, classes = source if isinstance(source, tuple) else (source, None)
        return frames.prepare(given, info).batch, None if classes is None else np.asarray(classes)
    if len(info.inputs) != 1 or info.inputs[0].kind != "image":
        raise InputError(
            "files can calibrate only a model of one image. From Python, give calibrate= its inputs by name"
        )
    spec, rng = info.inputs[0], np.random.default_rng(0)
    files, classes = _listed(source, info)
    limit = max(1, MAX_BYTES // spec.frame_bytes)
    chosen = rng.permutation(len(files))[:limit]
    clips = {index for index in chosen if suffix(files[index]) not in IMAGE_SUFFIXES - {".gif"}}
    stills = len(chosen) - len(clips)
    share = max(1, min(_CLIP_FRAMES, limit - stills) // max(1, len(clips)))
    images = np.empty((stills + share * len(clips), *spec.shape), np.uint8)
    origins: list[int] = []
    for index in track(chosen, "reading calibration files"):
        for pixels in (
            _spread(files[index], spec, share) if index in clips else [sources.read_image(files[index], spec)]
        ):
            images[len(origins)] = pixels
            origins.append(int(index))
    images = images[: len(origins)]
    labels = None if classes is None else np.asarray(classes)[origins]
    for array in (images, labels) if clips else ():  # a batch of neighbouring frames has poor statistics
        if array is not None:
            np.random.default_rng(0).shuffle(array)
    log.info("calibrating on %d frames from %d of %d file(s)", len(images), len(chosen), len(files))
    return {spec.name: images}, labels
