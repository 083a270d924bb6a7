"""COCO's JSON: lists of images, categories and annotations."""

import json
from pathlib import Path
from typing import Any

from edge_tta_runtime.errors import InputError

from ...io.tables import read_text
from .boxes import COUNTED, CROWD, IGNORED, Annotated, Annotation, ImageIndex


def _load(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error


def _has_lists(content: Any) -> bool:
    keys = ("images", "annotations", "categories")
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in keys)


def is_coco(path: Path) -> bool:
    return _has_lists(_load(path))


def read(path: Path, root: Path) -> Annotated:
    content = _load(path)
    if not _has_lists(content):
        raise InputError(f"{path} is not COCO JSON, which has lists of `images`, `annotations` and `categories`")
    images, files, frames, where = ImageIndex(root), [], {}, f"{path}, categories"
    try:
        names = {str(category["id"]): str(category["name"]) for category in content["categories"]}
        for index, image in enumerate(content["images"]):
            where, size = f"{path}, images[{index}]", [float(image.get(key) or 0) for key in ("width", "height")]
            if str(image["id"]) in frames:
                raise ValueError(f"two images have the id {image['id']}")
            frames[str(image["id"])] = Annotation((size[0], size[1]) if min(size) > 0 else None, [])
            files.append(images.find([image["file_name"]], path))
        for index, entry in enumerate(content["annotations"]):
            where = f"{path}, annotations[{index}]"
            left, top, width, height = map(float, entry["bbox"])
            kind = CROWD if int(entry.get("iscrowd") or 0) else IGNORED if int(entry.get("ignore") or 0) else COUNTED
            for key, known in (("image_id", frames), ("category_id", names)):
                if str(entry[key]) not in known:
                    raise ValueError(f"its {key}, {entry[key]}, is not listed")
            box = names[str(entry["category_id"])], (left, top, left + width, top + height), kind, where
            frames[str(entry["image_id"])].boxes.append(box)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{where} is not as COCO has it: {cause}") from error
    return Annotated(files, list(frames.values()))
