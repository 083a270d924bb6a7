"""One stream, shown to every method in turn, a stretch at a time."""

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from .. import tasks
from ..methods import Method, find, parse_options
from ..models.names import is_bundle
from ..preprocess.frames import region
from ..preprocess.geometry import Geometry
from . import child, conditions, results, scores
from .datasets import Dataset, Opener, Published
from .runners import Runner, Worker
from .stream import OPENING_FRAMES, Inputs, Sample, ShiftedStream

# What one method answers before the next has its turn, so that all meet the same load.
_STRETCH_FRAMES, _STRETCH_BYTES = 32, 64 << 20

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


class _Judge:
    """Decodes and scores outputs. The frozen model's answers on clear frames show what a shift took."""

    def __init__(self, score: scores.Score, frozen: Runner | Worker) -> None:
        self.score, self._frozen = score, frozen
        self._known: dict[int, tuple[Any, Any]] = {}

    def _decoded(self, logits: Array, geometry: Geometry | None) -> tasks.Result:
        rows, columns = (*self.score.task.info.inputs[0].shape, 1)[:2]
        geometry = geometry or Geometry.whole(columns, rows)
        return replace(self.score.task.result(logits, geometry), logits=logits, geometry=geometry)

    def _clear_answer(self, inputs: Inputs, geometry: Geometry | None) -> tasks.Result:
        (logits,) = self._frozen.outputs({name: array[None] for name, array in inputs.items()}, 1, False)
        return self._decoded(logits, geometry)

    def class_of(self, data: Dataset, item: int) -> int:
        if not self.score.by_class:
            raise InputError("ordering frames by class needs a classifier. Use the order filmed or shuffled")
        return int(self._unshifted(Sample(0, 0, data, item, {}, None), None)[0])

    def _unshifted(self, sample: Sample, truth: Any) -> tuple[Any, Any]:
        """What stands in for a missing label, and the frozen model's tally with no shift."""
        if sample.clear or sample.item not in self._known:
            answer = self._clear_answer(sample.clear or sample.data.item(sample.item), sample.geometry)
            stand_in = self.score.stand_in(answer) if truth is None else None
            self._known[sample.item] = stand_in, self.score.tally(answer, stand_in if truth is None else truth)
        return self._known[sample.item]

    def add(self, tallies: results.Tallies, sample: Sample, outputs: Sequence[Array], simulated: bool) -> None:
        """One frame, with each method's output. With no label and no simulated shift, nothing says which is right."""
        frozen = self._decoded(outputs[0], sample.geometry)
        answers = [
            frozen if np.array_equal(own, outputs[0]) else self._decoded(own, sample.geometry) for own in outputs
        ]
        tallies.frames += 1
        for index, answer in enumerate(answers):
            tallies.changed[index] += answer is not frozen and bool(self.score.task.differ(answer, frozen))
        if not (sample.scored and (self.score.labelled or simulated)):
            return
        truth = self.score.truth(sample.data.labels[sample.item], frozen.geometry) if self.score.labelled else None
        if simulated:
            stand_in, clear = self._unshifted(sample, truth)
            truth = truth if self.score.labelled else stand_in
            tallies.clear.append(clear)
        tally = self.score.tally(frozen, truth)
        for own, answer in zip(tallies.methods, answers, strict=True):
            own.append(tally if answer is frozen else self.score.tally(answer, truth))
        tallies.units.append(sample.unit)
        tallies.late.append(sample.late)


def _simulated(stream: ShiftedStream) -> list[bool]:
    return [isinstance(stream.data, Dataset) and each.shift != conditions.CLEAN for each in stream.conditions]


def _tallies(
    stream: ShiftedStream, samples: Iterable[Sample], runners: Sequence[Runner | Worker], judge: _Judge, batch: int
) -> list[results.Tallies]:
    found = [results.Tallies(each.name, [[] for _ in runners], [0] * len(runners)) for each in stream.conditions]
    fitting = _STRETCH_BYTES // (4 * math.prod(judge.score.task.shape) * len(runners))
    remaining, simulated = iter(samples), _simulated(stream)
    while stretch := list(itertools.islice(remaining, batch if batch > 1 else min(_STRETCH_FRAMES, fitting + 1))):
        inputs = {name: np.stack([sample.inputs[name] for sample in stretch]) for name in stretch[0].inputs}
        for sample, *outputs in zip(stretch, *(runner.outputs(inputs, batch) for runner in runners), strict=True):
            judge.add(found[sample.condition], sample, outputs, simulated[sample.condition])
    return found


def _task_for_children(model: Any, task: Any) -> tuple[bool, Any]:
    """Whether another process can open this model, and the `task` to open it with."""
    if not isinstance(model, str | os.PathLike):
        return False, task
    kind = child.task_class(model, task) if is_bundle(model) else task and tasks.find(task)
    name = kind and child.importable_name(kind)
    return not kind or bool(name), name or kind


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
    classes: Sequence[int | str] | str = (),
    shifted_inputs: Sequence[str] = (),
    annotations: str | os.PathLike[str] | None = None,
    onset: int = 0,
    crop: Sequence[int] | None = None,
    task: str | type[tasks.Task] | None = None,
    seed: int = 0,
    track: Callable[[ShiftedStream], Iterable[Sample]] = iter,
    **options: Any,
) -> dict[str, Any]:
    """Score methods beside `frozen`. The report is ready for JSON and `edge_tta.reports`.

    `model` is a bundle's path, or whatever `wrap` takes. `data` is a path, frames, or `(frames, labels)`. With labels
    it is scored as it is, unless `shifts` are asked for. Without them it is taken to be clear, shifts are simulated,
    and the frozen model's answers on the clear frames stand in for labels. `methods` may map each to its options.
    `frames` is the length of each condition, and `batch` how many are fed at once. `track` wraps the stream, to show
    progress. Other keywords, such as `memory` and `threads`, go to `load` or `wrap`.
    """
    counts = {"frames": 1 if frames is None else frames, "laps": laps, "batch": batch, "onset": onset or 1}
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= 10**7:
            raise InputError(f"{name} must be a whole number from 1 to 10,000,000, not {value!r}")
    chosen = _chosen(methods)
    # A module or a class cannot be rebuilt in another process. Then all run here, and peaks are growth since loading.
    isolated, task = _task_for_children(model, task)
    isolated = isolated and all(isinstance(method, str) for method, _ in chosen)
    with contextlib.ExitStack() as stack:

        def start(method: Choice, own: Mapping[str, Any]) -> Runner | Worker:
            runner = (Worker if isolated else Runner)(model, task, method, {**options, "seed": seed, **own})
            stack.callback(runner.close)
            return runner

        frozen = start(*chosen[0])
        info, settings = frozen.describe()
        wanted = tasks.of(info, tasks.Settings(classes=classes)).wanted if len(classes) else None
        score = scores.of(tasks.of(info, settings), [] if wanted is None else wanted.tolist())
        dataset = Opener(score, frames and frames + OPENING_FRAMES, region(crop) if crop else None)(data, annotations)
        shifted, order = conditions.choose(listed(shifts), severity, order, dataset)
        first = dataset.shifted(*shifted[0]) if isinstance(dataset, Published) else dataset
        score.labelled = first.labels is not None
        if not score.labelled and first is not dataset:
            raise InputError(f"the class folders of {first.name} do not name the classes of {info.name}")
        judge = _Judge(score, frozen)
        stream = ShiftedStream(
            *(dataset, shifted, order, frames, laps, seed, listed(shifted_inputs)),
            classes=score.classes if score.by_class else (),
            class_of=None if score.by_class and score.labelled else judge.class_of,
            onset=onset,
            spatial=score.task.spatial,
        )
        runners = [frozen, *itertools.starmap(start, chosen[1:])]
        tallies = _tallies(stream, track(stream), runners, judge, batch)
        reports = [runner.report() for runner in runners]

    return {
        "kind": "eval",
        "model": info.name,
        "precision": info.precision,
        "dataset": dataset.name,
        "order": order,
        "metric": score.name,
        "measures": dict(score.measures),
        "unit": score.unit,
        "labelled": score.labelled,
        "simulated": any(_simulated(stream)),
        "frames": len(stream),
        "laps": laps,
        "batch": batch,
        "seed": seed,
        "conditions": [condition.name for condition in shifted],
        "methods": [
            _costs(report, len(stream)) | own
            for report, own in zip(reports, results.compare(score, tallies), strict=True)
        ],
    }
