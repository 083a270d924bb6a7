"""YOLO's text: a file for each image, with a class number and a box in fractions on each line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edge_tta_runtime.errors import InputError

from ...io.sources.files import list_files, suffix
from ...io.tables import read_labels, read_text
from .boxes import COUNTED, FRACTIONS, Annotated, Annotation, Box, number_rows

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def _box(numbers: Sequence[float], names: Mapping[int, str], keypoints: bool, where: str) -> Box:
    """Six numbers end in a confidence. More are the corners of an outline, or a box and its keypoints."""
    number, *values = numbers
    if len(values) in (4, 5) or (keypoints and len(values) > 5):
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) > 5 and len(values) % 2 == 0:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise InputError(f"{where}: write a class number, and the box's centre and size: 0 0.5 0.5 0.2 0.4")
    if names and number not in names:
        raise InputError(f"{where}: there is no class {number:g} among the {len(names)} that the labels name")
    return names[int(number)] if names else number, corners, COUNTED, where


def _labels_of(image: Path) -> Path:
    """In the `labels` folder that mirrors `images`, or else beside the image."""
    parts = list(image.with_suffix(".txt").parts)
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages") and Path(*parts[:index], "labels").is_dir():
            return Path(*parts[:index], "labels", *parts[index + 1 :])
    return Path(*parts)


def _read(pairs: Mapping[Path, Path], names: Mapping[int, str], keypoints: bool = False) -> Annotated | None:
    """An image with no file of labels holds no objects."""
    if not any(path.is_file() for path in pairs.values()):
        return None
    rows = (number_rows(path) if path.is_file() else [] for path in pairs.values())
    frames = [Annotation(FRACTIONS, [_box(numbers, names, keypoints, where) for where, numbers in own]) for own in rows]
    return Annotated(list(pairs), frames)


def read_folder(labels: Path, root: Path) -> Annotated | None:
    """With no list of names around the labels, their numbers are the model's own."""
    images = [Path(file) for file in list_files(root.resolve())]
    pairs = {image: _labels_of(image) for image in images}
    if labels.resolve() != root.resolve():
        texts = {Path(file).stem: Path(file) for file in list_files(labels.resolve(), (".txt",))}
        mirrored = {image: path for image, path in pairs.items() if path.is_relative_to(labels.resolve())}
        pairs = mirrored or {image: texts.get(image.stem, labels / f"{image.stem}.txt") for image in images}
    first = next((path for path in pairs.values() if path.is_file()), None)
    for folder in first.parents[:3] if first else ():
        if (description := folder / "data.yaml").is_file():
            return _read(pairs, _names(_load(description), description))
        if listed := next((folder / name for name in _NAME_FILES if (folder / name).is_file()), None):
            return _read(pairs, dict(enumerate(read_labels(listed))))
    return _read(pairs, {})


def _load(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)  # all as text, so that a class called `no` stays one
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    return content if isinstance(content, dict) else {}


def _names(content: Mapping[str, Any], path: Path) -> dict[int, str]:
    names = content.get("names")
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else ())
    if not pairs or not all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
        raise InputError(f"{path} must list its classes under `names`, as in names: [person, car]")
    return {int(number): name for number, name in pairs}


def is_description(path: Path) -> bool:
    return "names" in _load(path)


def _images(entry: str, base: str, folder: Path) -> list[Path]:
    """A set is often moved, or saved with paths from another folder, so the longest ending that is found is taken."""
    parts = Path(base.replace("\\", "/"), entry.replace("\\", "/")).parts
    places = (folder.joinpath(*parts[start:]) for start in range(len(parts) + (not parts)))
    place = next((each for each in places if each.exists()), None)
    if place is None:
        raise InputError(f"there is no {entry!r} in {folder}. Correct the paths in its data.yaml")
    if place.is_dir():
        return [Path(file) for file in list_files(place.resolve())]
    if suffix(place) != ".txt":
        return [place]
    return [
        file
        for line in read_text(place).splitlines()
        if line.strip()
        for file in _images(line.strip(), "", place.parent)
    ]


def read_description(path: Path) -> Annotated:
    """A `data.yaml`, and its validation images; failing those, its test or training images."""
    content = _load(path)
    names = _names(content, path)
    split = next(filter(None, map(content.get, ("val", "test", "train"))), ".")
    entries = split if isinstance(split, list) else [split]
    images = [file for entry in entries for file in _images(str(entry), str(content.get("path", "")), path.parent)]
    found = _read({image: _labels_of(image) for image in images}, names, "kpt_shape" in content)
    if found is None:
        raise InputError(f"the images that {path} lists have no .txt labels, beside them or in a `labels` folder")
    return found
