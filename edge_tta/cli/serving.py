"""What `run` and `serve` share: their options, the set-up before the first frame, and the way that they end."""

import contextlib
import dataclasses
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from edge_tta_runtime.errors import EdgeTTAError, InputError
from edge_tta_runtime.sizes import format_size

from .. import methods, tasks
from ..io.pipeline import Pipeline
from ..memory.ceiling import Ceiling
from ..models.names import is_bundle
from ..preprocess import depth, frames
from ..session.adapter import Adapter
from . import options, site
from .outputs import Outputs
from .site import Given

if TYPE_CHECKING:
    from edge_tta_runtime.engine import Model

log = logging.getLogger("edge_tta")

SECONDS = click.FloatRange(0)
_SHARE = click.FloatRange(0, 1)
_DESCRIPTIONS = ("weights", "size", "mean", "std", "labels", "task", "resize", "name")


def _crop(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    return None if text is None else frames.region(options.numbers(text, int))


def _range(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    """A site file's list of two numbers comes with a comma."""
    if text is None:
        return None
    try:
        low, high = map(float, re.split("[:,]", text))
    except ValueError:
        raise click.BadParameter(f"cannot read {text!r}. Write it like 0:4095") from None
    return depth.value_range((low, high))


_OPTIONS = [
    site.option,
    options.method,
    options.settings,
    options.memory,
    options.threads,
    click.option("--device", default="cpu", metavar="NAME", help="cpu; or cuda, with a model's name as BUNDLE."),
    click.option(
        "--adapt-budget",
        type=_SHARE,
        default=1.0,
        metavar="SHARE",
        help="Most of the compute time that learning may take, from 0 to 1.",
    ),
    options.seed,
    click.option("--threshold", type=_SHARE, metavar="P", help="Least confidence [default: 0.25; multilabel 0.5]."),
    click.option("--iou", type=_SHARE, metavar="SHARE", help="Overlap above which two boxes are one [default: 0.45]."),
    click.option("--classes", multiple=True, metavar="A,B", help="Report only these classes, by name or number."),
    click.option("--top-k", type=click.IntRange(1), metavar="N", help="Report the best N classes or boxes."),
    click.option("--crop", callback=_crop, metavar="LEFT,TOP,RIGHT,BOTTOM", help="Look only at this part, in pixels."),
    click.option(
        "--range",
        "value_range",
        callback=_range,
        metavar="LOW:HIGH",
        help="The values to show as black and as white, in pictures deeper than 8 bits.",
    ),
    click.option("--compare", is_flag=True, help="Give the frozen model's answer too."),
    click.option("--report", metavar="FILE", help="Write a report at the end: .html or .json."),
    click.option("--masks", metavar="FOLDER", help="Write masks there as PNG files, or dense maps as .npy files."),
    click.option(
        "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback unless HOST is given."
    ),
    click.option(
        "--mqtt",
        metavar="URL",
        envvar="EDGE_TTA_MQTT",
        help="Publish to mqtt://USER:PASSWORD@HOST:PORT/PREFIX [also EDGE_TTA_MQTT].",
    ),
    click.option("--state", metavar="PATH", help="Resume from this file and save to it; for cameras, a folder."),
    click.option(
        "--state-interval", type=SECONDS, default=60.0, metavar="SECONDS", help="Time between saves [default: 60]."
    ),
    click.option("--state-frames", is_flag=True, help="Save the camera frames that the method holds, too."),
]


def shared_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextlib.contextmanager
def signal_handlers(handler: Any) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as `nohup` sets it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _open_model(given: Given, ceiling: Ceiling) -> Model:
    name, described = given["bundle"], {key: given[key] for key in _DESCRIPTIONS if given[key] is not None}
    if name.lower().endswith(".toml"):
        raise InputError(f"{name} is a site file. Give it as --site {name}")
    if not is_bundle(name):
        from ..api import torch_model

        return torch_model(name, given["method"], given["settings"], ceiling, given["device"], **described)
    if given["device"] != "cpu":
        raise InputError(
            f"a bundle runs on the CPU, not on {given['device']!r}. "
            "For a GPU, give the model's name in its place, such as timm:resnet50.tv_in1k"
        )
    task = described.pop("task", None)
    if described:
        raise InputError(f"a bundle holds its own --{next(iter(described))}. Give that to `edge-tta export` instead")
    from edge_tta_runtime.bundle import Bundle

    bundle = Bundle(name)
    if task is not None and tasks.find(task).name != bundle.info.task:
        raise InputError(
            f"{name} was exported for the task {bundle.info.task!r:.80}. Export it again with --task {task}"
        )
    return bundle


class Setup(contextlib.ExitStack):
    """Opens the model, and checks all that it can before a camera is kept waiting. Use it in a `with` block."""

    def __init__(self, given: Given) -> None:
        super().__init__()
        self.given = given
        with given.blame("memory"):
            self._ceiling = Ceiling(given["memory"], whole_process=True)
        with given.blame("method"):
            method = methods.find(given["method"])
        with given.blame("settings"):
            methods.parse_options(method, given["settings"])
        with given.blame("bundle"):
            self._model = _open_model(given, self._ceiling)
        self.info = self._model.info
        self._settings = tasks.Settings()
        for key in (field.name for field in dataclasses.fields(tasks.Settings)):
            with given.blame(key):
                self._settings = dataclasses.replace(self._settings, **{key: None if given[key] == () else given[key]})
                self.task = tasks.of(self.info, self._settings)
        self.outputs = Outputs(given, self.task, self)

    def adapter(self, cameras: Sequence[str], background: bool, reserve: Mapping[str, int]) -> Adapter:
        given = self.given
        adapter = Adapter(
            self._model,
            given["method"],
            memory=self._ceiling,
            background=background,
            reserve=reserve,
            settings=self._settings,
            cameras=cameras,
            keeps_result=False,
            **{key: given[key] for key in ("threads", "seed", "adapt_budget", "compare")},
            **given["settings"],
        )
        self.enter_context(adapter)
        smallest = adapter.report()["smallest_ceilings"] if adapter.plan.level == "frozen" else {}
        if needed := min((size for level, size in smallest.items() if level != "frozen"), default=None):
            log.warning("there is room only for frozen answers. Adapting needs --memory %s", format_size(needed))
        return adapter

    @property
    def pipeline_options(self) -> dict[str, Any]:
        return {"backstop": True, **{key: self.given[key] for key in ("state_interval", "state_frames")}}

    def _finish(self, pipeline: Pipeline) -> None:
        from .. import reports

        report = pipeline.report()
        log.info("%s", ("stopped\n" if report["stopped"] else "") + reports.table(report))
        for stream in pipeline.streams:
            if stream.path and stream.frames:
                log.info("state saved to %s", stream.path)
        if self.given["report"]:
            reports.write(self.given["report"], report)

    def serve(self, pipeline: Pipeline, max_frames: int | None = None) -> None:
        asked = 0.0

        def on_signal(number: int, frame: object) -> None:
            """Stop after this frame. Ctrl-C pressed again does not wait; a state file survives that too."""
            nonlocal asked
            if pipeline.stopping.is_set() and number == signal.SIGINT and time.monotonic() > asked + 0.5:
                os._exit(128 + number)
            if not asked:
                asked = time.monotonic()
                pipeline.stop()

        with signal_handlers(on_signal):
            try:
                pipeline.run(max_frames)
            except Exception:
                try:
                    self._finish(pipeline)
                except (EdgeTTAError, OSError, MemoryError) as error:  # the first failure is the one to end with
                    log.error("cannot write the report: %s", error)
                raise
            self._finish(pipeline)
            if asked:  # all is written; a learning pass or a network read may be slow to notice
                os._exit(0)
