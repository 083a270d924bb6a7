"""What can be evaluated on: image folders and tables, footage, arrays, and ImageNet-C and CIFAR-C as published."""

from __future__ import annotations

import functools
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from .. import tasks
from ..io import sources, tables
from ..io.sources.files import IMAGE_SUFFIXES, suffix
from ..preprocess.frames import as_batch
from .shifts import MAX_SEVERITY, SHIFTS

FOOTAGE_FRAMES = 1000  # read from a video, unless more are asked for
_SYNSET = re.compile(r"n\d{8}")
_LABEL_KEYS = ("label", "labels", "mask", "masks")


@dataclass(frozen=True)
class Dataset:
    """Items are numbered from 0. One has an array for each of the model's inputs, with no frame axis."""

    name: str
    size: int
    item: Callable[[int], dict[str, Array]]
    labels: Array | None = None
    mask: Callable[[int], Array] | None = None
    filmed: bool = False  # the items are frames of footage, in order


@dataclass(frozen=True)
class Published:
    """A benchmark that comes with its shifts already applied."""

    name: str
    shifts: tuple[str, ...]
    shifted: Callable[[str, float], Dataset]  # by name and severity


def _checked_labels(labels: Any, size: int, info: ModelInfo) -> Array:
    labels = np.asarray(labels)
    if labels.shape != (size,) or labels.dtype.kind not in "iuf" or not np.isin(labels, np.arange(info.classes)).all():
        raise InputError(f"the labels must be {size} class numbers from 0 to {info.classes - 1}, one for each frame")
    return labels.astype(np.int64)


def _from_arrays(name: str, frames: Any, truth: Any, info: ModelInfo) -> Dataset:
    names = [spec.name for spec in info.inputs]
    arrays = frames if isinstance(frames, Mapping) else {names[0]: frames}
    sizes = {len(array) if hasattr(array, "__len__") else 0 for array in arrays.values()}
    if set(arrays) != set(names) or len(sizes) != 1 or 0 in sizes:
        raise InputError(f"{name} must hold the same number of frames, at least one, for each of the inputs {names}")
    size = sizes.pop()

    def item(index: int) -> dict[str, Array]:
        batch, _ = as_batch({key: array[index] for key, array in arrays.items()}, info)
        return {key: array[0] for key, array in batch.items()}

    if truth is None:
        return Dataset(name, size, item, filmed=tasks.of(info).dense)
    if not tasks.of(info).dense:
        return Dataset(name, size, item, _checked_labels(truth, size, info))
    masks = np.asarray(truth)
    if masks.ndim != 3 or len(masks) != size or masks.dtype.kind not in "iu":
        raise InputError(f"{info.name} segments, so give {size} masks of class numbers, each height x width")
    return Dataset(name, size, item, mask=masks.__getitem__, filmed=True)


def _loaded(path: Path) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r")
        return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as NumPy arrays: {error}") from error


def _from_npz(path: Path, info: ModelInfo) -> Dataset:
    arrays = _loaded(path)
    truth = next((arrays[key] for key in _LABEL_KEYS if key in arrays), None)
    others = [array for key, array in arrays.items() if key not in _LABEL_KEYS]
    named = {spec.name: arrays[spec.name] for spec in info.inputs if spec.name in arrays}
    return _from_arrays(str(path), others[0] if len(others) == 1 else named, truth, info)


def _synset_labels(files: Sequence[Path], info: ModelInfo) -> list[int] | None:
    """ImageNet names its class folders by WordNet ids, and numbers its classes in their sorted order."""
    synsets = sorted({file.parent.name for file in files})
    if not all(map(_SYNSET.fullmatch, synsets)):
        return None
    if len(synsets) != info.classes:
        if info.classes != 1000:
            raise InputError(f"there are {len(synsets)} class folders, and {info.name} has {info.classes} classes")
        try:
            from timm.data import ImageNetInfo
        except ImportError as error:
            raise InputError(
                'numbering a part of ImageNet\'s classes needs timm: pip install "edge-tta[export]"'
            ) from error
        synsets = ImageNetInfo().label_names()
    numbers = {synset: number for number, synset in enumerate(synsets)}
    return [numbers.get(file.parent.name, -1) for file in files]


def _from_files(path: Path, info: ModelInfo) -> Dataset:
    spec = info.inputs[0]
    files, labels, masks = tables.read_dataset(path, info.labels)
    if labels is None and path.is_dir():
        labels = _synset_labels(files, info)
    if (labels if tasks.of(info).dense else masks) is not None:
        wanted = "image,mask" if tasks.of(info).dense else "file,label"
        raise InputError(f"the labels in {path} are of the wrong kind for {info.name}. Give a table of `{wanted}`")
    return Dataset(
        str(path),
        len(files),
        lambda index: {spec.name: sources.read_image(files[index], spec)},
        None if labels is None else _checked_labels(labels, len(files), info),
        None if masks is None else lambda index: sources.read_mask(masks[index], spec),
        filmed=tasks.of(info).dense,
    )


def _from_footage(place: str, info: ModelInfo, limit: int) -> Dataset:
    spec = info.inputs[0]
    with sources.open_source(place, spec) as source:
        frames = [np.array(frame.pixels) for frame in itertools.islice(source, limit)]
    if not frames:
        raise InputError(f"{source.name} holds no frames")
    return Dataset(source.name, len(frames), lambda index: {spec.name: frames[index]}, filmed=True)


def _published(root: Path, places: Mapping[str, Path], read: Callable[[Path, int], Dataset]) -> Published:
    @functools.cache
    def shifted(name: str, severity: float) -> Dataset:
        if name not in places:
            raise InputError(f"{root} has no condition {name!r}. It holds: {', '.join(places)}")
        if severity not in range(1, MAX_SEVERITY + 1):
            raise InputError(f"{root} holds the whole severities 1 to {MAX_SEVERITY}, not {severity:g}")
        return read(places[name], int(severity))

    usual = [name for name in SHIFTS if name in places]
    return Published(str(root), tuple(usual or places), shifted)


def _cifar_c(root: Path, info: ModelInfo) -> Published:
    def read(file: Path, severity: int) -> Dataset:
        frames, labels = _loaded(file), _loaded(root / "labels.npy")
        size = len(frames) // MAX_SEVERITY
        part = slice((severity - 1) * size, severity * size)
        return _from_arrays(str(file), frames[part], labels if len(labels) == size else labels[part], info)

    return _published(root, {f.stem: f for f in sorted(root.glob("*.npy")) if f.stem != "labels"}, read)


def _imagenet_c_folders(root: Path) -> dict[str, Path]:
    """Corruptions lie side by side, or in a folder for each archive (noise, blur...). Each holds severities."""
    children = [child for child in sorted(root.iterdir()) if child.is_dir()]
    groups = [child for child in children if child.name in ("noise", "blur", "weather", "digital", "extra")]
    folders = [root, *children, *(child for group in groups for child in sorted(group.iterdir()))]
    found = {f.name: f for f in folders if any((f / str(level)).is_dir() for level in range(1, MAX_SEVERITY + 1))}
    known = {*SHIFTS, "speckle_noise", "gaussian_blur", "spatter", "saturate"}
    return {name: folder for name, folder in found.items() if name in known}


def open_dataset(data: Any, info: ModelInfo, frames: int | None = None) -> Dataset | Published:
    """`data` is a path, frames (an array or list, or a mapping of them by input name), or `(frames, labels)`."""
    if isinstance(data, Dataset | Published):
        return data
    if not isinstance(data, str | os.PathLike):
        inputs, truth = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        return _from_arrays("the data", inputs, truth, info)
    path = Path(data)
    if suffix(path) == ".npz":
        return _from_npz(path, info)
    if len(info.inputs) > 1:
        raise InputError(f"{info.name} has several inputs. Give an .npz file with an array for each, and `label`")
    if path.is_dir():
        if (path / "labels.npy").is_file():
            return _cifar_c(path, info)
        if folders := _imagenet_c_folders(path):
            return _published(path, folders, lambda folder, severity: _from_files(folder / str(severity), info))
    if suffix(path) in (".csv", ".tsv", ".txt") or (path.is_dir() and sources.list_files(path, IMAGE_SUFFIXES)):
        return _from_files(path, info)
    return _from_footage(os.fspath(data), info, frames or FOOTAGE_FRAMES)
