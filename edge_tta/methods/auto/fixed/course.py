"""What becomes of a new condition: it is compared with the clear view, and perhaps rehearsed."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from edge_tta_runtime.info import Array, Input

from ....tasks import Task
from ...base import Method
from ..config import Config
from ..statistics import Weights
from .conditions import FixedCondition
from .imitation import Imitation
from .lessons import Lessons
from .pictures import decoded, encoded
from .rehearsal import REMEMBERED_BYTES, Marks, Rehearsal
from .scene import Scene
from .view import MOST_KEPT, ClearView

FEWEST_KEYFRAMES = 4
_BACKGROUND_FRAMES, _STRIDE = 5, 6  # frames that a background is made of, and how far apart the recent ones are
_LIBRARY_BYTES = 5 << 20  # Pillow's filters and JPEG codec, and NumPy's transforms
_FITTING, _STEPPING = 12, 6  # pictures that are alive at once; a step also holds the gradient of an output


class Finding(NamedTuple):
    """`elsewhere`: the clear view is not to be seen. `clearer`: this should replace it. `clear`: this is as good."""

    kind: Literal["elsewhere", "clearer", "clear", "harmless", "rehearsed"]
    weights: Weights | None = None
    scores: tuple[float, float] = (0.0, 0.0)


class Course:
    """It gathers a few frames, and then works in short jobs. The cameras of a process have one course between them."""

    @staticmethod
    def bytes_for(spec: Input, task: Task) -> int:
        """Besides that gradient."""
        pictures = max(_FITTING * spec.frame_bytes - 4 * math.prod(task.shape), _STEPPING * spec.frame_bytes)
        return _LIBRARY_BYTES + pictures + REMEMBERED_BYTES + MOST_KEPT // 4 * task.target_bytes

    def __init__(
        self, method: Method, config: Config, view: ClearView, condition: FixedCondition, known: Weights | None
    ):
        """`known` weights may be a better start than the frozen ones."""
        self.method, self.condition, self._config, self._view, self._known = method, condition, config, view, known
        self._recent: list[Array] = []
        self._jobs = self._findings(self._recent, int(method.context.rng.integers(2**31)))
        self._frames = 0
        self.take_up: Callable[..., None] | None = None  # its camera's, for findings, once it has its frames
        self.idle = 0  # frames since its camera last saw its condition, whichever camera they were of
        self.steps, self.seconds = 0, 0.0

    def is_ready(self, image: Array) -> bool:
        """Shown each frame of its condition, it says whether it has enough of them."""
        is_ready = self._frames > (_BACKGROUND_FRAMES - 1) * _STRIDE
        if not (is_ready or self._frames % _STRIDE):
            self._recent.append(self._view.window.picture(image).copy())
        self._frames, self.idle = self._frames + 1, 0
        return is_ready

    def release(self) -> None:
        """Its generator refers to it, so its pictures would otherwise wait for the garbage collector."""
        self._jobs, self._recent = iter(()), []

    def job(self) -> Finding | str | None:
        """It gives "over" at the end."""
        start = time.perf_counter()
        finding = next(self._jobs, "over")
        self.seconds += time.perf_counter() - start
        return finding

    def _is_worse(self, imitation: Imitation, lessons: Lessons, rehearsal: Rehearsal, sure_then: float) -> bool:
        """Between two pictures that are about as good, the older answers may be the wrong ones."""
        config = self._config
        # Only a far worse picture can account for much detail that is not found again. Else a thing has been taken
        # away, and rehearsal would teach the model to see it still.
        harm = imitation.cast - imitation.clarity - config.missing_detail * (1 - imitation.match) - config.least_harm
        if harm > config.clarity:  # a model can be sure and wrong, so its confidence decides only the near cases
            return True
        sure_now = rehearsal.confidence(map(imitation.relit, lessons.held()), rehearsal.frozen)
        doubt = config.confidence_weight * (sure_then - sure_now)
        return harm + min(doubt, 2 * config.clarity) > 0

    def _findings(self, recent: list[Array], seed: int) -> Iterator[Finding | None]:
        config, keyframes = self._config, self._view.keyframes
        places = np.linspace(0, len(keyframes) - 1, _BACKGROUND_FRAMES).astype(int)
        frames = [decoded(keyframes[place].jpeg) for place in places]
        then = Scene.of(frames, frames[-1])
        del frames
        imitation = Imitation(then, recent, config.smudges)
        if not imitation.is_matched or imitation.clarity > config.clarity:
            yield Finding("clearer" if imitation.is_matched else "elsewhere")
            return
        live = [encoded(picture, 95) for picture in recent]
        recent.clear()
        del then
        yield None

        def sure_of_live_frames(weights: Weights) -> float:
            return rehearsal.confidence(map(decoded, live), weights)

        lessons = Lessons(keyframes, imitation, config, seed)
        rehearsal = Rehearsal(self.method, config, self._view.window, lessons)
        sure_then = float(np.mean(rehearsal.clear_confidences))
        untaught = Finding("clear" if imitation.cast - imitation.clarity < config.clarity else "harmless")
        has_answers = max(rehearsal.clear_confidences) > config.least_confidence
        is_due = has_answers and self._is_worse(imitation, lessons, rehearsal, sure_then)
        if not is_due or (before := rehearsal.examine(rehearsal.frozen)).agreement > 1 - config.least_gain:
            yield untaught
            return
        least_sure = min(sure_of_live_frames(rehearsal.frozen), sure_then) - config.live_slack
        yield None

        def passes(weights: Weights, marks: Marks) -> bool:
            # Agreement on so few lessons is coarse, so a loss that has halved is evidence too.
            needed = config.least_gain if marks.loss > before.loss / 2 else 0
            # Lessons flatter a model that was trained on their like, so it must not have lost its way on real frames.
            return marks.agreement > before.agreement + needed and sure_of_live_frames(weights) >= least_sure

        has_passed = False
        for best in rehearsal.improve(before, self._known):
            self.steps = rehearsal.steps
            if best and passes(*best):
                has_passed = True
                yield Finding("rehearsed", best[0], (before.agreement, best[1].agreement))
            else:
                yield None
        if not has_passed:
            yield untaught
