"""PASCAL VOC's XML: a file for each image."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from edge_tta_runtime.errors import InputError

from .boxes import COUNTED, IGNORED, Annotated, Annotation, Box, ImageIndex


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _box(element: ElementTree.Element, where: str) -> Box:
    corners = [float(_text(element, f"bndbox/{key}").replace(",", ".")) for key in ("xmin", "ymin", "xmax", "ymax")]
    difficult = _text(element, "difficult").lower() in ("1", "true")
    return _text(element, "name"), corners, IGNORED if difficult else COUNTED, where


def read(paths: Sequence[Path], root: Path) -> Annotated:
    """Images with no file of labels are not scored."""
    images, files, frames = ImageIndex(root), [], []
    for path in paths:
        try:
            content = ElementTree.parse(path).getroot()
            if content.tag != "annotation":
                raise ValueError(f"it opens with <{content.tag}>, not <annotation>")
            width, height = (float(_text(content, f"size/{key}") or 0) for key in ("width", "height"))
            boxes = [_box(each, f"{path}, object {n}") for n, each in enumerate(content.findall("object"), 1)]
        except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
            raise InputError(f"cannot read {path} as PASCAL VOC XML: {error}") from error
        # Files are often renamed in pairs, which leaves the name inside out of date.
        named = _text(content, "filename")
        files.append(images.find([path.stem + Path(named).suffix, named], path))
        frames.append(Annotation((width, height) if min(width, height) > 0 else None, boxes))
    return Annotated(files, frames)
