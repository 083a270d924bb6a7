"""`edge-tta eval`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from edge_tta_runtime.errors import InputError

from .. import methods, reports
from ..evaluation.comparison import evaluate, listed
from ..evaluation.orders import GRADUAL, ORDERS
from ..io.progress import track
from . import options

_COUNT = click.IntRange(1)
_MOST_CLASSES = 10**6


def _classes(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in listed(text or ())]
    except ValueError:
        spans = [[]]
    if not all(span and span[0] <= span[-1] < _MOST_CLASSES for span in spans):
        raise click.BadParameter(f"write class numbers and ranges, such as 3,151-268, not {text!r}")
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def _by_method(names: list[str], settings: dict[str, str]) -> dict[Any, dict[str, str]]:
    """`METHOD.KEY` goes to one method, and a bare `KEY` to all that have such an option."""
    chosen: dict[Any, dict[str, str]] = {name: {} for name in names}
    for text, value in settings.items():
        owner, _, key = text.rpartition(".")
        takers = [
            name for name in names if (methods.find(name) is methods.find(owner) if owner else _has_option(name, key))
        ]
        if not takers:
            raise InputError(f"--set {text} suits none of the methods being compared: {', '.join(names)}")
        for name in takers:
            if owner or key not in chosen[name]:
                chosen[name][key] = value
    return chosen


def _has_option(method: str, key: str) -> bool:
    return any(field.name == key.replace("-", "_") for field in dataclasses.fields(methods.find(method).Options))


@click.command("eval")
@click.argument("bundle")
@click.argument("data")
@click.option(
    "--method",
    "names",
    multiple=True,
    metavar="NAME",
    help="A method to set beside frozen; repeatable [default: auto].",
)
@click.option(
    "--shift",
    "shifts",
    multiple=True,
    metavar="NAME[:SEVERITY]",
    help="A condition, `clean` or `all`; repeatable [default: five shifts, then clean].",
)
@click.option(
    "--severity", type=float, metavar="1-5", help="Of shifts that give none [default: 3; 5 for ImageNet-C and CIFAR-C]."
)
@click.option(
    "--order",
    type=click.Choice([*ORDERS, GRADUAL]),
    help="How frames arrive [default: filmed for footage and masks, else shuffled].",
)
@click.option("--frames", "--max-frames", type=_COUNT, metavar="N", help="Frames in each condition.")
@click.option("--laps", type=_COUNT, default=1, metavar="N", help="Times to go round the conditions.")
@click.option("--batch", type=_COUNT, default=1, metavar="N", help="Frames fed at once, as the papers do [default: 1].")
@click.option("--classes", callback=_classes, metavar="LIST", help="Use only these classes, such as 151-268.")
@click.option(
    "--shift-input", "shifted_inputs", multiple=True, metavar="NAME", help="The input to shift [default: every image]."
)
@click.option("--memory", metavar="SIZE", help="Ceiling for each method's process, such as 256MiB.")
@click.option("--device", default="cpu", metavar="NAME", help="`cuda` needs a model's name in place of BUNDLE.")
@options.threads
@options.seed
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[METHOD.]KEY=VALUE",
    callback=options.pairs,
    help="An option of the methods; repeatable.",
)
@click.option("--report", "paths", multiple=True, metavar="FILE", help="Write a .html or .json report; repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def command(
    bundle: str,
    data: str,
    names: tuple[str, ...],
    settings: dict[str, str],
    paths: tuple[str, ...],
    as_json: bool,
    **given: Any,
) -> None:
    """Shift DATA, and score methods on it beside the frozen model.

    DATA is a folder of class folders, a `file,label` or `image,mask` CSV, an .npz file, or ImageNet-C or CIFAR-C as
    published. It may also be your own clean video or images, with no labels: the frozen model's answers on the clean
    frames then stand in for them.
    """
    for path in paths:
        reports.check_path(path)
        options.check_outputs({"--report": path}, [bundle, data])
    chosen = _by_method(listed(names) or ["auto"], settings)
    report = evaluate(bundle, data, chosen, track=lambda stream: track(stream, "frame"), **given)
    click.echo(reports.to_json(report).rstrip() if as_json else reports.table(report))
    for path in paths:
        reports.write(path, report)
