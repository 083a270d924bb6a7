"""EATA (Niu et al., ICML 2022): Tent on reliable, non-redundant samples, held near the source by Fisher information."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Recording
from edge_tta_runtime.info import Array, ModelInfo, spans

from ... import tasks
from ..base import Context
from ..batched import MIN_BATCH, Descent, batch_shares, by_classes, unprepared
from ..batches import Collector, count, take
from ..losses import Prediction, mean_over, reliable
from ..options import option

if TYPE_CHECKING:
    from ..calibration import Calibration

_FISHER_BATCH, _FISHER_FRAMES = 64, 2000
# With an even running prediction no cosine is under 1 / sqrt(classes), so few classes need a higher limit.
_SIMILARITY = {2: 0.9, 10: 0.4, 100: 0.1, 1000: 0.05}
_FISHER_WEIGHT = {100: 1.0, 1000: 2000.0}


def select(prediction: Prediction, margin: float, running: Array | None, similarity: float) -> tuple[Array, Array]:
    """The samples that pass both filters, and the running prediction once it has taken them in."""
    selected = reliable(prediction, margin)
    if running is not None:
        selected &= prediction.cosine(running) < similarity
    mean = prediction.mean(mean_over(selected))
    return selected, mean if running is None else 0.9 * running + 0.1 * mean


class Eata(Descent):
    name = "eata"
    needs_calibration = True

    @dataclass(frozen=True)
    class Options(Descent.Options):
        margin: float = option(0.4, at_least=0, at_most=1)  # the entropy limit, as a share of ln(classes)
        similarity: float | None = option(None, at_least=0, at_most=2)
        fisher_weight: float | None = option(None, at_least=0)
        backward: Literal["all", "selected"] = (
            "all"  # "selected" gathers the frames that pass into batches of their own
        )

    @classmethod
    def suits(cls, task: tasks.Task, options: Any) -> bool:
        return task.has_entropy

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        if options.fisher_weight and not any(key.startswith("eata/") for key in info.prepared):
            raise unprepared(info, "fisher_weight", "the Fisher information", "--calibrate IMAGES")
        needs = super().needs(info, options)
        held_batches = needs.held_batches + 2 * (options.backward == "selected")
        return replace(
            needs, piecewise=True, prepared="eata/", value_copies=needs.value_copies + 2, held_batches=held_batches
        )

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        classes, prepared = engine.info.classes, engine.info.prepared
        self._similarity = by_classes(classes, _SIMILARITY) if options.similarity is None else options.similarity
        weight = by_classes(classes, _FISHER_WEIGHT) if options.fisher_weight is None else options.fisher_weight
        self._stiffness = np.zeros_like(engine.source_values)
        for name, span in spans(engine.plan.trainable).items():
            self._stiffness[span] = 2 * weight * np.ravel(prepared.get(f"eata/{name}", 0))
        self._selected = Collector(engine.plan.batch, "frames.selected")

    def adapt(self, inputs: Batch) -> Array:
        gathers = self.options.backward == "selected"
        if gathers:
            recording, gradient = self.forward(inputs, record=False), None
        else:
            recording, gradient = self.in_pieces(inputs, lambda each: self._loss(each, self._select(each)[0]))
        logits = recording.outputs["logits"]
        selected, running = self._select(self.task.prediction(logits))
        self.context.gauges["selected"] = float(selected.mean())
        if not selected.any() or not np.isfinite(running).all():
            return logits
        if gathers:
            self.serve_statistics(recording)
            self._gather(take(inputs, np.flatnonzero(selected.reshape(len(logits), -1).any(axis=1))))
        elif not self._step_on(recording, gradient, selected):
            return logits
        self.learnt["running_prediction"] = running
        return logits

    def _gather(self, frames: Batch) -> None:
        room = self._selected.room
        self._selected.add(take(frames, slice(room)))
        if self._selected.room:
            return
        served, batch, margin = self.statistics, self._selected.frames, self.options.margin
        recording, gradient = self.in_pieces(batch, lambda each: self._loss(each, reliable(each, margin)))
        self._selected.clear()
        self._selected.add(take(frames, slice(room, None)))
        self._step_on(recording, gradient, reliable(self.task.prediction(recording.outputs["logits"]), margin))
        self.statistics = served  # those of the whole stream, not of its easier part

    def _select(self, prediction: Prediction) -> tuple[Array, Array]:
        return select(prediction, self.options.margin, self.learnt.get("running_prediction"), self._similarity)

    def _loss(self, prediction: Prediction, selected: Array) -> Array | None:
        """A sum over the selected samples, which `_step_on` turns into their mean."""
        limit = self.options.margin * prediction.most_entropy
        weights = prediction.certainty_weights(selected, limit) * int(selected.sum())
        return prediction.entropy_gradient(weights) if selected.any() else None

    def _step_on(self, recording: Recording, gradient: Array | None, selected: Array) -> bool:
        if gradient is None:
            return False
        # A pull that overshot the source in one step would oscillate and grow.
        stiffness = np.minimum(self._stiffness, 1 / max(self.rate(len(selected)), 1e-12))
        pull = stiffness * (self.values - self.engine.source_values)
        self.step(recording, gradient / int(selected.sum()) + pull)
        return True

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**super().shapes(), "running_prediction": (self.engine.info.classes,)}

    def state(self) -> dict[str, Array]:
        return {**super().state(), **self._selected.state()}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._selected.restore(state, self.engine.info)

    @classmethod
    def prepare(cls, calibration: Calibration) -> dict[str, Array]:
        """The mean squared gradient of a batch's cross-entropy against its own answers, by affine parameter."""
        affine, frames = calibration.model.info.affine, min(count(calibration.frames), _FISHER_FRAMES)
        if not affine or not tasks.of(calibration.model.info).softmax:
            return {}
        with calibration.engine(Needs("gradients", min(_FISHER_BATCH, frames), MIN_BATCH, affine)) as engine:
            size, total = engine.plan.batch, np.zeros(len(engine.source_values))
            order = np.random.default_rng(0).permutation(count(calibration.frames))  # a folder comes sorted by class
            shares = batch_shares(engine.info, 1.0)
            for batch in order[: frames // size * size].reshape(-1, size):
                recording = engine.forward(
                    take(calibration.frames, batch), engine.source_values, engine.source_statistics, shares
                )
                logits = recording.outputs["logits"]
                total += (
                    engine.backward(recording, {"logits": Prediction(logits).label_gradient(logits.argmax(1))}) ** 2
                )
        # A batch's squared gradient falls in proportion to its size, and the published weight is for a batch of 64.
        fisher = (total / (frames // size) * size / _FISHER_BATCH).astype(np.float32)
        return {f"eata/{name}": fisher[span] for name, span in spans(affine).items()}
