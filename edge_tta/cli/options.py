"""Options and checks that several commands share."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from edge_tta_runtime.errors import InputError

PathLike = str | os.PathLike[str]


def pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """The callback of an option that is repeated as KEY=VALUE."""
    found = {}
    for text in values:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise click.BadParameter(f"write it as {option.metavar}, not {text!r}")
        found[key.strip()] = value
    return found


method = click.option("--method", default="auto", show_default=True, metavar="NAME", help="The adaptation method.")
memory = click.option("--memory", metavar="SIZE", help="Ceiling for the whole process, such as 256MiB.")
threads = click.option(
    "--threads",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Compute threads [default: every core; past four, one for each 64MiB of ceiling].",
)
seed = click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed of every random choice.")
settings = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=pairs, help="An option of the method; repeatable."
)


def numbers(text: str, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in re.split(r"[\sx,]+", text.lower().strip("()[] "))]
    except ValueError:
        raise click.BadParameter(
            f"cannot read {text!r}. Write it like {'224x320' if kind is int else '0.5,0.5,0.5'}"
        ) from None


def sides(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    found = None if text is None else numbers(text, int)
    return found[0] if found and len(found) == 1 else found


def floats(context: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else numbers(text, float)


def description(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that describe a model which is not yet a bundle."""
    for option in (
        click.option("--name", metavar="TEXT", help="What reports and metrics call it."),
        click.option(
            "--resize",
            type=click.Choice(["crop", "stretch", "letterbox"]),
            help="How frames are fitted to its input [default: its library's way, or else its task's].",
        ),
        click.option(
            "--task",
            metavar="TASK",
            help="classify, multilabel, segment, detect, regress, or package.module:Class [default: what the model "
            "shows].",
        ),
        click.option("--labels", metavar="FILE", help="Its class names, one a line."),
        click.option("--std", callback=floats, metavar="R,G,B", help="The deviation that it divides pixels by."),
        click.option("--mean", callback=floats, metavar="R,G,B", help="The mean that it takes from pixels in [0, 1]."),
        click.option("--size", callback=sides, metavar="SIDE|HxW", help="Its input size in pixels."),
        click.option("--weights", metavar="FILE", help="A state dict, in place of a named model's own weights."),
    ):
        command = option(command)
    return command


def _identity(path: PathLike) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def check_outputs(outputs: Mapping[str, PathLike | None], inputs: Iterable[PathLike]) -> None:
    """Before any work: each output, by option name, can be written, and is neither an input nor another output."""
    taken: dict[object, str] = {}
    for option, path in outputs.items():
        if path is None or Path(path).is_char_device():
            continue
        target = Path(path).resolve()
        if target.is_dir() or not (target.parent.is_dir() or os.path.exists(path)):
            raise InputError(f"cannot write {option} {path}: give a file name in a folder that exists")
        if not os.access(path if os.path.exists(path) else target.parent, os.W_OK):
            raise InputError(f"cannot write {option} {path}: permission denied. Choose another path")
        if taken.setdefault(_identity(path), option) != option:
            raise InputError(f"{taken[_identity(path)]} and {option} both name {path}. Give each its own file")
    for path in inputs if taken else ():
        if _identity(path) in taken:
            raise InputError(f"{taken[_identity(path)]} would overwrite the input {path}. Choose another name")
