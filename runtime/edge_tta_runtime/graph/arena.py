"""Places buffers in one block of memory, as a pure function of their sizes and lifetimes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..info import Array

ALIGNMENT = 64


class Life(NamedTuple):
    first: int  # steps, both included
    last: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(
    sizes: Mapping[str, int], lives: Mapping[str, Life], heirs: Sequence[tuple[str, str]], steps: int
) -> tuple[dict[str, int], Array]:
    """Offsets for working buffers, and the height that they reach at each step.

    An heir `(new, old)` takes over the memory of a buffer of its size that dies in the step in which it is born.
    """
    root = {name: name for name in sizes}
    spans = {name: lives[name] for name in sizes}
    for new, old in heirs:
        root[new] = root[old]
        spans[root[old]] = Life(spans[root[old]].first, spans.pop(new).last)
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    offsets, heights = {}, np.zeros(steps, np.int64)
    for name in sorted(spans, key=lambda name: -sizes[name]):
        during, size, offset = slice(spans[name].first, spans[name].last + 1), aligned(sizes[name]), 0
        for start, end in sorted({block for blocks in taken[during] for block in blocks}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[name] = offset
        for blocks in taken[during]:
            blocks.append((offset, offset + size))
        np.maximum(heights[during], offset + size, out=heights[during])
    return {name: offsets[root[name]] for name in sizes}, heights


def stack(sizes: Mapping[str, int], lives: Mapping[str, Life], steps: int) -> tuple[dict[str, int], Array]:
    """Depths for saved activations, and the depth that they reach at each step.

    They are freed in the reverse of the order in which they are made, so they form a stack. It grows down from the
    arena's end, and is still shallow while the first layers' large working buffers are alive.
    """
    depths, reach, depth = {}, np.zeros(steps, np.int64), 0
    for name in sorted(sizes, key=lambda name: lives[name].first):
        depths[name] = depth = depth + aligned(sizes[name])
        reach[lives[name].first : lives[name].last + 1] = depth
    return depths, reach
