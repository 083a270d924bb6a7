"""Following a fixed view through its conditions: which is clear, which is rehearsed, and which holds now."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from edge_tta_runtime.engine import Statistics
from edge_tta_runtime.info import Array, Input, ModelInfo

from ....preprocess.geometry import Geometry
from ....tasks import Task
from ...base import Method
from ..config import Config
from ..glance import Glance
from ..news import News
from ..statistics import Weights
from .course import Finding, course
from .imitation import NOISES
from .looks import Look, Trace
from .view import MOST_KEPT, ClearView, Sample, Window, kept_bytes

_RECENT, _STRIDE = 5, 6  # frames that a background is made of, and how far apart they are
_SETTLING = (_RECENT - 1) * _STRIDE + 1  # frames
_SMOOTHING = 0.4  # the newest frame's share of the signature
_LEAST_SIDE = 64  # pixels
_LIBRARY_BYTES = 5 << 20  # Pillow's filters and JPEG codec, and NumPy's transforms
_FRAMES_IN_A_JOB = 16  # its planes of floats and its copies of pictures, at their most


class FixedCamera:
    @staticmethod
    def suits(info: ModelInfo) -> bool:
        spec = info.inputs[0]
        is_picture = spec.kind == "image" and spec.shape[2] in (1, 3) and min(spec.shape[:2]) >= _LEAST_SIDE
        return is_picture and len(info.inputs) == 1

    @staticmethod
    def bytes_for(spec: Input, task: Task) -> tuple[int, int]:
        """What each camera holds, and what a learning job holds besides."""
        held = kept_bytes(spec) + (_RECENT + NOISES + 2) * spec.frame_bytes + MOST_KEPT * task.target_bytes
        return held, _LIBRARY_BYTES + _FRAMES_IN_A_JOB * spec.frame_bytes

    def __init__(self, method: Method, config: Config, news: News) -> None:
        self._method, self._config, self._news = method, config, news
        self._spec = method.engine.info.inputs[0]
        self._view: ClearView | None = None
        self._looks: list[Look] = []
        self._traces: deque[Trace] = deque(maxlen=_SETTLING)
        self._recent: deque[Sample] = deque(maxlen=_RECENT)
        self._signature: Array = np.zeros(0)
        self._look: Look | None = None  # the nearest that shows this view
        self._is_familiar = False  # the frame is within its tolerance
        self._announced: Look | None = None
        self._course: tuple[Look, Iterator[Finding | None]] | None = None
        self._frames = self._run = self._unclear = self._elsewhere = self._paused = 0

    @property
    def is_watching(self) -> bool:
        """Whether the frame shows a view that is known to be fixed."""
        return self._look is not None

    def weights(self, seen: Glance) -> Weights | None:
        """What has been rehearsed for this frame's view and condition."""
        trace = Trace.of(seen)
        if self._traces and trace.follows(self._traces[-1]):
            self._signature = self._signature + _SMOOTHING * (trace.signature - self._signature)
        else:
            self._signature = trace.signature
            self._traces.clear()
            self._recent.clear()
        self._traces.append(trace)
        showing = (look for look in self._looks if look.shows(trace))
        look = min(showing, key=lambda look: look.distance(self._signature), default=None)
        self._run = self._run + 1 if look is self._look else 1
        self._look, self._is_familiar = look, look is not None and look.distance(self._signature) < 1
        return look.weights if look is not None and look.reaches(self._signature) else None

    def learn(self, image: Array, logits: Array) -> None:
        """From the frame that `weights` was last asked about, and the answer that it got."""
        look, view = self._look, self._view
        self._frames += 1
        if look is not None and self._is_familiar:
            look.frames += 1
            self._elsewhere = self._elsewhere + 1 if look.is_elsewhere else 0
            if self._run >= _STRIDE:
                self._announce(look)
        if self._course is not None:
            self._paused = 0 if self._course[0] is look else self._paused + 1
            if not self._paused:
                self._unclear = _SETTLING
                self._news.learn(partial(next, self._course[1], False), partial(self._take_up, self._course), 2.0)
                return
            if self._paused < _SETTLING:
                return
            self._course = None
        is_clear = look is not None and self._is_familiar and look.is_clear
        if len(self._traces) > 1 and not self._frames % _STRIDE and (is_clear or self._wants_frames()):
            self._sample(image, logits)
        if is_clear and view is not None:
            self._keep(view)
        self._unclear = 0 if is_clear else self._unclear + 1
        if not self._wants_frames():
            self._recent.clear()
        elif len(self._recent) == _RECENT and not self._frames % _STRIDE and (new := Look.of(self._traces)):
            self._meet(look if look is not None and self._is_familiar else new, Window.of(image, self._spec))

    def _wants_frames(self) -> bool:
        look, view = self._look, self._view
        if look is None:
            return True
        if view is None:  # after a restart. A condition that needed rehearsal must not become the clear view
            return look.weights is None or not look.reaches(self._signature)
        if not self._is_familiar:
            return True
        if look.is_elsewhere:
            return self._elsewhere >= min(view.frames, self._config.patience)
        return not look.is_clear and view.frames >= 2 * look.examined_at  # there may be more to teach by now

    def _sample(self, image: Array, logits: Array) -> None:
        task, picture = self._method.task, Window.of(image, self._spec).picture(image)
        if self._recent and self._recent[-1].picture.shape != picture.shape:
            self._recent.clear()
        result = task.result(logits, Geometry.whole(1, 1))
        confidence = 1.0 if result.confidence is None else float(result.confidence)
        self._recent.append(Sample(picture.copy(), frozenset(task.found(result)), confidence))

    def _keep(self, view: ClearView) -> None:
        """A short absence from the clear condition was something passing by, which is just what is worth keeping."""
        view.frames += 1
        for sample in self._recent if self._unclear < _SETTLING else ():
            if sample.picture.shape == view.samples[0].picture.shape:
                view.offer(sample)

    def _announce(self, look: Look) -> None:
        earlier, self._announced = self._announced, look
        if earlier is None or earlier is look or earlier.is_elsewhere or look.is_elsewhere:
            return
        if not (earlier.is_clear and look.is_clear) and (look.examined_at or look.is_clear or look.weights):
            self._news.change(look.frames > _SETTLING)

    def _meet(self, look: Look, window: Window) -> None:
        view, recent = self._view, list(self._recent)
        self._recent.clear()
        if view is None or look.is_elsewhere or view.window != window:
            self._adopt(look, window, recent)
            return
        if look not in self._looks:
            nearest = self._look
            look.clear = self._looks[0].signature
            if nearest is not None and nearest.reaches(look.signature):
                look.weights, look.scores = nearest.weights, nearest.scores
            self._remember(look)
        known = look.weights or (self._look.weights if self._look else None)
        seed = int(self._method.context.rng.integers(2**31))
        self._course = look, course(self._method, self._config, window, list(view.samples), recent, known, seed)

    def _remember(self, look: Look) -> None:
        if len(self._looks) > self._config.remembered:
            self._looks.remove(min(self._looks[1:], key=lambda other: (other.weights is not None, other.frames)))
        self._looks.append(look)

    def _adopt(self, look: Look, window: Window, samples: list[Sample]) -> None:
        """Take `look` for the clear view. What has been rehearsed stays, to be examined again when it is next met."""
        if self._view is None or self._view.frames >= self._config.patience // 8 or not look.is_elsewhere:
            self._method.context.event("view", "a fixed view was taken as the clear one")
        self._view = ClearView(window)
        self._view.frames, self._elsewhere = _SETTLING, 0
        for sample in samples:
            self._view.offer(sample)
        rehearsed = [other for other in self._looks if other.weights is not None and other is not look]
        self._looks = [look, *rehearsed[-self._config.remembered :]]
        look.is_clear, look.is_elsewhere, look.weights = True, False, None
        for other in rehearsed:
            other.examined_at = 0

    def _take_up(self, course: tuple[Look, Iterator[Finding | None]], finding: Finding | bool | None) -> None:
        look, view = course[0], self._view
        if course is not self._course or finding is None or view is None:
            return
        if not isinstance(finding, Finding):  # it has ended
            self._course, look.examined_at = None, view.frames
            if look.weights is not None:
                before, after = look.scores
                self._method.context.event(
                    "rehearsal", f"agreement with the clear view's answers rose from {before:.0%} to {after:.0%}"
                )
        elif finding.kind == "clearer":
            self._course = None
            self._adopt(look, view.window, list(finding.samples))
        elif finding.kind == "elsewhere":
            look.is_elsewhere = look.weights is None  # else it is the same view, in a still denser fog
        else:
            look.is_clear, look.weights, look.scores = finding.kind == "clear", finding.weights, finding.scores
            if look.weights is not None:
                self._news.scores(*look.scores)

    def state(self) -> dict[str, Array]:
        """What has been rehearsed, and the signatures that call for it. The clear frames are all that is a picture."""
        frozen, looks = Weights.frozen(self._method.engine), self._looks
        kept = [look for look in looks if look.weights is not None or look is looks[0]]
        if not kept:
            return {}
        state = {"looks": np.array([look.as_row() for look in kept])}
        for index, look in enumerate(kept):
            if look.weights is not None:
                state[f"values.look{index}"] = look.weights.values - frozen.values
                state[f"look{index}"] = np.array(look.weights.statistics)
        if self._view is not None:
            state["frames.view"] = np.array([self._view.window.padded(each.picture) for each in self._view.samples])
            state["frames.confidence"] = np.array([each.confidence for each in self._view.samples])
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        frozen = Weights.frozen(self._method.engine)
        for index, row in enumerate(state.get("looks", np.zeros(0))[: 1 + self._config.remembered]):
            look = Look.from_row(row)
            look.is_clear = not index
            if index:
                statistics = Statistics(*state[f"look{index}"].reshape(2, len(frozen.statistics.mean)))
                look.weights = Weights(frozen.values + state[f"values.look{index}"], statistics)
                self._news.scores(*look.scores)
            self._looks.append(look)
        if "frames.view" in state and self._looks:
            images = state["frames.view"]
            if (images.shape[1:], images.dtype) != (self._spec.shape, np.uint8):
                raise ValueError("its frames have the wrong shape")
            self._view = ClearView(Window.of(images[0], self._spec))
            self._view.frames = max(self._looks[0].frames, _SETTLING)
            for image, confidence in zip(images, state["frames.confidence"].tolist(), strict=True):
                self._view.offer(Sample(self._view.window.picture(image).copy(), frozenset(), confidence))
            for look in self._looks:
                look.examined_at = self._view.frames
