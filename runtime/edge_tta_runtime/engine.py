"""The one interface between methods and whatever runs the network.

An engine holds no adapted state. Trainable values travel as one flat float32 vector, `plan.trainable` end to end
(see `info.spans`), and batch-norm statistics as two, `info.batch_norms` end to end. Treat these vectors as
immutable: an engine may skip work when it is handed the same object again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from .info import Array, ModelInfo, Parameter
from .native import kernels
from .screened import Logits, Screen

Batch = Mapping[str, Array]  # by input or output name; every array has a leading frame axis
Level = Literal["gradients", "statistics", "frozen"]


class Statistics(NamedTuple):
    mean: Array
    var: Array


class Storage(NamedTuple):
    """How a layer saves its input: the `keep` share of largest magnitude, at `bits` each (32, 8, 4 or 2)."""

    bits: int = 32
    keep: float = 1.0

    @property
    def sparse(self) -> bool:
        """Whether a bit mask and the kept values are smaller than all the values. If not, all are saved."""
        return bool(kernels.Storage(*self).sparse)

    @property
    def bits_per_element(self) -> float:
        return self.bits * self.keep + 1 if self.sparse else self.bits


class Capabilities(NamedTuple):
    """The ways of saving memory that not every engine has. A plan asks only for those that its engine has."""

    bf16: bool = False
    drop_weights: bool = False


@dataclass(frozen=True)
class Needs:
    """What a method would like. The planner grants as much of it as the ceiling allows."""

    level: Level = "gradients"
    batch: int = 1
    min_batch: int = 1
    trainable: tuple[Parameter, ...] = ()
    outputs: tuple[str, ...] = ("logits",)
    recordings: int = 1  # alive at once: 1 or 2
    storage: Storage = field(default_factory=Storage)  # the most that is worth saving
    bf16: bool = False  # 16-bit working buffers are good enough, even with room to spare
    value_copies: int = 6  # vectors as long as the trainable values that the method holds at its peak
    held_batches: int = 2  # batches of input frames that it holds at its peak
    bytes_per_frame: int = 0  # what its loss holds for each frame of a batch: copies of the logits, above all
    extra_bytes: int = 0  # anything else that it holds
    piecewise: bool = False  # it can learn from `plan.recompute` frames at a time, so that nothing is recomputed
    background: bool = False  # it learns in another thread while predictions go on
    keeps_values: bool = False  # it sets the trainable values without gradients too, so a statistics plan has them
    prefers: Literal["deep", "early"] = "deep"  # the layers that it would rather go on training, if not all fit
    cameras: int = 1  # each has its own values, frames and `extra_bytes`; one learning job runs at a time
    job_bytes: int = 0  # what a learning job holds besides, whichever camera it is for
    prepared: str = ""  # the prefix of the `info.prepared` arrays that it reads
    screen: Screen | None = None  # the rows that `serve` must give; only if nothing but norms is trained
    last_batch: int = 0  # under `min_batch`: tried only when nothing else is left to give up but layers


@dataclass(frozen=True)
class Plan:
    """What was granted."""

    level: Level
    batch: int  # the most frames that `forward` takes
    trainable: tuple[Parameter, ...] = ()
    outputs: tuple[str, ...] = ("logits",)
    recordings: int = 1
    storage: Storage = field(default_factory=Storage)  # of every layer, unless `forward` is told otherwise
    bf16: bool = False  # large tensors rest in 16 bits between layers
    drop_weights: bool = False  # weight pages are returned to the system after each use
    recompute: int = 0  # without batch norm: the most frames that are saved for; `backward` recomputes a larger batch
    background: bool = False  # a learning pass and a prediction may run at the same time
    parts: Mapping[str, int] = field(default_factory=dict)  # planned bytes by use
    summary: str = ""
    screen: Screen | None = None

    @property
    def planned_bytes(self) -> int:
        return sum(self.parts.values())


@dataclass
class Recording:
    """A forward pass. It stays valid until `backward` consumes it or its slot is used again."""

    outputs: dict[str, Array]  # the caller's own arrays
    measured: Statistics  # this batch's mean and biased variance
    used: Statistics  # the blend that it was normalised with
    saved_bytes: Mapping[str, int] = field(default_factory=dict)  # really held, by layer
    handle: Any = None  # the engine's own


class Engine(Protocol):
    """`predict` may run in one thread while `forward` and `backward` run in another."""

    info: ModelInfo
    plan: Plan
    source_values: Array
    source_statistics: Statistics

    def predict(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        """Plain inference with fixed statistics, on any number of frames. Calls from two threads take turns."""

    def predict_aside(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        """`predict` for one frame of a learning job. It never holds up serving, and spoils the recording in slot 0."""

    def serve(self, inputs: Batch, values: Array, statistics: Statistics) -> Logits:
        """The logits of `predict`. Under `plan.screen` they may be `Screened`, and then `inputs` must never change."""

    def forward(
        self,
        inputs: Batch,
        values: Array,
        statistics: Statistics,
        share: float | Array = 1.0,
        *,
        record: bool = True,
        slot: int = 0,
        keep: Mapping[str, float] | None = None,
    ) -> Recording:
        """Run up to `plan.batch` frames, normalising with `(1 - share) * statistics + share * batch statistics`.

        `share` is one number, or one for each batch-norm layer; gradients flow through the batch's share. A layer
        that sees one value per channel uses `statistics` alone. `keep` gives layers, by name, their own keep ratios;
        where the plan has no room for them they are all scaled down by one factor.
        """

    def backward(self, recording: Recording, gradients: Batch) -> Array:
        """Turn gradients of outputs (a missing one is zero) into the flat gradient of the trainable values."""

    def commit(self) -> None:
        """Take the planned memory from the system now, so that the first learning step cannot find it gone."""

    def close(self) -> None:
        """Give all memory back."""


class Model(Protocol):
    """Something that can be planned for and then run: a bundle, or a wrapped PyTorch module."""

    info: ModelInfo
    capabilities: Capabilities

    def cost(self, plan: Plan, threads: int) -> dict[str, int]:
        """Peak bytes under `plan`, as `libraries`, `weights`, `working` and `saved`."""

    def open(self, plan: Plan, threads: int) -> Engine: ...
