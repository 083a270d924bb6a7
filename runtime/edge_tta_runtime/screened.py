"""A detector's output, of which only the rows that can hold an object have been computed so far."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .info import Array


class Screen(NamedTuple):
    """A row of `logits` is of use only if one of its columns, from `first` to before `end`, reaches `bar`."""

    first: int
    end: int
    bar: float


class Screened:
    """One frame's `values` in the `rows` that pass, or that are not finite. `np.asarray` computes all the rows."""

    def __init__(self, rows: Array, values: Array, whole: Callable[[], Array]) -> None:
        self.rows, self.values, self._whole = rows, values, whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._whole(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._whole(),)


Logits = Array | list[Screened]  # of a batch


def joined(parts: Sequence[Logits]) -> Logits:
    if len(parts) == 1:
        return parts[0]
    return [frame for part in parts for frame in part] if isinstance(parts[0], list) else np.concatenate(parts)


def is_finite(logits: Array | Screened) -> bool:
    return bool(np.isfinite(logits.values if isinstance(logits, Screened) else logits).all())
