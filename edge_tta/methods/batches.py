"""Counting, slicing and collecting the frames of a batch."""

from collections.abc import Mapping

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.info import Array, ModelInfo


def count(inputs: Batch) -> int:
    return len(next(iter(inputs.values())))


def take(inputs: Batch, index: slice | Array) -> dict[str, Array]:
    return {name: frames[index] for name, frames in inputs.items()}


def completed(inputs: Batch, info: ModelInfo) -> dict[str, Array]:
    """`inputs`, with a blank for each one that is missing: zeros, or an image that normalises to zeros."""
    blanks = {}
    for spec in info.inputs:
        if spec.name not in inputs:
            colour = np.clip(np.rint(255 * np.array(spec.mean or 0.0)), 0, 255).astype(np.uint8)
            fill = colour if spec.kind == "image" else np.float32(0)
            blanks[spec.name] = np.full((count(inputs), *spec.shape), fill)
    return {spec.name: blanks[spec.name] if spec.name in blanks else inputs[spec.name] for spec in info.inputs}


def stored(state: Mapping[str, Array], prefix: str, info: ModelInfo) -> dict[str, Array]:
    """The batch that a state holds under `prefix`, if any. Raises ValueError if it is not one of this model's."""
    batch = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    frames = next(iter(batch.values())).shape[:1] if batch else ()
    wanted = {
        spec.name: ((*frames, *spec.shape), "uint8" if spec.kind == "image" else "float32") for spec in info.inputs
    }
    if batch and {name: (array.shape, array.dtype.name) for name, array in batch.items()} != wanted:
        raise ValueError(f"the frames under {prefix!r} are not this model's inputs")
    return batch


class Collector:
    """Copies of the newest `size` frames. `key` names them in a method's state."""

    def __init__(self, size: int, key: str) -> None:
        self.size, self._prefix = size, f"{key}/"
        self.clear()

    def clear(self) -> None:
        """Start on new buffers, so that whoever took `frames` may keep them."""
        self._buffers: dict[str, Array] = {}
        self._added = 0

    @property
    def room(self) -> int:
        return max(0, self.size - self._added)

    @property
    def frames(self) -> dict[str, Array]:
        return take(self._buffers, slice(self._added))

    def add(self, inputs: Batch) -> None:
        if not self._buffers:
            self._buffers = {name: np.empty((self.size, *new.shape[1:]), new.dtype) for name, new in inputs.items()}
        for index in range(count(inputs)):
            for name, buffer in self._buffers.items():
                buffer[self._added % self.size] = inputs[name][index]
            self._added += 1

    def state(self) -> dict[str, Array]:
        return {self._prefix + name: frames for name, frames in self.frames.items()}

    def restore(self, state: Mapping[str, Array], info: ModelInfo) -> None:
        self.clear()
        if saved := stored(state, self._prefix, info):
            self.add(saved)
