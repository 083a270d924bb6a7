"""The frames that wait to be learnt from."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.engine import Batch
from edge_tta_runtime.info import Array

BATCHES = 3  # that may wait, so that a batch from footage spans many scenes
_LEAST_SCENE = 0.25  # what must have passed since the last frame that was admitted
_RANKED = 64  # answers


class Waiting(NamedTuple):
    frame: Batch
    found: Hashable
    scenes: float  # what it counts for


def joined(waiting: Sequence[Waiting]) -> dict[str, Array]:
    return {name: np.concatenate([each.frame[name] for each in waiting]) for name in waiting[0].frame}


def _fill(waiting: Sequence[Waiting], batch: int) -> bool:
    return len(waiting) >= BATCHES * batch or sum(each.scenes for each in waiting) >= batch


class Reservoir:
    def __init__(self) -> None:
        self.waiting: list[Waiting] = []
        self.measured = 0  # how many were waiting at the last pass
        self._unadmitted = 0.0  # scenes
        self._uncertainties: deque[float] = deque(maxlen=_RANKED)

    def offer(self, new: Waiting, uncertainty: float, share: float, batch: int) -> None:
        """Admit a copy of the frame, if it is among the surest `share` of recent ones.

        That is EATA's filter, by rank and not by a threshold, so that it suits any number of classes. The class plays
        no part: on a line where nearly all parts pass, the rare answers are the likeliest to be wrong.
        """
        self._unadmitted += new.scenes
        if self._unadmitted < _LEAST_SCENE:
            return
        self._uncertainties.append(uncertainty)
        if sum(other < uncertainty for other in self._uncertainties) <= share * len(self._uncertainties):
            copy = {name: array.copy() for name, array in new.frame.items()}
            self.waiting.append(Waiting(copy, new.found, min(self._unadmitted, 1.0)))
            self._unadmitted = 0.0
            if _fill(self.waiting[1:], batch):  # learning has had no turn
                del self.waiting[0]
                self.measured = min(self.measured, len(self.waiting) - 1)

    def is_full(self, batch: int) -> bool:
        return _fill(self.waiting, batch)

    def sample(self, batch: int) -> list[Waiting]:
        """Frames from evenly spaced times."""
        places = np.linspace(0, len(self.waiting) - 1, min(len(self.waiting), batch)).round().astype(int)
        return [self.waiting[place] for place in places]

    def remove(self, used: Sequence[Waiting]) -> None:
        self.waiting = [each for each in self.waiting if not any(each is other for other in used)]
        self.measured = len(self.waiting)
