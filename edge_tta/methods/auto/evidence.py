"""Evidence on whether the adapted model should answer: signs of a shift, and trials against the frozen model."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edge_tta_runtime.engine import Engine, Needs, Statistics
from edge_tta_runtime.info import Array

from ... import tasks
from ..batches import count, take

if TYPE_CHECKING:
    from ..calibration import Calibration

EPSILON = 1e-5
_SCENE_DIVERGENCE = 0.27  # what the content of one clean scene may add to the divergence
_FAINT_DIVERGENCE = 0.08  # an excess of less is a weak sign, however many scenes show it
_CLEAN_DIVERGENCE = 0.04  # of many clean scenes from the statistics of training; half as much from calibrated ones
_CLEAN_DOUBT = 0.24  # one less the mean confidence; all that a model without batch norm shows of a shift
_MOST_BENEFIT = 0.5  # of the doubt that a clear shift earns the adapted model, in log confidence
_TRIALS = 128
_ANSWERS = 16
_PIXELS = 32  # along each side, when a mask is judged
_CALIBRATION_FRAMES = 256


class Answer(NamedTuple):
    class_id: int
    log_confidence: float


def answer(logits: Array) -> Answer:
    """Of a batch of one frame. A mask is judged on a grid of its pixels."""
    logits = logits[0]
    if logits.ndim == 1:
        class_id = int(logits.argmax())
        return Answer(class_id, -math.log(np.exp(logits - logits[class_id]).sum()))
    logits = logits[:, :: -(-logits.shape[1] // _PIXELS), :: -(-logits.shape[2] // _PIXELS)]
    commonest = int(np.bincount(logits.argmax(axis=0).ravel()).argmax())
    return Answer(commonest, -float(np.log(np.exp(logits - logits.max(axis=0)).sum(axis=0)).mean()))


def doubt(given: Answer) -> float:
    return max(0.0, 1 - math.exp(given.log_confidence))


class Reference:
    """What clean input looks like to the model: from calibration images if there were any, else from training."""

    def __init__(self, engine: Engine) -> None:
        info, prepared = engine.info, engine.info.prepared
        widths = [layer.channels for layer in info.batch_norms]
        self._widths = np.array(widths[: -(-len(widths) // 4)], int)  # these layers respond to conditions, not content
        self._statistics, self._divergence, self.doubt = engine.source_statistics, _CLEAN_DIVERGENCE, _CLEAN_DOUBT
        self._scene_divergence = _SCENE_DIVERGENCE
        if tasks.of(info).dense:  # its scenes are more alike, and there are no trials by scene to catch a false opening
            self._divergence, self._scene_divergence = 1.5 * _CLEAN_DIVERGENCE, _SCENE_DIVERGENCE / 2
        self.has_statistics = bool(widths)
        if "auto/frames" in prepared:
            frames = float(prepared["auto/frames"].item())
            self._statistics = Statistics(prepared["auto/mean"], prepared["auto/var"])
            self._divergence = self._divergence / 2 + self._scene_divergence / frames
            self.doubt = 1.0  # a model may be less sure of clean frames than most are
            self.settle(float(prepared["auto/doubt"].item()), frames)

    def settle(self, mean_doubt: float, scenes: float) -> None:
        """The frozen model has been this sure of itself, so notably more doubt is a sign of shift."""
        self.doubt = min(self.doubt, 1.2 * mean_doubt + 0.02 + math.sqrt(mean_doubt / scenes))

    def divergence(self, measured: Statistics) -> float:
        if not self.has_statistics:
            return 0.0
        mean, var, clean_mean, clean_var = (part[: self._widths.sum()] for part in (*measured, *self._statistics))
        gaps = (mean - clean_mean) ** 2 / (clean_var + EPSILON) + np.log(
            (var + EPSILON) / (clean_var + EPSILON)
        ) ** 2 / 2
        return float((np.add.reduceat(np.minimum(gaps, 1), self._widths.cumsum() - self._widths) / self._widths).mean())

    def is_unlike(self, divergence: float, earlier: float, frames: int) -> bool:
        """Whether a batch's divergence is too far from the earlier ones' for conditions to be the same."""
        return (
            max(divergence, earlier)
            > 1.6 * min(divergence, earlier) + self._divergence / 2 + self._scene_divergence / frames
        )

    def benefit(self, divergence: float, frozen_doubt: float, scenes: float, usual: float) -> float:
        """The head start, in log confidence, that the adapted model gets in a trial. Under zero on clean input."""
        if self.has_statistics:
            clean = max(self._divergence + self._scene_divergence / max(scenes, 1), usual)
            signs = math.tanh(1.5 * (divergence - clean) / (clean + _FAINT_DIVERGENCE))
            # Warping leaves the early statistics as they were, and shows only as doubt about scene after scene.
            excess_doubt = frozen_doubt - 2 * self.doubt - 0.3 / math.sqrt(max(scenes, 1))
            return _MOST_BENEFIT * max(signs, min(4 * excess_doubt, 0.5) if scenes >= _ANSWERS else -1)
        error = math.sqrt(self.doubt / max(scenes, 1)) / 2
        return _MOST_BENEFIT * math.tanh(2 * (frozen_doubt - self.doubt - error) / self.doubt)


class Trials:
    """Frames that both models answered, before anything was learnt from them."""

    def __init__(self) -> None:
        self.count = 0.0
        self.lead = 0.0  # the adapted model's mean lead in log confidence
        self.recent_lead = 0.0
        self._square = 0.0
        self._finite = True
        self._served: deque[int] = deque(maxlen=3 * _ANSWERS)
        self._classes: deque[tuple[int, int]] = deque(maxlen=_ANSWERS)

    def add(self, frozen: Answer, adapted: Answer) -> None:
        if not math.isfinite(adapted.log_confidence):
            self._finite = False
            return
        lead = max(-2.0, min(adapted.log_confidence - frozen.log_confidence, 2.0))
        self.count = min(self.count + 1, _TRIALS)
        self.lead += (lead - self.lead) / self.count
        self.recent_lead += (lead - self.recent_lead) / 8
        self._square += (lead**2 - self._square) / self.count
        self._classes.append((frozen.class_id, adapted.class_id))

    def note_served(self, adapted: Answer) -> None:
        self._served.append(adapted.class_id)

    @property
    def error(self) -> float:
        """The standard error of `lead`, on the high side while there are few trials."""
        return math.sqrt((max(self._square - self.lead**2, 0) + 0.25 / (self.count + 1)) / (self.count + 1))

    @property
    def collapsed(self) -> bool:
        """The adapted model gives one class to every scene, few to those that the frozen model tells apart, or none."""
        if len(self._served) == self._served.maxlen and len(set(self._served)) == 1:
            return True
        if not self._finite or len(self._classes) < _ANSWERS:
            return not self._finite
        # The chance that two answers agree is one over the number of classes really in use.
        frozen, adapted = (((np.bincount(side) / _ANSWERS) ** 2).sum() for side in zip(*self._classes, strict=True))
        return bool(adapted > 2 * frozen + 0.15)

    def as_array(self) -> Array:
        return np.array([self.count, self.lead, self.recent_lead, self._square])

    def resume(self, saved: Array) -> None:
        if not (np.abs(saved) <= _TRIALS).all() or saved[0] < 0:  # a count, and means of leads that were clipped
            raise ValueError("its trials are impossible")
        self.count, self.lead, self.recent_lead, self._square = saved.tolist()


def prepare(calibration: Calibration) -> dict[str, Array]:
    """The statistics of clean frames, and the frozen model's doubt about them."""
    order = np.random.default_rng(0).permutation(count(calibration.frames))[:_CALIBRATION_FRAMES]
    with calibration.engine(Needs("statistics", 16)) as engine:
        source = engine.source_values, engine.source_statistics
        doubts, measured = [], []
        for batch in np.array_split(order, -(-len(order) // engine.plan.batch)):
            frames = take(calibration.frames, batch)
            doubts += [doubt(answer(logits[None])) for logits in engine.predict(frames, *source)["logits"]]
            has_statistics = engine.plan.level != "frozen"
            measured.append(engine.forward(frames, *source, record=False).measured if has_statistics else source[1])
    mean, var = np.array(measured, np.float32).mean(axis=0)
    summary = {"frames": len(order), "doubt": np.mean(doubts)}
    return {"auto/mean": mean, "auto/var": var} | {f"auto/{k}": np.array([v], np.float32) for k, v in summary.items()}
