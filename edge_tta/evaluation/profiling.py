"""Measure a bundle's memory and speed under one ceiling after another."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.errors import CeilingError, InputError
from edge_tta_runtime.graph.timing import time_ops
from edge_tta_runtime.sizes import MIB, parse_size

from .. import __version__, api, tasks
from ..io.redaction import redact
from . import child, trials

FRAMES = 160  # two whole batches of the largest default size, and some to spare
_CLIP_SIZE = (854, 480)


def sweep(smallest: Mapping[str, int], roomy_bytes: int) -> list[int | None]:
    """The least ceiling for each level of adaptation, two more on the way up to all that is wanted, and none."""
    least = max(smallest.values())
    between = [round(least * (roomy_bytes / least) ** power / (8 * MIB)) * 8 * MIB for power in (1 / 3, 2 / 3)]
    return [*sorted({*smallest.values(), *(size for size in between if least < size < roomy_bytes)}), None]


def _timed(
    bundle: str | os.PathLike[str], method: str, run: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Time by op, here and now, under the plan that has the room which this run had."""
    room_bytes = run["ceiling_bytes"] if run["ceiling_is_explicit"] else None
    with api.load(bundle, method, memory=room_bytes, threads=run["threads"], **options) as adapter:
        plan, rng = adapter.plan, np.random.default_rng(0)
    inputs = {
        spec.name: rng.integers(256, size=(1, *spec.shape)).astype(np.uint8 if spec.kind == "image" else np.float32)
        for spec in adapter.info.inputs
    }
    ops = time_ops(Bundle(bundle), plan, inputs, run["threads"], runs=3)
    return {"ops": [op._asdict() for op in ops], "ops_plan": plan.summary}


def profile(
    bundle: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    method: str = "auto",
    memory: int | str | Sequence[int | str] | None = None,
    threads: int | None = None,
    seed: int = 0,
    max_frames: int = FRAMES,
    inputs: Mapping[str, str] | None = None,
    task: str | type[tasks.Task] | None = None,
    track: Callable[[list[int | None]], Iterable[int | None]] = iter,
    **options: Any,
) -> dict[str, Any]:
    """Run `edge-tta run` in a new process for each ceiling in `memory`, or for a sweep, and return the report.

    With no `source`, a hazy 480p clip is made. `inputs` gives the sources of a model's further inputs, by name.
    `track` wraps the list of ceilings, to show progress. The other keywords are the method's options.
    """
    asked = [parse_size(size) for size in ([memory] if isinstance(memory, int | str) else memory or ())]
    common: list[tuple[str, Any]] = [("method", method), ("threads", threads), ("seed", seed)]
    kind = child.task_class(bundle, task)
    if kind.name not in tasks.NAMES:
        if not (name := child.importable_name(kind)):
            raise InputError(f"each run is a new process, which cannot import {kind.__name__}. Move it into a module")
        common.append(("task", name))
    common += [("set", f"{key}={value}") for key, value in options.items()]
    common += [("input", f"{name}={place}") for name, place in (inputs or {}).items()]
    with tempfile.TemporaryDirectory(prefix="edge-tta-") as folder:
        clip = source or Path(folder, "scenes.mp4")
        if source is None:
            trials.write_clip(clip, trials.noisy_scenes(max_frames, *_CLIP_SIZE), rate_factor=14)

        def measure(ceiling_bytes: int | None) -> dict[str, Any]:
            try:
                trial = trials.run(bundle, clip, [*common, ("max-frames", max_frames), ("memory", ceiling_bytes)])
            except CeilingError as error:
                if ceiling_bytes is None:
                    raise
                return {"refused": str(error), "ceiling_bytes": ceiling_bytes, "ceiling_is_explicit": True}
            return {"refused": None, **trial.report}

        roomy = None if asked else measure(None)
        ceilings: list[int | None] = [*sorted(set(asked))]
        if roomy:
            ceilings = sweep(roomy["smallest_ceilings"], roomy["planned_bytes"])
        runs = [roomy if roomy and size is None else measure(size) for size in track(ceilings)]
    completed = [run for run in runs if not run["refused"]]
    if not completed:
        raise CeilingError(runs[-1]["refused"])
    return {
        "kind": "profile",
        "version": __version__,
        **{key: completed[0][key] for key in ("model", "precision", "method", "threads", "smallest_ceilings")},
        "source": "a hazy 480p test clip" if source is None else redact(os.fspath(source)),
        "runs": runs,
        **_timed(bundle, method, completed[-1], options),
    }
