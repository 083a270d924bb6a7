"""A graph as a `Model`, and the engine that runs it."""

import functools
import math
import mmap
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..engine import Batch, Capabilities, Plan, Recording, Statistics, Storage
from ..errors import EdgeTTAError
from ..info import Array, ModelInfo
from ..native import kernels
from ..packing import fit_keep
from ..screened import Logits, Screened
from . import segments
from .binding import DROP_AFTER_BYTES, Program, Step, scratch_bytes
from .ir import Graph
from .patches import Screener, patch_bytes
from .schedule import Layout, Schedule
from .workspace import HUGE_PAGE, Recycler, Workspace, mapped_names

_BYTES_PER_OP = 7000  # of Python and C++ objects, once it is scheduled and bound
_PROGRAMS_KEPT = 3
_EAGER_FRAMES = 32  # for which all rows are computed at once, after a caller has asked for them


class GraphModel:
    """`arrays` holds the weights; `release` returns their pages to the system."""

    capabilities = Capabilities(bf16=True, drop_weights=True)

    def __init__(
        self, info: ModelInfo, graph: Graph, arrays: Mapping[str, Array], release: Callable[[], None] = lambda: None
    ) -> None:
        self.info, self.graph, self.arrays, self.release = info, graph, arrays, release
        self._schedules: dict[tuple[Any, ...], Schedule] = {}
        self._scratch: WeakKeyDictionary[Schedule, dict[tuple[int, bool], int]] = WeakKeyDictionary()

    def schedule(self, plan: Plan, kind: str) -> Schedule:
        """`kind` is `serve`, `measure` (batch statistics, nothing saved) or `record`."""
        trainable = tuple(parameter.name for parameter in plan.trainable) if kind == "record" else ()
        screen = (self.info.outputs["logits"][-1], plan.screen) if plan.screen and kind == "serve" else None
        key = plan.outputs, trainable, kind == "serve", screen
        if key not in self._schedules:
            if trainable:  # a planner tries several depths, of which only the last is of further use
                self._schedules = {other: known for other, known in self._schedules.items() if not other[1]}
            self._schedules[key] = Schedule(
                self.graph, self.arrays, plan.outputs, set(trainable), serving=key[2], screen=screen
            )
        return self._schedules[key]

    def layouts(self, plan: Plan) -> dict[str, Layout]:
        kinds = {"frozen": [], "statistics": ["measure"], "gradients": ["measure", "record"]}[plan.level]
        found = {
            kind: self.schedule(plan, kind).layout(plan.recompute or plan.batch, plan.bf16, plan.storage)
            for kind in kinds
        }
        # Beside 8-bit products, 16-bit buffers lose nothing, and they halve the traffic.
        return {"serve": self.schedule(plan, "serve").layout(1, self.info.precision == "int8", Storage()), **found}

    def _scratch_bytes(self, schedule: Schedule, layout: Layout) -> int:
        """Most of the plans that a planner tries differ in nothing that this depends on."""
        known, key = self._scratch.setdefault(schedule, {}), (layout.frames, layout.bf16)
        if key not in known:
            known[key] = scratch_bytes(schedule, self.arrays, *key)
        return known[key]

    def cost(self, plan: Plan, threads: int) -> dict[str, int]:
        layouts = self.layouts(plan)
        serve = self.schedule(plan, "serve").forward
        learning = [layout.peak_bytes for kind, layout in layouts.items() if kind != "serve"]
        spaces = 1 + (plan.recordings if learning else 0)
        arenas = layouts["serve"].peak_bytes + (spaces - 1) * max(learning, default=0)
        saved = plan.recordings * sum(layouts["record"].saved_bytes.values()) if "record" in layouts else 0

        sizes = [{name: self.arrays[name].nbytes for name in mapped_names(op) if name in self.arrays} for op in serve]
        weights = sum({name: size for op in sizes for name, size in op.items()}.values())
        if plan.drop_weights:  # the system maps whole huge pages, at both ends of what is read
            window = max(DROP_AFTER_BYTES, *(sum(op.values()) for op in sizes)) + 2 * HUGE_PAGE
            weights = min(weights, window * (2 if plan.background and learning else 1))
        # Each workspace holds the values, and packs those that are weights; a recording adds its gradient.
        values = 4 * sum(parameter.size for parameter in plan.trainable)
        packed = [4 * parameter.size for parameter in plan.trainable if parameter.kind == "weight"]
        weights += values * 2 * spaces + sum(packed) * spaces + 2 * max(packed, default=0)

        ops = sum(len(self.schedule(plan, kind).forward) + len(self.schedule(plan, kind).backward) for kind in layouts)
        models = {
            op.inputs[role] for op in serve if op.kind == "onnx" for role in ("model", "slope") if role in op.inputs
        }
        libraries = ops * _BYTES_PER_OP + bool(models) * segments.LIBRARY_BYTES + len(models) * segments.SESSION_BYTES
        # The logits that are served belong to their caller's results.
        copies = {name: spaces - (name == "logits") for name in plan.outputs}
        outputs = [4 * plan.batch * count * math.prod(self.info.outputs[name]) for name, count in copies.items()]
        scratch = {kind: self._scratch_bytes(self.schedule(plan, kind), layout) for kind, layout in layouts.items()}
        pools = scratch.pop("serve") + max(scratch.values(), default=0)
        working = arenas - saved + sum(outputs) + threads * pools
        if screening := self.schedule(plan, "serve").screening:
            working += patch_bytes(screening)
        working += plan.recordings * plan.batch * self.info.frame_bytes if plan.recompute else 0
        return {"libraries": libraries, "weights": weights, "working": working, "saved": saved}

    def open(self, plan: Plan, threads: int) -> GraphEngine:
        return GraphEngine(self, plan, threads)


class GraphEngine:
    def __init__(self, model: GraphModel, plan: Plan, threads: int) -> None:
        self.info, self.plan, self._model, self._closed = model.info, plan, model, False
        arrays, empty = model.arrays, np.zeros(0, np.float32)
        self.source_values = np.concatenate([empty, *(arrays[parameter.name].ravel() for parameter in plan.trainable)])
        self.source_statistics = Statistics(np.array(arrays["mean"]), np.array(arrays["var"]))
        model.release()
        layouts = model.layouts(plan)
        session = functools.cache(lambda name: segments.open_session(arrays[name].tobytes()))

        def workspace(arena_bytes: int, pool: Any) -> Workspace:
            return Workspace(
                self.info, arrays, plan, arena_bytes, pool, session, model.release if plan.drop_weights else None
            )

        # Serving has its own threads and arena, so that it never waits for a learning pass.
        layout = layouts.pop("serve")
        self._spaces = {"serve": workspace(layout.peak_bytes, kernels.Pool(threads))}
        self._serve = Program(model.schedule(plan, "serve"), layout, self._spaces["serve"], 1)
        screening, self._eager = self._serve.schedule.screening, 0
        self._screener = Screener(self._serve, screening, plan.screen) if screening and plan.screen else None
        self._serving = threading.Lock()  # a learning job may predict too, and there is one arena for that
        pool = kernels.Pool(threads)
        for slot in range(plan.recordings if layouts else 0):
            self._spaces[str(slot)] = workspace(max(layout.peak_bytes for layout in layouts.values()), pool)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._recyclers = {
            name: Recycler(math.prod(self.info.outputs[name]))
            for name, buffer in self._serve.schedule.outputs.items()
            if buffer in self._serve.schedule.external
        }
        self._latest: dict[int, object] = {}  # a token for the recording that each slot holds

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if self._closed:
                raise EdgeTTAError("the engine was closed")
            step()

    def _begin(self, program: Program, inputs: Batch, frames: slice, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Feeds the program, and returns the caller's arrays that are to be attached to it."""
        external = {program.schedule.outputs[name]: array[frames] for name, array in outputs.items()}
        for name, buffer in program.schedule.inputs.items():
            if name in program.inputs:
                program.inputs[name][:] = inputs[name][frames].reshape(program.frames, -1)
            else:
                external[buffer] = np.ascontiguousarray(inputs[name][frames], np.uint8).reshape(program.shape(buffer))
        return external

    def _execute(self, program: Program, inputs: Batch, frames: slice, outputs: Mapping[str, Array]) -> None:
        with program.attached(self._begin(program, inputs, frames, outputs)):
            self._run(program.forward)
            self._finish(program, frames, outputs)

    def _finish(self, program: Program, frames: slice, outputs: Mapping[str, Array]) -> None:
        self._run(program.late)
        for name, buffer in program.outputs.items():
            outputs[name][frames] = buffer.reshape(-1, *outputs[name].shape[1:])

    def _empty_outputs(self, inputs: Batch) -> dict[str, Array]:
        frames = len(inputs[self.info.inputs[0].name])
        return {
            name: self._recyclers[name].take().reshape(1, *self.info.outputs[name])
            if frames == 1 and name in self._recyclers
            else np.empty((frames, *self.info.outputs[name]), np.float32)
            for name in self.plan.outputs
        }

    def predict(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        with self._serving:
            self._spaces["serve"].load(values, statistics)
            outputs = self._empty_outputs(inputs)
            for frame in range(len(inputs[self.info.inputs[0].name])):
                self._execute(self._serve, inputs, slice(frame, frame + 1), outputs)
        return outputs

    def predict_aside(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        space = self._spaces["0"]
        if self._serve.schedule.layout(1, self.plan.bf16, self.plan.storage).peak_bytes > len(space.arena):
            return self.forward(inputs, values, statistics, 0.0, record=False).outputs
        outputs = self._empty_outputs(inputs)
        self._latest.pop(0, None)
        space.load(values, statistics)
        self._execute(self._program("serve", 0, 1, None), inputs, slice(None), outputs)
        return outputs

    def serve(self, inputs: Batch, values: Array, statistics: Statistics) -> Logits:
        if self._screener is None:
            return self.predict(inputs, values, statistics)["logits"]
        places = range(len(inputs[self.info.inputs[0].name]))
        frames = ({name: array[place : place + 1] for name, array in inputs.items()} for place in places)
        return [self._screened(self._screener, frame, values, statistics) for frame in frames]

    def _screened(self, screener: Screener, frame: Batch, values: Array, statistics: Statistics) -> Screened:
        """The same rows and values, whether or not the rest is computed with them."""
        with self._serving:
            program, self._eager = self._serve, max(self._eager - 1, 0)
            outputs = self._empty_outputs(frame) if self._eager else {}
            self._spaces["serve"].load(values, statistics)
            with program.attached(self._begin(program, frame, slice(None), outputs)):
                self._run(program.forward)
                found = screener()
                if outputs:
                    self._finish(program, slice(None), outputs)

        def whole() -> Array:
            self._eager = _EAGER_FRAMES
            if not outputs:
                engine = self._model.open(replace(self.plan, level="frozen"), 1) if self._closed else self
                outputs.update(engine.predict(frame, values, statistics))
            return outputs["logits"][0]

        return Screened(*found, whole)

    def _fitted(self, schedule: Schedule, frames: int, keep: Mapping[str, float] | None, room: int) -> Layout:
        """The layout with the largest common factor on `keep` that the arena has room for."""

        def layout(ratios: Mapping[str, float] | None) -> Layout:
            return schedule.layout(frames, self.plan.bf16, self.plan.storage, ratios)

        best = layout(keep and fit_keep(keep, lambda ratios: layout(ratios).peak_bytes <= room))
        if best.peak_bytes > room:  # fewer frames can, rarely, pack worse; the planned places always fit
            planned = schedule.layout(self.plan.recompute or self.plan.batch, self.plan.bf16, self.plan.storage)
            return schedule.resized(planned, frames)
        return best

    def _bind(self, kind: str, slot: int, frames: int, keep: Mapping[str, float] | None) -> Program:
        schedule, space = self._model.schedule(self.plan, kind), self._spaces[str(slot)]
        return Program(schedule, self._fitted(schedule, frames, keep, len(space.arena)), space, frames)

    def _program(self, kind: str, slot: int, frames: int, keep: Mapping[str, float] | None) -> Program:
        key = kind, slot, frames, tuple((keep or {}).items())
        program = self._programs.pop(key, None)
        if len(self._programs) >= _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program = program or self._bind(kind, slot, frames, keep)
        return program

    def forward(
        self,
        inputs: Batch,
        values: Array,
        statistics: Statistics,
        share: float | Array = 1.0,
        *,
        record: bool = True,
        slot: int = 0,
        keep: Mapping[str, float] | None = None,
    ) -> Recording:
        outputs, space = self._empty_outputs(inputs), self._spaces[str(slot)]
        frames = len(inputs[self.info.inputs[0].name])
        if not 0 < frames <= self.plan.batch:
            raise ValueError(f"the plan allows 1 to {self.plan.batch} frames, not {frames}")
        record = record and self.plan.level == "gradients"
        space.load(values, statistics)
        space.share[:] = share
        space.clear_moments()
        step = min(frames, self.plan.recompute or frames)
        kind = "record" if record and step == frames else "measure"
        for first in range(0, frames, step):
            program = self._program(kind, slot, min(step, frames - first), keep if kind == "record" else None)
            self._execute(program, inputs, slice(first, first + step), outputs)
        self._latest[slot] = token = object()
        again = {name: array.copy() for name, array in inputs.items()} if record and step < frames else None
        saved_bytes = self._program("record", slot, step, keep).saved_bytes if record else {}
        return Recording(outputs, *space.moments(), saved_bytes, (slot, token, frames, keep, again) if record else None)

    def _propagate(self, program: Program, gradients: Batch) -> None:
        external = {}
        for name, buffer in program.schedule.seeds.items():
            if name in program.seeds:
                program.seeds[name][:] = gradients[name].reshape(program.frames, -1) if name in gradients else 0
            elif name in gradients:
                external[buffer] = np.require(gradients[name], np.float32, ("C", "A"))
            else:
                external[buffer] = np.zeros((program.frames, *self.info.outputs[name]), np.float32)
        with program.attached(external):
            self._run(program.backward)

    def backward(self, recording: Recording, gradients: Batch) -> Array:
        slot, token, frames, keep, again = recording.handle or (0, None, 0, None, None)
        if token is None or self._latest.get(slot) is not token:
            raise ValueError("this recording was not recorded, or its slot has been used since")
        del self._latest[slot]
        space = self._spaces[str(slot)]
        space.gradient.fill(0)
        step = frames if again is None else self.plan.recompute
        for first in range(0, frames, step):
            part = slice(first, first + step)
            program = self._program("record", slot, min(step, frames - first), keep)
            if again is not None:
                if not any(gradient[part].any() for gradient in gradients.values()):
                    continue
                inputs = {name: array[part] for name, array in again.items()}
                self._execute(program, inputs, slice(None), self._empty_outputs(inputs))
            self._propagate(program, {name: gradient[part] for name, gradient in gradients.items()})
        return space.gradient.copy()

    def programs(self) -> dict[str, Program]:
        """The serving pass, and a learning pass of the planned size if the plan has one."""
        found = {"serve": self._serve}
        if self.plan.level != "frozen":
            kind = "record" if self.plan.level == "gradients" else "measure"
            found["learn"] = self._program(kind, 0, self.plan.recompute or self.plan.batch, None)
        return found

    def commit(self) -> None:
        for space in self._spaces.values():
            space.arena[:: mmap.PAGESIZE] = 0

    def close(self) -> None:
        self._closed = True
        self._spaces, self._programs, self._recyclers = {}, {}, {}
        self.__dict__.pop("_serve", None)
        self._screener = None
        self._model.release()
