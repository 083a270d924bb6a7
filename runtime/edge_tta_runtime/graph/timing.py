"""Time by op, for whoever tunes a model or a kernel."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..engine import Batch, Plan
from .engine import GraphModel

_SEED = 1e-3  # every output's gradient


class OpTime(NamedTuple):
    phase: str  # serve, forward or backward
    kind: str
    layer: str  # or, where the op is no layer's, the buffer that it writes
    shape: str
    seconds: float  # the median of the runs, for one frame


def time_ops(
    model: GraphModel,
    plan: Plan,
    inputs: Batch,
    threads: int,
    runs: int = 5,
    share: float = 1.0,
    clock: Callable[[], float] = time.perf_counter,
) -> list[OpTime]:
    """Times each op of the plan's passes, in running order, on the first frame of `inputs` repeated.

    It opens an engine of its own, which takes the plan's memory until it returns.
    """
    engine = model.open(plan, threads)
    try:
        frame = {name: array[:1] for name, array in inputs.items()}
        engine.predict(frame, engine.source_values, engine.source_statistics)
        if plan.level != "frozen":
            engine.forward(frame, engine.source_values, engine.source_statistics, share, record=False)
        found = []
        for name, program in engine.programs().items():
            schedule = program.schedule
            forward = schedule.screening.early if schedule.screening else schedule.forward
            ops = [("serve" if name == "serve" else "forward", op) for op in forward]
            ops += [("backward", op) for op in schedule.backward]
            external, images = program.stand_ins(), {buffer: frame[key] for key, buffer in schedule.inputs.items()}
            for name, array in external.items():
                array[:] = images[name].reshape(1, -1) if name in images else _SEED
            with program.attached(external):
                bound, seconds = [program.bind(op) for _, op in ops], np.zeros((runs, len(ops)))
                for run in range(runs):
                    for key, buffer in program.inputs.items():
                        buffer[:] = frame[key].reshape(1, -1)
                    for index, steps in enumerate(bound):
                        if index == len(forward):
                            for seed in program.seeds.values():
                                seed[:] = _SEED
                        start = clock()
                        for step in steps:
                            step()
                        seconds[run, index] = (clock() - start) / program.frames
            for (phase, op), median in zip(ops, np.median(seconds, axis=0).tolist(), strict=True):
                found.append(OpTime(phase, op.kind, op.label, op.shape_text, median))
        return found
    finally:
        engine.close()
