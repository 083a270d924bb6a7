"""The memory that one pass works in: its arena, and its own copy of the values and statistics that it runs with."""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..engine import Plan, Statistics
from ..info import Array, ModelInfo, spans
from . import weights
from .gradients import gradient_name
from .ir import Op

HUGE_PAGE = 2 << 20


def mapped(size: int) -> Array:
    """Zeroed bytes that go back to the system the moment that they are dropped."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only some kernels have huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


class Recycler:
    """Hands out arrays of one size, and keeps the memory of the last one dropped, which saves faulting it in again."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spare: deque[Array] = deque(maxlen=1)

    def take(self) -> Array:
        block = self._spare.pop() if self._spare else mapped(4 * self._size)
        array = np.frombuffer(block.data, np.float32)  # every view of it keeps it alive
        weakref.finalize(array, self._spare.append, block)
        return array


class Workspace:
    def __init__(
        self,
        info: ModelInfo,
        arrays: Mapping[str, Array],
        plan: Plan,
        arena_bytes: int,
        pool: Any,
        session: Callable[[str], Any],
        release: Callable[[], None] | None,
    ) -> None:
        self.arena, self.pool, self.session, self.release = mapped(arena_bytes), pool, session, release
        size = sum(parameter.size for parameter in plan.trainable)
        self._values, self.gradient = (mapped(4 * size).view(np.float32) for _ in range(2))
        self._shared, self._own = arrays, {}
        for parameter, span in zip(plan.trainable, spans(plan.trainable).values(), strict=True):
            self._own[parameter.name] = self._values[span].reshape(parameter.shape)
            self._own[gradient_name(parameter.name)] = self.gradient[span].reshape(parameter.shape)
        self._packed: dict[str, tuple[Op, Array]] = {}  # by layer, where its weights are being trained
        self._layers, channels = {}, 0
        for index, layer in enumerate(info.batch_norms):
            self._layers[layer.name] = index, slice(channels, channels + layer.channels)
            channels += layer.channels
        self._prior = np.zeros((2, channels), np.float32)
        self._moments = np.zeros(4 * channels, np.float32)  # each layer's four rows lie together
        self.share = np.zeros(len(self._layers), np.float32)
        self._loaded: tuple[Array | None, Statistics | None] = (None, None)

    def array(self, name: str) -> Array:
        return self._own[name] if name in self._own else self._shared[name]

    def mapped_bytes(self, op: Op) -> int:
        return sum(self._shared[name].nbytes for name in mapped_names(op) if name in self._shared)

    def weights(self, op: Op) -> Array:
        source, name = self._shared[op.inputs["weights"]], op.attrs["layer"]
        if op.inputs.get("parameter") not in self._own:
            return source
        if name not in self._packed:
            self._packed[name] = op, np.empty_like(source)
            self._repack(*self._packed[name])
        return self._packed[name][1]

    def _repack(self, op: Op, packed: Array) -> None:
        packed[:] = weights.pack(self._own[op.inputs["parameter"]], op.attrs["groups"], op.attrs["transposed"])

    def prior(self, layer: str) -> tuple[Array, Array]:
        span = self._layers[layer][1]
        return self._prior[0, span], self._prior[1, span]

    def measurement(self, layer: str) -> tuple[Array, Array]:
        """Where a batch norm writes its moments, and where it reads the batch's share."""
        index, span = self._layers[layer]
        return self._moments[4 * span.start : 4 * span.stop], self.share[index : index + 1]

    def load(self, values: Array, statistics: Statistics) -> None:
        if values is not self._loaded[0]:
            self._values[:] = values
            for op, packed in self._packed.values():
                self._repack(op, packed)
        if statistics is not self._loaded[1]:
            self._prior[0], self._prior[1] = statistics
        self._loaded = values, statistics

    def clear_moments(self) -> None:
        """A layer that does not lead to the planned outputs never runs, and reports its prior statistics."""
        for layer in self._layers:
            self.measurement(layer)[0].reshape(2, 2, -1)[:] = self._prior[:, self._layers[layer][1]]

    def moments(self) -> tuple[Statistics, Statistics]:
        """The measured and the used statistics of the latest pass."""
        layers = [self.measurement(layer)[0].reshape(4, -1) for layer in self._layers]
        rows = np.concatenate(layers, axis=1) if layers else np.zeros((4, 0), np.float32)
        return Statistics(rows[0], rows[1]), Statistics(rows[2], rows[3])


def mapped_names(op: Op) -> set[str]:
    """What running an op reads. A convolution's `parameter` is only the source of its packed weights."""
    return set(op.reads()) - {op.inputs.get("parameter")}
