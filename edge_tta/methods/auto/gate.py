"""The verdict on a whole condition: whether the adapted model is, on the whole, the better one."""

from __future__ import annotations

import math
from collections.abc import Callable

from .condition import Condition
from .evidence import Answer, Reference, doubt

_LEAST_TRIALS = 8  # for trials alone to open the gate
_FEW_SCENES, _MANY_SCENES = 8, 64
_LEAST_LEAD = 0.12  # in log confidence
_STEPS_ALLOWANCE = 0.05
_ABOVE_OPENING, _MOST_OPENING = 1.25, 0.55
_UNMISTAKABLE = 0.7  # a divergence that content alone does not reach
_CLEAR_WIN, _GUESS = 0.2, 0.15  # in log confidence, and a confidence
_REPORTED_AFTER = 32  # frames for which a verdict must stand


class Gate:
    def __init__(self, reference: Reference, masks: bool, event: Callable[[str, str], None]) -> None:
        self._reference, self._masks, self._event = reference, masks, event
        self.is_open = False
        self.opening: float | None = None  # the divergence of the first view
        self.benefit = 0.0  # above zero where there are signs of shift
        self.is_contested = False  # the adapted model may win a scene, even if the gate is shut
        self._head_start = self._handicap = self._wariness = 0.0
        self._reported, self._unreported_frames = False, 0

    def prefers(self, adapted: Answer, frozen: Answer) -> bool:
        """Whether the adapted model wins a trial. Its head start shrinks against an answer that is sure of itself."""
        head_start = self._head_start * (math.sqrt(doubt(frozen)) if self._head_start > 0 else 1)
        # A scene or two may only look shifted, as bare asphalt looks faint. The win must be clear, and not a guess.
        head_start += self._wariness * (min(head_start, self._handicap - _CLEAR_WIN) - head_start)
        return math.exp(adapted.log_confidence + head_start) > max(
            math.exp(frozen.log_confidence), self._wariness * _GUESS
        )

    def review(self, condition: Condition, at_home: float) -> None:
        """Open on signs of shift unless trials speak against it; without them, only if trials clearly speak for it."""
        learnt, trials = condition.learnt, condition.trials
        scenes = min(condition.variety, learnt.frames if self._reference.has_statistics else condition.doubts)
        if self.opening is None and learnt.frames:
            self.opening = learnt.divergence
        at_home *= not self._masks
        usual = at_home * min(_ABOVE_OPENING * (self.opening or 0), _MOST_OPENING)
        self.benefit = self._reference.benefit(
            learnt.divergence, 0 if at_home else condition.frozen_doubt, scenes, usual
        )
        # New statistics take away false confidence, so they need the allowance. Steps alone should show their worth.
        allowance = self.benefit if self._reference.has_statistics else min(self.benefit, _STEPS_ALLOWANCE)
        signs = max(allowance, 0)
        caution = (0.5 if self.is_open else 2.0) * (1 - 2 * signs) * trials.error
        # Steps make a model a little surer even of clean frames, so where the statistics show nothing that is no proof.
        if self._reference.has_statistics and condition.variety >= _MANY_SCENES:
            caution += max(_LEAST_LEAD - signs, 0)
        tried = min(trials.count, condition.variety) >= _LEAST_TRIALS and not (self._masks or at_home)
        self.is_open = learnt.frames > 0 and (signs > 0 or tried) and trials.lead + signs > caution
        self.is_contested = self.is_open or signs > 0
        # Where most scenes came of movement, the rest are more likely to be of the same subject too.
        enough = _FEW_SCENES * min(max(condition.admitted / max(condition.variety, 1) - 0.5, 1), 4)
        few = min(max(enough - scenes, 0) / (enough - 2), 1)
        self._wariness = max(few, at_home) if learnt.divergence < _UNMISTAKABLE else 0.0
        self._handicap = 0.5 * min(trials.recent_lead, 0)
        self._head_start = allowance + (0.1 if self.is_open and trials.lead > 0 else -0.1) + self._handicap

        self._unreported_frames = 0 if self.is_open == self._reported else self._unreported_frames + 1
        if self._unreported_frames >= _REPORTED_AFTER:
            self._reported = self.is_open
            if self.is_open:
                self._event("shift", "the input has shifted, and the adapted model answers")
            else:
                self._event("clear", "adaptation shows no gain, so the frozen model answers")
