"""What every score has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ...io import tables
from ...io.sources.files import list_files, suffix
from ...preprocess.geometry import Geometry
from ...tasks import Result, Task

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# From weights of the frames, (resamples, frames), to each measure's value, (resamples, measures).
Pooled = Callable[[Array], Array]


class Labelled(NamedTuple):
    frames: Sequence[Path] | Path  # image files, or a video
    labels: Sequence[Any] | Array | None = None
    continuous: bool = False  # the image files are the frames of one clip


def ratio(above: Array, below: Array) -> Array:
    """Zero where there is nothing to divide by."""
    return above / np.where(below > 0, below, 1)


def mean_ratio(hits: Array, totals: Array) -> Array:
    """In percent, over those classes (the last axis) that have a total."""
    return 100 * ratio(ratio(hits, totals).sum(axis=-1), (totals > 0).sum(axis=-1))


class Score(ABC):
    """A subclass needs only `tally`, giving a number for each frame, and `label`, to read labels from a table.

    The score is the mean of those numbers.
    """

    name: ClassVar[str]
    measures: ClassVar[dict[str, str]]  # the key and title of each figure that `pooled` gives; the first is the score
    unit = "%"  # or none, for a figure in the output's own units
    higher_is_better = True
    by_class = False  # a label is one class number, so frames can be chosen and ordered by it

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.measures = getattr(cls, "measures", {cls.name: cls.name})

    def __init__(self, task: Task, classes: Sequence[int] = ()) -> None:
        self.task, self.names, self.classes = task, task.info.labels, list(classes)
        self.labelled = True  # false once labels have come from `stand_in`

    def read(self, data: Path, annotations: Path | None) -> Labelled | None:
        """The frames and labels at a path. None leaves it to be opened as a source with no labels."""
        table = annotations or data
        if suffix(table) not in TABLE_SUFFIXES:
            if annotations:
                raise InputError(f"{self.task.info.name} is scored on a CSV of files and labels, not on {annotations}")
            return Labelled([Path(file) for file in files]) if data.is_dir() and (files := list_files(data)) else None
        listing = tables.read_listing(table)
        if not any(map(any, listing.cells)):
            return Labelled(listing.files)
        labels = []
        for line, cells in zip(listing.lines, listing.cells, strict=True):
            try:
                labels.append(self.label(cells, listing.header, table.parent))
            except (ValueError, IndexError) as error:
                raise InputError(f"{table}, line {line}: {error}") from error
        return Labelled(listing.files, labels)

    def label(self, cells: list[str], header: list[str], folder: Path) -> Any:
        """A label from the cells beside a file's name in a table. A `ValueError` is shown with the line's number."""
        raise ValueError(f"the score {self.name} reads no labels. Give the images alone")

    def checked(self, labels: Any) -> Sequence[Any] | Array:
        """Labels that came from Python or from an .npz file, one for each frame."""
        return labels

    def truth(self, label: Any, geometry: Geometry) -> Any:
        """A label as `tally` takes it. Only here is a label that is a file read."""
        return label

    def stand_in(self, result: Result) -> Any:
        """What `tally` takes as the truth where there are no labels, from the frozen model's clean answer."""
        raise InputError(f"the score {self.name} needs labels, or a stand_in method")

    @abstractmethod
    def tally(self, result: Result, truth: Any) -> Any:
        """What one frame adds to the score."""

    def pooled(self, tallies: Sequence[Any]) -> Pooled:
        values = np.array(tallies, float).reshape(len(tallies), -1)
        return lambda weights: weights @ values / weights.sum(axis=1, keepdims=True)

    def details(self, tallies: Sequence[Any]) -> dict[str, Any]:
        """More keys for a condition in the report."""
        return {}


class Agreement(Score):
    """The task's own measure of how nearly two outputs give one answer. It suits any task, and reads no labels."""

    name = "agreement"
    measures: ClassVar = {"agreement": "Agreement"}

    def checked(self, labels: Any) -> Sequence[Any]:
        raise InputError(f"the task {self.task.name} has no metric that reads labels. Give the frames alone")

    def stand_in(self, result: Result) -> Array:
        return self.task.target(result.logits)

    def tally(self, result: Result, truth: Array) -> float:
        return 100 * self.task.agreement(result.logits, truth)
