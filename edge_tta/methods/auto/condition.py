"""All that is known about one condition, such as fog or night."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edge_tta_runtime.engine import Batch, Statistics
from edge_tta_runtime.info import Array, ModelInfo

from ..batches import count, take
from .changes import Profile
from .evidence import Answer, Trials
from .learning import Contrast, Learnt
from .scenes import Scenes

_RECENT = 64
_CHOOSY_SCENES = 48  # until then, every scene is needed for the statistics
_KEPT_SHARE = 0.7
_WITHIN_A_TAKE = 0.125


class Condition:
    def __init__(self, profile: Profile, learnt: Learnt) -> None:
        self.profile, self.learnt = profile, learnt
        self.scenes, self.trials = Scenes(), Trials()
        self.waiting: dict[int, Batch] = {}  # the newest frame of each admitted scene, oldest scene first
        self.age = 0  # frames
        self.admitted = 0  # scenes
        self.variety = 0.0  # how many unrelated scenes those are worth
        self.take = -1
        self.measured = 0  # how many were waiting at the last pass
        self.stale = False  # a frame has been admitted since
        self.frozen_doubt, self.doubts = 0.0, 0
        self._confidences: deque[float] = deque(maxlen=_RECENT)
        self._classes: deque[int] = deque(maxlen=_RECENT // 2)

    def note_doubt(self, doubt: float) -> None:
        self.doubts = min(self.doubts + 1, _RECENT)
        self.frozen_doubt += (doubt - self.frozen_doubt) / self.doubts

    def selects(self, given: Answer, classes: int, take: int) -> bool:
        """Whether a new scene is among the surer answers, and of a class that has not had more than its turn."""
        self._confidences.append(given.log_confidence)
        if self.admitted >= _CHOOSY_SCENES:
            surer = sum(other > given.log_confidence for other in self._confidences)
            if surer > _KEPT_SHARE * len(self._confidences):
                return False
        if classes and self._classes.count(given.class_id) >= max(4, 1.5 * (_RECENT // 2) / classes):
            return False
        # Movement makes new scenes of one subject. Within a take, only an answer that is new hints at a new subject.
        is_novel = given.class_id not in list(self._classes)[-max(1, classes // 2) :]
        self.variety += 1 if take != self.take or not classes else _WITHIN_A_TAKE * is_novel
        self.admitted, self.take = self.admitted + 1, take
        self._classes.append(given.class_id)
        return True

    def admit(self, scene: int, frame: Batch, room: int) -> None:
        self.waiting[scene] = {name: array.copy() for name, array in frame.items()}
        if len(self.waiting) > room:
            del self.waiting[next(iter(self.waiting))]
        self.stale = True

    def retire(self, room: int) -> None:
        """Shrink to what is worth keeping in case the condition returns."""
        self.learnt = replace(self.learnt, moments=None)
        if len(self.waiting) > room:
            self.learnt, self.waiting, self.measured, self.stale = self.learnt.settle(), {}, 0, False

    def state(self, source_values: Array) -> dict[str, Array]:
        learnt, profile = self.learnt, self.profile
        figures = [
            learnt.frames,
            learnt.divergence,
            self.admitted,
            self.scenes.count,
            self.frozen_doubt,
            self.doubts,
            self.age,
        ]
        state = {
            "values.offset": learnt.values - source_values,
            "adapted": np.array(learnt.statistics),
            "figures": np.array(figures, float),
            "profile": np.array([profile.mean, profile.var, np.full_like(profile.mean, profile.scenes)]),
            "trials": self.trials.as_array(),
            "sameness": np.array([self.admitted - self.variety]),
        }
        if learnt.contrast:
            state["contrast"] = np.append(learnt.contrast.mean, np.float32(learnt.contrast.log_gain))
        if self.waiting:
            state |= {f"frames/{name}": frames for name, frames in joined(list(self.waiting.values())).items()}
        return state

    def restore(self, state: Mapping[str, Array], info: ModelInfo, room: int) -> None:
        """On a condition that has learnt nothing yet."""
        if (
            not all(np.isfinite(array).all() for array in state.values())
            or min(*state["figures"], state["trials"][0]) < 0
        ):
            raise ValueError("it holds numbers that are out of range")
        frames, divergence, admitted, scenes, self.frozen_doubt, doubts, age = state["figures"].tolist()
        self.admitted, self.scenes.count, self.doubts, self.age = map(int, (admitted, scenes, doubts, age))
        self.variety = self.admitted - float(np.clip(state["sameness"].item(), 0, max(self.admitted - 1, 0)))
        self.profile.mean, self.profile.var, counts = state["profile"].reshape(3, len(self.profile.mean))
        self.profile.scenes = int(counts[0])
        self.trials.resume(state["trials"])
        contrast = state.get("contrast")
        if contrast is not None and contrast.shape != (sum(layer.channels for layer in info.batch_norms[:1]) + 1,):
            raise ValueError(f"'contrast' has the wrong shape, {contrast.shape}")
        self.learnt = replace(
            self.learnt,
            values=self.learnt.values + state["values.offset"],
            statistics=Statistics(*state["adapted"].reshape(2, len(self.learnt.statistics.mean))),
            frames=frames,
            divergence=divergence,
            contrast=None if contrast is None else Contrast(float(contrast[-1]), contrast[:-1]),
        ).settle()
        saved = {key.removeprefix("frames/"): array for key, array in state.items() if key.startswith("frames/")}
        if saved and {name: array.shape[1:] for name, array in saved.items()} != {s.name: s.shape for s in info.inputs}:
            raise ValueError("its frames have the wrong shape")
        for index in range(count(saved) if saved else 0):
            self.admit(-1 - index, take(saved, slice(index, index + 1)), room)
        self.measured, self.stale = len(self.waiting), False


def joined(frames: list[Batch]) -> dict[str, Array]:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
