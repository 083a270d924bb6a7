"""Computes single rows of a detector's output, each from the patch of features round its cell."""

import numpy as np

from ..info import Array
from ..native import kernels
from ..screened import Screen
from .binding import Program
from .screening import SCORES, Branch, Screening

# Patches that run together, by their reach. Each is quantised by itself, so no row depends on which others passed.
_TOGETHER = (48, 16, 16)


def _shapes(branch: Branch) -> list[tuple[int, ...]]:
    """Of the patches, and of what each convolution makes of them, with no padding."""
    count, side = _TOGETHER[branch.reach], 2 * branch.reach + 1
    shapes: list[tuple[int, ...]] = [(count, side, side, branch.ops[0].attrs["from"][2])]
    for op in branch.ops:
        side -= 2 * op.attrs["padding"][0]
        shapes.append((count, side, side, op.attrs["to"][2]))
    return shapes


def patch_bytes(screening: Screening) -> int:
    return sum(4 * int(np.prod(shape)) for branch in screening.branches for shape in _shapes(branch))


class _Patches:
    def __init__(self, program: Program, branch: Branch, width: int) -> None:
        first, (*inner, last) = branch.ops[0], _shapes(branch)
        self._features = program.pixels(first, "x", first.attrs["from"])[0]
        self._offsets = np.arange(-branch.reach, branch.reach + 1)
        self._cells = np.zeros((last[0], branch.anchors, width), np.float32)  # zero in other branches' columns
        out = self._cells.reshape(*last[:3], -1)[..., branch.first_column :][..., : last[3]]
        self._inner = [np.zeros(shape, self._features.dtype) for shape in inner]
        self._steps = list(map(program.bind_unpadded, branch.ops, self._inner, [*self._inner[1:], out], strict=True))
        self.most = last[0]
        self.span = branch.first_row, branch.first_row + branch.anchors * int(np.prod(first.attrs["from"][:2]))

    def rows(self, rows: Array) -> Array:
        (height, width, _), count, reach = self._features.shape, len(rows), len(self._offsets) // 2
        cells, anchors = np.divmod(rows - self.span[0], self._cells.shape[1])
        lines, columns = (each[:, None] + self._offsets for each in np.divmod(cells, width))
        (over, lines), (beside, columns) = np.divmod(lines, height), np.divmod(columns, width)
        self._inner[0][:count] = self._features[lines[:, :, None], columns[:, None]]
        for patches, step in zip(self._inner, self._steps, strict=True):
            if margin := patches.shape[1] // 2:  # each layer is padded with zeros of its own
                middle = slice(reach - margin, reach + margin + 1)
                patches[:count][over[:, middle, None] | beside[:, None, middle] != 0] = 0
            step()
        return self._cells[np.arange(count), anchors]


class Screener:
    """It reads the program's buffers, between its early steps and its late ones."""

    def __init__(self, program: Program, screening: Screening, screen: Screen) -> None:
        self._scores = program.flat(SCORES).reshape(-1, screen.end - screen.first)
        self._screen, self._width = screen, screening.width
        self._branches = [_Patches(program, branch, screening.width) for branch in screening.branches]
        self._spans = np.array([patches.span for patches in self._branches])

    def __call__(self) -> tuple[Array, Array]:
        """The numbers of the rows that pass, and their values."""
        rows = np.array(kernels.rows_reaching(self._scores, self._screen.bar), np.intp)
        values = np.zeros((len(rows), self._width), np.float32)
        for patches, (first, end) in zip(self._branches, rows.searchsorted(self._spans).tolist(), strict=True):
            for start in range(first, end, patches.most):
                some = slice(start, min(start + patches.most, end))
                values[some] += patches.rows(rows[some])
        values[:, self._screen.first : self._screen.end] = self._scores[rows]
        return rows, values
