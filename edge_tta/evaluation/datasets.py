"""What can be evaluated on: image folders and tables, footage, arrays, and ImageNet-C and CIFAR-C as published."""

import contextlib
import functools
import itertools
import logging
import os
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input

from ..io import sources
from ..io.sources.files import suffix
from ..preprocess.frames import prepare
from ..preprocess.geometry import Geometry
from .scores.base import Labelled, Score
from .shifts import MAX_SEVERITY, SHIFTS

FOOTAGE_FRAMES = 1000  # read from a video, unless more are asked for
_LABEL_KEYS = ("label", "labels", "mask", "masks")
_log = logging.getLogger("edge_tta")


@dataclass(frozen=True)
class Dataset:
    """Items are numbered from 0. One has an array for each of the model's inputs, with no frame axis."""

    name: str
    size: int
    item: Callable[[int], dict[str, Array]]
    labels: Any = None  # one for each item, as the task's score reads them
    geometry: Callable[[int], Geometry] | None = None
    filmed: bool = False  # the items are in filming order
    continuous: bool = False  # and they are one clip


@dataclass(frozen=True)
class Published:
    """A benchmark that comes with its shifts already applied."""

    name: str
    shifts: tuple[str, ...]
    shifted: Callable[[str, float], Dataset]  # by name and severity


def _loaded(path: Path) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r")
        return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as NumPy arrays: {error}") from error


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


def _imagenet_c_folders(root: Path) -> dict[str, Path]:
    """Corruptions lie side by side, or in a folder for each archive (noise, blur...). Each holds severities."""
    children = [child for child in sorted(root.iterdir()) if child.is_dir()]
    groups = [child for child in children if child.name in ("noise", "blur", "weather", "digital", "extra")]
    folders = [root, *children, *(child for group in groups for child in sorted(group.iterdir()))]
    found = {f.name: f for f in folders if any((f / str(level)).is_dir() for level in range(1, MAX_SEVERITY + 1))}
    known = {*SHIFTS, "speckle_noise", "gaussian_blur", "spatter", "saturate"}
    return {name: folder for name, folder in found.items() if name in known}


@dataclass(frozen=True)
class Opener:
    """Opens data for one model. `frames` limits what is read of a video."""

    score: Score
    frames: int | None = None
    crop: tuple[int, int, int, int] | None = None

    @property
    def _spec(self) -> Input:
        return replace(self.score.task.info.inputs[0], region=self.crop)

    def __call__(self, data: Any, annotations: str | os.PathLike[str] | None = None) -> Dataset | Published:
        """`data` is a path, frames (an array or list, or a mapping of them by input name), or `(frames, labels)`."""
        info = self.score.task.info
        if isinstance(data, Dataset | Published):
            return data
        if annotations and (not isinstance(data, str | os.PathLike) or suffix(data) == ".npz"):
            raise InputError("annotations go with images or a video. Give the labels of arrays beside the arrays")
        if not isinstance(data, str | os.PathLike):
            return self._arrays("the data", *(data if isinstance(data, tuple) and len(data) == 2 else (data, None)))
        path = Path(data)
        if suffix(path) == ".npz":
            return self._npz(path)
        if len(info.inputs) > 1:
            raise InputError(f"{info.name} has several inputs. Give an .npz file with an array for each, and `label`")
        if path.is_dir() and (path / "labels.npy").is_file():
            files = {file.stem: file for file in sorted(path.glob("*.npy")) if file.stem != "labels"}
            return _published(path, files, self._cifar_c)
        if path.is_dir() and (folders := _imagenet_c_folders(path)):
            return _published(path, folders, lambda folder, severity: self._place(folder / str(severity), None))
        return self._place(data, annotations)

    def _place(self, place: str | os.PathLike[str], annotations: str | os.PathLike[str] | None) -> Dataset:
        found = self.score.read(Path(place), Path(annotations) if annotations else None)
        if found is None:
            return self._footage(place, None)
        if isinstance(found.frames, Path):
            return self._footage(found.frames, found.labels)
        return self._files(os.fspath(place), found)

    def _arrays(self, name: str, frames: Any, labels: Any) -> Dataset:
        task = self.score.task
        names = [spec.name for spec in task.info.inputs]
        arrays = frames if isinstance(frames, Mapping) else {names[0]: frames}
        sizes = {len(array) if hasattr(array, "__len__") else 0 for array in arrays.values()}
        if set(arrays) != set(names) or len(sizes) != 1 or 0 in sizes:
            raise InputError(f"{name} must hold the same number of frames, at least one, for each of {names}")
        size = sizes.pop()
        if labels is not None and (not hasattr(labels, "__len__") or len(labels) != size):
            raise InputError(f"{name} holds {size} frames, so it needs {size} labels")

        @functools.lru_cache(1)
        def read(index: int) -> tuple[dict[str, Array], Geometry]:
            batch, geometries, _ = prepare(
                {key: each[index] for key, each in arrays.items()}, task.info, crop=self.crop
            )
            return {key: array[0] for key, array in batch.items()}, geometries[0]

        labels = None if labels is None else self.score.checked(labels)
        return Dataset(name, size, lambda index: read(index)[0], labels, lambda index: read(index)[1], task.dense)

    def _npz(self, path: Path) -> Dataset:
        arrays = _loaded(path)
        labels = next((arrays[key] for key in _LABEL_KEYS if key in arrays), None)
        others = [array for key, array in arrays.items() if key not in _LABEL_KEYS]
        named = {spec.name: arrays[spec.name] for spec in self.score.task.info.inputs if spec.name in arrays}
        return self._arrays(str(path), others[0] if len(others) == 1 else named, labels)

    def _cifar_c(self, file: Path, severity: int) -> Dataset:
        frames, labels = _loaded(file), _loaded(file.with_name("labels.npy"))
        size = len(frames) // MAX_SEVERITY
        part = slice((severity - 1) * size, severity * size)
        return self._arrays(str(file), frames[part], labels if len(labels) == size else labels[part])

    def _files(self, name: str, found: Labelled) -> Dataset:
        files, spec = found.frames, self._spec
        assert not isinstance(files, Path)
        if not files:
            raise InputError(f"{name} holds no image to score")
        read = functools.lru_cache(1)(lambda index: sources.read_fitted(files[index], spec))
        return Dataset(
            name,
            len(files),
            lambda index: {spec.name: read(index).pixels},
            found.labels,
            lambda index: read(index).geometry,
            found.continuous or self.score.task.dense,
            found.continuous,
        )

    def _footage(self, place: str | os.PathLike[str], labels: Sequence[Any] | Array | None) -> Dataset:
        """Decoded frames wait in a file with no name: a thousand at a detector's size would take a gigabyte."""
        spec, geometries = self._spec, []
        limit = self.frames or (FOOTAGE_FRAMES if labels is None else len(labels))
        with contextlib.ExitStack() as stack, sources.open_source(place, spec) as source:
            store = stack.enter_context(tempfile.TemporaryFile())
            for frame in itertools.islice(source, limit if labels is None else min(limit, len(labels))):
                store.write(frame.pixels.tobytes())
                geometries.append(frame.geometry or Geometry.whole(1, 1))
            if not geometries:
                raise InputError(f"{source.name} holds no frames")
            if labels is not None and len(geometries) < min(limit, len(labels)):
                raise InputError(
                    f"the labels go up to frame {len(labels)}, and {source.name} has only {len(geometries)}. "
                    "Give the video that was labelled"
                )
            if len(geometries) < (source.total or 0) and not self.frames:
                _log.info("using the first %d of the %d frames of %s", len(geometries), source.total, source.name)
            closing = stack.pop_all()

        def item(index: int) -> dict[str, Array]:
            store.seek(index * spec.frame_bytes)
            return {spec.name: np.frombuffer(store.read(spec.frame_bytes), frame.pixels.dtype).reshape(spec.shape)}

        weakref.finalize(item, closing.close)
        return Dataset(source.name, len(geometries), item, labels, geometries.__getitem__, True, spec.kind == "image")
