"""`edge-tta export`."""

from typing import Any

import click

from ..exporting import FORMATS, export
from . import options


def _inputs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for name, text in options.pairs(context, option, values).items():
        kind, *fields = text.split(":")
        if kind == "tensor" and len(fields) == 1:
            found[name] = options.numbers(fields[0], int)
        elif kind == "image" and len(fields) in (0, 1, 3):
            readers = {"size": options.sides, "mean": options.floats, "std": options.floats}
            found[name] = {
                key: read(context, option, field) for (key, read), field in zip(readers.items(), fields, strict=False)
            }
        else:
            raise click.BadParameter(f"write it as {name}=tensor:SHAPE or {name}=image[:SIZE[:MEAN:STD]], not {text!r}")
    return found or None


@click.command()
@click.argument("model")
@click.option("-o", "--output", "path", required=True, metavar="FILE", help="Where to write, such as model.etta.")
@options.description
@click.option(
    "--input",
    "inputs",
    multiple=True,
    callback=_inputs,
    metavar="NAME=KIND",
    help="For a model with several inputs, each in order: NAME=image[:SIZE[:MEAN:STD]] or NAME=tensor:SHAPE.",
)
@click.option(
    "--trainable",
    multiple=True,
    metavar="CHOICE",
    help="Norm layers to adapt [default: every one]: a name pattern, last:N, last:N% or first:N; all or all:PATTERN "
    "takes weights too. Repeatable.",
)
@click.option("--precision", type=click.Choice(["fp32", "int8"]), default="fp32", show_default=True)
@click.option("--calibrate", metavar="PATH", help="A folder of clear photos, a clear clip, or a file,label CSV.")
@click.option("--prepare", multiple=True, metavar="METHOD", help="Add what this method needs. Repeatable.")
@click.option("--format", type=click.Choice(FORMATS), default="bundle", show_default=True)
@click.option("--state", metavar="FILE", help="With --format onnx: the adapted state to fold in.")
def command(**arguments: Any) -> None:
    """Turn a trained model into a bundle that can adapt.

    MODEL is timm:NAME, torchvision:NAME, hf:REPO, package.module:function, an .onnx file, a .pt2 file, or a YOLO
    checkpoint.
    """
    export(**arguments)
