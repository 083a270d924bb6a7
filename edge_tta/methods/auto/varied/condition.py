"""All that is known about one condition of a varied stream, such as fog or night."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch, Statistics
from edge_tta_runtime.info import Array, ModelInfo

from ...batches import count, take
from ..statistics import Weights
from .changes import Profile
from .comparisons import Comparisons
from .learning import Contrast, Learnt
from .scenes import Scenes

_RECENT = 64
_CHOOSY_SCENES = 48  # until then, every scene is needed for the statistics


class Waiting(NamedTuple):
    frame: Batch
    found: Hashable
    scenes: float  # what it counts for


class Condition:
    def __init__(self, profile: Profile, learnt: Learnt) -> None:
        self.profile, self.learnt = profile, learnt
        self.known, self.comparisons = Scenes(), Comparisons()
        self.waiting: list[Waiting] = []
        self.measured = 0  # how many were waiting at the last pass
        self.frames = 0
        self.scenes = self.cuts = 0.0  # the effective sample size, and the part of it that came after cuts
        self.uncertainty, self.answers = 0.0, 0  # the frozen model's mean, and of how many
        self.sign, self.is_open = 0.0, False  # the gate's verdict
        self._uncertainties: deque[float] = deque(maxlen=_RECENT)

    def note_frozen(self, uncertainty: float) -> None:
        self.answers = min(self.answers + 1, _RECENT)
        self.uncertainty += (uncertainty - self.uncertainty) / self.answers

    def is_reliable(self, uncertainty: float, share: float) -> bool:
        """EATA's filter, by rank and not by a threshold, so that it suits any number of classes."""
        self._uncertainties.append(uncertainty)
        surer = sum(other < uncertainty for other in self._uncertainties)
        return self.scenes < _CHOOSY_SCENES or surer <= share * len(self._uncertainties)

    def retire(self) -> None:
        """Shrink to what is worth keeping in case the condition returns."""
        self.learnt, self.waiting, self.measured = replace(self.learnt.settle(), optimiser={}), [], 0

    def state(self, frozen: Weights) -> dict[str, Array]:
        learnt, profile = self.learnt, self.profile
        figures = [learnt.frames, learnt.divergence, self.scenes, self.cuts, self.uncertainty, self.answers, self.frames]
        state = {
            "values.offset": learnt.weights.values - frozen.values,
            "adapted": np.array(learnt.weights.statistics),
            "condition": np.array([*figures, self.is_open], float),
            "profile": np.array([profile.mean, profile.var, np.full_like(profile.mean, profile.scenes)]),
            "comparisons": self.comparisons.as_array(),
        }
        if learnt.contrast:
            state["contrast"] = np.append(learnt.contrast.mean, np.float32(learnt.contrast.log_gain))
        if self.waiting:
            state |= {f"frames/{name}": frames for name, frames in joined(self.waiting).items()}
        return state

    def restore(self, state: Mapping[str, Array], info: ModelInfo, room: int) -> None:
        """On a condition that has learnt nothing yet."""
        if state["condition"].min() < 0:
            raise ValueError("it holds numbers that are out of range")
        frames, divergence, self.scenes, self.cuts, self.uncertainty, *counts = state["condition"].tolist()
        self.answers, self.frames, self.is_open = int(counts[0]), int(counts[1]), bool(counts[2])
        self.profile.mean, self.profile.var, scenes = state["profile"].reshape(3, len(self.profile.mean))
        self.profile.scenes = float(scenes[0])
        self.comparisons.resume(state["comparisons"])
        contrast, (values, statistics) = state.get("contrast"), self.learnt.weights
        if contrast is not None and contrast.shape != (sum(layer.channels for layer in info.batch_norms[:1]) + 1,):
            raise ValueError(f"'contrast' has the wrong shape, {contrast.shape}")
        statistics = Statistics(*state["adapted"].reshape(2, len(statistics.mean)))
        self.learnt = replace(
            self.learnt,
            weights=Weights(values + state["values.offset"], statistics),
            frames=frames,
            divergence=divergence,
            contrast=None if contrast is None else Contrast(float(contrast[-1]), contrast[:-1]),
        ).settle()
        saved = {key.removeprefix("frames/"): array for key, array in state.items() if key.startswith("frames/")}
        if saved and {name: array.shape[1:] for name, array in saved.items()} != {s.name: s.shape for s in info.inputs}:
            raise ValueError("its frames have the wrong shape")
        places = range(min(count(saved), room - 1) if saved else 0)
        self.waiting = [Waiting(take(saved, slice(index, index + 1)), index, 1.0) for index in places]
        self.measured = len(self.waiting)


def migrated(state: Mapping[str, Array]) -> dict[str, Array]:
    """A state that edge-tta 0.1 saved, in today's keys. Its weights and its profile mean what they did."""
    frames, divergence, admitted, _, doubt, doubts, age = state["figures"].tolist()
    scenes = admitted - float(np.clip(state.get("sameness", np.zeros(1)).item(), 0, max(admitted - 1, 0)))
    comparisons, margin, _, square = state["trials"].tolist()
    uncertainty = -np.log1p(-min(doubt, 0.999))
    figures = [frames, divergence, scenes, scenes, uncertainty, doubts, age, state["verdicts"][0]]
    return {**state, "condition": np.array(figures, float), "comparisons": np.array([comparisons, margin, square])}


def joined(waiting: list[Waiting]) -> dict[str, Array]:
    return {name: np.concatenate([each.frame[name] for each in waiting]) for name in waiting[0].frame}
