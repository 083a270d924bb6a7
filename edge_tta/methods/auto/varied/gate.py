"""Whether the adapted model answers. It must be surer than the frozen one, less what a plain shift excuses."""

from __future__ import annotations

from ....tasks import Task
from ..config import Config
from .condition import Condition
from .evidence import Reference

_SCENES_OF_A_CLASS = 3  # what a run of one class is worth, however long it is
_ENOUGH_ANSWERS = 4  # to tell such a run by


class Gate:
    def __init__(self, task: Task, reference: Reference, config: Config) -> None:
        self._task, self._reference, self._config = task, reference, config
        self.knows_camera = reference.is_calibrated  # clean frames of this camera are known to look as they should

    def clean_divergence(self, condition: Condition) -> float:
        """The most that clean frames would show, given how many different things they have been of."""
        config, reference, comparisons = self._config, self._reference, condition.comparisons
        moved = condition.scenes - condition.cuts
        # Footage of one camera shares that camera's look, which only a long run of it can tell from a shift.
        scenes = condition.cuts + moved * (1 if self.knows_camera else config.movement)
        if not self._task.dense and comparisons.answers >= _ENOUGH_ANSWERS:
            scenes = min(scenes, _SCENES_OF_A_CLASS * max(comparisons.adapted_classes, comparisons.frozen_classes))
        many = config.clean_divergence / (2 if reference.is_calibrated or reference.is_borrowed else 1)
        return many + config.scene_divergence / max(min(scenes, condition.learnt.frames), 1)

    def sign(self, condition: Condition) -> float:
        """From 0, where there is no sign of a shift, to 1."""
        reference = self._reference
        excess = condition.uncertainty - reference.uncertainty
        if reference.moments is None:  # all that shows is that the frozen model has grown less sure
            error = (reference.uncertainty / max(condition.scenes, 1)) ** 0.5
            sign = (excess - error) / reference.uncertainty
        elif reference.is_borrowed and excess <= 0:  # the borrowed moments may be the shifted ones
            sign = 0.0
        else:
            sign = (condition.learnt.divergence - self.clean_divergence(condition)) / self._config.plain_divergence
        return min(max(sign, 0.0), 1.0)

    def review(self, condition: Condition) -> None:
        config, reference, comparisons = self._config, self._reference, condition.comparisons
        least = config.least_margin * (1 + condition.uncertainty)
        # New statistics take away false confidence, so they are excused some loss of it. Steps alone must show a gain.
        allowance = least
        if reference.moments is not None:
            allowance = max(condition.uncertainty - reference.uncertainty, 0)
            allowance += config.trusted_allowance * (reference.is_calibrated or self._task.dense)
            allowance += comparisons.regained_classes(self._task.info.classes)
        condition.sign = self.sign(condition)
        evidence = comparisons.margin + condition.sign * allowance - least
        error = comparisons.error(condition.scenes)
        # Without a sign of shift, nothing but the comparisons speaks for it, so they are held to more.
        needed = -error if condition.is_open else (2 - 1.5 * condition.sign) * error
        condition.is_open = comparisons.count > 0 and evidence > needed
