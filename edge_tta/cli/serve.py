"""`edge-tta serve`: its own options, and its listener."""

import contextlib
import logging
import signal
from typing import Any

import click

from edge_tta_runtime.info import Input
from edge_tta_runtime.sizes import parse_size

from ..io.names import UNNAMED, checked_name
from ..io.sinks import Sink
from ..preprocess.frames import viewed
from ..session.adapter import MAX_CAMERAS
from . import options, serving, site

log = logging.getLogger("edge_tta")


def _cameras(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, None]:
    return {checked_name(name.strip()): None for name in values}


@click.command()
@click.argument("bundle")
@click.option("--host", default="127.0.0.1", metavar="HOST", help="Listen here; beyond loopback it needs a token.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, metavar="N", help="0 takes any free one [default: 8080]."
)
@click.option("--token", metavar="TEXT", envvar="EDGE_TTA_TOKEN", help="What clients must send [also EDGE_TTA_TOKEN].")
@click.option(
    "--camera",
    "cameras",
    multiple=True,
    metavar="NAME",
    callback=_cameras,
    help="Plan for this camera from the start, and serve none that is not named; repeatable.",
)
@click.option(
    "--max-cameras",
    type=click.IntRange(1, MAX_CAMERAS),
    default=16,
    metavar="N",
    help="Most cameras, where none is named [default: 16].",
)
@click.option("--max-body", default="4MiB", metavar="SIZE", help="Largest request [default: 4MiB].")
@click.option(
    "--max-waiting", type=click.IntRange(1, 256), default=64, metavar="N", help="Most waiting pictures [default: 64]."
)
@serving.shared_options
@click.option("-o", "--output", metavar="FILE", help="Also write one JSON line a picture; - is standard output.")
@options.description
def command(**values: Any) -> None:
    """Answer pictures that are posted over HTTP, and adapt on them.

    Post a picture to /v1/cameras/NAME for its record. Frigate and Home Assistant can post to
    /v1/vision/detection/NAME and /v1/vision/custom/NAME, in DeepStack's form. Each NAME adapts on its own.
    """
    from ..io.server import Listener, Server, loop

    given, named = site.resolve(values)
    with given.blame("max_body"):
        limits = {"max_body_bytes": parse_size(given["max_body"]), "max_waiting": given["max_waiting"]}
    with given.blame("host", "port"):
        listener = Listener(given["host"], given["port"], token=given["token"], **limits)
    with contextlib.closing(listener), serving.signal_handlers(signal.SIG_DFL), serving.Setup(given) as setup:
        with given.blame("bundle"):
            spec = loop.picture_input(setup.info)
        # Cameras that come later have the outputs of this one, so a fault in those shows now.
        cameras: dict[Any, site.Given] = named or {UNNAMED: given}
        sinks = [setup.outputs.sinks(name, own) for name, own in cameras.items()]
        setup.outputs.check(cameras)
        adapter = setup.adapter(list(named), True, loop.reservations(listener, sinks))
        log.info("%s: %s", setup.info.name, adapter.plan.summary)

        def outputs(name: str) -> tuple[list[Sink], str | None]:
            own = named.get(name, given)
            return setup.outputs.sinks(name, own), setup.outputs.state(name, own)

        def view(name: str) -> Input:
            own = named.get(name, given)
            return viewed(spec, own["crop"], own["value_range"])

        more = {"outputs": outputs, "view": view, "max_cameras": given["max_cameras"], **setup.pipeline_options}
        setup.serve(Server(adapter, listener, setup.outputs.shared, **more))
