"""Class names and labelled file lists, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edge_tta_runtime.errors import InputError

from .sources.files import IMAGE_SUFFIXES, list_files, suffix

_MAX_BYTES = 256 << 20
_WHOLE_NUMBER = re.compile(r"\+?(\d{1,9})(?:[.,]0{1,2})?")
_NUMBERED_LINE = re.compile(r"(\d{1,9})[\s:,;]+(.+)")
_NAME_COLUMNS = ("label", "name", "classname", "labelname", "displayname", "class", "category", "labels", "names")
_NUMBER_COLUMNS = ("id", "index", "idx", "classid", "labelid", "classindex", "number", "")
_FILE_COLUMNS = ("file", "image", "path", "filename", "filepath", "imagepath", "img")
_LABEL_COLUMNS = ("label", "mask", "classid", "class", "target", "category", "classname", "labelid")

Row = tuple[int, list[str]]  # its line, and its cells


class Dataset(NamedTuple):
    """Image files, with a class number or a mask file for each where the source gives them."""

    files: list[Path]
    labels: list[int] | None = None
    masks: list[Path] | None = None


def _text(path: str | os.PathLike[str]) -> str:
    try:
        if os.path.getsize(path) > _MAX_BYTES:
            raise InputError(f"{path} is over the limit of {_MAX_BYTES >> 20}MiB for a table")
        text = Path(path).read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        return text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet)') from error


def _rows(path: str | os.PathLike[str]) -> list[Row]:
    text = _text(path)
    lines = [line for line in text.split("\n", 200)[:200] if line.strip()]
    delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Save it as CSV") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].lower().startswith("sep=")]


def _column(header: list[str], names: Sequence[str]) -> int | None:
    plain = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    return next((plain.index(name) for name in names if name in plain), None)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _number(text: str) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def _in_order(numbered: list[tuple[int | None, str]], path: str | os.PathLike[str]) -> list[str]:
    names = dict(numbered)
    first = 0 if 0 in names else 1
    if set(names) != set(range(first, first + len(numbered))):
        raise InputError(f"the class numbers in {path} must run from 0 to {len(numbered) - 1}, each once")
    return [names[first + offset] for offset in range(len(names))]


def _json_labels(path: str | os.PathLike[str]) -> list[str]:
    try:
        content = json.loads(_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if isinstance(content, dict) and isinstance(table := content.get("id2label", content), dict):
        names = (name[-1] if isinstance(name, list) and name else name for name in table.values())
        content = _in_order(list(zip(map(_number, table), names, strict=True)), path)
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise InputError(f'{path} must hold a list of class names, or an object like {{"0": "cat", "1": "dog"}}')
    return content


def _table_labels(path: str | os.PathLike[str]) -> list[str]:
    rows = [cells for _, cells in _rows(path)]
    for start, header in enumerate(rows[:10]):
        name, number = _column(header, _NAME_COLUMNS), _column(header, _NUMBER_COLUMNS)
        if name is not None and not any(_number(cell) is not None for cell in header):
            rows = rows[start + 1 :]
            break
    else:
        filled = [column for column in range(max(map(len, rows), default=0)) if any(_cell(r, column) for r in rows)]
        numeric = [column for column in filled if all(_number(_cell(cells, column)) is not None for cells in rows)]
        number, name = next(iter(numeric), None), next((column for column in filled if column not in numeric), None)
        if len(rows) == 1:
            return [cell for cell in rows[0] if cell]
        if len(filled) > 1 and number is None:
            raise InputError(f"cannot tell which column of {path} holds the class names. Head it `label`")
        if name is None:
            name, number = number or 0, None
    if number is None or not any(_cell(cells, number) for cells in rows):
        return [_cell(cells, name) for cells in rows]
    return _in_order([(_number(_cell(cells, number)), _cell(cells, name)) for cells in rows], path)


def _line_labels(path: str | os.PathLike[str]) -> list[str]:
    lines = [line.strip() for line in _text(path).split("\n") if line.strip()]
    numbered = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if len(numbered) == len(lines) and [int(match[1]) for match in numbered] == list(range(len(lines))):
        lines = [match[2] for match in numbered]
    # A spreadsheet saved as text quotes the names that hold commas.
    return [line[1:-1].replace('""', '"') if line[0] == line[-1] == '"' else line for line in lines]


def read_labels(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Class names in order: one a line, a CSV of names with or without their numbers, or JSON."""
    if suffix(path) == ".json":
        names = _json_labels(path)
    elif suffix(path) in (".csv", ".tsv"):
        names = _table_labels(path)
    else:
        names = _line_labels(path)
    if not names or not all(names):
        raise InputError(f"{path} holds no class names, or an empty one. Write one on each line")
    return tuple(names)


def _class_numbers(labels: Sequence[str]) -> dict[str, int | None]:
    """Each spelling of a class: its whole name, or one of its comma-separated synonyms. None where two share it."""

    def index(spellings: list[tuple[str, int]]) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for spelling, number in spellings:
            found[spelling] = number if found.get(spelling, number) == number else None
        return found

    synonyms = [(_plain(part), number) for number, name in enumerate(labels) for part in name.split(",")]
    return index(synonyms) | index([(_plain(name), number) for number, name in enumerate(labels)])


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _class_of(text: str, numbers: dict[str, int | None], classes: int) -> int | None:
    number = numbers.get(_plain(text), _number(text))
    return None if number is None or 0 < classes <= number else number


def _read_folder(folder: Path, labels: Sequence[str]) -> Dataset:
    files = [Path(file) for file in list_files(folder)]
    if not files:
        raise InputError(f"the folder {folder} holds no images")
    numbers = _class_numbers(labels)
    found = [None if file.parent == folder else _class_of(file.parent.name, numbers, len(labels)) for file in files]
    return Dataset(files, None if None in found else [number for number in found if number is not None])


def read_dataset(path: str | os.PathLike[str], labels: Sequence[str] = ()) -> Dataset:
    """A folder of images, labelled if its subfolders are named for classes; or a `file,label` or `image,mask` CSV.

    Paths in a CSV start from its own folder. A label is one of `labels`, or its number.
    """
    if os.path.isdir(path):
        return _read_folder(Path(path), labels)
    rows = _rows(path)
    start = next((i for i, (_, cells) in enumerate(rows) if any(suffix(c) in IMAGE_SUFFIXES for c in cells)), None)
    if start is None:
        raise InputError(f"{path} names no image files. Write it as `file,label`, one image a line")
    header = next(
        (cells for _, cells in rows[:start][::-1] if _column(cells, _FILE_COLUMNS + _LABEL_COLUMNS) is not None), []
    )
    first = rows[start][1]
    file_column, label_column = _column(header, _FILE_COLUMNS), _column(header, _LABEL_COLUMNS)
    if file_column is None:
        file_column = next(column for column, cell in enumerate(first) if suffix(cell) in IMAGE_SUFFIXES)
    if label_column is None:
        others = [column for column, cell in enumerate(first) if cell and column != file_column]
        if len(others) > 1:
            raise InputError(f"cannot tell which column of {path} holds the labels. Head it `label` or `mask`")
        label_column = others[0] if others else None

    def existing(line: int, name: str) -> Path:
        file = Path(path).parent / name.replace("\\", "/")
        if not os.path.isfile(file):
            raise InputError(f"{path}, line {line}: there is no file {name!r}. Paths start from the table's folder")
        return file

    rows = [row for row in rows[start:] if row[1] != header]
    files = [existing(line, _cell(cells, file_column)) for line, cells in rows]
    if label_column is None:
        return Dataset(files)
    if suffix(_cell(first, label_column)) in IMAGE_SUFFIXES:
        return Dataset(files, masks=[existing(line, _cell(cells, label_column)) for line, cells in rows])
    numbers, found = _class_numbers(labels), []
    for line, cells in rows:
        number = _class_of(_cell(cells, label_column), numbers, len(labels))
        if number is None:
            raise InputError(
                f"{path}, line {line}: {_cell(cells, label_column)!r} does not name one class of the model. "
                f"Give its name, or its number{f' from 0 to {len(labels) - 1}' if labels else ''}"
            )
        found.append(number)
    return Dataset(files, found)
