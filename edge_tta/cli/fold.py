"""`edge-tta fold`."""

from __future__ import annotations

import logging
import os

import click

from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.live import live_values


@click.command("fold")
@click.argument("bundle")
@click.argument("live")
@click.option("--state", required=True, metavar="PATH", help="A state file that was saved with BUNDLE.")
@click.option("-o", "--output", required=True, metavar="PATH", help="The ONNX file to write.")
def command(bundle: str, live: str, state: str, output: str) -> None:
    """Write LIVE, a file from `export --format onnx-live`, with what a run of BUNDLE has learnt among its weights."""
    try:
        from ..exporting.live import fold, served
    except ModuleNotFoundError as error:
        raise InputError("fold needs the onnx package, though not PyTorch. Run pip install onnx") from error
    if os.path.exists(output) and any(
        os.path.exists(each) and os.path.samefile(each, output) for each in (bundle, live, state)
    ):
        raise InputError(f"writing {output} would overwrite an input. Choose another name")
    model = Bundle(bundle)
    fold(live, model.info, live_values(model, *served(state, model.info)), output)
    logging.getLogger("edge_tta").info("wrote %s", output)
