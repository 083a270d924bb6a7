"""What an adapter answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

# These hold as many entries as were found, so a batch has a list of them, one for each frame.
_RAGGED = ("boxes", "scores", "class_ids", "labels", "geometry")


@dataclass(frozen=True)
class Result:
    """A task fills the fields that it has a use for. For a batch, every field has a leading frame axis."""

    class_id: Any = None
    label: Any = None
    confidence: Any = None
    logits: Any = None  # the model's raw output
    mask: Any = None
    boxes: Any = None
    scores: Any = None
    class_ids: Any = None
    labels: Any = None
    output: Any = None
    adapted: Any = False  # whether anything but the frozen model, on the frame as it came, gave this answer
    frozen: Result | None = None  # with `compare`, the frozen model's answer
    geometry: Any = None  # where the model's input lay in the frame


def stacked(results: Sequence[Result], logits: Any) -> Result:
    """One result for a batch. Its `logits` are passed in, to spare a copy of them."""

    def stack(name: str) -> Any:
        values = [getattr(result, name) for result in results]
        if name == "logits" or values[0] is None:
            return logits if name == "logits" else None
        return values if name in _RAGGED else np.array(values, object if name == "label" else None)

    return Result(**{field.name: stack(field.name) for field in fields(Result)})
