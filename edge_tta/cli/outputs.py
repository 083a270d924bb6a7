"""The sinks and state files that the options of `run` and `serve` ask for, camera by camera."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from edge_tta_runtime.errors import InputError

from ..io.names import escaped
from ..io.sinks import Sink
from ..io.sinks.records import Records
from ..tasks import Task
from . import options
from .site import Given

log = logging.getLogger("edge_tta")


def _make_state_folder(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"named cameras keep their states in a folder, and {folder} cannot be one: {error.strerror}. "
            "Name a folder. To keep a camera's state file, move it there as NAME.state"
        ) from error


class Outputs:
    """Each kind of sink is imported only if it is asked for, since imports count under the ceiling."""

    def __init__(self, given: Given, task: Task, closing: contextlib.ExitStack) -> None:
        self._given, self._task, self._closing = given, task, closing
        self._records: dict[str, Records] = {}
        self._paths = {"--report": given["report"]}  # by the option that a refusal names

    @functools.cached_property
    def shared(self) -> list[Sink]:
        """The sinks that all cameras have."""
        sinks: list[Sink] = []
        if self._given["metrics"]:
            from ..io.sinks.metrics import Metrics

            with self._given.blame("metrics"):
                metrics = Metrics(self._given["metrics"])
            self._closing.callback(metrics.close)
            log.info("metrics at %s", metrics.url)
            sinks.append(metrics)
        if self._given["mqtt"]:
            from ..io.sinks.mqtt import Mqtt

            with self._given.blame("mqtt"):
                sinks.append(Mqtt(self._given["mqtt"]))
        return sinks

    def _path(self, key: str, name: str | None, given: Given) -> str | None:
        """Where a camera's state, masks or video go. What was given for all cameras gains the camera's name."""
        path = given.get(key)
        if path and name is not None and key not in given.own:
            stem, suffix = os.path.splitext(path)
            path = {
                "state": os.path.join(path, f"{escaped(name)}.state"),
                "masks": os.path.join(path, escaped(name)),
                "save_video": f"{stem}-{escaped(name)}{suffix}",
            }[key]
        if path and key != "masks":
            self._paths[f"--{key.replace('_', '-')}" + ("" if name is None else f" of {name}")] = path
        return path

    def state(self, name: str | None, given: Given) -> str | None:
        return self._path("state", name, given)

    def sinks(self, name: str | None, given: Given) -> list[Sink]:
        sinks: list[Sink] = []
        if folder := self._path("masks", name, given):
            from ..io.sinks.masks import Masks

            with given.blame("masks"):
                if not self._task.dense:
                    raise InputError(
                        f"--masks needs a segmentation model or a dense map, and {self._task.info.name} is neither"
                    )
                if os.path.exists(given["masks"]) and not os.path.isdir(given["masks"]):
                    raise InputError(f"--masks takes a folder, and {given['masks']} is a file")
            sinks.append(Masks(folder))
        if path := given["output"]:
            key = path if path == "-" else os.path.realpath(path)
            if key not in self._records:
                is_shown = path == "-" and not os.path.isfile("/dev/stdout")
                option = f"--output of {name}" if "output" in given.own else "--output"
                self._paths[option] = None if is_shown else "/dev/stdout" if path == "-" else path
            sinks.append(self._records.setdefault(key, Records(path)))
        if path := self._path("save_video", name, given):
            from ..io.sinks.video import AnnotatedVideo

            with given.blame("save_video"):
                sinks.append(AnnotatedVideo(path, self._task.info, given["compare"]))
        return sinks + self.shared

    def check(self, cameras: Mapping[str | None, Given], files: Sequence[Iterable[str]] = ()) -> None:
        """After `sinks`: no output would overwrite an input, or another output."""
        given = self._given
        if given["state"] and None not in cameras:
            with given.blame("state"):
                _make_state_folder(given["state"])
        for name, own in cameras.items():
            self.state(name, own)
        named = [given["bundle"], given["weights"], given["labels"], given["site"] and given["site"].path]
        options.check_outputs(self._paths, itertools.chain(filter(None, named), *files))
        for folder in filter(None, (self._path("masks", name, own) for name, own in cameras.items())):
            parents = {
                os.path.dirname(path) for own in files for path in own if path.lower().endswith((".png", ".npy"))
            }
            if Path(folder).resolve() in {Path(parent).resolve() for parent in parents}:
                raise InputError(
                    f"--masks {folder} holds input images, which could be overwritten. Choose another folder"
                )
        if given["report"]:
            from .. import reports

            with given.blame("report"):
                reports.check_path(given["report"])
