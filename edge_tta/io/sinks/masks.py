"""Answers that are pictures, one file for each frame: masks as PNG, and dense maps such as depth as `.npy`."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from edge_tta_runtime.sizes import MIB

from .base import Answer, Sink, write_error
from .drawing import PALETTE


class Masks(Sink):
    """Names each file in the record, so it goes before the sinks that write records."""

    planned_bytes = 2 * MIB

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def write(self, answer: Answer) -> None:
        mask, record = answer.result.mask, answer.record
        stamp = f"{record['received']:.3f}-" if answer.stream.live else ""  # numbers start again after a restart
        path = self._folder / f"{stamp}{answer.frame.number:06}{'.npy' if mask is None else '.png'}"
        partial = self._folder / ".mask.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(partial, "wb") as file:
                if mask is None:
                    np.save(file, answer.result.output)
                else:
                    image = Image.fromarray(mask)
                    if mask.dtype == np.uint8:
                        image.putpalette(PALETTE.tobytes())
                    image.save(file, "PNG", compress_level=1)
            partial.replace(path)
        except OSError as error:
            raise write_error(str(path), error) from error
        record["output" if mask is None else "mask"] = str(path)
