"""Labelled boxes, whatever file they came from."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from ...io import sources
from ...io.tables import read_text

# A detection of an ignored box, or one within a crowd, is neither right nor wrong.
COUNTED, IGNORED, CROWD = range(3)
FRACTIONS = (1, 1)  # the size of an image whose boxes are given in fractions of its sides
_SLACK = 0.1  # of a side: how far past the edge a box may reach
_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?")
_SPELLINGS = {  # of PASCAL VOC and MOT, as COCO has them
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "pedestrian": "person",
}

# Its class by name or by the model's number; left, top, right and bottom; its kind; and its place, for messages.
Box = tuple[str | float, Sequence[float], int, str]


class Annotation(NamedTuple):
    """One frame's labels."""

    size: tuple[float, float] | None  # the width and height that the boxes were drawn on, where the file says
    boxes: list[Box]
    overhang: float = _SLACK  # for boxes that take in the parts of an object which are out of the picture


class Annotated(NamedTuple):
    frames: Sequence[Path] | Path
    labels: Sequence[Annotation]
    continuous: bool = False


class Truth(NamedTuple):
    """One frame's labels, in the model's classes."""

    boxes: Array
    class_ids: Array
    kinds: Array
    origin: Annotation | None = None

    def in_frame(self, width: int, height: int) -> Truth:
        """In pixels of the frame, which may be a larger or smaller copy of the one that was labelled."""
        if self.origin is None or not self.origin.boxes:
            return self
        if self.origin.size is None:
            _check_places(self.origin._replace(size=(width, height)))
            return self
        scale = np.divide((width, height), self.origin.size)
        if self.origin.size != FRACTIONS and abs(scale[0] / scale[1] - 1) > 0.02:
            raise InputError(
                "{}: the labels are for an image of {:g}x{:g}, and upright it is {}x{}. "
                "Label the images as they are, or correct the size".format(
                    self.origin.boxes[0][3], *self.origin.size, width, height
                )
            )
        return self._replace(boxes=self.boxes * np.tile(scale, 2))


def _check_places(frame: Annotation) -> None:
    for _, corners, _, where in frame.boxes if frame.size else ():
        (left, top), (right, bottom) = start, end = np.reshape(corners, (2, 2)) / frame.size
        shown = f"{where}: the box from ({corners[0]:g}, {corners[1]:g}) to ({corners[2]:g}, {corners[3]:g})"
        if not (left <= right and top <= bottom):
            raise InputError(f"{shown} ends before it starts. Check the order of its numbers")
        if min(*(start + frame.overhang), *(1 + frame.overhang - end), *(end + _SLACK), *(1 + _SLACK - start)) < 0:
            raise InputError(
                f"{shown} lies far outside the image. Give its centre and size as fractions, from 0 to 1"
                if frame.size == FRACTIONS
                else "{} lies far outside the image, which is {:g}x{:g}. ".format(shown, *frame.size)  # type: ignore[misc]
                + "Give it in pixels of that image, in the order that the format has"
            )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _class_numbers(names: Sequence[str]) -> dict[str | float, int]:
    """A class's own name comes before another spelling of it."""
    own: dict[str | float, int] = {_plain(name): number for number, name in reversed(list(enumerate(names)))}
    pairs = [*_SPELLINGS.items(), *map(reversed, _SPELLINGS.items())]
    return {one: own[other] for one, other in pairs if other in own} | own | {n: n for n in range(len(names))}  # type: ignore[has-type]


def numbered(frames: Sequence[Annotation], names: Sequence[str], chosen: Sequence[int], place: object) -> list[Truth]:
    """Checked, and matched to the model's class `names`. If any classes are `chosen`, the rest are dropped."""
    numbers, found = _class_numbers(names), []
    lacking: dict[str, str] = {}
    for frame in frames:
        _check_places(frame)
        rows = []
        for name, corners, kind, where in frame.boxes:
            number = numbers.get(_plain(name) if isinstance(name, str) else name)
            if number is None and kind == COUNTED and not chosen:
                lacking.setdefault(repr(name) if isinstance(name, str) else f"number {name:g}", where)
            elif number is not None and (not chosen or number in chosen):
                rows.append((*corners, number, kind))
        table = np.array(rows, float).reshape(-1, 6)
        found.append(Truth(table[:, :4], table[:, 4].astype(int), table[:, 5].astype(int), frame))
    known = sorted({number for truth in found for number in truth.class_ids[truth.kinds == COUNTED].tolist()})
    if lacking:
        mend = f"Its classes are {_some(names)}. Rename them in the labels, or export it with --labels"
        if known:
            mend = f"Rename them in the labels, or leave them out with --classes {','.join(map(str, known))}"
        raise InputError(f"{next(iter(lacking.values()))}: the model has no class {_some(lacking)}. {mend}")
    if not known:
        raise InputError(
            f"{place} holds no box{' of the classes asked for' * bool(chosen)}, so there is nothing to score"
        )
    return found


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)


def frame_size(place: Path) -> tuple[int, int]:
    """The upright width and height of an image or a video."""
    with sources.open_source(place, Input("size", (8, 8, 3), resize="stretch")) as source:
        for frame in source:
            assert frame.geometry is not None
            return frame.geometry.width, frame.geometry.height
    raise InputError(f"{place} holds no frames")


class ImageIndex:
    """The images in a folder and beneath it, to be found by the names that label files give them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem: dict[str, list[Path]] = {}
        for file in map(Path, sources.list_files(root)):
            self._by_stem.setdefault(file.stem.casefold(), []).append(file)

    def find(self, names: Sequence[str], source: Path) -> Path:
        """Names may carry the folders of another machine. Of namesakes, the nearest to the name and `source` wins."""
        for name in names:
            wanted = Path(name.strip().replace("\\", "/"))
            if files := self._by_stem.get(wanted.name.casefold()) or self._by_stem.get(wanted.stem.casefold()):
                break
        else:
            raise InputError(
                f"{source} names the image {names[0]!r}, which is not in {self._root}. "
                "Give the images' folder as DATA, and the labels with --annotations"
            )
        near = {*source.parts, *re.split(r"[_.]", source.stem)}

        def likeness(file: Path) -> tuple[int, int]:
            ending = sum(map(str.__eq__, reversed(file.parts), reversed(wanted.parts), strict=False))
            return ending, len(near.intersection(file.parts))

        best, *others = sorted(files, key=likeness, reverse=True)
        if others and likeness(others[0]) == likeness(best):
            raise InputError(f"{source} could mean {best} or {others[0]}. Give the one folder of images as DATA")
        return best


def number_rows(path: Path) -> list[tuple[str, list[float]]]:
    """Each line's place and numbers. Lines of words above the first line of numbers are a heading."""
    rows: list[tuple[str, list[float]]] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].replace('"', "").strip(" \t,;")
        # Commas stand between numbers, unless something else does: then they are decimal points.
        cells = re.split(r"\s*;\s*|\s+" if re.search(r"[^\s,]\s+[^\s,]|;", line) else ",", line)
        cells = [cell.strip().replace(",", ".") for cell in cells]
        is_number = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        if not line or (not rows and not line[0].isdecimal() and sum(is_number) < 3):
            continue
        if not all(is_number):
            wrong = cells[is_number.index(False)]
            raise InputError(
                f"{path}, line {number}: {wrong!r:.40} is not a number. Write only numbers, as the format has"
            )
        rows.append((f"{path}, line {number}", list(map(float, cells))))
    return rows
