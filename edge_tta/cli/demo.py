"""`edge-tta demo`."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from PIL import Image

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array
from edge_tta_runtime.sizes import parse_size

from .. import reports
from ..evaluation import shifts, trials
from ..io.progress import log, track
from ..reports.figures import Rows, mib, number
from ..reports.terminal import aligned
from . import options

MODEL = "timm:mobilenetv2_100.ra_in1k"


class Photograph(NamedTuple):
    subject: str
    file: str  # as scikit-image ships it
    classes: tuple[int, ...]  # the ImageNet classes that name its subject
    credit: str


PHOTOGRAPHS = (
    Photograph("cat", "chelsea.png", (281, 282, 285), "Stefan van der Walt (CC0)"),
    Photograph("espresso", "coffee.png", (967, 968), "Rachel Michetti (CC0)"),
    Photograph("tripod", "camera.png", (872,), "Lav Varshney (CC0)"),
    Photograph("rocket", "rocket.jpg", (657, 744, 812), "SpaceX (public domain)"),
)
_SIZE = (320, 256)
_SHOT_FRAMES = 10
_CLEAR, _THICKENING, _FOGGY = 80, 40, 280  # frames
_TRANSMISSION = 0.12  # the share of the scene's light that gets through the thickest fog
_AIRLIGHT = 205  # the grey of the fog itself
_PATCHINESS = 0.3
_RATE_FACTOR = 10  # at the usual setting, the encoder takes what shows through the fog for noise and drops it


def _pictures() -> list[Image.Image]:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError('the demo needs scikit-image for its photographs. Run pip install "edge-tta[export]"')
    return [Image.open(Path(package.origin).with_name("data") / each.file).convert("RGB") for each in PHOTOGRAPHS]


def _shown(frame: int) -> int:
    return frame // _SHOT_FRAMES % len(PHOTOGRAPHS)


def _fogged(pixels: Array, thickness: float) -> Array:
    """Thin patches of cloud, behind an even veil."""
    transmission = _TRANSMISSION**thickness
    patchy = shifts.apply("fog", pixels, _PATCHINESS * thickness)
    return (patchy * transmission + _AIRLIGHT * (1 - transmission)).round().astype(np.uint8)


def _clip(pictures: list[Image.Image]) -> Iterator[Array]:
    """Short shots, each a pan across one of the photographs."""
    rng = np.random.default_rng(0)
    for first in range(0, _CLEAR + _THICKENING + _FOGGY, _SHOT_FRAMES):
        picture = pictures[_shown(first)]
        window = np.multiply(_SIZE, min(np.divide(picture.size, _SIZE)) * rng.uniform(0.7, 0.98))
        start, end = rng.uniform(0, picture.size - window, (2, 2))
        for step in range(_SHOT_FRAMES):
            corner = start + (end - start) * step / (3 * _SHOT_FRAMES)
            pixels = np.asarray(picture.resize(_SIZE, Image.Resampling.BILINEAR, (*corner, *(corner + window))))
            yield _fogged(pixels, float(np.clip((first + step - _CLEAR) / _THICKENING, 0, 1)))


def _column(method: str, trial: trials.Trial) -> list[str]:
    def right(records: list[dict[str, Any]]) -> str:
        return f"{np.mean([each['class_id'] in PHOTOGRAPHS[_shown(each['frame'])].classes for each in records]):.0%}"

    clear, foggy, report = trial.records[:_CLEAR], trial.records[-_FOGGY:], trial.report
    labels = [Counter(each["label"] for each in foggy if _shown(each["frame"]) == n) for n in range(len(PHOTOGRAPHS))]
    usual = [counts.most_common(1)[0][0].partition(",")[0] for counts in labels]
    costs = [number(report["frames_per_second"]), mib(report["peak_bytes"]), mib(report["ceiling_bytes"])]
    return [method, right(clear), right(foggy), *usual, *costs]


def _comparison(runs: dict[str, trials.Trial]) -> Rows:
    titles = ["", "Right while clear", "Right in thick fog", *(f"  calls the {each.subject}" for each in PHOTOGRAPHS)]
    titles += ["Frames a second", "Peak memory, whole process", "Ceiling"]
    return [list(row) for row in zip(titles, *itertools.starmap(_column, runs.items()), strict=True)]


@click.command("demo")
@click.option(
    "--model", default=MODEL, show_default=True, metavar="MODEL", help="An ImageNet classifier, as for export."
)
@click.option("--memory", default="144MiB", show_default=True, metavar="SIZE", help="Ceiling for each run.")
@options.threads
@click.option(
    "--keep", type=click.Path(path_type=Path), metavar="FOLDER", help="A new folder for the bundle, clip and reports."
)
def command(model: str, memory: str, threads: int | None, keep: Path | None) -> None:
    """Export a pretrained model, make a clip that turns foggy, and run it frozen and adapting.

    The model's weights are downloaded on first use. Each run is `edge-tta run`, in a process of its own, with no
    PyTorch in it.
    """
    ceiling_bytes, pictures = parse_size(memory), _pictures()
    if keep and keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise InputError(f"{keep} is not an empty folder. Give --keep a new one")
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="edge-tta-") as place:
        folder = Path(place)
        folder.mkdir(parents=True, exist_ok=True)
        bundle, clip, runs = folder / "model.etta", folder / "fog.mp4", {}
        log.info("exporting %s", model)
        from ..exporting import export

        export(model, bundle)
        log.info("making a clip that turns foggy")
        trials.write_clip(clip, track(_clip(pictures), "frame", _CLEAR + _THICKENING + _FOGGY), _RATE_FACTOR)
        for method in ("frozen", "auto"):
            log.info("edge-tta run %s %s --method %s --memory %s", bundle.name, clip.name, method, memory)
            runs[method] = trials.run(
                bundle, clip, [("method", method), ("memory", ceiling_bytes), ("threads", threads)]
            )
            reports.write(folder / f"{method}.html", runs[method].report)
    click.echo(f"\n{aligned(_comparison(runs))}\n")
    click.echo(f"Photographs, from scikit-image: {', '.join(each.credit for each in PHOTOGRAPHS)}.")
    if keep:
        click.echo(f"The bundle, the clip and a report of each run are in {keep}.")
