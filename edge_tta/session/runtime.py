"""What all the cameras of a process share: weights, engine, threads, ceiling and the learning scheduler."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.engine import Engine, Model, Plan
from edge_tta_runtime.errors import EdgeTTAError
from edge_tta_runtime.graph.engine import GraphModel

from ..memory import system
from ..memory.ceiling import Ceiling
from ..memory.governor import Governor, same_work
from ..memory.ledger import Ledger
from ..methods import Method
from ..tasks import Task
from .observer import Observer
from .scheduler import UpdateScheduler

if TYPE_CHECKING:
    from ..memory.backstop import Backstop
    from .camera import Camera


class Runtime:
    def __init__(
        self,
        model: Model,
        task: Task,
        method: type[Method],
        options: Any,
        ceiling: Ceiling,
        threads: int | None,
        ledger: Ledger,
        scheduler: UpdateScheduler,
        background: bool,
        cameras: int,
    ) -> None:
        self.info, self.task, self.method, self.options = model.info, task, method, options
        self.ceiling, self.ledger, self.scheduler = ceiling, ledger, scheduler
        needs = replace(method.checked_needs(model.info, options), background=background, cameras=cameras)
        needs = replace(needs, screen=task.screen if method.screens else None)
        self.governor = Governor(model, needs, threads, ceiling, ledger)
        self.cameras: list[Camera] = []  # those that hold memory under the plan
        self.frames = 0  # of all cameras
        self.planned_bytes = 0  # the most that any plan has asked for since the first frame
        self.shared: dict[str, Any] = {}  # see `Context`
        self.observer = Observer()
        self.closed = False
        self.backstop: Backstop | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._engine: Engine | None = None
        self._followed: Plan = self.governor.plan

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, which has none of the threads."""
        return os.getpid() != self._process

    @contextlib.contextmanager
    def turn(self, even_closed: bool = False) -> Iterator[None]:
        """Calls take turns, from whichever thread and for whichever camera."""
        self.check(even_closed=True)  # before the lock, which a forked child may have inherited while it was held
        with self._lock:
            self.check(even_closed)
            yield

    def check(self, even_closed: bool = False) -> None:
        if self.forked:
            raise EdgeTTAError("an adapter cannot be used in a forked process. Load it after the fork")
        if self.closed and not even_closed:
            raise EdgeTTAError("this adapter is closed. Make another with edge_tta.load or edge_tta.wrap")

    def engine(self) -> Engine:
        """The engine of the plan in force. If it fails to open, no state is lost, and the next call tries again."""
        if self._engine is None:
            plan = self.governor.plan
            self.planned_bytes = max(self.planned_bytes, plan.planned_bytes)
            engine = self.governor.model.open(plan, self.governor.threads)
            try:
                if self.ceiling.explicit_bytes:
                    engine.commit()  # so that a learning step, hours from now, is not what finds the machine short
            except BaseException:
                engine.close()
                raise
            self._engine = engine
            self.move_backstop(at_once=True)
        return self._engine

    @contextlib.contextmanager
    def backstopped(self, sources: int) -> Iterator[None]:
        """Only a bundle's engine maps no more than it will touch: PyTorch and CUDA reserve far more."""
        if isinstance(self.governor.model, GraphModel) and self.ceiling.whole_process and self.ceiling.explicit_bytes:
            from ..memory.backstop import Backstop

            # Two pools of compute threads; a decoder and its helper for each source; the learner, and the sinks'.
            self.backstop = Backstop(2 * self.governor.threads + 2 * sources + 2)
            self.move_backstop(at_once=True)
        try:
            yield
        finally:
            if self.backstop is not None:
                self.backstop.lift()

    def move_backstop(self, at_once: bool = False) -> None:
        if self.backstop is not None and (at_once or self.backstop.is_due):
            stored_bytes = sum(array.nbytes for array in self.governor.model.arrays.values())  # type: ignore[attr-defined]
            self.backstop.follow(
                self.ceiling.explicit_bytes or 0, min(stored_bytes, self.governor.plan.parts["weights"])
            )

    def admit(self, camera: Camera) -> None:
        """Plan for one more camera, or raise `CeilingError` and change nothing."""
        self.governor.count_cameras(len(self.cameras) + 1)
        self.cameras.append(camera)
        self.follow_plan("another camera was added")

    def follow_plan(self, reason: str) -> None:
        """Close the engine if the governor has changed the plan. Two are never open together."""
        old, new = self._followed, self.governor.plan
        if new is old:
            return
        self.planned_bytes = max(self.planned_bytes if self.frames else 0, new.planned_bytes)
        if same_work(old, new):
            self._followed = new
            return
        for camera in self.cameras:
            camera.park()
        self._shut()
        self._followed = new
        self.move_backstop(at_once=True)
        direction = "up" if self.governor.rank(new) < self.governor.rank(old) else "down"
        if self.frames or direction == "down":
            for index, camera in enumerate(self.cameras):  # each camera's report shows it, and the log shows it once
                level = logging.DEBUG if index else logging.WARNING
                camera.event(f"step_{direction}", f"{reason}; stepped {direction} to {new.summary}", level)

    def _shut(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()  # cuts short a pass in the background
        self.scheduler.abandon()
        self.shared.clear()
        system.release()

    def close(self) -> None:
        self.closed = True
        self.info = self.task.info = replace(self.info, prepared={})  # these are views of the bundle's mapping
        del self.governor.model
        self._shut()
        self.scheduler.close()
        if not self.ceiling.whole_process:
            system.release_libraries()
