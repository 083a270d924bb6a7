"""Whether the adapted model answers. It must be surer than the frozen one, less what a plain shift excuses."""

import math

from ....tasks import Task
from ..config import Config
from .condition import VariedCondition
from .evidence import Reference

_ENOUGH_ANSWERS = 4  # to tell a run of one class by
_OVERTURNING_ANSWERS, _OVERTURNING_RANGE = 16, 0.15


def _clipped(share: float) -> float:
    return min(max(share, 0.0), 1.0)


class Gate:
    def __init__(self, task: Task, reference: Reference, config: Config) -> None:
        self._task, self._reference, self._config = task, reference, config
        self.knows_camera = reference.is_calibrated  # clean frames of this camera are known to look as they should
        self.experience = 0.0  # scenes, under whatever conditions

    def note_scene(self, weight: float) -> None:
        """Movement counts for half as much as usual, since it may well be of one subject."""
        self.experience += 1 if weight == 1 else weight / 2

    @property
    def _is_experienced(self) -> bool:
        return self.experience >= self._config.opening_scenes

    def clean_divergence(self, condition: VariedCondition) -> float:
        """The most that clean frames would show, given how many different things they have been of."""
        config, reference, comparisons = self._config, self._reference, condition.comparisons
        moved = condition.scenes - condition.cuts
        # Footage of one camera shares that camera's look, which only a long run of it can tell from a shift.
        scenes = max(condition.cuts + moved * config.movement, moved * self.knows_camera)
        if not self._task.dense and comparisons.answers >= _ENOUGH_ANSWERS:
            scenes = min(scenes, config.class_scenes * max(comparisons.adapted_classes, comparisons.frozen_classes))
        scenes = max(min(scenes, condition.learnt.frames), 1) if self._is_experienced else 1
        many = config.clean_divergence / (2 if reference.is_calibrated or reference.is_borrowed else 1)
        return many + config.scene_divergence / scenes

    def sign(self, condition: VariedCondition) -> float:
        """From 0, where there is no sign of a shift, to 1."""
        reference = self._reference
        excess = condition.uncertainty - reference.uncertainty
        if reference.moments is None:  # all that shows is that the frozen model has grown less sure
            error = math.sqrt(reference.uncertainty / max(condition.scenes, 1))
            return _clipped((excess - error) / reference.uncertainty) * self._is_experienced
        if reference.is_borrowed and excess <= 0:  # the borrowed moments may be the shifted ones
            return self._overturning(condition)
        divergence = condition.learnt.divergence - self.clean_divergence(condition)
        return max(_clipped(divergence / self._config.plain_divergence), self._overturning(condition))

    def _overturning(self, condition: VariedCondition) -> float:
        """From 0 to 1: how plainly the frozen model is sure of a few classes that do not survive new statistics."""
        comparisons = condition.comparisons
        if self._task.dense:  # a frame holds many classes, so its content overturns less, and a few frames show it
            excess = comparisons.changed - self._config.overturned * 0.4
            return _clipped(excess / _OVERTURNING_RANGE) * (
                self._is_experienced and condition.scenes >= _ENOUGH_ANSWERS
            )
        is_enough = min(comparisons.answers, condition.scenes) >= _OVERTURNING_ANSWERS
        if not is_enough or comparisons.adapted_classes <= comparisons.frozen_classes:
            return 0.0
        excess = comparisons.overturned - self._config.overturned - 0.5 / math.sqrt(comparisons.count)
        return _clipped(excess / _OVERTURNING_RANGE)

    def _allowance(self, condition: VariedCondition, least: float) -> float:
        """New statistics take away false confidence, so under a shift they are excused some loss of it.

        That needs a sign that the frozen model is failing. While the two mostly agree, it is not.
        """
        config, reference, comparisons = self._config, self._reference, condition.comparisons
        if reference.moments is None:
            return least
        if self._task.dense:  # mean confidence is that of the large, easy regions, and says little
            return config.trusted_allowance * self._overturning(condition)
        doubt = min(max(condition.uncertainty - reference.uncertainty, 0), config.doubt_allowance)
        doubt *= _clipped(comparisons.changed / config.least_changed - 1)
        regained = comparisons.regained_classes(self._task.info.classes, math.exp(-condition.uncertainty))
        distrust = config.trusted_allowance * self._overturning(condition)
        return least * reference.is_calibrated + doubt + config.regained_classes * regained + distrust

    def review(self, condition: VariedCondition) -> None:
        config, comparisons = self._config, condition.comparisons
        condition.sign = self.sign(condition)
        least = config.least_margin * (1 + condition.uncertainty / 2)
        allowance = self._allowance(condition, least)
        # A model that is only guessing grows surer by guessing fewer classes, and that is no gain.
        lost = max(math.log(comparisons.frozen_classes / comparisons.adapted_classes), 0)
        lost *= config.lost_classes * (1 - condition.adapted_confidence) * (not self._task.dense)
        evidence = comparisons.margin - lost + condition.sign * allowance - least
        error = comparisons.error(condition.scenes)
        # Without a sign of shift, nothing but the comparisons speaks for it, so they are held to more.
        needed = -error if condition.is_open else (1.5 - condition.sign) * error
        # Steps make a model surer of clean frames too: a margin alone counts only while the frozen one is in doubt.
        is_in_doubt = condition.scenes >= 4 and condition.uncertainty > 2 * self._reference.uncertainty
        is_eligible = comparisons.count > 0 and (condition.sign > 0 or (self._is_experienced and is_in_doubt))
        was_open, condition.is_open = condition.is_open, is_eligible and evidence > needed
        if was_open and not condition.is_open:
            comparisons.renew()
