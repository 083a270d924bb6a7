"""All that is known about one condition of a varied stream, such as fog or night."""

import math
from dataclasses import replace

from ..statistics import Weights
from .changes import Profile
from .comparisons import Comparisons
from .learning import AdaptedModel
from .reservoir import Reservoir
from .scenes import Scenes

_RECENT = 64  # answers


class VariedCondition:
    def __init__(self, profile: Profile, learnt: AdaptedModel) -> None:
        self.profile, self.learnt = profile, learnt
        self.known, self.reservoir, self.comparisons = Scenes(), Reservoir(), Comparisons()
        self.frames = 0
        self.scenes = self.cuts = 0.0  # the effective sample size, and the part of it that came after cuts
        self.uncertainty, self.answers = 0.0, 0  # the frozen model's mean, and of how many
        self.sign, self.is_open = 0.0, False  # the gate's verdict

    @property
    def weights(self) -> Weights | None:
        """The adapted model, if it is the one to answer."""
        return self.learnt.weights if self.is_open else None

    @property
    def adapted_confidence(self) -> float:
        return math.exp(min(self.comparisons.margin - self.uncertainty, 0))

    def note_frozen(self, uncertainty: float) -> None:
        self.answers = min(self.answers + 1, _RECENT)
        self.uncertainty += (uncertainty - self.uncertainty) / self.answers

    def retire(self) -> None:
        """Shrink to what is worth keeping in case the condition returns."""
        self.learnt, self.reservoir = replace(self.learnt.settle(), optimiser={}), Reservoir()
