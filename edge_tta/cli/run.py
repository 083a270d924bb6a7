"""`edge-tta run`: its own options, and its sources."""

import logging
import math
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from edge_tta_runtime.errors import InputError

from ..io.feed import Feed
from ..io.names import checked_name
from ..io.pipeline import Pipeline, preview_side, reservations
from ..io.sinks import Sink
from . import options, serving, site
from .site import Given

if TYPE_CHECKING:
    from edge_tta_runtime.info import ModelInfo

log = logging.getLogger("edge_tta")


def _cameras(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """A refusal does not repeat the value, which may hold a password."""
    found = {}
    for name, _, source in (text.partition("=") for text in values):
        if not source or "://" in name or ("@" in name and ":" in name):
            raise click.BadParameter("write it as NAME=SOURCE, such as gate=rtsp://gate.local/stream")
        if checked_name(name.strip()) in found:
            raise click.BadParameter(f"two cameras are called {name.strip()}. Give each its own name")
        found[name.strip()] = source
    return found


def _places(info: ModelInfo, source: str | None, named: dict[str, str]) -> dict[str, str]:
    """Where each input comes from, the one that sets the pace first."""
    names = [spec.name for spec in info.inputs]
    if unknown := set(named) - set(names):
        raise InputError(f"the model has no input {min(unknown)!r}. Its inputs are {', '.join(names)}")
    if source is not None:
        free = sorted((spec for spec in info.inputs if spec.name not in named), key=lambda spec: spec.kind != "image")
        if not free:
            raise InputError("every input already has an --input. Leave out SOURCE")
        named = {free[0].name: source, **named}
    if not named:
        raise InputError('this camera has no source. Add one, like source = "rtsp://gate.local/stream"')
    if absent := [name for name in names if name not in named]:
        log.warning("no source for %s, so nothing is learnt. Give --input %s=SOURCE", ", ".join(absent), absent[0])
    return named


def _check_sources(given: Given, cameras: dict[str, Given]) -> None:
    is_typed = click.get_current_context().get_parameter_source("source") == ParameterSource.COMMANDLINE
    if cameras and (is_typed or given["inputs"]):
        raise InputError("named cameras take the place of SOURCE and --input. Give each as --camera NAME=SOURCE")
    if not cameras and given["source"] is None and not given["inputs"]:
        raise click.UsageError("Missing argument 'SOURCE'. Give it, or --camera NAME=SOURCE.")
    if [*(own["source"] for own in cameras.values() or [given]), *given["inputs"].values()].count("-") > 1:
        raise InputError("only one source can read standard input")


def _feed(info: ModelInfo, name: str | None, given: Given, sinks: Sequence[Sink]) -> Feed:
    with given.blame("source"):
        places = _places(info, given["source"], given["inputs"])
        first = next(spec for spec in info.inputs if spec.name == next(iter(places)))
        if first.kind != "image" and (given["save_video"] or given["crop"]):
            option = "--save-video" if given["save_video"] else "--crop"
            raise InputError(f"{option} applies to the first source, and the input {first.name!r} takes no pictures")
        return Feed(
            info,
            places,
            crop=given["crop"],
            value_range=given["value_range"],
            patient=name is not None,
            stride=given["stride"],
            live=given["live"],
            timeout_seconds=given["timeout"],
            reconnect_seconds=math.inf if given["reconnect_for"] is None else given["reconnect_for"],
            preview_side=preview_side(sinks),
            sample_rate=given["sample_rate"],
            demuxer_options=tuple(given["source_option"].items()),
        )


@click.command()
@click.argument("bundle")
@click.argument("source", required=False, envvar="EDGE_TTA_SOURCE")
@click.option(
    "--camera",
    "cameras",
    multiple=True,
    metavar="NAME=SOURCE",
    callback=_cameras,
    help="One of several cameras, in place of SOURCE; repeatable.",
)
@serving.shared_options
@click.option(
    "-o", "--output", metavar="FILE", help="One JSON line a frame [default: standard output, if it is piped]."
)
@click.option("--save-video", metavar="FILE", help="Write the video with the results drawn on it.")
@click.option("--max-frames", type=click.IntRange(1), metavar="N", help="Stop after answering N frames of each camera.")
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
@click.option(
    "--reconnect-for", type=serving.SECONDS, metavar="SECONDS", help="Give up on a lost source [default: never]."
)
@click.option(
    "--source-option",
    multiple=True,
    metavar="KEY=VALUE",
    callback=options.pairs,
    help="An FFmpeg demuxer option, such as video_size=640x480; repeatable.",
)
@options.description
def command(**values: Any) -> None:
    """Predict and adapt on videos, cameras or images.

    BUNDLE comes from `edge-tta export`. A model's name, such as timm:resnet50.tv_in1k, runs on PyTorch instead.

    SOURCE is a video or image file, a folder, a quoted glob, a camera (0 or /dev/video0), an rtsp:// or http://
    address, or - for standard input. It can also be set as EDGE_TTA_SOURCE, which
    keeps a password out of `ps`.
    """
    given, named = site.resolve({**values, "output": values["output"] or (None if sys.stdout.isatty() else "-")})
    _check_sources(given, named)
    cameras: dict[Any, Given] = named or {None: given}
    # Nothing is learnt yet, and Python's own handler could not run while FFmpeg waits for a server.
    with serving.signal_handlers(signal.SIG_DFL), serving.Setup(given) as setup:
        sinks = {name: setup.outputs.sinks(name, own) for name, own in cameras.items()}
        feeds = {name: _feed(setup.info, name, own, sinks[name]) for name, own in cameras.items()}
        sources = [source for feed in feeds.values() for source in feed.sources.values()]
        setup.outputs.check(cameras, [source.files for source in sources])
        reserved = reservations(list(feeds.values()), sinks.values())
        adapter = setup.adapter(list(named), any(feed.live for feed in feeds.values()), reserved)
        shown = [f"{name} at " * bool(named) + feed.name + " (live)" * feed.live for name, feed in feeds.items()]
        log.info("%s on %s: %s", setup.info.name, ", ".join(shown), adapter.plan.summary)
        if setup.task.dense and not given["masks"]:
            log.info("records sum up each picture that the model gives; --masks FOLDER saves the pictures themselves")
        pipeline = Pipeline(adapter, **setup.pipeline_options)
        for name, feed in feeds.items():
            pipeline.add(feed, sinks[name], camera=name, state=setup.outputs.state(name, cameras[name]))
        setup.serve(pipeline, given["max_frames"])
