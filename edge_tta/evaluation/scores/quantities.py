"""Scores of answers that are masks, maps or vectors of numbers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from ...io import sources, tables
from ...io.sources.files import suffix
from ...preprocess.geometry import Geometry
from ...tasks import Result
from .base import TABLE_SUFFIXES, Labelled, Pooled, Score, mean_ratio, ratio


def _sampled(planes: Array, shape: tuple[int, ...]) -> Array:
    """The nearest values on a grid of another size."""
    rows, columns = (
        ((np.arange(to) + 0.5) * of / to).astype(int) for to, of in zip(shape, planes.shape[-2:], strict=True)
    )
    return planes[..., rows[:, None], columns]


def _on_input(planes: Array, geometry: Geometry, shape: tuple[int, ...], outside: float) -> Array:
    """A map of the whole frame as it lies on the model's input, with `outside` where that holds no picture."""
    indices, seen = [], []
    for axis, side in ((1, geometry.height), (0, geometry.width)):
        start, stop = geometry.window[axis::2]
        at, size = (
            start + (np.arange(shape[1 - axis]) + 0.5) * (stop - start) / shape[1 - axis],
            planes.shape[-1 - axis],
        )
        indices.append((at * size / side).astype(int).clip(0, size - 1))
        seen.append((at >= geometry.visible[axis]) & (at < geometry.visible[axis + 2]))
    return np.where(seen[0][:, None] & seen[1], planes[..., indices[0][:, None], indices[1]], outside)


def _read_plane(path: Path, geometry: Geometry) -> Array:
    return sources.read_mask(path, Input("label", (geometry.height, geometry.width, 1), resize="stretch"))


def _quantity(cell: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell} could mark thousands or decimals. Write it with no comma, or a point")
    try:
        return float(cell.replace(",", ".") or "nan")
    except ValueError:
        raise ValueError(f"{cell!r:.40} is not a number. Write it plainly, or leave the cell empty") from None


class MeanIoU(Score):
    """Pixels of no class of the model are left out."""

    name = "miou"
    measures: ClassVar = {"miou": "mIoU"}

    def read(self, data: Path, annotations: Path | None) -> Labelled | None:
        if suffix(table := annotations or data) not in TABLE_SUFFIXES:
            return super().read(data, annotations)
        files, labels, masks = tables.read_dataset(table, self.names)
        if labels is not None:
            raise InputError(f"{table} lists classes, and {self.task.info.name} segments. Give `image,mask`")
        return Labelled(files, masks)

    def checked(self, labels: Any) -> Sequence[Array]:
        if not all(np.ndim(mask) == 2 and np.asarray(mask).dtype.kind in "iub" for mask in labels):
            raise InputError(f"{self.task.info.name} segments, so give masks of class numbers, each height x width")
        return labels

    def truth(self, label: Array | Path, geometry: Geometry) -> Array:
        mask = _read_plane(label, geometry) if isinstance(label, Path) else np.asarray(label, np.int64)
        if len(self.names) == 2 and np.isin(mask, (0, 255)).all():  # a mask that was saved as black and white
            mask = mask // 255
        return _on_input(mask, geometry, self.task.info.inputs[0].shape, -1)

    def stand_in(self, result: Result) -> Array:
        return result.mask

    def tally(self, result: Result, truth: Array) -> Array:
        count = len(self.names)
        known = (truth >= 0) & (truth < count)
        answer, truth = _sampled(result.mask, truth.shape)[known], truth[known]
        both, answered, true = (np.bincount(ids, minlength=count) for ids in (truth[answer == truth], answer, truth))
        return np.array([both, answered + true - both])

    def pooled(self, tallies: Sequence[Array]) -> Pooled:
        both, either = np.array(tallies, float).swapaxes(0, 1)
        return lambda weights: mean_ratio(weights @ both, weights @ either)[:, None]

    def details(self, tallies: Sequence[Array]) -> dict[str, Any]:
        both, either = np.sum(tallies, axis=0)
        found = np.flatnonzero(either)
        return {"classes": [{"name": self.names[n], "iou": float(100 * both[n] / either[n])} for n in found]}


class AbsoluteError(Score):
    """Values that are NaN in a label are left out."""

    name = "error"
    measures: ClassVar = {"mae": "Mean absolute error", "rmse": "Root mean square error"}
    unit = ""
    higher_is_better = False

    def label(self, cells: list[str], header: list[str], folder: Path) -> Array | Path:
        if self.task.dense:
            if not (file := folder / cells[0].replace("\\", "/")).is_file():
                raise ValueError(f"there is no file {cells[0]!r}. Give each image's map, as an .npy file or a PNG")
            return file
        titles, names = [title.casefold() for title in header], [name.casefold() for name in self.names]
        if set(names) <= set(titles):
            cells = [cells[titles.index(name)] for name in names]
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise ValueError(f"give {len(names)} numbers, in order or in columns headed {', '.join(self.names[:8])}")
        return np.array([_quantity(cell) for cell in cells[: len(names)]])

    def truth(self, label: Any, geometry: Geometry) -> Array:
        shape, source = self.task.shape, label if isinstance(label, Path) else "a label"
        try:
            if isinstance(label, Path) and suffix(label) != ".npy":
                plane = _read_plane(label, geometry)
                label = np.where(plane > 0, plane, np.nan)  # depth sensors write 0 where they have no reading
            values = np.array(np.load(label) if isinstance(label, Path) else label, np.float32)
            values = values.reshape(*shape[:-2], *values.shape[-2:]) if self.task.dense else values.reshape(shape)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{source} does not suit an output of the shape {shape}: {error}") from error
        return _on_input(values, geometry, shape[-2:], math.nan) if self.task.dense else values

    def stand_in(self, result: Result) -> Array:
        return result.output

    def tally(self, result: Result, truth: Array) -> tuple[float, float, int]:
        errors = np.abs(result.output - truth, dtype=float)[np.isfinite(truth)]
        return errors.sum(), np.square(errors).sum(), errors.size

    def pooled(self, tallies: Sequence[tuple[float, float, int]]) -> Pooled:
        sums = np.array(tallies)
        return lambda weights: ratio(weights @ sums[:, :2], weights @ sums[:, 2:]) ** (1, 0.5)
