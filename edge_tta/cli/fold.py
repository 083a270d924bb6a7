"""`edge-tta fold`."""

import logging
import os

import click

from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array
from edge_tta_runtime.live import live_values

from .. import methods
from ..session import state as state_files
from ..session.adapter import Adapter

log = logging.getLogger("edge_tta")


def _remembered(model: Bundle, state: str, number: int | None) -> Array | None:
    """The values of a condition that the state's method remembers, or None if it remembers none."""
    name, found = state_files.method_of(state), []
    if name in methods.NAMES and methods.find(name).conditions is not methods.Method.conditions:
        with Adapter(model, name) as adapter:
            adapter.load_state(state)
            trainable = adapter.plan.trainable
            found = [(each[0], live_values(model, trainable, *each[1:])) for each in adapter.method.conditions()]
    if number is None and not found:
        return None
    number = number or (1 if len(found) == 1 else 0)
    if not 1 <= number <= len(found):
        listed = "; ".join(f"{index}: {text}" for index, (text, _) in enumerate(found, 1))
        mend = f"Choose one with --condition. {listed}" if found else "Leave out --condition"
        raise InputError(f"{state} remembers {len(found)} conditions. {mend}")
    log.info("taking condition %d: %s", number, found[number - 1][0])
    return found[number - 1][1]


@click.command("fold")
@click.argument("bundle")
@click.argument("live")
@click.option("--state", required=True, metavar="PATH", help="A state file that was saved with BUNDLE.")
@click.option("--condition", type=click.IntRange(1), metavar="N", help="Which of those that the state remembers.")
@click.option("-o", "--output", required=True, metavar="PATH", help="The ONNX file to write.")
def command(bundle: str, live: str, state: str, condition: int | None, output: str) -> None:
    """Write LIVE, a file from `export --format onnx-live`, with what a run of BUNDLE has learnt among its weights.

    Where the state remembers several conditions, they are listed for --condition to choose from.
    """
    try:
        from ..exporting.live import fold, served
    except ModuleNotFoundError as error:
        raise InputError("fold needs the onnx package, though not PyTorch. Run pip install onnx") from error
    if os.path.exists(output) and any(
        os.path.exists(each) and os.path.samefile(each, output) for each in (bundle, live, state)
    ):
        raise InputError(f"writing {output} would overwrite an input. Choose another name")
    model = Bundle(bundle)
    values = _remembered(model, state, condition)
    fold(live, model.info, live_values(model, *served(state, model.info)) if values is None else values, output)
    log.info("wrote %s", output)
