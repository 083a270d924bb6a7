"""What all the cameras of a process share: weights, engine, threads, ceiling and the learning scheduler."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.engine import Engine, Model, Plan
from edge_tta_runtime.errors import EdgeTTAError

from ..memory import system
from ..memory.ceiling import Ceiling
from ..memory.governor import Governor, same_work
from ..memory.input_cost import InputCost
from ..methods import Method
from ..tasks import Task
from .scheduler import UpdateScheduler

if TYPE_CHECKING:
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
        reserved: Mapping[str, int | str],
        input_cost: InputCost,
        scheduler: UpdateScheduler,
        background: bool,
        cameras: int,
    ) -> None:
        self.info, self.task, self.method, self.options = model.info, task, method, options
        self.ceiling, self.input_cost, self.scheduler = ceiling, input_cost, scheduler
        needs = replace(method.checked_needs(model.info, options), background=background, cameras=cameras)
        self.governor = Governor(model, needs, threads, ceiling, reserved, input_cost)
        self.cameras: list[Camera] = []  # those that hold memory under the plan
        self.frames = 0  # of all cameras
        self.planned_bytes = 0  # the most that any plan has asked for since the first frame
        self.closed = False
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
        if self.forked:
            raise EdgeTTAError("an adapter cannot be used in a forked process. Load it after the fork")
        with self._lock:
            if self.closed and not even_closed:
                raise EdgeTTAError("this adapter is closed. Make another with edge_tta.load or edge_tta.wrap")
            yield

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
        return self._engine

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
        system.release()

    def close(self) -> None:
        self.closed = True
        self.info = self.task.info = replace(self.info, prepared={})  # these are views of the bundle's mapping
        del self.governor.model
        self._shut()
        self.scheduler.close()
        if not self.ceiling.whole_process:
            system.release_libraries()
