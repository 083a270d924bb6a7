"""`edge-tta demo`."""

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
from ..evaluation import trials
from ..evaluation.camera.simulator import Simulator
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
)
_BACKDROP = "gravel.png"
_SIDE, _PRINT = 256, 168  # pixels: of the view, and of a photograph in it
_DWELL = 4  # frames for which each lies there
_CLEAR, _FOGGY, _SCORED = 160, 240, 120  # frames; the last of the foggy ones are scored

_RATE_FACTOR = 10  # the simulated camera has a codec of its own, so the file should lose little more


def _picture(file: str) -> Image.Image:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError('the demo needs scikit-image for its photographs. Run pip install "edge-tta[export]"')
    return Image.open(Path(package.origin).with_name("data") / file).convert("RGB")


def _shown(frame: int) -> int:
    return frame // _DWELL % len(PHOTOGRAPHS)


def _clip(backdrop: Image.Image, pictures: list[Image.Image]) -> Iterator[Array]:
    """A fixed view in which the photographs take turns, each time cropped and placed a little differently."""
    rng, camera = np.random.default_rng(0), Simulator()
    for frame in range(_CLEAR + _FOGGY):
        if not frame % _DWELL:
            picture, view = pictures[_shown(frame)], backdrop.resize((_SIDE, _SIDE))
            side = min(picture.size) * rng.uniform(0.8, 1)
            corner = (np.array(picture.size) - side) * rng.uniform(0.3, 0.7, 2)
            left, top = ((_SIDE - _PRINT) // 2 + rng.integers(-4, 5, 2)).tolist()
            view.paste(picture.resize((_PRINT, _PRINT), box=(*corner, *(corner + side))), (left, top))
        yield camera(np.asarray(view), "fog" if frame >= _CLEAR else None)


def _column(method: str, trial: trials.Trial) -> list[str]:
    def right(records: list[dict[str, Any]]) -> str:
        return f"{np.mean([each['class_id'] in PHOTOGRAPHS[_shown(each['frame'])].classes for each in records]):.0%}"

    clear, foggy, report = trial.records[:_CLEAR], trial.records[-_SCORED:], trial.report
    labels = [Counter(each["label"] for each in foggy if _shown(each["frame"]) == n) for n in range(len(PHOTOGRAPHS))]
    usual = [counts.most_common(1)[0][0].partition(",")[0] for counts in labels]
    costs = [number(report["frames_per_second"]), mib(report["peak_bytes"]), mib(report["ceiling_bytes"])]
    return [method, right(clear), right(foggy), *usual, *costs]


def _comparison(runs: dict[str, trials.Trial]) -> Rows:
    titles = [
        "",
        "Right while clear",
        "Right in simulated fog",
        *(f"  calls the {each.subject}" for each in PHOTOGRAPHS),
    ]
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
    """Export a pretrained model, make a clip of a fixed view in simulated fog, and run it frozen and adapting.

    The model's weights are downloaded on first use. Each run is `edge-tta run`, in a process of its own, with no
    PyTorch in it.
    """
    ceiling_bytes, pictures = parse_size(memory), [_picture(each.file) for each in PHOTOGRAPHS]
    if keep and keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise InputError(f"{keep} is not an empty folder. Give --keep a new one")
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="edge-tta-") as place:
        folder = Path(place)
        folder.mkdir(parents=True, exist_ok=True)
        bundle, clip, runs = folder / "model.etta", folder / "fog.mp4", {}
        log.info("exporting %s", model)
        from ..exporting import export

        export(model, bundle)
        log.info("making a clip of a fixed view that turns foggy")
        trials.write_clip(clip, track(_clip(_picture(_BACKDROP), pictures), "frame", _CLEAR + _FOGGY), _RATE_FACTOR)
        for method in ("frozen", "auto"):
            log.info("edge-tta run %s %s --method %s --memory %s", bundle.name, clip.name, method, memory)
            runs[method] = trials.run(
                bundle, clip, [("method", method), ("memory", ceiling_bytes), ("threads", threads)]
            )
            reports.write(folder / f"{method}.html", runs[method].report)
    click.echo(f"\n{aligned(_comparison(runs))}\n")
    authors = ", ".join(each.credit for each in PHOTOGRAPHS)
    click.echo(f"Photographs, from scikit-image: {authors}; the gravel by CC0Textures (CC0).")
    if keep:
        click.echo(f"The bundle, the clip and a report of each run are in {keep}.")
