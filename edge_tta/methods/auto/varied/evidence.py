"""What clean input looks like to the model, and how far a stream is from that."""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edge_tta_runtime.engine import Engine, Needs, Statistics
from edge_tta_runtime.info import Array

from .... import tasks
from ....preprocess.geometry import Geometry
from ...batches import count, take
from ..config import Config
from ..statistics import Basis, pooled

if TYPE_CHECKING:
    from ...calibration import Calibration

_CALIBRATION_FRAMES = 256
_PIXELS = 32  # along each side, when a mask is judged


class Verdict(NamedTuple):
    found: Hashable
    uncertainty: float  # minus the logarithm of its confidence; not a number if the logits were not finite
    mask: Array | None = None  # the classes of some of its pixels

    @classmethod
    def of(cls, task: tasks.Task, logits: Array) -> Verdict:
        if not np.isfinite(logits).all():
            return cls(None, math.nan)
        if task.dense:
            logits = logits[:, :: -(-logits.shape[1] // _PIXELS), :: -(-logits.shape[2] // _PIXELS)]
        result = task.result(logits, Geometry.whole(1, 1))
        return cls(frozenset(task.found(result)), -math.log(result.confidence), result.mask)

    def difference(self, other: Verdict) -> float:
        """1 for another answer and 0 for the same; for masks, the share of pixels that differ."""
        if self.mask is None or other.mask is None:
            return float(self.found != other.found)
        return float(np.mean(self.mask != other.mask))


def effective_classes(answers: Collection[Hashable]) -> float:
    """One over the chance that two of the answers, drawn at random, are the same."""
    return len(answers) ** 2 / sum(times**2 for times in Counter(answers).values()) if answers else 1.0


def even_classes(answers: int, classes: int) -> float:
    """What `effective_classes` comes to if all classes are equally likely."""
    chance = 1 / max(classes, 2)
    return 1 / (chance + (1 - chance) / max(answers, 2))


class Reference:
    """Clean moments come from calibration, else from training. A folded model has neither, and takes the stream's."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, norms, prepared = engine, engine.info.batch_norms, engine.info.prepared
        # The first quarter of the layers respond to conditions; deeper ones, to content.
        self._widths = np.array([layer.channels for layer in norms[: -(-len(norms) // 4)]], int)
        has_frames = "auto/frames" in prepared
        # edge-tta 0.1 measured them under batch statistics: they tell a shift, but are not the frozen model's own.
        self.is_calibrated = "auto/frozen" in prepared
        self.is_borrowed = bool(norms) and not has_frames and not all(each.has_statistics for each in norms)
        self.uncertainty = config.clean_uncertainty
        self.moments: Statistics | None = engine.source_statistics if norms and not self.is_borrowed else None
        if has_frames:
            self.moments = Statistics(prepared["auto/mean"], prepared["auto/var"]) if norms else None
            usual = self.usual(-math.log1p(-float(prepared["auto/doubt"].item())))
            self.uncertainty = usual if self.is_calibrated or not norms else max(usual, self.uncertainty)
        self.basis = Basis(engine, (self.is_calibrated and self.moments) or engine.source_statistics)

    @staticmethod
    def usual(uncertainty: float) -> float:
        """The most to expect of clean frames, given the frozen model's mean uncertainty about some."""
        return 1.2 * uncertainty + 0.02

    def borrow(self, moments: Statistics, uncertainty: float) -> None:
        self.moments, self.uncertainty, self.basis = moments, uncertainty, Basis(self._engine, moments)

    def divergence(self, measured: Statistics) -> float:
        if self.moments is None:
            return 0.0
        parts = (*measured, *self.moments, self.basis.epsilon)
        mean, var, clean_mean, clean_var, epsilon = (part[: self._widths.sum()] for part in parts)
        gaps = (mean - clean_mean) ** 2 / (clean_var + epsilon) + np.log(
            (var + epsilon) / (clean_var + epsilon)
        ) ** 2 / 2
        return float((np.add.reduceat(np.minimum(gaps, 1), self._widths.cumsum() - self._widths) / self._widths).mean())


def prepare(calibration: Calibration) -> dict[str, Array]:
    """The moments of clean frames in the frozen model, and its doubt about them: one less its mean confidence."""
    task = tasks.of(calibration.model.info)
    order = np.random.default_rng(0).permutation(count(calibration.frames))[:_CALIBRATION_FRAMES]
    with calibration.engine(Needs("statistics", 16)) as engine:
        source = engine.source_values, engine.source_statistics
        confidences, measured = [], []
        for batch in np.array_split(order, -(-len(order) // engine.plan.batch)):
            frames = take(calibration.frames, batch)
            recording = None if engine.plan.level == "frozen" else engine.forward(frames, *source, 0.0, record=False)
            outputs = recording.outputs if recording else engine.predict(frames, *source)
            confidences += [task.confidence(logits) for logits in outputs["logits"]]
            measured.append(recording.measured if recording else source[1])
    mean, var = pooled(measured)
    summary = {"frozen": 1, "frames": len(order), "doubt": 1 - np.mean(confidences)}
    return {"auto/mean": mean, "auto/var": var} | {f"auto/{k}": np.array([v], np.float32) for k, v in summary.items()}
