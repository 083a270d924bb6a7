"""Scores of answers that are classes: one for a frame, or any number."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ...io import tables
from ...io.sources.files import suffix
from ...tasks import Result
from .base import TABLE_SUFFIXES, Labelled, Pooled, Score, mean_ratio

_SYNSET = re.compile(r"n\d{8}")
_LIST_TITLES = ("label", "labels", "tags", "classes")
_YES_OR_NO = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False, "": False}


def _class_rows(names: Sequence[str], hits: Array, true: Array, answered: Array) -> list[dict[str, Any]]:
    return [
        {
            "name": names[int(index)],
            "count": int(true[index]),
            "recall": float(100 * hits[index] / true[index]) if true[index] else None,
            "precision": float(100 * hits[index] / answered[index]) if answered[index] else None,
        }
        for index in np.flatnonzero(true + answered)
    ]


class Accuracy(Score):
    name = "accuracy"
    measures: ClassVar = {"accuracy": "Accuracy"}
    by_class = True

    def read(self, data: Path, annotations: Path | None) -> Labelled | None:
        if suffix(table := annotations or data) in TABLE_SUFFIXES:
            files, labels, masks = tables.read_dataset(table, self.names)
            if masks is not None:
                raise InputError(f"{table} lists masks, and {self.task.info.name} classifies. Give `file,label`")
            return Labelled(files, None if labels is None else np.array(labels))
        found = super().read(data, annotations)
        return found and self._from_folders(data, list(found.frames))  # type: ignore[arg-type]

    def _from_folders(self, root: Path, files: list[Path]) -> Labelled:
        folders, find = sorted({file.parent for file in files}), tables.class_finder(self.names)
        numbers = {folder: None if folder == root else find(folder.name) for folder in folders}
        if all(number is None for number in numbers.values()):
            if not all(_SYNSET.fullmatch(folder.name) for folder in folders):
                return Labelled(files)
            synsets = self._synsets(sorted({folder.name for folder in folders}))
            numbers = {folder: synsets.get(folder.name) for folder in folders}
        if (unknown := [folder for folder in folders if numbers[folder] is None]) and not self.classes:
            raise InputError(
                f"{unknown[0]} holds images, and is not named for a class of {self.task.info.name}. "
                "Rename or move it, or choose the classes to score with --classes"
            )
        files = [file for file in files if numbers[file.parent] is not None]
        return Labelled(files, np.array([numbers[file.parent] for file in files]))

    def _synsets(self, synsets: list[str]) -> dict[str, int]:
        """ImageNet names its class folders by WordNet ids, and numbers its classes in their sorted order."""
        if len(synsets) != len(self.names):
            if len(self.names) != 1000:
                raise InputError(f"there are {len(synsets)} class folders, and the model has {len(self.names)} classes")
            try:
                from timm.data import ImageNetInfo
            except ImportError as error:
                raise InputError(
                    'numbering a part of ImageNet\'s classes needs timm: pip install "edge-tta[export]"'
                ) from error
            synsets = ImageNetInfo().label_names()
        return {synset: number for number, synset in enumerate(synsets)}

    def checked(self, labels: Any) -> Array:
        labels, count = np.asarray(labels), len(self.names)
        if labels.ndim != 1 or labels.dtype.kind not in "iuf" or not np.isin(labels, np.arange(count)).all():
            raise InputError(f"the labels must be {len(labels)} class numbers from 0 to {count - 1}, one for a frame")
        return labels.astype(np.int64)

    def stand_in(self, result: Result) -> int:
        return result.class_id

    def tally(self, result: Result, truth: int) -> tuple[int, int]:
        return int(truth), int(result.class_id)

    def pooled(self, tallies: Sequence[tuple[int, int]]) -> Pooled:
        return super().pooled([100 * (truth == answer) for truth, answer in tallies])

    def details(self, tallies: Sequence[tuple[int, int]]) -> dict[str, Any]:
        truth, answer = np.array(tallies).T
        counts = (np.bincount(ids, minlength=len(self.names)) for ids in (truth[truth == answer], truth, answer))
        confusion: dict[str, Counter[str]] = {}
        for label, given in sorted(tallies):
            confusion.setdefault(self.names[label], Counter())[self.names[given]] += 1
        return {"classes": _class_rows(self.names, *counts), "confusion": {k: dict(v) for k, v in confusion.items()}}


class F1(Score):
    """The mean over classes. A label is a yes or no for each class."""

    name = "f1"
    measures: ClassVar = {"f1": "F1"}

    @cached_property
    def _number(self) -> Callable[[str], int | None]:
        return tables.class_finder(self.names)

    def read(self, data: Path, annotations: Path | None) -> Labelled | None:
        found = super().read(data, annotations)
        if found and found.labels is not None:
            self._check_columns(annotations or data)
            # A class that the table has no column for is not scored.
            covered = np.flatnonzero(np.asarray(found.labels)[0] >= 0).tolist()
            self.classes = [number for number in covered if number in self.classes or not self.classes]
        return found

    def _check_columns(self, table: Path) -> None:
        listing = tables.read_listing(table)
        known = [title for title in listing.header if self._number(title) is not None]
        for title, cells in zip(listing.header, zip(*listing.cells, strict=True), strict=False):
            if known and title not in known and set(cells) - {""} == {"0", "1"} and not self.classes:
                raise InputError(
                    f"{table} has a column {title!r}, and the model has no such class. "
                    "Rename it, or choose the classes to score with --classes"
                )

    def label(self, cells: list[str], header: list[str], folder: Path) -> Array:
        """From a column for each class, or from the names of the classes that are present."""
        columns = {self._number(title): cell for title, cell in zip(header, cells, strict=False)}
        columns.pop(None, None)
        if not columns and len(self.names) == 1 and cells[0].lower() in _YES_OR_NO:
            columns = {0: cells[0]}
        if not columns and (listed := [n for n, title in enumerate(header) if title.lower() in _LIST_TITLES]):
            cells = [cell for n, cell in enumerate(cells) if n in listed or not any(header[n : n + 1])]
        label = np.full(len(self.names), -1 if columns else 0, np.int8)
        for number, cell in columns.items():
            if (answer := _YES_OR_NO.get(re.sub(r"[.,]0+$", "", cell.lower()))) is None:
                raise ValueError(f"{cell!r} is neither 1 nor 0")
            label[number] = answer
        for name in () if columns else self._names_in(cells):
            if (number := self._number(name)) is not None:
                label[number] = 1
            elif not self.classes:
                raise ValueError(f"the model has no class {name!r}. Rename it, or choose classes with --classes")
        return label

    def _names_in(self, cells: list[str]) -> list[str]:
        if len(self.names) > 2 and len(cells) == len(self.names) and set(cells) <= {"0", "1"}:
            raise ValueError("these look like a yes or no for each class. Head each column with its class's name")
        for separators in (r"[;|]", r",", r"\s"):  # a name may itself hold commas or spaces
            parts = ([cell] if self._number(cell) is not None else re.split(separators, cell) for cell in cells)
            cells = [name for names in parts for part in names if (name := part.strip(" []'\""))]
        return cells

    def checked(self, labels: Any) -> Array:
        labels = np.asarray(labels).reshape(len(labels), -1)
        if labels.shape[1] != len(self.names) or not np.isin(labels, (0, 1)).all():
            raise InputError(f"each frame's label must be a 1 or a 0 for each of the {len(self.names)} classes")
        return labels

    def stand_in(self, result: Result) -> Array:
        return np.isin(np.arange(len(self.names)), result.class_ids)

    def tally(self, result: Result, truth: Array) -> Array:
        answer, truth = self.stand_in(result), truth > 0
        return np.array([answer & truth, truth, answer]) & np.isin(
            np.arange(len(truth)), self.classes, invert=not self.classes
        )

    def pooled(self, tallies: Sequence[Array]) -> Pooled:
        hits, true, answered = np.array(tallies, np.float32).swapaxes(0, 1)

        def f1(weights: Array) -> Array:
            totals = weights @ (true + answered)
            # With nothing there and nothing reported, every answer was right.
            return np.where(totals.any(axis=1), mean_ratio(2 * weights @ hits, totals), 100)[:, None]

        return f1

    def details(self, tallies: Sequence[Array]) -> dict[str, Any]:
        return {"classes": _class_rows(self.names, *np.sum(tallies, axis=0))}
