"""Class names and labelled file lists, as editors and spreadsheets save them."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from edge_tta_runtime.errors import InputError

from .sources.files import IMAGE_SUFFIXES, list_files, suffix

PathLike = str | os.PathLike[str]
_MAX_BYTES = 256 << 20
_NAMES = ("label", "name", "classname", "labelname", "displayname", "class", "category", "labels", "names")
_NUMBERS = ("id", "index", "idx", "classid", "labelid", "classindex", "number", "")
_FILES = ("file", "image", "path", "filename", "filepath", "imagepath", "img")
_LABELS = ("label", "mask", "classid", "class", "target", "category", "classname", "labelid")


class FileTable(NamedTuple):
    """A table's image files, with the header (empty if there is none) and the cells of its other columns."""

    files: list[Path]
    header: list[str]
    cells: list[list[str]]
    lines: list[int]


class ImageSet(NamedTuple):
    """Image files, with a class number or a mask file for each where the source gives them."""

    files: list[Path]
    labels: list[int] | None = None
    masks: list[Path] | None = None


def read_text(path: PathLike) -> str:
    try:
        if os.path.getsize(path) > _MAX_BYTES:
            raise InputError(f"{path} is over the limit of {_MAX_BYTES >> 20}MiB for a table")
        if "\0" in (text := Path(path).read_text(encoding="utf-8-sig")):
            raise UnicodeError
        return text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet)') from error


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name).casefold()


def _number(text: str) -> int | None:
    match = re.fullmatch(r"\+?(\d{1,9})(?:[.,]0{1,2})?", text)  # a spreadsheet may add decimals
    return int(match[1]) if match else None


def _column(header: Sequence[str], names: Sequence[str]) -> int | None:
    return next((place for name in names for place, cell in enumerate(header) if _plain(cell) == name), None)


def _table(path: PathLike, names: Sequence[str], marks: str = "\t;,|") -> tuple[list[str], dict[int, list[str]]]:
    """The header, if an early row has one of `names`, and the rows beneath it by line. No column is empty."""
    text = read_text(path).removeprefix("sep=")
    delimiter = max(marks, key=lambda mark: sum(mark in line for line in text.split("\n", 200)[:200]))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        read = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Save it as CSV") from error
    rows = {line: row for line, row in read if any(row)}
    early = (n for n in list(rows)[:10] if not any(c.isdigit() or suffix(c) in IMAGE_SUFFIXES for c in rows[n]))
    start = next((line for line in early if _column(rows[line], names) is not None), 0)
    rows = {line: row for line, row in rows.items() if line == start or (line > start and row != rows.get(start))}
    columns = [column for column in zip_longest(*rows.values(), fillvalue="") if any(column)]
    rows = dict(zip(rows, map(list, zip(*columns, strict=True)), strict=True))
    return rows.pop(start, []), rows


def _in_order(numbered: Collection[Sequence[Any]], path: PathLike) -> list[Any]:
    names = {_number(number): name for number, name in numbered}
    numbers = range(len(numbered)) if 0 in names else range(1, len(numbered) + 1)
    if set(names) != set(numbers):
        raise InputError(f"the class numbers in {path} must run from 0 to {len(numbered) - 1}, each once")
    return [names[number] for number in numbers]


def _json_labels(path: PathLike) -> Any:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if isinstance(content, dict) and isinstance(table := content.get("id2label", content), dict):
        return [name[-1] if isinstance(name, list) and name else name for name in _in_order(table.items(), path)]
    return content


def _table_labels(path: PathLike) -> list[str]:
    header, lines = _table(path, _NAMES)
    if header[1:] and not any(header[1:]):  # one column, whose names hold what looked like a delimiter
        header, lines = _table(path, _NAMES, "\x1f")
    rows, name, number = list(lines.values()), _column(header, _NAMES), _column(header, _NUMBERS)
    if name is None and min(len(rows), len(rows and rows[0])) <= 1:  # one row, or one column
        return [cell for row in rows for cell in row]
    if name is None and _number(rows[0][0]) is None:
        raise InputError(f"cannot tell which column of {path} holds the class names. Head it `label`")
    if name is not None and number is None:
        return [row[name] for row in rows]
    return _in_order([(row[number or 0], row[1 if name is None else name]) for row in rows], path)


def _line_labels(path: PathLike) -> list[str]:
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    numbered = [match.groups() for line in lines if (match := re.fullmatch(r"(\d{1,9})[\s:,;]+(.+)", line))]
    if lines and len(numbered) == len(lines):
        lowest, distinct = min(int(number) for number, _ in numbered), len({name for _, name in numbered})
        if lowest == 0 or (lowest == 1 and distinct > 0.9 * len(lines)):  # not "30 km/h", nor "1 euro", "2 euro"
            lines = _in_order(numbered, path)
    # A spreadsheet saved as text quotes the names that hold commas.
    return [line[1:-1].replace('""', '"') if line[0] == line[-1] == '"' else line for line in lines]


def read_labels(path: PathLike) -> tuple[str, ...]:
    """Class names in order: one a line, a CSV of names with or without their numbers, or JSON."""
    names = {".json": _json_labels, ".csv": _table_labels, ".tsv": _table_labels}.get(suffix(path), _line_labels)(path)
    if not (isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)):
        raise InputError(f"{path} holds no class names, or an empty one. Write one on each line, or a JSON list")
    return tuple(" ".join(name.split()) for name in names)


def class_finder(labels: Sequence[str]) -> Callable[[str], int | None]:
    """From a class's name, one of its comma-separated synonyms, or its number. None where that is not one class."""
    known: dict[str, int | None] = {}
    for spellings in ([name.split(",") for name in labels], [[name] for name in labels]):
        pairs = {(_plain(spelling), number) for number, each in enumerate(spellings) for spelling in each}
        uses = Counter(spelling for spelling, _ in pairs)
        known |= {spelling: number if uses[spelling] == 1 else None for spelling, number in pairs}
    return lambda text: known.get(_plain(text), None if 0 < len(labels) <= (_number(text) or 0) else _number(text))


def existing(path: PathLike, line: int, name: str) -> Path:
    """The file that a table names."""
    if not os.path.isfile(file := Path(path).parent / name.replace("\\", "/")):
        raise InputError(f"{path}, line {line}: there is no file {name!r}. Paths start from the table's folder")
    return file


def read_listing(path: PathLike) -> FileTable:
    header, rows = _table(path, _FILES + _LABELS)
    images = ((n, place) for n, row in rows.items() for place, cell in enumerate(row) if suffix(cell) in IMAGE_SUFFIXES)
    start, first = next(images, (0, 0))
    if not start:
        raise InputError(f"{path} names no image files. Write it as `file,label`, one image a line")
    column = first if (named := _column(header, _FILES)) is None else named
    rows = {line: row for line, row in rows.items() if line >= start}
    files = [existing(path, line, row.pop(column)) for line, row in rows.items()]
    return FileTable(files, header[:column] + header[column + 1 :], list(rows.values()), list(rows))


def read_dataset(path: PathLike, labels: Sequence[str] = (), suffixes: Collection[str] = IMAGE_SUFFIXES) -> ImageSet:
    """A folder of images, labelled if its subfolders are named for classes; or a `file,label` or `image,mask` CSV."""
    find = class_finder(labels)
    if os.path.isdir(path):
        if not (files := list(map(Path, list_files(path, suffixes)))):
            raise InputError(f"the folder {path} holds no images")
        found: Any = [None if file.parent == Path(path) else find(file.parent.name) for file in files]
        return ImageSet(files, None if None in found else found)
    files, header, cells, lines = read_listing(path)
    if (column := _column(header, _LABELS)) is None and len(cells[0]) > 1:
        raise InputError(f"cannot tell which column of {path} holds the labels. Head it `label` or `mask`")
    given = {line: row[column or 0] for line, row in zip(lines, cells, strict=True) if row}
    if given and suffix(given[lines[0]]) in IMAGE_SUFFIXES:
        return ImageSet(files, masks=[existing(path, line, name) for line, name in given.items()])
    found = list(map(find, given.values()))
    if None in found:
        line, span = lines[found.index(None)], f" from 0 to {len(labels) - 1}" if labels else ""
        raise InputError(f"{path}, line {line}: {given[line]!r} is not one class. Give its name, or its number{span}")
    return ImageSet(files, found or None)
