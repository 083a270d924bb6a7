"""RoTTA (Yuan et al., CVPR 2023): a slow teacher, robust statistics and a balanced bank, for correlated streams."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Statistics
from edge_tta_runtime.info import Array, ModelInfo

from .. import augment
from ..base import Context
from ..batched import Descent, batch_shares
from ..batches import count, stored, take
from ..losses import Prediction
from ..options import option

_FRAMES = "frames.bank/"


class Bank:
    """Frames spread evenly over the predicted classes, in which the fresh and the certain displace the others."""

    def __init__(self, size: int, classes: int) -> None:
        self.size, self._classes, self.held = size, classes, 0
        self.labels, self.ages, self.entropies = np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size)
        self._frames: dict[str, Array] = {}

    @property
    def frames(self) -> dict[str, Array]:
        return take(self._frames, slice(self.held))

    def staleness(self) -> Array:
        return 1 / (1 + np.exp(-self.ages[: self.held] / self.size))

    def _place(self, label: int, entropy: float) -> int | None:
        labels, scale = self.labels[: self.held], math.log(max(2, self._classes))
        counts = np.bincount(labels, minlength=label + 1)
        under_quota = counts[label] < self.size / self._classes
        if under_quota and self.held < self.size:
            self.held += 1
            return self.held - 1
        candidates = np.flatnonzero(counts[labels] == counts.max() if under_quota else labels == label)
        scores = self.staleness() + self.entropies[: self.held] / scale
        worst = max(candidates, key=lambda slot: (scores[slot], labels[slot], -self.ages[slot]))
        return int(worst) if scores[worst] > 0.5 + entropy / scale else None

    def offer(self, frame: Mapping[str, Array], label: int, entropy: float) -> None:
        slot = self._place(label, entropy)
        if slot is not None:
            self._put(slot, frame, label, entropy, 0)
        self.ages += 1

    def _put(self, slot: int, frame: Mapping[str, Array], label: int, entropy: float, age: int) -> None:
        for name, pixels in frame.items():
            if name not in self._frames:
                self._frames[name] = np.empty((self.size, *pixels.shape), pixels.dtype)
            self._frames[name][slot] = pixels
        self.labels[slot], self.entropies[slot], self.ages[slot] = label, entropy, age

    def state(self) -> dict[str, Array]:
        notes = np.stack([self.labels, self.entropies, self.ages], axis=1)[: self.held]
        return {"frames.bank": notes, **{_FRAMES + name: frames.copy() for name, frames in self.frames.items()}}

    def restore(self, state: Mapping[str, Array], info: ModelInfo) -> None:
        """A smaller bank takes the newest frames."""
        notes = state.get("frames.bank", np.zeros((0, 3)))
        frames = stored(state, _FRAMES, info)
        if notes.shape != (count(frames) if frames else 0, 3) or not np.isin(notes[:, 0], range(self._classes)).all():
            raise ValueError("the bank's notes do not describe its frames")
        rows = np.sort(np.argsort(notes[:, 2])[: self.size])
        self.held = len(rows)
        for slot, row in enumerate(rows):
            self._put(slot, take(frames, row), *notes[row])


class Rotta(Descent):
    """`values` and `statistics` are the teacher's. The student is kept as its difference from the source."""

    name = "rotta"
    paper_optimiser = "adam"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        share: float = option(0.05, at_least=0, at_most=1)  # of the bank in the running statistics, at each update
        teacher_rate: float = option(0.001, at_least=0, at_most=1)

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = super().needs(info, options)
        return replace(
            needs,
            min_batch=8,
            held_batches=4,
            value_copies=needs.value_copies + 3,
            bytes_per_frame=needs.bytes_per_frame * 3 // 2,
            job_bytes=augment.working_bytes(info),
        )

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        self.bank = Bank(engine.plan.batch, engine.info.classes)
        self._pace = engine.plan.batch / options.batch_size  # a bank that was cut is learnt from more often

    def paper_rate(self) -> tuple[float, int]:
        return (1e-3, 64) if self.optimiser.kind == "adam" else super().paper_rate()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**super().shapes(), "offered": (), "student_statistics": (2, len(self.statistics.mean))}

    def __call__(self, inputs: Batch) -> Array:
        logits = self.predict(inputs)
        if self.engine.plan.level == "frozen":
            return logits
        for index in range(len(logits)):
            prediction = Prediction(logits[index : index + 1])
            entropy = float(prediction.entropy.mean())
            if math.isfinite(entropy):
                frame = {name: frames[index] for name, frames in inputs.items()}
                self.bank.offer(frame, int(prediction.mean().argmax()), entropy)
                self.learnt["offered"] = np.array((int(self.learnt.get("offered", 0)) + 1) % self.bank.size)
                if not self.learnt["offered"]:
                    self._request_update()
        return logits

    def _request_update(self) -> None:
        frames, weights = {name: held.copy() for name, held in self.bank.frames.items()}, 1 - self.bank.staleness()
        self.learn_on_copy(lambda twin: twin.adapt(frames, weights))

    def adapt(self, frames: Batch, timeliness: Array | float = 1.0) -> Array:
        engine, share = self.engine, batch_shares(self.engine.info, self.options.share * self._pace)
        teacher = engine.forward(frames, self.values, self.statistics, share, record=False)
        if engine.plan.level == "gradients":
            moved = self.learnt.get("values.student", np.zeros_like(self.values))
            statistics = Statistics(*self.learnt.get("student_statistics", engine.source_statistics))
            changed = augment.augmented(frames, engine.info, self.context.rng)
            student = engine.forward(changed, engine.source_values + moved, statistics, share)
            prediction = Prediction(student.outputs["logits"])
            weights = np.reshape(timeliness, (-1, *[1] * (prediction.entropy.ndim - 1))) / prediction.entropy.size
            slope = prediction.cross_entropy_gradient(Prediction(teacher.outputs["logits"]).p, weights)
            gradient = self.gradient(student, {"logits": slope})
            if gradient is None:
                return teacher.outputs["logits"]
            moved = self.optimiser.step(moved, gradient, self.rate(self.bank.size))
            self.learnt.update({"values.student": moved, "student_statistics": np.stack(student.used)})
            lag = engine.source_values + moved - self.values
            self.values = self.values + self.options.teacher_rate * self._pace * lag
            self.context.updates += 1
        self.serve_statistics(teacher)
        return teacher.outputs["logits"]

    def state(self) -> dict[str, Array]:
        return {**super().state(), **self.bank.state()}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self.bank.restore(state, self.engine.info)
