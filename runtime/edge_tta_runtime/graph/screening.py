"""Splits a detector's head, so that its scores come first and the rest is computed only in the cells that pass.

YOLOv5's last convolutions are cut down to their objectness. YOLOv8's whole branch for boxes waits.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..info import Array
from ..screened import Screen
from .ir import Op
from .ops import Kind
from .slices import Slice, input_roles
from .weights import PANEL

SCORES = "screening scores"  # the buffer of every row's screened columns
_MOST_REACH = 2  # cells; a patch's cost grows with its square
_LEAST_PRODUCTS = 1 << 25  # saving fewer would not repay the gathering of patches


class Branch(NamedTuple):
    """Convolutions in a row, which fill some of the numbers of each cell of one level."""

    ops: list[Op]
    first_row: int
    anchors: int  # rows to a cell
    first_column: int

    @property
    def reach(self) -> int:
        return sum(op.attrs["padding"][0] for op in self.ops)


class Screening(NamedTuple):
    early: list[Op]  # these end by filling `SCORES`
    late: list[Op]  # these fill the output
    branches: list[Branch]
    width: int  # of a row


def _products(op: Op) -> int:
    (height, width, outputs), inputs = op.attrs["to"], op.attrs["from"][2]
    return int(height * width * inputs * -(-outputs // PANEL) * PANEL * math.prod(op.attrs["kernel"]))


def _suits_patches(op: Op, arrays: Mapping[str, Array]) -> bool:
    if op.kind != Kind.CONV or op.attrs["transposed"] or "residual" in op.inputs or len(input_roles(op)) > 1:
        return False
    reach, packed = op.attrs["padding"][0], arrays[op.inputs["weights"]]
    window = [*op.attrs["kernel"], *op.attrs["padding"], *op.attrs["stride"], *op.attrs["dilation"]]
    is_centred = window == [2 * reach + 1] * 2 + [reach] * 2 + [1] * 4 and reach <= _MOST_REACH
    return is_centred and op.attrs["from"][:2] == op.attrs["to"][:2] and packed.ndim > 2 and len(packed) == 1


def split(
    ops: Sequence[Op], arrays: Mapping[str, Array], ends: Collection[str], output: str, width: int, screen: Screen
) -> Screening | None:
    """`ops` are fused, and write `output` in place. None where the head is of another form, or too small to gain."""
    writers = [op for op in ops if output in op.outputs.values()]
    uses = Counter([*ends, *(name for op in ops for name in (*op.reads(), *op.outputs.values()))])
    if uses[output] != len(writers) + 1 or not all(_suits_patches(op, arrays) for op in writers):
        return None
    sources, count = {name: op for op in ops for name in op.outputs.values()}, screen.end - screen.first
    scorers, branches = [], []
    for op in writers:
        channels = op.attrs["to"][2]
        offset, _, pitch = op.attrs.get("slices", {}).get("out") or Slice(0, channels, channels)
        branch = Branch([op], offset // width, pitch // width, offset % width)
        scored = [c for c in range(channels) if screen.first <= (offset + c) % width < screen.end]
        if pitch % width or offset % width + channels > pitch or len(scored) not in (0, branch.anchors * count):
            return None
        if scored:
            scorers.append(scorer := op.copy())
            place = Slice(branch.first_row * count, len(scored), len(scored))
            scorer.outputs["out"], scorer.attrs["slices"] = SCORES, {**op.attrs.get("slices", {}), "out": place}
            if len(scored) == channels:
                continue
            if "norm" in op.attrs:  # its values change, so they cannot be picked out once and for all
                return None
            scorer.attrs.update(channels=scored, to=[*op.attrs["to"][:2], len(scored)])
        while not scored and uses[name := branch.ops[0].inputs["x"]] == 2 and name in sources:
            earlier, later = sources[name], branch.ops[0]
            is_whole = "out" not in earlier.attrs.get("slices", {}) and "x" not in later.attrs.get("slices", {})
            if not (is_whole and _suits_patches(earlier, arrays) and earlier.attrs["to"] == later.attrs["from"]):
                break
            if branch.reach + earlier.attrs["padding"][0] > _MOST_REACH:
                break
            branch.ops.insert(0, earlier)
        branches.append(branch)
    late = {id(op): op for op in (*(op for branch in branches for op in branch.ops), *writers)}
    if not scorers or sum(map(_products, late.values())) - sum(map(_products, scorers)) < _LEAST_PRODUCTS:
        return None
    return Screening([op for op in ops if id(op) not in late] + scorers, list(late.values()), branches, width)
