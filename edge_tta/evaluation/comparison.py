"""One stream, shown to every method in turn, a stretch at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo

from .. import tasks
from ..methods import Method, find, parse_options
from . import scores
from .datasets import Dataset, open_dataset
from .runners import Runner, Worker
from .stream import Frame, Stream, parse_conditions

_STRETCH = 32  # frames that one method answers before the next has its turn, so that all meet the same load
_log = logging.getLogger("edge_tta")

Choice = str | type[Method]


def listed(value: Any) -> list[Any]:
    """One item or several, where a string may hold several with commas between."""
    values = [value] if isinstance(value, str | type) else list(value)
    return [part for item in values for part in (filter(None, item.split(",")) if isinstance(item, str) else [item])]


def _chosen(
    methods: Choice | Sequence[Choice] | Mapping[Choice, Mapping[str, Any]],
) -> list[tuple[Choice, dict[str, Any]]]:
    """`frozen` first, each method once, and every option checked before a process is started."""
    given = methods if isinstance(methods, Mapping) else {method: {} for method in listed(methods)}
    chosen: dict[type[Method], tuple[Choice, dict[str, Any]]] = {}
    for method, options in [("frozen", {}), *given.items()]:
        parse_options(find(method), options)
        chosen[find(method)] = method, {key.strip().replace("-", "_"): value for key, value in options.items()}
    return list(chosen.values())


def _tallies(
    frames: Iterable[Frame],
    runners: Sequence[Runner | Worker],
    truth: Callable[[Dataset, int], Array],
    info: ModelInfo,
    batch: int,
) -> list[dict[int, dict[int, Array]]]:
    """By method, condition and unit."""
    tallies: list[dict[int, dict[int, Array]]] = [{} for _ in runners]
    remaining = iter(frames)
    while stretch := list(itertools.islice(remaining, batch if batch > 1 else _STRETCH)):
        inputs = {spec.name: np.stack([frame.inputs[spec.name] for frame in stretch]) for spec in info.inputs}
        truths = [truth(frame.data, frame.item) for frame in stretch]
        for runner, conditions in zip(runners, tallies, strict=True):
            for frame, answer, wanted in zip(stretch, runner.answers(inputs, batch), truths, strict=True):
                units = conditions.setdefault(frame.condition, {})
                units[frame.unit] = units.get(frame.unit, 0) + scores.tally(answer, wanted, info.classes)
    return tallies


def _costs(report: Mapping[str, Any], frames: int) -> dict[str, Any]:
    return {
        "name": report["method"],
        "backward_share": report["backward_frames"] / frames,
        "frames_per_second": frames / report["seconds"],
        "plan": report["plan"]["summary"],
        **{key: report[key] for key in ("options", "updates", "backward_frames", "peak_bytes", "scope", "events")},
    }


def evaluate(
    model: Any,
    data: Any,
    methods: Choice | Sequence[Choice] | Mapping[Choice, Mapping[str, Any]] = "auto",
    *,
    shifts: str | Sequence[str] = (),
    severity: float | None = None,
    order: str | None = None,
    frames: int | None = None,
    laps: int = 1,
    batch: int = 1,
    classes: Sequence[int] = (),
    shifted_inputs: Sequence[str] = (),
    seed: int = 0,
    track: Callable[[Stream], Iterable[Frame]] = iter,
    **options: Any,
) -> dict[str, Any]:
    """Score methods beside `frozen` on a shifted stream. The report is ready for JSON and `edge_tta.reports`.

    `model` is a bundle's path, or whatever `wrap` takes. `data` is a path, frames, or `(frames, labels)`; without
    labels, the frozen model's answers on the clean frames stand in for them. `methods` may map each to its options.
    `frames` is the length of each condition, and `batch` how many are fed at once. `track` wraps the stream, to show
    progress. Other keywords, such as `memory` and `threads`, go to `load` or `wrap`.
    """
    for name, value in {"frames": 1 if frames is None else frames, "laps": laps, "batch": batch}.items():
        if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= 10**7:
            raise InputError(f"{name} must be a whole number from 1 to 10,000,000, not {value!r}")
    chosen = _chosen(methods)
    # A module or a class cannot be rebuilt in another process. Then all run here, and peaks are growth since loading.
    isolated = isinstance(model, str | os.PathLike) and all(isinstance(method, str) for method, _ in chosen)
    with contextlib.ExitStack() as stack:

        def start(method: Choice, own: Mapping[str, Any]) -> Runner | Worker:
            runner = (Worker if isolated else Runner)(model, method, {**options, "seed": seed, **own})
            stack.callback(runner.close)
            return runner

        frozen = start(*chosen[0])
        info = frozen.info()
        dataset = open_dataset(data, info, frames)
        conditions = parse_conditions(listed(shifts), severity, dataset)

        @functools.cache
        def clean_answer(item: int) -> Array:
            assert isinstance(dataset, Dataset)
            return frozen.answers({name: array[None] for name, array in dataset.item(item).items()}, 1, False)[0]

        def truth(source: Dataset, item: int) -> Array:
            if source.labels is not None:
                return source.labels[item]
            return source.mask(item) if source.mask else clean_answer(item)

        first = dataset if isinstance(dataset, Dataset) else dataset.shifted(*conditions[0])
        labelled = first.labels is not None or first.mask is not None
        if not labelled and first is not dataset:
            raise InputError(f"the class folders of {first.name} do not name the classes of {info.name}")
        if not labelled:
            _log.info("%s has no labels: scoring against the frozen model's answers on its clean frames", first.name)
        order = order or ("filmed" if first.filmed else "shuffled")
        stream = Stream(dataset, conditions, order, frames, laps, seed, listed(shifted_inputs), list(classes), truth)
        runners = [frozen, *itertools.starmap(start, chosen[1:])]
        tallies = _tallies(track(stream), runners, truth, info, batch)
        reports = [runner.report() for runner in runners]

    names = [condition.name for condition in conditions]
    return {
        "kind": "eval",
        "model": info.name,
        "precision": info.precision,
        "dataset": dataset.name,
        "order": order,
        "metric": tasks.of(info).metric,
        "labelled": labelled,
        "frames": len(stream),
        "laps": laps,
        "batch": batch,
        "seed": seed,
        "conditions": names,
        "methods": [
            _costs(report, len(stream)) | scores.compare(names, list(own.values()), list(tallies[0].values()))
            for report, own in zip(reports, tallies, strict=True)
        ],
    }
