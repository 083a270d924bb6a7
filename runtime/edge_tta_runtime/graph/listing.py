"""A schedule as rows: what runs in which order, and the bytes that each op reads, writes and saves."""

from collections.abc import Iterator
from typing import NamedTuple

from ..engine import Plan
from .engine import GraphModel
from .ir import Op
from .workspace import mapped_names


class Row(NamedTuple):
    phase: str  # serve, forward or backward
    kind: str
    layer: str
    fused: str  # what it does besides
    shape: str
    weight_bytes: int
    output_bytes: int
    saved_bytes: int


def _fused(op: Op) -> str:
    parts = ["norm"] * ("norm" in op.attrs) + ["residual"] * ("residual" in op.inputs)
    parts += [op.attrs[key][0] for key in ("activation", "function") if key in op.attrs]
    return " ".join([*parts, op.attrs.get("type", "")]).strip()


def rows(model: GraphModel, plan: Plan) -> Iterator[Row]:
    """The serving pass, and then the learning pass if the plan takes gradient steps."""
    for name, layout in model.layouts(plan).items():
        if name == "measure":
            continue
        schedule = model.schedule(plan, name)
        for phase, ops in (
            ("serve" if name == "serve" else "forward", schedule.forward),
            ("backward", schedule.backward),
        ):
            for op in ops:
                weights = sum(model.arrays[each].nbytes for each in mapped_names(op) if each in model.arrays)
                buffers = [each for each in op.outputs.values() if each in schedule.buffers]
                written = sum(
                    schedule.buffers[each].size * schedule.dtype(each, layout.bf16).itemsize for each in buffers
                )
                saved = sum(layout.saved_bytes.get(each, 0) for each in op.outputs.values())
                yield Row(
                    phase, str(op.kind), op.label, _fused(op), op.shape_text, weights, layout.frames * written, saved
                )
