"""Trial runs for `profile` and `demo`: a clip made for the purpose, and the real `run` in a process of its own."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from edge_tta_runtime.info import Array

from .camera.codec import RATE
from .child import Child


class Trial(NamedTuple):
    report: dict[str, Any]
    records: list[dict[str, Any]]


def write_clip(path: str | os.PathLike[str], frames: Iterable[Array], rate_factor: int = 20) -> None:
    """H.264, as cameras send it. A lower `rate_factor` keeps more detail."""
    pictures = iter(frames)
    first = next(pictures)
    with av.open(os.fspath(path), "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "veryfast", "crf": str(rate_factor), "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = first.shape[:2]
        for pixels in itertools.chain([first], pictures):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def noisy_scenes(count: int, width: int, height: int) -> Iterator[Array]:
    """Patches of colour under noise and haze. Each frame is a new scene, which makes the most work for a method."""
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 40, (height // 2 + 65, width // 2 + 65, 3)).astype(np.int16).repeat(2, 0).repeat(2, 1)
    for _ in range(count):
        scene = np.empty((height, width, 3), np.int16)
        scene[:] = rng.integers(256, size=3)
        for _ in range(24):
            top, left = rng.integers(height), rng.integers(width)
            scene[top : top + rng.integers(height // 2), left : left + rng.integers(width // 2)] = rng.integers(
                256, size=3
            )
        top, left = rng.integers(128, size=2)
        yield (scene + grain[top : top + height, left : left + width]).clip(0, 255).astype(np.uint8) // 6 + 105


def run(model: str | os.PathLike[str], source: str | os.PathLike[str], options: Iterable[tuple[str, Any]]) -> Trial:
    """`edge-tta run`, with the options whose values are not None. Its failures are raised here as they were there."""
    with tempfile.TemporaryDirectory(prefix="edge-tta-") as folder:
        report, records = Path(folder, "report.json"), Path(folder, "frames.jsonl")
        given = [*options, ("report", report), ("output", records)]
        flags = [f"--{name}={value}" for name, value in given if value is not None]
        with Child("edge_tta", ["run", "--quiet", *flags, "--", model, source], "the run") as child:
            child.wait()
        return Trial(json.loads(report.read_text()), [json.loads(line) for line in records.read_text().splitlines()])
