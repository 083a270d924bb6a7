"""Labelled boxes as people have them: COCO JSON, YOLO text, PASCAL VOC XML and MOT."""

from collections.abc import Sequence
from pathlib import Path

from edge_tta_runtime.errors import InputError

from ...io.sources.files import list_files, suffix
from . import coco, mot, voc, yolo
from .boxes import Annotated, numbered

__all__ = ["numbered", "read"]

_YAML = (".yaml", ".yml")
_SUFFIXES = (*_YAML, ".json", ".xml", ".txt", ".csv")
_BESIDE_IMAGES = ("annotations", "annotation", "labels", "gt")


def _root(labels: Path) -> Path:
    """Where the images are looked for: around the labels, or beside the folder that is set aside for labels."""
    folder = labels.resolve() if labels.is_dir() else labels.resolve().parent
    return next((each.parent for each in (folder, folder.parent) if each.name.lower() in _BESIDE_IMAGES), folder)


def _only(files: Sequence[Path]) -> Path:
    if len(files) > 1:
        raise InputError(f"there are several sets of labels, such as {files[0]} and {files[1]}. Name one of them")
    return files[0]


def _in_folder(folder: Path, frames: Path) -> Annotated | None:
    files = [Path(file) for file in list_files(folder, _SUFFIXES)]
    if found := [file for file in files if suffix(file) in _YAML and yolo.is_description(file)]:
        return yolo.read_description(_only(found))
    if found := [file for file in files if file.name.lower() == "gt.txt"]:
        return mot.read(_only(found), frames)
    if found := [file for file in files if suffix(file) == ".xml"]:
        return voc.read(found, frames)
    if found := [file for file in files if suffix(file) == ".json" and coco.is_coco(file)]:
        return coco.read(_only(found), frames)
    return yolo.read_folder(folder, frames)


def read(data: Path, annotations: Path | None) -> Annotated | None:
    """`data` holds the labels, unless they are given apart. None if it is only frames."""
    labels = annotations or data
    if not annotations and not (data.is_dir() or suffix(data) in _SUFFIXES):
        return None
    frames = data if annotations else _root(data)
    if labels.is_dir():
        found = _in_folder(labels, frames)
        if found is None and annotations:
            raise InputError(f"{labels} holds no COCO, YOLO, VOC or MOT labels of the frames in {data}")
        return found
    if suffix(labels) in (".txt", ".csv"):
        return mot.read(labels, frames)
    if not frames.is_dir():
        raise InputError(f"{frames} is not a folder of images. A video's boxes must be in the MOT format")
    if suffix(labels) in _YAML:
        return yolo.read_description(labels)
    return voc.read([labels], frames) if suffix(labels) == ".xml" else coco.read(labels, frames)
