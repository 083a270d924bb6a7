"""The layouts in which the convolution kernels read weights."""

import numpy as np

from ..info import Array
from ..native import kernels

PANEL: int = kernels.PANEL
_SHORT_SUM = 256  # levels: with what rounding may add, 127 times this is still under 2^15


def _padded(array: Array, axis: int, unit: int) -> Array:
    widths = [(0, -extent % unit if index == axis else 0) for index, extent in enumerate(array.shape)]
    return np.pad(array, widths) if array.shape[axis] % unit else array


def is_depthwise(shape: tuple[int, ...], groups: int) -> bool:
    return groups > 1 and shape[:2] == (groups, 1)


def pack(weights: Array, groups: int, transposed: bool = False) -> Array:
    """Lays out the float32 or int8 weights of a convolution or a linear layer, given in PyTorch's shape.

    Depthwise: (taps, channels). Otherwise (groups, panels, taps, words, 16), where a word is one float or four int8.
    """
    if is_depthwise(weights.shape, groups):
        return np.ascontiguousarray(weights.reshape(groups, -1).T)
    blocks = weights.reshape(groups, weights.shape[0] // groups, weights.shape[1], -1)
    blocks = blocks.swapaxes(1, 2) if transposed else blocks
    _, outputs, inputs, taps = blocks.shape
    # Narrow groups share a panel, as blocks on its diagonal, wherever that is no more work than padding each one.
    merge = min((m for m in range(1, groups + 1) if groups % m == 0), key=lambda m: (-(-m * outputs // PANEL), -m))
    if merge > 1:
        diagonal = np.zeros((groups // merge, merge, outputs, merge, inputs, taps), weights.dtype)
        for index in range(merge):
            diagonal[:, index, :, index] = blocks[index::merge]
        blocks = diagonal.reshape(groups // merge, merge * outputs, merge * inputs, taps)
    per_word = 4 // weights.itemsize
    blocks = _padded(_padded(blocks, 1, PANEL), 2, per_word)
    count, outputs, inputs, _ = blocks.shape
    panels = blocks.reshape(count, outputs // PANEL, PANEL, inputs // per_word, per_word, taps)
    return np.ascontiguousarray(panels.transpose(0, 1, 5, 3, 2, 4)).reshape(
        count, outputs // PANEL, taps, -1, PANEL * per_word
    )


def some_outputs(packed: Array, channels: list[int]) -> Array:
    """The packed weights of an ungrouped layer, for only these of its output channels."""
    _, _, taps, words, _ = packed.shape
    columns = packed.view(np.float32)[0].transpose(0, 3, 1, 2)[np.divmod(channels, PANEL)]
    panels = _padded(columns, 0, PANEL).reshape(1, -1, PANEL, taps, words)
    return np.ascontiguousarray(panels.transpose(0, 1, 3, 4, 2)).view(packed.dtype)


def transposed_shape(packed: Array, inputs: int, outputs: int) -> tuple[int, ...]:
    """The shape of packed weights once their input and output channels are swapped."""
    groups, _, taps, _, width = packed.shape
    return groups, -(-inputs // groups // PANEL), taps, -(-outputs // groups // (width // PANEL)), width


def _largest_short_sum(weights: Array) -> Array:
    """For each output channel, the most that four weights of one sign add up to, where AVX2 sums them in 16 bits.

    Those are the same half of two words in a row.
    """
    halves = _padded(weights.reshape(*weights.shape[:2], -1).swapaxes(1, 2), 2, 4).reshape(len(weights), -1, 2, 2)
    sums = (np.maximum(signed[..., 0], 0) + np.maximum(signed[..., 1], 0) for signed in (halves, -halves))
    return np.maximum(*((each[:, 1:] + each[:, :-1]).max(axis=(1, 2), initial=0) for each in sums))


def quantise(weights: Array) -> tuple[Array, Array]:
    """Symmetric 8-bit levels, and one scale for each output channel.

    The scale is large enough that no 16-bit sum can overflow, so every product takes the kernels' faster way. Trained
    weights are mostly small, and that costs them a few percent of their precision.
    """
    largest = np.abs(weights).reshape(len(weights), -1).max(axis=1)
    scale = np.maximum(np.maximum(largest / 127, _largest_short_sum(weights) / _SHORT_SUM), 1e-30).astype(np.float32)
    return np.rint(weights / scale.reshape(-1, *[1] * (weights.ndim - 1))).astype(np.int8), scale
