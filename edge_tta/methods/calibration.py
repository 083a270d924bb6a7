"""Clean frames and the model to run them on, for methods that prepare something at export."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge_tta_runtime import planner
from edge_tta_runtime.engine import Batch, Engine, Model, Needs
from edge_tta_runtime.errors import CeilingError, InputError
from edge_tta_runtime.info import Array
from edge_tta_runtime.sizes import format_size

from .batches import count, take

_CHUNK = 64  # frames handed to the engine at once


@dataclass(frozen=True)
class Calibration:
    model: Model
    frames: Batch
    labels: Array | None
    ceiling_bytes: int
    threads: int

    @contextlib.contextmanager
    def engine(self, needs: Needs) -> Iterator[Engine]:
        """An engine that trains all of `needs.trainable`, though perhaps at a smaller batch."""
        plan = planner.choose(self.model, needs, self.ceiling_bytes, {}, self.threads)
        if plan.trainable != needs.trainable:
            raise CeilingError(f"calibration does not fit in {format_size(self.ceiling_bytes)}. Allow it more memory")
        with contextlib.closing(self.model.open(plan, self.threads)) as engine:
            yield engine

    def class_ids(self, method: str) -> Array:
        """The labels, for a method that needs a classifier's features and labelled frames."""
        info = self.model.info
        if "features" not in info.outputs:
            raise InputError(f"{method} needs a classifier that ends in a linear layer, and {info.name} is not one")
        if self.labels is None:
            raise InputError(
                f"{method} needs labelled images. Give --calibrate a file,label CSV, or a folder of class folders"
            )
        labels = np.asarray(self.labels)
        if labels.shape != (count(self.frames),) or not np.isin(labels, np.arange(info.classes)).all():
            raise InputError(f"{method} needs one class id, from 0 to {info.classes - 1}, for each calibration image")
        if len(np.unique(labels)) < 2:
            raise InputError(f"{method} needs calibration images of at least two classes. Add some of another class")
        return labels.astype(np.int64)

    def chunks(self) -> Iterator[Batch]:
        return (take(self.frames, slice(start, start + _CHUNK)) for start in range(0, count(self.frames), _CHUNK))

    def features(self, batches: Iterator[Batch]) -> Array:
        """What the frozen model hands to its classifier."""
        with self.engine(Needs("frozen", outputs=("logits", "features"))) as engine:
            source = engine.source_values, engine.source_statistics
            return np.concatenate([engine.predict(batch, *source)["features"] for batch in batches])
