"""Following a fixed view through its conditions: which is clear, which are rehearsed, and which holds now."""

import math
import zlib
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from edge_tta_runtime.engine import Statistics
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.screened import is_finite

from ....preprocess.geometry import Geometry
from ...base import Method
from ..config import Config
from ..glance import SPREAD, Glance
from ..news import News
from ..statistics import Weights
from .conditions import Descriptor, FixedCondition, distance
from .course import FEWEST_KEYFRAMES, Course, Finding
from .view import ClearView, Window

_WINDOW = 12  # frames from which a condition is first known
_SLOWER = 4  # times as long, for a second look
_ESTABLISHED = 80  # frames; a view that has been seen for fewer may be only a shot of a film
_ABANDONED = 64  # frames after which a course whose condition has gone gives way
_PLAIN = 2.0  # the distance between signatures from which a change is plain to see
_LEAST_SIDE = 64  # pixels
_DETAIL, _BRIGHTNESS = 1, 6  # entries of a signature


class FixedCamera:
    @staticmethod
    def suits(info: ModelInfo) -> bool:
        spec = info.inputs[0]
        is_picture = spec.kind == "image" and spec.shape[2] in (1, 3) and min(spec.shape[:2]) >= _LEAST_SIDE
        return is_picture and len(info.inputs) == 1

    def __init__(self, method: Method, config: Config, news: News) -> None:
        self._method, self._config, self._news = method, config, news
        self._view: ClearView | None = None
        self._conditions: list[FixedCondition] = []  # the first is the one in which the clear view was taken
        self._recent: deque[Descriptor] = deque(maxlen=_WINDOW * _SLOWER)
        self._signature: Array = np.zeros(len(SPREAD))  # a moving average
        self._nearest: FixedCondition | None = None  # of those that show the frame's view
        self._served: Weights | None = None
        self._announced: FixedCondition | None = None
        self._frames = self._run = self._elsewhere = 0

    @property
    def is_watching(self) -> bool:
        """Whether the frame shows a view that is known to be fixed."""
        nearest = self._nearest
        if nearest is None:
            return False
        return max(nearest.frames, 0 if nearest.is_elsewhere else self._conditions[0].frames) >= _ESTABLISHED

    @property
    def is_clear(self) -> bool:
        """Whether the frame shows the clear view, and that has proved better than another condition."""
        worse = (each.examined_at and not (each.is_clear or each.is_elsewhere) for each in self._conditions)
        return self._nearest is not None and self._nearest.is_clear and any(worse)

    def weights(self, seen: Glance) -> Weights | None:
        """What has been rehearsed for this frame's view and condition. One frame decides, so the way back is quick."""
        frame = Descriptor.of(seen)
        self._recent.append(frame)
        self._signature = self._signature + max(0.2, 1 / len(self._recent)) * (frame.signature - self._signature)
        gaps = [(distance(frame.signature, each.signature), each) for each in self._conditions if each.shows(frame)]
        gap, nearest = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
        self._run, self._nearest = self._run + 1 if nearest is self._nearest else 1, nearest
        is_near = nearest is not None and gap < self._config.reach * distance(frame.signature, nearest.clear)
        self._served = nearest.weights if nearest is not None and is_near else None
        return self._served

    def _covers(self, condition: FixedCondition, signature: Array) -> bool:
        """Far from the clear view, a step of one size matters less."""
        radius = max(self._config.radius, distance(condition.signature, condition.clear) / 3)
        return distance(signature, condition.signature) < radius

    def learn(self, image: Array, logits: Any) -> None:
        """From the frame that `weights` was last asked about, and the answer that it got."""
        self._frames += 1
        present, frame = self._nearest, self._recent[-1]
        is_plainly_other = present is None or distance(frame.signature, present.signature) > _PLAIN
        if present is None or not self._covers(present, self._signature):
            present = self._newcomer()
        if present is not None:
            present.note(frame)
            self._announce(present)
            self._follow(present, image)
            if present.is_clear and not is_plainly_other and self._served is None:
                self._keep(present, image, logits)
        self._attend(image)

    def _newcomer(self) -> FixedCondition | None:
        if len(self._recent) < _WINDOW or self._frames % 3:
            return None
        recent, nearest = list(self._recent), self._nearest
        new = FixedCondition.of(recent[-_WINDOW:])
        # Parts that fill the view move the signature too, so that it settles only over a good many of them.
        if new is None and nearest is None and len(recent) == _WINDOW * _SLOWER:
            new = FixedCondition.of(recent[_SLOWER - 1 :: _SLOWER])
        if new is None or (nearest is not None and self._covers(nearest, new.signature)):
            return None
        if self._conditions:
            new.clear = self._conditions[0].signature
        if nearest is not None and self._served is not None:  # until its own course shows otherwise
            new.weights, new.scores = self._served, nearest.scores
        if len(self._conditions) > self._config.remembered:
            self._conditions.remove(min(self._conditions[1:], key=lambda each: (bool(each.weights), each.frames)))
        self._conditions.append(new)
        self._run, self._nearest = _WINDOW, new
        return new

    def _announce(self, present: FixedCondition) -> None:
        earlier = self._announced
        if self._run < _WINDOW // 2 or (earlier and distance(earlier.signature, present.signature) < _PLAIN):
            return
        self._announced = present
        if earlier and self._conditions[0].frames >= _ESTABLISHED and not earlier.is_elsewhere:
            self._news.change(present.frames > 2 * _WINDOW)

    def _follow(self, present: FixedCondition, image: Array) -> None:
        """Take the present condition for the clear view, or begin its course, if either is due."""
        view, context = self._view, self._method.context
        self._elsewhere = self._elsewhere + 1 if present.is_elsewhere else 0
        if view is None or len(view.keyframes) < FEWEST_KEYFRAMES:
            if present.weights is None and not (view and present.is_clear):  # one that needed rehearsal is not clear
                self._adopt(present, Window.of(image, self._method.engine.info.inputs[0]))
        elif present.is_elsewhere:
            if self._elsewhere > min(view.frames, self._config.patience):
                self._adopt(present, Window.of(image, view.window.spec))
        elif not present.is_clear and view.frames >= 2 * present.examined_at:  # there may be more to teach by now
            course = context.shared.get("course")
            if course is None or course.idle > _ABANDONED or self._supersedes(present, course):
                rehearsed = [each for each in self._conditions if each.weights]
                known = min(rehearsed, key=lambda each: distance(each.signature, present.signature), default=present)
                if course is not None:
                    course.release()
                context.shared["course"] = Course(self._method, self._config, view, present, known.weights)
            elif course.take_up and course.method.context is not context:  # a camera that waits lends its turns
                self._news.learn(course.job, partial(course.take_up, course), 2.0)

    def _supersedes(self, present: FixedCondition, course: Course) -> bool:
        is_ours = course.method.context is self._method.context
        return is_ours and course.condition is not present and self._run >= _WINDOW

    def _adopt(self, condition: FixedCondition, window: Window) -> None:
        """Take `condition` for the clear view. What has been rehearsed stays."""
        rehearsed = [each for each in self._conditions if each.weights and each is not condition]
        self._view, self._conditions, self._elsewhere = ClearView(window), [condition, *rehearsed], 0
        condition.is_clear, condition.is_elsewhere, condition.weights = True, False, None
        condition.clear = condition.signature
        del self._conditions[1 + self._config.remembered :]

    def _keep(self, present: FixedCondition, image: Array, logits: Any) -> None:
        view, task = self._view, self._method.task
        if view is None:
            return
        view.frames += 1
        if view.frames == _ESTABLISHED:
            self._method.context.event("view", "a fixed view was taken as the clear one")
        if not view.frames % view.stride and is_finite(logits):
            found = sorted(set(task.found(task.result(logits, Geometry.whole(*image.shape[1::-1])))))
            answer, first = zlib.crc32(repr(found).encode()), self._conditions[0].signature
            # The first minutes of a slow fog or dusk pass for clear, but must not fill the places of better frames.
            is_typical = distance(self._signature, present.signature) < self._config.radius / 2
            is_dull = (first - present.signature)[_DETAIL] * SPREAD[_DETAIL] > self._config.clarity
            if not is_dull and (is_typical or view.lacks(answer)):
                view.offer(view.window.picture(image), answer)

    def _attend(self, image: Array) -> None:
        course = self._method.context.shared.get("course")
        if course is None:
            return
        course.idle += 1
        if course.method is self._method and course.condition is self._nearest and course.is_ready(image):
            course.take_up = self._take_up
            self._news.learn(course.job, partial(self._take_up, course), 2.0)

    def _take_up(self, course: Course, finding: Finding | str | None) -> None:
        condition, view, shared = course.condition, self._view, self._method.context.shared
        if finding is None or view is None or shared.get("course") is not course:
            return
        if isinstance(finding, str):
            del shared["course"]
            condition.examined_at = view.frames
            if condition.weights is not None:
                self._news.rehearsed(*condition.scores, course.steps, course.seconds)
        elif finding.kind == "clearer":
            shared.pop("course").release()
            self._adopt(condition, view.window)
            for other in self._conditions:  # they had a worse teacher
                other.examined_at = _ESTABLISHED // 2
        elif finding.kind == "elsewhere":
            condition.is_elsewhere = condition.weights is None  # else it is the same view, in a still denser fog
        else:
            condition.is_clear = finding.kind == "clear"
            condition.weights, condition.scores = finding.weights, finding.scores
            if condition.weights is not None:
                self._news.scores(*condition.scores)

    def conditions(self) -> list[tuple[str, Array, Statistics]]:
        def words(condition: FixedCondition) -> str:
            shift = np.exp((condition.signature - condition.clear) * SPREAD)
            return "{:.0%} of the clear view's brightness and {:.0%} of its detail; rehearsal {:.0%} to {:.0%}".format(
                shift[_BRIGHTNESS], shift[_DETAIL], *condition.scores
            )

        return [(words(each), *each.weights) for each in self._conditions if each.weights is not None]

    def state(self) -> dict[str, Array]:
        """What has been rehearsed, and the descriptors that call for it. Only the keyframes are pictures."""
        frozen = Weights.frozen(self._method.engine)
        kept = self._conditions[:1] + [each for each in self._conditions[1:] if each.weights]
        state = {"fixed": np.array([each.as_row() for each in kept])} if kept else {}
        for index, condition in enumerate(kept):
            if condition.weights is not None:
                state[f"values.fixed{index}"] = condition.weights.values - frozen.values
                state[f"fixed{index}"] = np.array(condition.weights.statistics)
        return state | (self._view.state() if self._view and self._view.keyframes else {})

    def restore(self, state: Mapping[str, Array]) -> None:
        frozen = Weights.frozen(self._method.engine)
        for index, row in enumerate(state.get("fixed", np.zeros(0))[: 1 + self._config.remembered]):
            condition = FixedCondition.from_row(row)
            condition.is_clear = not index
            if index:
                statistics = Statistics(*np.float32(state[f"fixed{index}"]).reshape(2, len(frozen.statistics.mean)))
                condition.weights = Weights(frozen.values + state[f"values.fixed{index}"], statistics)
                self._news.scores(*condition.scores)
            self._conditions.append(condition)
        self._announced = next(iter(self._conditions), None)
        if "frames.view" in state and self._conditions:
            self._view = ClearView.restored(state, self._method.engine.info.inputs[0])
