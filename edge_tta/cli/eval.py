"""`edge-tta eval`."""

import dataclasses
import re
from typing import Any

import click

from edge_tta_runtime.errors import InputError

from .. import methods, reports
from ..evaluation import orders
from ..evaluation.comparison import evaluate, listed
from ..io.progress import track
from . import options

_COUNT = click.IntRange(1)


def _classes(context: click.Context, option: click.Parameter, text: str | None) -> list[int | str]:
    found: list[int | str] = []
    for part in listed(text or ()):
        if span := re.fullmatch(r"\s*(\d{1,6})-(\d{1,6})\s*", part):
            if int(span[1]) > int(span[2]):
                raise click.BadParameter(f"write class names, numbers and ranges, such as 3,151-268, not {text!r}")
            found += range(int(span[1]), int(span[2]) + 1)
        else:
            found.append(part)
    return found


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
@click.option("--annotations", "--labels", metavar="PATH", help="The labels of DATA, where they lie apart from it.")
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
    help="A shift to simulate, `usual`, `all` or `clean`; repeatable [default: clean with labels, usual without].",
)
@click.option(
    "--severity", type=float, metavar="1-5", help="Of shifts that give none [default: 3; 5 for ImageNet-C and CIFAR-C]."
)
@click.option(
    "--order",
    type=click.Choice(orders.NAMES),
    help="How frames arrive [default: fixed for a video under shifts; else filmed or shuffled].",
)
@click.option("--frames", "--max-frames", type=_COUNT, metavar="N", help="Frames in each condition.")
@click.option(
    "--onset", type=click.IntRange(0), default=0, metavar="N", help="Frames that a camera's shift takes to set in."
)
@click.option("--laps", type=_COUNT, default=1, metavar="N", help="Times to go round the conditions.")
@click.option("--batch", type=_COUNT, default=1, metavar="N", help="Frames fed at once, as the papers do [default: 1].")
@click.option(
    "--classes", callback=_classes, metavar="LIST", help="Score only these classes, such as car,bus or 151-268."
)
@click.option("--threshold", type=float, metavar="0-1", help="The least confidence of a label or a box.")
@click.option("--iou", type=float, metavar="0-1", help="The overlap at which a detector's weaker box is dropped.")
@click.option("--crop", metavar="L,T,R,B", help="The region of each frame to use, in pixels.")
@click.option("--task", metavar="MODULE:CLASS", help="The class of a task of your own.")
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
    crop: str | None,
    **given: Any,
) -> None:
    """Score methods on DATA, beside the frozen model.

    DATA with labels is scored as it is: class folders, a CSV of files and labels or masks, an .npz file, boxes in
    COCO, YOLO, VOC or MOT form, ImageNet-C or CIFAR-C. Given your own clear video or images with no labels, it
    simulates night, fog and other shifts, and says what adaptation would win back.
    """
    for path in paths:
        reports.check_path(path)
        options.check_outputs({"--report": path}, [bundle, data, given["annotations"] or data])
    chosen = _by_method(listed(names) or ["auto"], settings)
    given["crop"] = crop and options.numbers(crop, int)
    report = evaluate(bundle, data, chosen, track=lambda stream: track(stream, "frame"), **given)
    click.echo(reports.to_json(report).rstrip() if as_json else reports.table(report))
    for path in paths:
        reports.write(path, report)
