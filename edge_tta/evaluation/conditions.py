"""Which shifts a stream goes through, and in what order its frames come, where the user does not say."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError

from .camera.weather import WEATHER
from .datasets import Dataset, Published
from .orders import CONTINUOUS, FIXED, GRADUAL
from .shifts import MAX_SEVERITY, SHIFTS

CLEAN = "clean"
USUAL = ("gaussian_noise:4", "defocus_blur:3", "contrast:4", "pixelate:4.7", "fog:3", CLEAN)
_USUAL_ON_CAMERA = ("night", "fog", "smear")


class Condition(NamedTuple):
    shift: str
    severity: float

    @property
    def name(self) -> str:
        return self.shift if self.shift == CLEAN else f"{self.shift}:{self.severity:g}"


def parse_conditions(
    texts: Sequence[str], severity: float | None, data: Dataset | Published, continuous: bool = False
) -> list[Condition]:
    """Each text is a comma-separated list of `all`, `usual`, `clean`, `NAME` or `NAME:SEVERITY`."""
    published = isinstance(data, Published)
    every = data.shifts if isinstance(data, Published) else tuple(WEATHER if continuous else SHIFTS)
    usual = _USUAL_ON_CAMERA if continuous else [name.partition(":")[0] for name in USUAL] if severity else USUAL
    names = [part.strip().lower().replace("-", "_") for text in texts for part in text.split(",") if part.strip()]
    names = [
        each for name in names or ["all" if published else "usual"] for each in (usual if name == "usual" else [name])
    ]
    conditions = []
    for text in names:
        name, _, level = text.partition(":")
        try:
            number = float(level) if level else severity if severity is not None else 5 if published else 3
        except ValueError:
            number = np.nan
        if not 0 < number <= MAX_SEVERITY:
            raise InputError(f"the severity of {text!r} must be above 0 and at most {MAX_SEVERITY}, as in fog:3")
        if not published and name not in (*WEATHER, *SHIFTS, "all", CLEAN):
            choices = ", ".join({**WEATHER, **SHIFTS})
            raise InputError(f"there is no shift called {name!r}. Choose all, usual, clean, {choices}")
        conditions += [Condition(shift, number) for shift in (every if name == "all" else [name])]
    if continuous:  # it opens clear, and clears after every shift
        return [Condition(CLEAN, 1), *(condition for condition in conditions if condition.shift != CLEAN)]
    return conditions


def choose(
    texts: Sequence[str], severity: float | None, order: str | None, data: Dataset | Published
) -> tuple[list[Condition], str]:
    """Data with labels is scored as it is. Without them, only a simulated shift gives something to score."""
    if isinstance(data, Published):
        return parse_conditions(texts, severity, data), order or "shuffled"
    if not texts and data.labels is not None and severity is None and order not in (GRADUAL, *CONTINUOUS):
        texts = [CLEAN]
    if order is None:
        as_it_is = {condition.shift for condition in parse_conditions(texts, severity, data)} == {CLEAN}
        order = FIXED if data.continuous and not as_it_is else "filmed" if data.filmed else "shuffled"
    return parse_conditions(texts, severity, data, order in CONTINUOUS), order
