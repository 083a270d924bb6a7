"""What every method has in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Recording, Statistics
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.screened import Logits

from .. import tasks
from .batches import completed

if TYPE_CHECKING:
    from .calibration import Calibration


class Learn(Protocol):
    def __call__(self, job: Callable[[], Any], commit: Callable[[Any], None] | None = None, gain: float = 1.0) -> bool:
        """Run `job` now, or in the background on a live source, and return True; or refuse it, and return False.

        A job is refused while another is at work, or the compute budget is spent. It should change nothing, and return
        what it has learnt. The serving thread hands that to `commit` between frames, unless the method has been reset
        or replaced meanwhile. Cameras take turns in proportion to the `gain` that each expects of its job.
        """


@dataclass
class Context:
    """A method's link to the adapter that runs it. It outlives the method when the plan changes."""

    rng: np.random.Generator
    event: Callable[[str, str], None]  # (kind, message): logged, and shown in reports
    learn: Learn
    updates: int = 0  # optimiser steps
    backward_frames: int = 0
    saved_bytes: Mapping[str, int] = field(default_factory=dict)  # by layer, in the latest recording
    keep: Mapping[str, float] = field(default_factory=dict)  # keep ratios by layer, where a method sets its own
    gauges: dict[str, float] = field(default_factory=dict)  # current figures worth showing, such as the gate
    shared: dict[str, Any] = field(default_factory=dict)  # by all cameras, for `job_bytes`; a new plan empties it


def _take_changes(ours: dict[Any, Any], before: Mapping[Any, Any], after: Mapping[Any, Any]) -> None:
    """Only the entries that a job changed, since the serving thread may have changed others meanwhile."""
    ours.update({key: value for key, value in after.items() if key not in before or value is not before[key]})
    for key in before.keys() - after.keys():
        ours.pop(key, None)


class Method(ABC):
    """An adaptation method. Reset builds a new one; a change of plan builds a new one and restores its state."""

    @dataclass(frozen=True)
    class Options:
        """One field for each keyword argument of `load` and `wrap`, each with a default."""

    name: ClassVar[str]
    needs_calibration: ClassVar[bool] = False  # `--prepare` is an error without `--calibrate`
    also_trains: ClassVar[tuple[str, ...]] = ()  # name patterns that `--prepare` makes trainable, besides the norms'
    screens: ClassVar[bool] = False  # it answers with `engine.serve`, and copes with `Screened` logits

    def __init_subclass__(cls) -> None:
        cls.screens = vars(cls).get("screens", False)  # a subclass may do more with the logits than its parent
        cls.name = vars(cls).get("name", cls.__name__)  # never a parent's, or the two would take each other's state

    @classmethod
    @abstractmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        """What to plan for. Raises `InputError` if the model lacks something, naming the export that supplies it."""

    @classmethod
    def suits(cls, task: tasks.Task, options: Any) -> bool:
        """Whether the method has a sound meaning for this task."""
        return True

    @classmethod
    def check_task(cls, info: ModelInfo, options: Any) -> None:
        if not cls.suits(tasks.of(info), options):
            raise InputError(
                f"{cls.name}, with these options, has no meaning for {info.name}, whose task is {info.task}. "
                "Use auto; `edge-tta inspect` lists the others that suit it"
            )

    @classmethod
    def checked_needs(cls, info: ModelInfo, options: Any) -> Needs:
        cls.check_task(info, options)
        return cls.needs(info, options)

    @classmethod
    def modify(cls, module: Any, options: Any) -> Any:
        """For `--prepare`: a changed copy of the PyTorch module, if the method needs parts that it lacks."""
        return module

    @classmethod
    def prepare(cls, calibration: Calibration) -> dict[str, Array]:
        """For `--prepare`: arrays made from clean frames, for `info.prepared`. Each key starts with `name/`."""
        return {}

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        """`engine.plan` may grant less than was asked for: a smaller batch, fewer layers, or a lower level."""
        self.engine, self.options, self.context = engine, options, context
        self.values = engine.source_values  # what predictions are served with
        self.statistics = engine.source_statistics
        self.task = tasks.of(engine.info)
        # A call may set this, for all its frames or for each: whether anything but the frozen model answered.
        self.adapted: bool | Sequence[bool] | None = None

    @abstractmethod
    def __call__(self, inputs: Batch) -> Logits:
        """Answer the frames with their logits, and learn from them. `inputs` are only lent: copy what is kept."""

    def predict(self, inputs: Batch) -> Array:
        """Logits under what is being served, with no learning."""
        return self.engine.predict(inputs, self.values, self.statistics)["logits"]

    def answer_incomplete(self, inputs: Batch) -> Array:
        """Answer frames for which some of the model's inputs have dropped out. Nothing is learnt from them."""
        return self.predict(completed(inputs, self.engine.info))

    def answer_any(self, inputs: Batch) -> tuple[Logits, Sequence[bool]]:
        """The logits of frames that may lack some inputs, and whether each frame's answer is an adapted one."""
        self.adapted, before = None, self.differs_from_source()
        logits = self(inputs) if len(inputs) == len(self.engine.info.inputs) else self.answer_incomplete(inputs)
        adapted = before if self.adapted is None else self.adapted
        return logits, [adapted] * len(logits) if isinstance(adapted, bool) else adapted

    def learn_on_copy(self, work: Callable[[Any], Any], then: Callable[[Any], None] | None = None) -> bool:
        """Have `context.learn` run `work` on a copy of this method, which may assign to its attributes as it goes.

        The serving thread takes over what was assigned, all at once, and hands `then` what `work` returned.
        """
        twin = copy.copy(self)
        before = {name: dict(value) if type(value) is dict else value for name, value in vars(self).items()}
        vars(twin).update({name: dict(value) for name, value in before.items() if type(value) is dict})

        def commit(outcome: Any) -> None:
            for name, value in vars(twin).items():
                if type(value) is dict and type(before.get(name)) is dict:
                    _take_changes(getattr(self, name), before[name], value)
                elif name not in before or value is not before[name]:
                    setattr(self, name, value)
            if then is not None:
                then(outcome)

        return self.context.learn(lambda: work(twin), commit)

    def differs_from_source(self) -> bool:
        pairs = zip(
            (self.values, *self.statistics), (self.engine.source_values, *self.engine.source_statistics), strict=True
        )
        return not all(ours is source or np.array_equal(ours, source) for ours, source in pairs)

    def state(self) -> dict[str, Array]:
        """All that has been learnt, as arrays.

        A vector that is laid out like the trainable values takes a key that starts with `values`, so that it can be
        carried to a plan that trains other layers, where `values` itself is filled from the source and the others with
        zeros. Camera frames take keys that start with `frames`, and are left out of state files unless the user asks
        for them. `values`, `mean` and `var` are what is being served.
        """
        return {"values": self.values, "mean": self.statistics.mean, "var": self.statistics.var}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take up a `state()`, perhaps made under another batch size or level, and perhaps without its frames."""
        self.values = state["values"]
        self.statistics = Statistics(state["mean"], state["var"])

    def conditions(self) -> list[tuple[str, Array, Statistics]]:
        """What it would serve under each condition that it remembers, after a few words that tell that one apart."""
        return []

    def gradient(self, recording: Recording, gradients: Batch) -> Array | None:
        """Run the backward pass and count it. None means that it was not finite, and no state may change."""
        self.context.saved_bytes = recording.saved_bytes
        self.context.backward_frames += len(recording.outputs["logits"])
        gradient = self.engine.backward(recording, gradients)
        if np.isfinite(gradient).all():
            return gradient
        self.context.event("non_finite", "a gradient was not finite; its batch was ignored")
        return None
