"""Turns a schedule into lists of prepared kernel calls on one workspace."""

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine import Storage
from ..info import Array
from ..native import kernels
from ..packing import rows_of
from . import segments
from .functions import bind_math
from .ir import Op
from .repeats import link_repeats
from .schedule import Layout, Schedule
from .slices import Slice, input_roles, sides
from .sums import bind_sum
from .weights import some_outputs
from .workspace import Workspace

Step = Callable[[], None]
_PLACES_KEPT = 3
DROP_AFTER_BYTES = 2 << 20  # of weights read since their pages were last returned
_SHARED_SCRATCH_BYTES = 1 << 18  # per-channel tables and partial sums, and a weight gradient's blocks


def _borrowed(array: Array) -> Array:
    """The same memory, without keeping it alive."""
    interface = types.SimpleNamespace(__array_interface__=array.__array_interface__)
    return np.asarray(interface)


def _window(op: Op) -> Any:
    return kernels.Window(*(op.attrs[key] for key in ("kernel", "stride", "dilation", "padding")))


def _activation(op: Op) -> Any:
    return kernels.Activation(*op.attrs.get("activation", ["none"]))


def _is_transposed(op: Op) -> bool:
    return bool(op.attrs["transposed"] != (op.kind == "conv_backward"))


def scratch_bytes(schedule: Schedule, arrays: Mapping[str, Array], frames: int, bf16: bool) -> int:
    """What each thread needs beside the arena, for up to `frames` frames."""
    most = 0
    for op in (*schedule.forward, *schedule.backward):
        for term in (term for term in op.terms if term.matmul):  # either side may become the rows
            most = max(most, *(kernels.matmul_scratch_bytes(rows, term.a.shape[-1]) for rows in term.out.shape[-2:]))
        if "shape" in op.attrs:
            most = max(most, kernels.chunk_scratch_bytes(op.attrs["shape"][1]))
        if op.kind not in ("conv", "conv_backward") or (packed := arrays[op.inputs["weights"]]).ndim == 2:
            continue
        x, slices = op.inputs["x"], op.attrs.get("slices", {})
        plain = "x" not in slices and (x not in schedule.buffers or schedule.dtype(x, bf16) == np.float32)
        shapes = [(frames, *side) for side in sides(op)]
        layer = _window(op), _is_transposed(op), len(packed), packed.dtype == np.int8
        most = max(most, kernels.conv_scratch_bytes(*shapes, *layer, len(input_roles(op)), plain))
    return _SHARED_SCRATCH_BYTES + most


def _joined(steps: Iterable[Step]) -> Iterator[Step]:
    """Kernels in a row become one call, which waits for Python's lock once rather than after each layer."""
    for is_kernel, run in itertools.groupby(steps, lambda step: isinstance(step, kernels.Kernel)):
        together = list(run)
        yield from [kernels.sequence(together)] if is_kernel else together


class Program:
    """A schedule bound to a workspace, for a fixed number of frames."""

    def __init__(self, schedule: Schedule, layout: Layout, space: Workspace, frames: int) -> None:
        self.schedule, self._layout, self._space, self.frames, self._pool = schedule, layout, space, frames, space.pool
        self._external: Mapping[str, Array] = {}
        self._repeats = link_repeats(schedule.forward, schedule.buffers, space.array) if frames == 1 else {}
        # Binding once, to stand-ins whose pages are never touched, finds a malformed op now rather than in a pass.
        early, late = schedule.screening[:2] if schedule.screening else (schedule.forward, [])
        with self.attached(self.stand_ins()):
            self.forward, self.late, self.backward = (
                list(self._steps(ops)) for ops in (early, late, schedule.backward)
            )
        if schedule.serving:  # a learning pass keeps its steps, so that it can be cut short between them
            self.forward, self.late = list(_joined(self.forward)), list(_joined(self.late))
        self.inputs, self.outputs, self.seeds = (
            {name: self.flat(buffer) for name, buffer in ends.items() if buffer not in schedule.external}
            for ends in (schedule.inputs, schedule.outputs, schedule.seeds)
        )
        self.saved_bytes = schedule.bytes_by_layer(layout)

    def stand_ins(self) -> dict[str, Array]:
        """For the external buffers."""
        return {name: np.empty(self.shape(name), self.schedule.dtype(name, False)) for name in self.schedule.external}

    def shape(self, name: str) -> tuple[int, int]:
        return self.frames, self.schedule.buffers[name].size

    @contextlib.contextmanager
    def attached(self, external: Mapping[str, Array]) -> Iterator[None]:
        """Lends it contiguous arrays as the schedule's external buffers. Steps on them run only within."""
        self._external = external
        try:
            yield
        finally:
            self._external = {}

    def _steps(self, ops: Sequence[Op]) -> Iterator[Step]:
        release, read_bytes = self._space.release, 0
        for op in ops:
            size = self._space.mapped_bytes(op)
            if release and read_bytes and read_bytes + size > DROP_AFTER_BYTES:
                yield release
                read_bytes = 0
            read_bytes += size
            steps = self.bind(op)
            if names := self.schedule.external.intersection((*op.reads(), *op.outputs.values())):
                # No cycle may hold the arena.
                steps = [functools.partial(Program._run_attached, weakref.proxy(self), op, names, {})]
            yield from steps
        if release and ops:
            yield release

    def _run_attached(self, op: Op, names: Iterable[str], bound: dict[tuple[int, ...], list[Step]]) -> None:
        """Runs an op on the caller's arrays. Those mostly lie where an earlier pass's did, so its binding is kept."""
        places = tuple(self._external[name].__array_interface__["data"][0] for name in names)
        bound[places] = steps = bound.pop(places, None) or self.bind(op)
        if len(bound) > _PLACES_KEPT:
            del bound[next(iter(bound))]
        for step in steps:
            step()

    def bind(self, op: Op) -> list[Step]:
        return list(getattr(self, f"_bind_{op.kind}")(op))

    def flat(self, name: str) -> Array:
        if name not in self.schedule.buffers:
            return self._space.array(name).reshape(1, -1)
        shape = self.shape(name)
        if name in self.schedule.external:
            return _borrowed(self._external[name]).reshape(shape)
        return np.ndarray(
            shape, self.schedule.dtype(name, self._layout.bf16), self._space.arena, self._layout.offsets[name]
        )

    def _tensors(self, op: Op, roles: str, shape: Sequence[int]) -> list[Array | None]:
        names = [op.inputs.get(role) or op.outputs.get(role) for role in roles.split()]
        return [None if name is None else self.flat(name).reshape(self.frames, *shape) for name in names]

    def _arrays(self, op: Op, roles: str) -> list[Array | None]:
        names = [op.inputs.get(role) or op.outputs.get(role) for role in roles.split()]
        return [None if name is None else self._space.array(name).reshape(-1) for name in names]

    def _saved(self, op: Op, role: str) -> Array | None:
        name = op.inputs.get(role) or op.outputs.get(role)
        if name is None:
            return None
        start = len(self._space.arena) - self._layout.depths[name]
        data = self._space.arena[start : start + self._layout.saved_bytes[name]]
        return data.view(np.float32) if self.schedule.saved[name].kind == "floats" else data

    def _storage(self, op: Op) -> Any:
        return kernels.Storage(
            *self._layout.storage.get(op.inputs.get("saved") or op.outputs.get("saved", ""), Storage())
        )

    def _rows(self, name: str) -> tuple[int, int]:
        return rows_of(self.schedule.buffers[name].size)

    def pixels(self, op: Op, role: str, shape: Sequence[int]) -> Any:
        name = op.inputs.get(role) or op.outputs.get(role)
        if name is None:
            return None
        flat, (height, width, channels) = self.flat(name), shape
        offset, channels, pitch = op.attrs.get("slices", {}).get(role) or Slice(0, channels, channels)
        steps = [step * flat.itemsize for step in (flat.shape[1], width * pitch, pitch, 1)]
        return np.ndarray((self.frames, height, width, channels), flat.dtype, flat, offset * flat.itemsize, steps)

    def _operands(self, op: Op) -> tuple[Array, list[Array | None]]:
        """A convolution's weights; and their scale, its bias, and its norm's four vectors."""
        statistics = self._space.prior(op.attrs["norm"]) if "norm" in op.attrs else (None, None)
        return self._space.weights(op), [*self._arrays(op, "weight_scale bias scale shift"), *statistics]

    def _convolve(self, op: Op, weights: Array, vectors: Sequence[Array | None]) -> Step:
        source, target = sides(op)
        x = [self.pixels(op, role, source) for role in input_roles(op)]
        after = self.pixels(op, "residual", target), _activation(op), op.attrs.get("residual_last", False)
        epilogue = kernels.Epilogue(*vectors[1:], op.attrs.get("eps", 0), *after, self._repeats.get(id(op)))
        rest = self.pixels(op, "out", target), _window(op), _is_transposed(op), epilogue
        if weights.ndim == 2:
            return kernels.depthwise(self._pool, *x, weights, *rest)
        return kernels.conv(self._pool, x, weights, vectors[0], *rest)

    def bind_unpadded(self, op: Op, x: Array, out: Array) -> Step:
        """A convolution, on these arrays in place of its buffers."""
        weights, (weight_scale, *vectors) = self._operands(op)
        epilogue = kernels.Epilogue(*vectors, op.attrs.get("eps", 0), None, _activation(op))
        window = kernels.Window(op.attrs["kernel"], (1, 1), (1, 1), (0, 0))
        return kernels.conv(self._pool, [x], weights, weight_scale, out, window, False, epilogue)

    def _bind_conv(self, op: Op) -> Iterable[Step]:
        weights, vectors = self._operands(op)
        if channels := op.attrs.get("channels"):
            weights = some_outputs(weights, channels)
            vectors = [None if vector is None else vector[channels] for vector in vectors]
        yield self._convolve(op, weights, vectors)

    def _bind_conv_backward(self, op: Op) -> Iterable[Step]:
        weights = self._space.weights(op)
        if "transposed_weights" in op.outputs:
            name = op.outputs["transposed_weights"]
            transposed_weights = np.ndarray(
                self.schedule.transposed_weights[name], weights.dtype, self._space.arena, self._layout.offsets[name]
            )
            yield kernels.transpose_weights(self._pool, weights, transposed_weights)
            weights = transposed_weights
        yield self._convolve(op, weights, [*self._arrays(op, "weight_scale"), *[None] * 5])

    def _bind_weight_gradient(self, op: Op) -> Iterable[Step]:
        pair = self._tensors(op, "x", op.attrs["from"]) + self._tensors(op, "gradient", op.attrs["to"])
        out = self._space.array(op.out)
        pair = pair[::-1] if op.attrs["transposed"] else pair
        yield kernels.weight_gradient(self._pool, *pair, out.reshape(*out.shape[:2], -1), _window(op))

    def _norm_layer(self, op: Op) -> Any:
        moments, share = self._saved(op, "moments"), None
        if not op.attrs["groups"] and not self.schedule.serving:
            moments, share = self._space.measurement(op.attrs["layer"])
        return kernels.Norm(
            *self._arrays(op, "scale shift"),
            share,
            None if moments is None else moments.reshape(-1, 4, op.attrs["shape"][1]),
            op.attrs["groups"],
            op.attrs["eps"],
            _activation(op),
            self._saved(op, "saved"),
            self._saved(op, "mask"),
            self._storage(op),
        )

    def _bind_norm(self, op: Op) -> Iterable[Step]:
        prior = (None, None) if op.attrs["groups"] else self._space.prior(op.attrs["layer"])
        yield kernels.norm(
            self._pool, *self._tensors(op, "x residual out", op.attrs["shape"]), *prior, self._norm_layer(op)
        )

    def _bind_norm_backward(self, op: Op) -> Iterable[Step]:
        tensors = self._tensors(op, "gradient addend out branch", op.attrs["shape"])
        yield kernels.norm_backward(
            self._pool, *tensors, *self._arrays(op, "scale_gradient shift_gradient"), self._norm_layer(op)
        )

    def _bind_layer_norm(self, op: Op) -> Iterable[Step]:
        x, out = self._tensors(op, "x out", op.attrs["shape"])
        saved = self._saved(op, "saved"), self._saved(op, "inverses"), self._storage(op)
        yield kernels.layer_norm(self._pool, x, *self._arrays(op, "scale shift"), out, op.attrs["eps"], *saved)

    def _bind_layer_norm_backward(self, op: Op) -> Iterable[Step]:
        gradient, addend, out = self._tensors(op, "gradient addend out", op.attrs["shape"])
        scale, *gradients = self._arrays(op, "scale scale_gradient shift_gradient")
        saved = self._saved(op, "saved"), self._saved(op, "inverses"), self._storage(op)
        yield kernels.layer_norm_backward(self._pool, gradient, addend, scale, out, *gradients, *saved)

    def _pointwise(self, op: Op, kernel: Any, roles: str) -> Step:
        saved = self._saved(op, "saved"), self._saved(op, "mask"), self._storage(op)
        return kernel(self._pool, *self._tensors(op, roles, self._rows(op.out)), _activation(op), *saved)

    def _bind_activate(self, op: Op) -> Iterable[Step]:
        yield self._pointwise(op, kernels.activate, "x residual out")

    def _bind_activate_backward(self, op: Op) -> Iterable[Step]:
        yield self._pointwise(op, kernels.activate_backward, "gradient out")

    def _bind_softmax(self, op: Op) -> Iterable[Step]:
        yield kernels.softmax(self._pool, *self._tensors(op, "x out", op.attrs["shape"]))

    def _bind_softmax_backward(self, op: Op) -> Iterable[Step]:
        yield kernels.softmax_backward(self._pool, *self._tensors(op, "gradient y out", op.attrs["shape"]))

    def _bind_max_pool(self, op: Op) -> Iterable[Step]:
        tensors = self._tensors(op, "x", op.attrs["from"]) + self._tensors(op, "out", op.attrs["to"])
        yield kernels.max_pool(self._pool, *tensors, self._saved(op, "winners"), _window(op))

    def _bind_max_pool_backward(self, op: Op) -> Iterable[Step]:
        (gradient,), (out,) = self._tensors(op, "gradient", op.attrs["to"]), self._tensors(op, "out", op.attrs["from"])
        yield kernels.max_pool_backward(self._pool, gradient, self._saved(op, "winners"), out, _window(op))

    def _bind_pack(self, op: Op) -> Iterable[Step]:
        (x,) = self._tensors(op, "x", self._rows(op.inputs["x"]))
        yield kernels.pack(self._pool, x, self._saved(op, "saved"), self._storage(op))

    def _bind_unpack(self, op: Op) -> Iterable[Step]:
        (out,) = self._tensors(op, "out", self._rows(op.out))
        yield kernels.unpack(self._pool, self._saved(op, "saved"), out, self._storage(op))

    def _bind_pixels(self, op: Op) -> Iterable[Step]:
        x, out = self._tensors(op, "x out", op.attrs["shape"])
        if id(op) in self._repeats:
            yield kernels.find_repeats(x, self._repeats[id(op)])
        yield kernels.pixels(self._pool, x, *self._arrays(op, "factor term"), out)

    def _bind_sum(self, op: Op) -> Iterable[Step]:
        return bind_sum(op, self.flat, self.frames, self._pool)

    def _bind_math(self, op: Op) -> Iterable[Step]:
        name, argument = op.attrs["function"]
        yield bind_math(self.flat(op.inputs["x"]), self.flat(op.out), name, argument, "slope" in op.attrs)

    def _bind_onnx(self, op: Op) -> Iterable[Step]:
        inputs = [self.flat(name) for role, name in op.inputs.items() if role.startswith("x")]
        outputs = [self.flat(name) for name in op.outputs.values()]
        yield segments.bind_segment(self._space.session(op.inputs["model"]), inputs, outputs)
