"""Reverse mode: one rule for each kind of op, and a walk over only the ops that lead to wanted gradients."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..packing import rows_of
from .functions import FUNCTIONS
from .fusion import TWO_SLOPES
from .ir import Buffer, Op, Term, View
from .ops import Kind

_EXACT_SIZE = 1024  # operands up to this size are cheap to save exactly, and often matter a lot


class Saved(NamedTuple):
    """Something that the forward pass keeps for the backward pass."""

    kind: str  # values, mask, bytes or floats
    shape: tuple[int, int]
    layer: str = ""  # values may be pruned only where they have one
    min_bits: int = 2


class NoGradientRule(InputError):
    def __init__(self, op: Op) -> None:
        super().__init__(f"the operator {op.attrs['type']} ({op.attrs['node']}) has no gradient rule")
        self.op = op


def gradient_name(name: str) -> str:
    """The name of a parameter's gradient, or of the gradient that the caller supplies for an output buffer."""
    return f"gradient of {name}"


class Tape:
    """`forward` is the given ops with their saving added; `backward` follows from it."""

    def __init__(
        self, ops: Sequence[Op], buffers: Mapping[str, Buffer], outputs: Collection[str], trainable: Collection[str]
    ) -> None:
        self.buffers, self.trainable = dict(buffers), trainable
        self.saved: dict[str, Saved] = {}
        self.backward: list[Op] = []
        self._moving = set(trainable)
        for op in ops:
            is_flat = op.kind == Kind.MATH and FUNCTIONS[op.attrs["function"][0]].slope is None
            if self._moving.intersection(op.reads()) and not is_flat:
                self._moving.update(name for name in op.outputs.values() if buffers[name].type in ("real", "float32"))
        self._gradients = {name: gradient_name(name) for name in outputs if name in self._moving}
        self.buffers.update({seed: buffers[name] for name, seed in self._gradients.items()})
        self._recalled: dict[tuple[str, str, bool], str] = {}
        stages = []
        for op in reversed(ops):
            op = op.copy()
            self._before: list[Op] = []
            self._after: list[Op] = []
            gradient = next((self._gradients[name] for name in op.outputs.values() if name in self._gradients), None)
            if gradient is not None:
                _RULES[op.kind](self, op, gradient)
            stages.append([*self._before, op, *self._after])
        self.forward = [op for stage in reversed(stages) for op in stage]

    def wants(self, name: str | None) -> bool:
        return name in self._moving

    def like(self, name: str) -> str:
        fresh = f"backward {len(self.buffers)}"
        self.buffers[fresh] = Buffer(self.buffers[name].size)
        return fresh

    def save(self, op: Op, role: str, what: Saved) -> str:
        op.outputs[role] = name = f"saved {len(self.saved)}"
        self.saved[name] = what
        return name

    def recall(self, name: str, min_bits: int, layer: str = "", after: bool = False) -> str:
        """Saves a buffer just before the op in hand (or after it), and returns its copy in the backward pass."""
        if name not in self.buffers:
            return name
        size = self.buffers[name].size
        bits = 32 if size <= _EXACT_SIZE else min_bits
        key = name, layer, bits == 32
        if key not in self._recalled:
            pack = Op(Kind.PACK, {"x": name}, {})
            saved = self.save(pack, "saved", Saved("values", rows_of(size), layer, bits))
            (self._after if after else self._before).append(pack)
            self._recalled[key] = self.like(name)
            self.backward.append(Op(Kind.UNPACK, {"saved": saved}, {"out": self._recalled[key]}))
        return self._recalled[key]

    def run_before(self, op: Op) -> None:
        self._before.append(op)

    def emit(self, op: Op, target: str, accumulator: str = "") -> None:
        """Adds the output of `op` to the gradient of `target`, within the op if it has a role for that."""
        op.outputs["out"] = self.like(target)
        if accumulator and target in self._gradients:
            op.inputs[accumulator] = self._gradients.pop(target)
        self.backward.append(op)
        self.pass_on(op.out, target)

    def pass_on(self, gradient: str, target: str | None) -> None:
        if target is None or not self.wants(target):
            return
        if target in self._gradients:
            total = self.like(target)
            self.backward.append(
                Op(Kind.ACTIVATE, {"x": gradient, "residual": self._gradients[target]}, {"out": total})
            )
            gradient = total
        self._gradients[target] = gradient

    def add_terms(self, target: str, terms: Sequence[Term]) -> None:
        if target in self.trainable:
            name = gradient_name(target)
            self.backward.append(Op(Kind.SUM, {"base": name}, {"out": name}, terms=tuple(terms)))
            return
        (out, a, b, factor, _), size = terms[0], self.buffers[target].size
        same = len(terms) == 1 and b is None and factor == 1 and out.covers(size) and out.same_walk(a)
        if same and self.buffers[a.name].size == size:
            self.pass_on(a.name, target)
        else:
            self.emit(Op(Kind.SUM, {}, {}, terms=tuple(terms)), target, "base")


def _flipped(view: View) -> View:
    axes = len(view.shape)
    return view.transposed([*range(axes - 2), axes - 1, axes - 2])


def _sum(tape: Tape, op: Op, gradient: str) -> None:
    found: dict[str, list[Term]] = {}
    for out, a, b, factor, matmul in op.terms:
        upstream = out._replace(name=gradient)
        for side, (mine, other) in enumerate(((a, b), (b, a))):
            if mine is None or not tape.wants(mine.name):
                continue
            left, right = upstream, other and other._replace(name=tape.recall(other.name, 8 if matmul else 4))
            if matmul and right is not None:
                left, right = (_flipped(right), upstream) if side else (upstream, _flipped(right))
            found.setdefault(mine.name, []).append(Term(mine._replace(name=""), left, right, factor, matmul))
    for target, terms in found.items():
        tape.add_terms(target, terms)


def _conv(tape: Tape, op: Op, gradient: str) -> None:
    x, attrs = op.inputs["x"], op.attrs
    if tape.wants(op.inputs.get("bias")):
        height, width, channels = attrs["to"]
        spread = View("", 0, (height * width, channels), (0, 1))
        tape.add_terms(op.inputs["bias"], [Term(spread, View.of(gradient, spread.shape))])
    if tape.wants(op.inputs.get("parameter")):
        inputs = {"x": tape.recall(x, 4, attrs["layer"]), "gradient": gradient}
        tape.backward.append(Op(Kind.WEIGHT_GRADIENT, inputs, {"out": gradient_name(op.inputs["parameter"])}, attrs))
    tape.pass_on(gradient, op.inputs.get("residual"))
    if tape.wants(x):
        weights = {role: name for role, name in op.inputs.items() if role in ("weights", "weight_scale", "parameter")}
        tape.emit(Op(Kind.CONV_BACKWARD, {"x": gradient, **weights}, {}, attrs), x, "residual")


def _affine_backward(tape: Tape, op: Op, backward: Op) -> None:
    for role in ("scale", "shift"):
        backward.inputs[role] = op.inputs[role]
        if tape.wants(op.inputs[role]):
            backward.outputs[f"{role}_gradient"] = gradient_name(op.inputs[role])
    if tape.wants(op.inputs.get("residual")):
        backward.outputs["branch"] = tape.like(op.out)
    if tape.wants(op.inputs["x"]):
        tape.emit(backward, op.inputs["x"], "addend")
    else:
        tape.backward.append(backward)
    if "branch" in backward.outputs:
        tape.pass_on(backward.outputs["branch"], op.inputs["residual"])


def _norm(tape: Tape, op: Op, gradient: str) -> None:
    shape = tuple(op.attrs["shape"])
    function = op.attrs.get("activation", ["none"])[0]
    # A smooth activation's slope is rebuilt from these values, which takes more than two bits.
    values = Saved("values", shape, op.attrs["layer"], 2 if function in ("none", *TWO_SLOPES) else 4)
    inputs = {"gradient": gradient, "saved": tape.save(op, "saved", values)}
    if function in TWO_SLOPES:
        inputs["mask"] = tape.save(op, "mask", Saved("mask", shape, op.attrs["layer"]))
    if op.attrs["groups"]:
        inputs["moments"] = tape.save(op, "moments", Saved("floats", (4, shape[1]), op.attrs["layer"]))
    _affine_backward(tape, op, Op(Kind.NORM_BACKWARD, inputs, {}, op.attrs))


def _layer_norm(tape: Tape, op: Op, gradient: str) -> None:
    shape, layer = tuple(op.attrs["shape"]), op.attrs["layer"]
    inputs = {
        "gradient": gradient,
        "saved": tape.save(op, "saved", Saved("values", shape, layer, 4)),
        "inverses": tape.save(op, "inverses", Saved("floats", (shape[0], 1), layer)),
    }
    _affine_backward(tape, op, Op(Kind.LAYER_NORM_BACKWARD, inputs, {}, op.attrs))


def _activate(tape: Tape, op: Op, gradient: str) -> None:
    if "activation" in op.attrs:
        role, kind = ("mask", "mask") if op.attrs["activation"][0] in TWO_SLOPES else ("saved", "values")
        saved = tape.save(op, role, Saved(kind, rows_of(tape.buffers[op.out].size), min_bits=4))
        tape.backward.append(
            Op(Kind.ACTIVATE_BACKWARD, {"gradient": gradient, role: saved}, {"out": tape.like(op.out)}, op.attrs)
        )
        gradient = tape.backward[-1].out
    tape.pass_on(gradient, op.inputs["x"])
    tape.pass_on(gradient, op.inputs.get("residual"))


def _softmax(tape: Tape, op: Op, gradient: str) -> None:
    inputs = {"gradient": gradient, "y": tape.recall(op.out, 8, after=True)}
    tape.emit(Op(Kind.SOFTMAX_BACKWARD, inputs, {}, op.attrs), op.inputs["x"])


def _max_pool(tape: Tape, op: Op, gradient: str) -> None:
    winners = tape.save(op, "winners", Saved("bytes", (tape.buffers[op.out].size, 1)))
    tape.emit(Op(Kind.MAX_POOL_BACKWARD, {"gradient": gradient, "winners": winners}, {}, op.attrs), op.inputs["x"])


def _math(tape: Tape, op: Op, gradient: str) -> None:
    x, slope = op.inputs["x"], tape.like(op.out)
    tape.backward.append(Op(Kind.MATH, {"x": tape.recall(x, 32)}, {"out": slope}, {**op.attrs, "slope": True}))
    _chain(tape, x, gradient, slope)


def _chain(tape: Tape, x: str, gradient: str, slope: str) -> None:
    flat = View.of("", [tape.buffers[x].size])
    tape.add_terms(x, [Term(flat, flat._replace(name=gradient), flat._replace(name=slope))])


def _onnx(tape: Tape, op: Op, gradient: str) -> None:
    """In a version 1 bundle, an element-wise operator brings a second ONNX model, which gives its slope."""
    if "slope" not in op.inputs:
        raise NoGradientRule(op)
    x, slope = op.inputs["x0"], tape.like(op.out)
    tape.buffers[slope] = tape.buffers[x]
    tape.run_before(Op(Kind.ONNX, {"model": op.inputs["slope"], "x0": x}, {"out": slope}, op.attrs))
    _chain(tape, x, gradient, tape.recall(slope, 32))


_RULES: dict[Kind, Callable[[Tape, Op, str], None]] = {
    Kind.ACTIVATE: _activate,
    Kind.CONV: _conv,
    Kind.LAYER_NORM: _layer_norm,
    Kind.MATH: _math,
    Kind.MAX_POOL: _max_pool,
    Kind.NORM: _norm,
    Kind.ONNX: _onnx,
    Kind.SOFTMAX: _softmax,
    Kind.SUM: _sum,
}
