"""From a dataset, conditions and an order to the frames that every method is shown."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ..preprocess.geometry import Geometry
from . import shifts
from .camera import belt
from .camera.simulator import Simulator
from .camera.weather import WEATHER
from .conditions import CLEAN, Condition
from .datasets import Dataset, Published
from .orders import BELT, CONTINUOUS, GRADUAL, NAMES, ORDERS, Shot, faded

OPENING_FRAMES = 200  # of a continuous stream, before its first shift
_CLEAR_FRAMES = 50  # after each of its shifts
_DEFAULT_FRAMES = {"video": 2560, "narrow": 2560, "still": 600, "fixed": 450, "belt": 2400}
_MOST_DEFAULT_FRAMES = 3200
_UNIT_FRAMES = 16  # of footage: neighbouring frames are not independent, so they are resampled in blocks

Inputs = dict[str, Array]


class Sample(NamedTuple):
    """One frame of a stream."""

    condition: int
    unit: int  # frames of different units may be taken as independent
    data: Dataset
    item: int
    inputs: Inputs
    geometry: Geometry | None
    scored: bool = True
    late: bool = False  # in the last third of a continuous stream's shift
    clear: Inputs | None = None  # the same view with no shift, where that is not simply the item


@dataclass(frozen=True)
class ShiftedStream:
    """Conditions follow each other with no reset, `laps` times over, with new shots each time.

    The first condition of a continuous stream is the clear one, with which it opens and to which each shift returns.
    """

    data: Dataset | Published
    conditions: Sequence[Condition]
    order: str
    frames: int | None = None  # for each condition and lap
    laps: int = 1
    seed: int = 0
    shifted_inputs: Sequence[str] = ()  # none: every image, or every input of a model that takes no image
    classes: Sequence[int] = ()  # none: all
    class_of: Callable[[Dataset, int], int] | None = None  # for orders that need it, where labels are no class numbers
    onset: int = 0  # the frames that a continuous stream's shifts take to set in
    spatial: bool = False  # labels belong to places in the picture, so it must not be moved

    def __post_init__(self) -> None:
        if self.order not in NAMES:
            raise InputError(f"there is no order {self.order!r}. Choose {', '.join(NAMES)}")
        if self.order in CONTINUOUS and isinstance(self.data, Published):
            raise InputError(f"{self.data.name} is shifted already, and the order {self.order} needs clear frames")
        if self.onset and self.order not in CONTINUOUS:
            raise InputError("--onset is for the orders fixed and belt. For others, use --order gradual")
        for condition in self.conditions:  # a mistake in the last one is to be found before the long work
            inputs = self._dataset(condition).item(0)
            if self.order == BELT and (self.spatial or [array.dtype for array in inputs.values()] != [np.uint8]):
                raise InputError("the belt needs a model that gives one answer for one image. Use --order fixed")
            self._shift(inputs, None, condition, 0, 0, defaultdict(Simulator))

    def _dataset(self, condition: Condition, strength: float = 1) -> Dataset:
        if isinstance(self.data, Dataset):
            return self.data
        severity = condition.severity if strength == 1 else max(1, round(condition.severity * strength))
        return self.data.shifted(condition.shift, severity)

    def _length(self, condition: Condition) -> int:
        size = self._dataset(condition).size
        return self.frames or _DEFAULT_FRAMES.get(self.order) or min(size, _MOST_DEFAULT_FRAMES)

    def _spells(self) -> list[tuple[int, int]]:
        """Each one's condition, and its length."""
        spells = [(index, self._length(condition)) for index, condition in enumerate(self.conditions)]
        if self.order not in CONTINUOUS or len(spells) == 1:
            return spells * self.laps
        length = spells[0][1]
        shifted = [each for spell in spells[1:] for each in (spell, (0, min(length, _CLEAR_FRAMES)))]
        return [(0, min(length, OPENING_FRAMES)), *shifted * self.laps]

    def __len__(self) -> int:
        return sum(length for _, length in self._spells())

    def _items(self, data: Dataset, frames: int) -> tuple[Array, Array]:
        """Those to choose from, and their classes where the order or the user asks for them."""
        items = np.arange(data.size)
        if not self.classes and self.order not in ("narrow", "dirichlet"):
            return items, np.zeros_like(items)
        labels = data.labels
        if self.class_of is not None:
            items = np.sort(np.random.default_rng(self.seed).permutation(items)[: max(frames, _MOST_DEFAULT_FRAMES)])
            labels = np.array([self.class_of(data, item) for item in items.tolist()])
        chosen = np.isin(labels, self.classes, invert=not self.classes)
        if not chosen.any():
            raise InputError(f"{data.name} holds no frame of the classes asked for")
        return items[chosen], labels[chosen]

    def _shots(self, condition: Condition, rng: np.random.Generator) -> list[Shot]:
        data, frames = self._dataset(condition), self._length(condition)
        if self.order == GRADUAL:
            return faded(ORDERS["filmed" if data.filmed else "shuffled"](*self._items(data, frames), frames, rng))
        return ORDERS[self.order](*self._items(data, frames), frames, rng)

    def _on_camera(self, condition: Condition) -> bool:
        return self.order in CONTINUOUS or (condition.shift in WEATHER and condition.shift not in shifts.SHIFTS)

    def _shift(
        self,
        inputs: Inputs,
        geometry: Geometry | None,
        condition: Condition,
        seed: int,
        frame: int,
        cameras: Mapping[str, Simulator],
    ) -> Inputs:
        on_camera = self._on_camera(condition)
        if isinstance(self.data, Published) or (condition.shift == CLEAN and not on_camera):
            return inputs
        if not set(self.shifted_inputs) <= set(inputs):
            raise InputError(f"cannot shift the inputs {list(self.shifted_inputs)}: the model's are {list(inputs)}")
        weather = condition.shift if on_camera and condition.shift in WEATHER else None
        shifted = dict(inputs)
        for name in self.shifted_inputs or [name for name in inputs if inputs[name].dtype == np.uint8] or inputs:
            shifted[name] = inputs[name].copy()
            picture = _picture(shifted[name], geometry if len(inputs) == 1 else None)
            if not weather and condition.shift != CLEAN:
                picture[:] = shifts.apply(condition.shift, picture, condition.severity, seed, frame)
            if on_camera:
                picture[:] = cameras[name](picture, weather, condition.severity)
        return shifted

    def _with_cuts(self, cameras: Mapping[str, Simulator]) -> Iterator[Sample]:
        for lap, (index, condition) in itertools.product(range(self.laps), enumerate(self.conditions)):
            rng = np.random.default_rng([self.seed, lap, index])
            weather = int(rng.integers(2**31))
            flickers = self._on_camera(condition) or getattr(shifts.SHIFTS.get(condition.shift), "flickers", False)
            for position, shot in enumerate(self._shots(condition, rng)):
                data = self._dataset(condition, shot.strength)
                seed = weather if data.filmed else weather + position  # footage is one long shot: its fog stays put
                now, first = condition._replace(severity=condition.severity * shot.strength), position * shot.frames
                inputs, geometry = data.item(shot.item), data.geometry and data.geometry(shot.item)
                if not flickers:
                    inputs = self._shift(inputs, geometry, now, seed, first, cameras)
                moves = shot.frames > 1 and not (data.filmed or self.spatial)
                pans = {name: _pan(array, seed) for name, array in inputs.items() if moves and array.dtype == np.uint8}
                for frame in range(shot.frames):
                    view = inputs | {name: pan(frame) for name, pan in pans.items()}
                    view = self._shift(view, geometry, now, seed, first + frame, cameras) if flickers else view
                    yield Sample(index, _unit(data, shot.item), data, shot.item, view, geometry)

    def _fixed_view(self, data: Dataset) -> Iterator[Sample]:
        """Clear spells play the start of the clip and shifts the rest, so that no scored frame was ever seen clear."""
        items = self._items(data, len(self))[0].tolist()
        split = min(OPENING_FRAMES, len(items) // 3) if len(self.conditions) > 1 else 0
        clear, shifted = (itertools.cycle(part + part[-2:0:-1]) for part in (items[:split] or items, items[split:]))
        for index, length in self._spells():
            for item in itertools.islice(shifted if index else clear, length):
                yield Sample(
                    0, item // _UNIT_FRAMES, data, item, data.item(item), data.geometry and data.geometry(item)
                )

    def _belt(self, data: Dataset) -> Iterator[Sample]:
        rng, count = np.random.default_rng(self.seed), -(-len(self) // belt.FRAMES_EACH)
        items = [shot.item for shot in ORDERS["shuffled"](*self._items(data, count), count, rng)]
        (name,) = data.item(0)
        for item, scored, view in belt.ride(items, lambda item: data.item(item)[name], rng):
            yield Sample(0, _unit(data, item), data, item, {name: view}, None, scored, clear={name: view})

    def _continuous(self, cameras: Mapping[str, Simulator]) -> Iterator[Sample]:
        assert isinstance(self.data, Dataset)
        samples = (self._belt if self.order == BELT else self._fixed_view)(self.data)
        for index, length in self._spells():
            shift, severity = self.conditions[index]
            for frame, sample in enumerate(itertools.islice(samples, length)):
                now = Condition(shift, severity * min(1, (frame + 1) / (self.onset + 1)))
                inputs = self._shift(sample.inputs, sample.geometry, now, self.seed, frame, cameras)
                yield sample._replace(condition=index, inputs=inputs, late=index > 0 and 3 * frame >= 2 * length)

    def __iter__(self) -> Iterator[Sample]:
        cameras: Mapping[str, Simulator] = defaultdict(lambda: Simulator(self.seed))
        return self._continuous(cameras) if self.order in CONTINUOUS else self._with_cuts(cameras)


def _unit(data: Dataset, item: int) -> int:
    return item // _UNIT_FRAMES if data.filmed else item


def _picture(image: Array, geometry: Geometry | None) -> Array:
    """A view of an input without a letterbox's bars, which no weather reaches."""
    if geometry is None or geometry.window == geometry.visible:
        return image
    left, top, right, bottom = np.rint(geometry.to_input(np.array(geometry.visible), image.shape)).astype(int)
    return image[top:bottom, left:right]


def _pan(image: Array, seed: int) -> Callable[[int], Array]:
    """Views of a camera that sways by up to a thirty-second of the picture, a pixel every few frames."""
    height, width = image.shape[:2]
    reach = max(1, min(height, width) // 32)
    canvas = np.pad(image, [(reach, reach), (reach, reach), (0, 0)], mode="reflect")
    speeds = np.random.default_rng(seed).uniform(0.04, 0.1, 2) * (1, (-1) ** seed)

    def view(frame: int) -> Array:
        top, left = (reach + round(reach * float(np.sin(speed * frame))) for speed in speeds)
        return np.ascontiguousarray(canvas[top : top + height, left : left + width])

    return view
