"""The object that users call with frames: a model, a method and a plan, kept under a ceiling."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from edge_tta_runtime.engine import Model
from edge_tta_runtime.errors import InputError

from .. import methods, tasks
from ..memory.ceiling import Ceiling
from ..memory.ledger import Ledger
from ..preprocess import frames
from .camera import Camera
from .history import History
from .runtime import Runtime
from .scheduler import UpdateScheduler

MAX_CAMERAS = 256


def _whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


class Adapter(Camera):
    """Made by `edge_tta.load` and `edge_tta.wrap`. It is a camera, and it makes others that share its memory.

    `adapt_budget` caps learning's share of compute time. With `background`, learning runs beside predictions and never
    holds one up. Both make results depend on timing. `reserve` sets bytes aside under the ceiling, by name.
    `threshold`, `iou`, `classes` and `top_k` go to the task, unless the method has an option of that name; `settings`
    gives them to the task in any case. `cameras` names those that are known in advance, so that one plan serves all.
    `keeps_result=False` promises that each result is dropped before the next call.
    """

    def __init__(
        self,
        model: Model,
        method: str | type[methods.Method] = "auto",
        *,
        memory: int | str | Ceiling | None = None,
        threads: int | None = None,
        seed: int = 0,
        bgr: bool = False,
        adapt_budget: float = 1.0,
        background: bool = False,
        reserve: Mapping[str, int | str] | None = None,
        compare: bool = False,
        crop: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        settings: tasks.Settings | None = None,
        cameras: Sequence[str] = (),
        keeps_result: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(adapt_budget, int | float) or not 0 <= adapt_budget <= 1:
            raise InputError(f"adapt_budget is a share of compute time, from 0 to 1, not {adapt_budget!r}")
        threads = None if threads is None else _whole_number("threads", threads, 1, 1024)
        seed = _whole_number("seed", seed, 0, 2**64 - 1)
        kind = methods.find(method)
        own = {field.name for field in dataclasses.fields(kind.Options)}
        keys = [field.name for field in dataclasses.fields(tasks.Settings) if field.name in options.keys() - own]
        settings = dataclasses.replace(settings or tasks.Settings(), **{key: options.pop(key) for key in keys})
        parsed, task = methods.parse_options(kind, options), tasks.of(model.info, settings)
        ceiling = memory if isinstance(memory, Ceiling) else Ceiling(memory)
        result_bytes = task.result_bytes if keeps_result else task.lone_result_bytes
        ledger = Ledger(model.info, ceiling, result_bytes * (1 + bool(compare)), reserve)
        scheduler = UpdateScheduler(adapt_budget, background)
        count = max(1, len(set(cameras)))
        runtime = Runtime(model, task, kind, parsed, ceiling, threads, ledger, scheduler, background, count)
        super().__init__(runtime, None, seed, bgr, bool(compare), crop, value_range)
        self.cameras: dict[str, Camera] = {}  # by name, without the adapter itself
        try:
            for camera in [self.camera(name) for name in cameras] or [self]:
                _ = camera.method
        except BaseException:
            runtime.close()
            raise

    def camera(
        self, name: str, *, crop: Sequence[int] | None = None, value_range: Sequence[float] | None = None
    ) -> Camera:
        """The camera of this name, made on first use. The plan steps down to make room, or raises `CeilingError`."""
        if not isinstance(name, str) or not name:
            raise InputError(f"a camera's name must be some text, not {name!r}")
        runtime = self._runtime
        with runtime.turn():
            if name not in self.cameras:
                if len(self.cameras) == MAX_CAMERAS:
                    raise InputError(f"an adapter has at most {MAX_CAMERAS} cameras. Use a name that it has already")
                if self in runtime.cameras and not self.frames:  # until it is called, its share is of no use to it
                    self.park()
                    runtime.cameras.remove(self)
                camera = Camera(runtime, name, self.seed, self._bgr, self.compare, self.crop, self.value_range)
                runtime.admit(camera)
                self.cameras[name] = camera
            if crop is not None:
                self.cameras[name].crop = frames.region(crop)
            if value_range is not None:
                self.cameras[name].value_range = frames.value_range(value_range)
            return self.cameras[name]

    def report(self) -> dict[str, Any]:
        """With named cameras, the counts are totals, and `cameras` holds each one's own report."""
        with self._runtime.turn(even_closed=True):
            own = super().report()
            if not self.cameras:
                return own
            every = [self, *self.cameras.values()]
            counts = {key: sum(getattr(each.context, key) for each in every) for key in ("updates", "backward_frames")}
            reports = {name: camera.report() for name, camera in self.cameras.items()}
            return {**own, **History.total([each.history for each in every]).report(), **counts, "cameras": reports}

    def backstop(self, sources: int = 1) -> AbstractContextManager[None]:
        """Within it, an allocation that would pass an explicit ceiling on the whole process raises `MemoryError`."""
        return self._runtime.backstopped(sources)

    def close(self) -> None:
        """Stop learning and give all memory back. In a forked child it does nothing: the adapter is the parent's."""
        if self._runtime.forked:
            return
        self._runtime.observer.close()
        with self._runtime.turn(even_closed=True):
            if not self._runtime.closed:
                for camera in (self, *self.cameras.values()):
                    camera.retire()
                self._runtime.close()

    def __enter__(self) -> Adapter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
