"""`edge-tta run`: its options, and the set-up that comes before the first frame."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from edge_tta_runtime.errors import InputError

from .. import methods, tasks
from ..io.pipeline import Run, signal_handlers
from ..io.sources import Source, open_source
from ..memory.ceiling import Ceiling
from ..session import state
from ..session.adapter import Adapter
from . import options

if TYPE_CHECKING:
    from edge_tta_runtime.engine import Model
    from edge_tta_runtime.info import ModelInfo

log = logging.getLogger("edge_tta")

_SECONDS = click.FloatRange(0)
_DESCRIPTIONS = ("weights", "size", "mean", "std", "labels")


def _open_model(name: str, given: dict[str, Any], ceiling: Ceiling) -> Model:
    described = {key: given[key] for key in _DESCRIPTIONS if given[key] is not None}
    if name.lower().endswith((".pt2", ".onnx")):
        raise InputError(f"{name} must be exported first: edge-tta export {name} -o model.etta")
    if ":" in name and "/" not in name.partition(":")[0] and not os.path.exists(name) and not name.endswith(".etta"):
        from ..api import torch_model

        return torch_model(name, given["method"], given["settings"], ceiling, given["device"], **described)
    if given["device"] != "cpu":
        raise InputError(
            f"a bundle runs on the CPU, not on {given['device']!r}. "
            "For a GPU, give the model's name in its place, such as timm:resnet50.tv_in1k"
        )
    if described:
        raise InputError(f"a bundle holds its own --{next(iter(described))}. Give that to `edge-tta export` instead")
    from edge_tta_runtime.bundle import Bundle

    return Bundle(name)


def _places(info: ModelInfo, source: str | None, named: dict[str, str]) -> dict[str, str]:
    """Where each input comes from, the one that sets the pace first."""
    names = [spec.name for spec in info.inputs]
    if unknown := set(named) - set(names):
        raise InputError(f"the model has no input {min(unknown)!r}. Its inputs are {', '.join(names)}")
    if source is None and not named:
        raise click.UsageError("Missing argument 'SOURCE'.")
    if source is not None:
        free = sorted((spec for spec in info.inputs if spec.name not in named), key=lambda spec: spec.kind != "image")
        if not free:
            raise InputError("every input already has an --input. Leave out SOURCE")
        named = {free[0].name: source, **named}
    if absent := [name for name in names if name not in named]:
        log.warning("no source for %s, so nothing is learnt. Give --input %s=SOURCE", ", ".join(absent), absent[0])
    if list(named.values()).count("-") > 1:
        raise InputError("only one input can read standard input")
    return named


def _open_sources(
    info: ModelInfo, places: dict[str, str], given: dict[str, Any], preview_side: int
) -> dict[str, Source]:
    specs = {spec.name: spec for spec in info.inputs}
    return {
        name: open_source(
            place,
            specs[name],
            stride=given["stride"] if len(places) == 1 else 1,
            live=given["live"],
            timeout_seconds=given["timeout"],
            reconnect_seconds=math.inf if given["reconnect_for"] is None else given["reconnect_for"],
            preview_side=0 if index else preview_side,
            sample_rate=given["sample_rate"],
            demuxer_options=tuple(given["source_option"].items()),
        )
        for index, (name, place) in enumerate(places.items())
    }


def _check_outputs(given: dict[str, Any], inputs: list[str]) -> None:
    outputs = {f"--{key.replace('_', '-')}": given[key] for key in ("output", "report", "state", "save_video")}
    if given["output"] in (None, "-"):
        outputs["--output"] = "/dev/stdout" if os.path.isfile("/dev/stdout") else None
    options.check_outputs(outputs, inputs)
    if given["report"]:
        from .. import reports

        reports.check_path(given["report"])


def _attach_sinks(run: Run, given: dict[str, Any], inputs: list[str]) -> dict[str, int]:
    """Returns the bytes that they will take."""
    reserved = {}
    if given["masks"]:
        from ..io.sinks.masks import MASK_BYTES, Masks

        if not tasks.of(run.info).dense:
            raise InputError(f"--masks needs a segmentation model, and {run.info.name} is a classifier")
        run.masks, reserved["masks"] = Masks(given["masks"], run.info.classes, inputs), MASK_BYTES
    elif tasks.of(run.info).dense:
        log.info("records give each class's share of the picture; --masks FOLDER saves the masks themselves")
    if given["save_video"]:
        from ..io.sinks.video import AnnotatedVideo

        rate = run.first.rate and run.first.rate / given["stride"]
        run.video = AnnotatedVideo(given["save_video"], run.info, run.first.spec, rate, run.live)
        reserved["video"] = run.video.planned_bytes
    if given["metrics"]:
        from ..io.sinks.metrics import METRICS_BYTES

        reserved["metrics"] = METRICS_BYTES
    return reserved


@click.command()
@click.argument("bundle")
@click.argument("source", required=False, envvar="EDGE_TTA_SOURCE")
@options.method
@options.settings
@options.memory
@options.threads
@click.option("--device", default="cpu", metavar="NAME", help="cpu; or cuda, with a model's name as BUNDLE.")
@click.option(
    "--adapt-budget",
    type=click.FloatRange(0, 1),
    default=1.0,
    metavar="SHARE",
    help="Most of the compute time that learning may take, from 0 to 1.",
)
@options.seed
@click.option(
    "-o", "--output", metavar="FILE", help="One JSON line a frame [default: standard output, if it is piped]."
)
@click.option("--report", metavar="FILE", help="Write a report at the end: .html or .json.")
@click.option("--save-video", metavar="FILE", help="Write the video with the results drawn on it.")
@click.option("--masks", metavar="FOLDER", help="Write a segmentation model's masks there, as PNG files.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback unless HOST is given.")
@click.option("--state", metavar="FILE", help="Resume from this file, and save what is learnt to it.")
@click.option(
    "--state-interval", type=_SECONDS, default=60.0, metavar="SECONDS", help="Time between saves [default: 60]."
)
@click.option("--state-frames", is_flag=True, help="Save the camera frames that the method holds, too.")
@click.option("--max-frames", type=click.IntRange(1), metavar="N", help="Stop after answering N frames.")
@click.option("--stride", type=click.IntRange(1), default=1, metavar="N", help="Answer every Nth frame.")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=SOURCE",
    callback=options.pairs,
    help="The source of one of several inputs; repeatable.",
)
@click.option("--sample-rate", type=click.IntRange(1000, 384000), metavar="HZ", help="Resample sound to this rate.")
@click.option("--live/--no-live", default=None, help="Serve the newest frame, or every frame [default: by source].")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=10.0,
    metavar="SECONDS",
    help="Silence after which a camera or stream counts as lost [default: 10].",
)
@click.option("--reconnect-for", type=_SECONDS, metavar="SECONDS", help="Give up on a lost source [default: never].")
@click.option(
    "--source-option",
    multiple=True,
    metavar="KEY=VALUE",
    callback=options.pairs,
    help="An FFmpeg demuxer option, such as video_size=640x480; repeatable.",
)
@options.description
def command(bundle: str, source: str | None, **given: Any) -> None:
    """Predict and adapt on a video, a camera or images.

    BUNDLE comes from `edge-tta export`. A model's name, such as timm:resnet50.tv_in1k, runs on PyTorch instead.

    SOURCE is a video or image file, a folder, a quoted glob, a camera (0 or /dev/video0), an rtsp:// or http://
    address, or - for standard input. It can also be set as EDGE_TTA_SOURCE, which
    keeps a password out of `ps`.
    """
    ceiling = Ceiling(given["memory"], whole_process=True)
    methods.parse_options(methods.find(given["method"]), given["settings"])  # before a camera is kept waiting
    # Nothing is learnt yet, and Python's own handler could not run while FFmpeg waits for a server.
    with signal_handlers(signal.SIG_DFL), contextlib.ExitStack() as closing:
        model = _open_model(bundle, given, ceiling)
        places = _places(model.info, source, given["inputs"])
        preview_side = 0
        if given["save_video"]:
            from ..io.sinks.video import PREVIEW_SIDE as preview_side
        sources = _open_sources(model.info, places, given, preview_side)
        inputs = [bundle, *filter(None, [given["weights"], given["labels"]])]
        inputs += [path for opened in sources.values() for path in opened.files]
        _check_outputs(given, inputs)
        run = Run(model.info, sources, given["output"] or (None if sys.stdout.isatty() else "-"))
        reserved = {"decoder": run.decoder_bytes, **_attach_sinks(run, given, inputs)}
        shared = {key: given[key] for key in ("threads", "seed", "adapt_budget")}
        adapter = closing.enter_context(
            Adapter(
                model,
                given["method"],
                memory=ceiling,
                background=run.live,
                reserve=reserved,
                **shared,
                **given["settings"],
            )
        )
        log.info("%s on %s%s: %s", model.info.name, run.name, " (live)" * run.live, adapter.plan.summary)
        if given["state"] and state.exists(given["state"]):
            adapter.load_state(given["state"])
            log.info("resumed from %s", given["state"])
        elif given["state"] and os.path.exists(given["state"]):
            log.warning("the state file %s is empty; starting afresh", given["state"])
        if given["state"]:
            run.save_to(given["state"], given["state_interval"], given["state_frames"])
        if given["metrics"]:
            from ..io.sinks.metrics import Metrics

            run.metrics = Metrics(given["metrics"], adapter, given["method"], run.counts)
            closing.callback(run.metrics.close)
            log.info("metrics at %s", run.metrics.url)
        with signal_handlers(run.on_signal):
            run.serve(adapter, given["stride"], given["max_frames"])
            run.finish(adapter, given["report"])
            if run.stopping:  # all is written; a learning pass or a network read may be slow to notice
                os._exit(0)
