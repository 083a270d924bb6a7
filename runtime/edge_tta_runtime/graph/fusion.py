"""Merges neighbouring ops, so that each pass over the data does all that it can."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .ir import Op

TWO_SLOPES = ("clip", "leaky", "hard_sigmoid")  # the backward pass of these needs one bit for each element


def _merge(first: Op, second: Op, role: str, serving: bool) -> Op | None:
    """One op that does both, where `second` reads the output of `first` in `role`."""
    if first.kind not in ("conv", "norm", "activate"):
        return None
    merged = first.copy()
    merged.outputs = second.outputs
    if "activation" in first.attrs:  # only a convolution can still take a residual, after it
        if first.kind != "conv" or second.kind != "activate" or "activation" in second.attrs:
            return None
        merged.attrs["residual_last"] = "residual" not in first.inputs
    if second.kind == "norm":
        foldable = serving and first.kind == "conv" and not second.attrs["groups"]
        if (
            not foldable
            or {"residual", "scale"} & set(first.inputs)
            or second.attrs["shape"][1] != first.attrs["to"][2]
        ):
            return None
        merged.inputs.update(scale=second.inputs["scale"], shift=second.inputs["shift"])
        merged.attrs.update(eps=second.attrs["eps"], norm=second.attrs["layer"])
        return merged
    if second.kind != "activate":
        return None
    if "residual" in second.inputs:
        if "residual" in first.inputs:
            return None
        merged.inputs["residual"] = second.inputs["x" if role == "residual" else "residual"]
    if "activation" in second.attrs:
        # A learning pass must save something for the activation, which a convolution cannot do; and a norm layer
        # rebuilds a smooth activation's input from its own, which a residual would spoil.
        spoilt = (
            first.kind == "norm" and "residual" in merged.inputs and second.attrs["activation"][0] not in TWO_SLOPES
        )
        if not serving and (first.kind == "conv" or spoilt):
            return None
        merged.attrs["activation"] = second.attrs["activation"]
    return merged


def fuse(ops: Sequence[Op], outputs: Iterable[str], *, serving: bool) -> list[Op]:
    """With `serving`, statistics are fixed and nothing is saved, so a convolution can absorb its norm layer."""
    readers = Counter([*outputs, *(name for op in ops for name in op.reads())])
    fused: dict[str, Op] = {}  # by first output, in running order
    for op in ops:
        op = op.copy()
        sources = [(role, op.inputs[role]) for role in ("x", "residual") if op.inputs.get(role) in fused]
        for role, name in sorted(sources, key=lambda source: source[1] != next(reversed(fused))):
            merged = _merge(fused[name], op, role, serving) if readers[name] == 1 else None
            if merged is not None:
                del fused[name]
                op = merged
                break
        fused[next(iter(op.outputs.values()))] = op
    return list(fused.values())
