"""The ops of one kind of pass, and where in an arena each of their buffers lies."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..engine import Storage
from ..info import Array
from ..native import kernels
from ..screened import Screen
from . import arena, screening, weights
from .arena import Life
from .fusion import fuse
from .gradients import Saved, Tape, gradient_name
from .ir import Buffer, Graph, Op, leading_to
from .ops import SPECS, Kind
from .slices import elide_copies

_BF16_SIZE = 4096  # smaller buffers stay in 32 bits: they cost little, and include every pooled feature
_EXTERNAL_SIZE = 1 << 16  # a larger output costs more to copy than the ops that write it cost to bind anew
_EXTERNAL_IMAGE = 4 * _EXTERNAL_SIZE


@dataclass(frozen=True)
class Layout:
    offsets: Mapping[str, int]  # of working buffers, from the arena's start
    depths: Mapping[str, int]  # of saved activations, back from its end
    saved_bytes: Mapping[str, int]
    storage: Mapping[str, Storage]
    frames: int
    bf16: bool
    peak_bytes: int


class Schedule:
    """A serving pass; or a pass with batch statistics, followed by a backward pass if anything is trainable."""

    def __init__(
        self,
        graph: Graph,
        arrays: Mapping[str, Array],
        outputs: Collection[str],
        trainable: Collection[str] = (),
        *,
        serving: bool = False,
        screen: tuple[int, Screen] | None = None,
    ) -> None:
        """`screen` comes with the length of a row of the logits."""
        self.inputs = graph.inputs
        self.outputs = {name: graph.outputs[name] for name in outputs}
        ends = list(self.outputs.values())
        tape = Tape(fuse(leading_to(graph.ops, ends), ends, serving=serving), graph.buffers, ends, trainable)
        self.buffers, self.saved = tape.buffers, tape.saved
        self.forward, self.backward = (
            elide_copies(ops, self.buffers, arrays, ends) for ops in (tape.forward, tape.backward)
        )
        self.serving, logits = serving, self.outputs.get("logits", "")
        self.screening = screening.split(self.forward, arrays, ends, logits, *screen) if screen else None
        if screen and self.screening:
            self.forward, count = [*self.screening.early, *self.screening.late], screen[1].end - screen[1].first
            self.buffers[screening.SCORES] = Buffer(self.buffers[logits].size // screen[0] * count, "float32")
        self.seeds = {
            name: gradient_name(end) for name, end in self.outputs.items() if gradient_name(end) in self.buffers
        }
        # Large outputs and their gradients are not in the arena: each pass works on the caller's own arrays.
        self.external = {
            buffer
            for buffer in (*ends, *self.seeds.values())
            if self.buffers[buffer].size > _EXTERNAL_SIZE and self.buffers[buffer].type in ("real", "float32")
        } - set(graph.inputs.values())
        if len(set(ends)) < len(ends):  # one buffer cannot be two of the caller's arrays
            self.external = set()
        if serving:  # nor is a large image
            sizes = {name: self.buffers[name] for name in graph.inputs.values()}
            self.external |= {
                name for name, (size, kind) in sizes.items() if kind == "uint8" and size > _EXTERNAL_IMAGE
            }
        self.transposed_weights: dict[str, tuple[int, ...]] = {}  # channels swapped, alive for one op
        self._transposed_bytes: dict[str, int] = {}
        for index, op in enumerate(self.backward):
            packed = arrays[op.inputs["weights"]] if op.kind == "conv_backward" else None
            if packed is not None and packed.ndim > 2:
                name = op.outputs["transposed_weights"] = f"transposed_weights {index}"
                self.transposed_weights[name] = weights.transposed_shape(packed, op.attrs["from"][2], op.attrs["to"][2])
                self._transposed_bytes[name] = math.prod(self.transposed_weights[name]) * packed.itemsize
        # The caller's reads and writes are steps too.
        feed = Op(Kind.FEED, {}, graph.inputs)
        self._steps = [
            feed,
            *self.forward,
            Op(Kind.FETCH, self.outputs, {}),
            Op(Kind.FEED, {}, self.seeds),
            *self.backward,
        ]
        self._lives: dict[str, Life] = {}
        for step, op in enumerate(self._steps):
            for name in (*op.reads(), *op.outputs.values()):
                self._lives[name] = Life(self._lives.get(name, (step,))[0], step)
        # Sums that revisit an element would lose too much in 16 bits.
        self._wide = {op.out for op in self._steps if any(term.out.repeats for term in op.terms)}
        self._wide.update(
            name for op in self._steps if SPECS[op.kind].float32 for name in (*op.reads(), *op.outputs.values())
        )
        self._wide.update(graph.inputs.values(), self.outputs.values(), self.seeds.values())
        self._placed: dict[tuple[int, bool], tuple[dict[str, int], Array]] = {}

    def dtype(self, name: str, bf16: bool) -> np.dtype:
        size, kind = self.buffers[name]
        if kind != "real":
            return np.dtype(kind)
        return np.dtype(np.uint16 if bf16 and size > _BF16_SIZE and name not in self._wide else np.float32)

    def _heirs(self, sizes: Mapping[str, int]) -> list[tuple[str, str]]:
        heirs = []
        for step, op in enumerate(self._steps):
            reads = list(op.reads())
            if {"out", "residual"}.intersection(op.attrs.get("slices", ())):
                continue
            for old in (op.inputs.get(role, "") for role in SPECS[op.kind].in_place):
                dies = old in sizes and self._lives[old].last == step and reads.count(old) == 1
                if dies and sizes[old] == sizes.get(op.outputs.get("out", "")):
                    heirs.append((op.out, old))
                    break
        return heirs

    def _place(self, frames: int, bf16: bool) -> tuple[dict[str, int], Array]:
        if (frames, bf16) not in self._placed:
            used = [name for name in self._lives if name in self.buffers and name not in self.external]
            sizes = {name: frames * self.buffers[name].size * self.dtype(name, bf16).itemsize for name in used}
            placed = arena.place(sizes | self._transposed_bytes, self._lives, self._heirs(sizes), len(self._steps))
            self._placed = {**dict(list(self._placed.items())[-3:]), (frames, bf16): placed}
        return self._placed[frames, bf16]

    def layout(self, frames: int, bf16: bool, storage: Storage, keep: Mapping[str, float] | None = None) -> Layout:
        offsets, heights = self._place(frames, bf16)
        chosen = {
            name: Storage(
                max(storage.bits, saved.min_bits), (keep or {}).get(saved.layer, storage.keep) if saved.layer else 1.0
            )
            for name, saved in self.saved.items()
        }
        sizes = {name: _saved_bytes(saved, frames, chosen[name]) for name, saved in self.saved.items()}
        depths, reach = arena.stack(sizes, self._lives, len(self._steps))
        return Layout(offsets, depths, sizes, chosen, frames, bf16, int((heights + reach).max()))

    def resized(self, layout: Layout, frames: int) -> Layout:
        """The same places, holding fewer frames."""
        sizes = {name: _saved_bytes(saved, frames, layout.storage[name]) for name, saved in self.saved.items()}
        return replace(layout, saved_bytes=sizes, frames=frames)

    def bytes_by_layer(self, layout: Layout) -> dict[str, int]:
        """What no layer saved itself (attention, pooling, lone activations) is counted with the layer before it."""
        found: dict[str, int] = {}
        layer = "input"
        for name in layout.depths:
            layer = self.saved[name].layer or layer
            found[layer] = found.get(layer, 0) + layout.saved_bytes[name]
        return found


def _saved_bytes(saved: Saved, frames: int, storage: Storage) -> int:
    shape = (frames, *saved.shape)
    if saved.kind == "values":
        return int(kernels.saved_bytes(shape, kernels.Storage(*storage)))
    if saved.kind == "mask":
        return int(kernels.mask_bytes(shape))
    return math.prod(shape) * (4 if saved.kind == "floats" else 1)
