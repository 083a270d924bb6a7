"""`edge-tta profile`."""

import click

from .. import methods, reports
from ..evaluation import profiling
from ..io.progress import log, track
from ..reports.figures import completed
from . import options


@click.command("profile")
@click.argument("bundle")
@click.argument("source", required=False)
@click.option("--memory", multiple=True, metavar="SIZE", help="A ceiling to measure; repeatable [default: a sweep].")
@options.method
@options.threads
@options.seed
@options.settings
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=SOURCE", callback=options.pairs, help="A further input's source."
)
@click.option(
    "--max-frames",
    type=click.IntRange(1),
    default=profiling.FRAMES,
    show_default=True,
    metavar="N",
    help="Frames in each run.",
)
@click.option("--task", metavar="MODULE:CLASS", help="The class of a task of your own.")
@click.option("--report", "paths", multiple=True, metavar="FILE", help="Write a .html or .json report; repeatable.")
def command(
    bundle: str,
    source: str | None,
    memory: tuple[str, ...],
    method: str,
    threads: int | None,
    seed: int,
    settings: dict[str, str],
    inputs: dict[str, str],
    max_frames: int,
    task: str | None,
    paths: tuple[str, ...],
) -> None:
    """Run BUNDLE under each ceiling, in a process of its own, and show where memory and time go.

    Give a SOURCE like the one that will be used in the field, since its decoder counts too. Without one, a hazy 480p
    clip is made.
    """
    for path in paths:
        reports.check_path(path)
        options.check_outputs({"--report": path}, [bundle, source or bundle, *inputs.values()])
    methods.parse_options(methods.find(method), settings)
    report = profiling.profile(
        bundle,
        source,
        method=method,
        memory=[size for sizes in memory for size in sizes.split(",")],
        threads=threads,
        seed=seed,
        max_frames=max_frames,
        inputs=inputs,
        task=task,
        track=lambda ceilings: track(ceilings, "ceiling"),
        **settings,
    )
    click.echo(reports.table(report))
    if any(run["plan"]["level"] == "gradients" and not run["updates"] for run in completed(report)):
        log.info("where there were no updates, the speed is that of serving: give a longer or more shifted SOURCE")
    for path in paths:
        reports.write(path, report)
