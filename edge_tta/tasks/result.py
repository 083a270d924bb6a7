"""What an adapter answers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from edge_tta_runtime.screened import Screened

# These hold as many entries as were found, so a batch has a list of them, one for each frame.
_RAGGED = ("boxes", "scores", "class_ids", "labels", "geometry")


class _WhenRead:
    """A field that may be given `Screened` logits, of a frame or a batch, and completes them when it is first read."""

    def __set__(self, result: Result, logits: Any) -> None:
        vars(result)["logits"] = logits

    def __get__(self, result: Result | None, _: type) -> Any:
        logits = None if result is None else vars(result)["logits"]
        if result and isinstance(logits[0] if isinstance(logits, list) and logits else logits, Screened):
            logits = vars(result)["logits"] = np.asarray(logits)
        return logits


@dataclass(frozen=True)
class Result:
    """A task fills the fields that it has a use for. For a batch, every field has a leading frame axis."""

    class_id: Any = None
    label: Any = None
    confidence: Any = None
    logits: Any = _WhenRead()  # the model's raw output
    mask: Any = None
    boxes: Any = None
    scores: Any = None
    class_ids: Any = None
    labels: Any = None
    output: Any = None
    adapted: Any = False  # whether anything but the frozen model, on the frame as it came, gave this answer
    frozen: Result | None = None  # with `compare`, the frozen model's answer
    geometry: Any = None  # where the model's input lay in the frame


def beside(result: Result, frozen: Result) -> Result:
    """With the frozen model's answer. Its logits are not read."""
    return replace(result, logits=vars(result)["logits"], frozen=frozen)


def stacked(results: Sequence[Result], logits: Any) -> Result:
    """One result for a batch. Its `logits` are passed in, to spare a copy of them."""

    def stack(name: str) -> Any:
        if name == "logits":
            return logits
        if (values := [getattr(result, name) for result in results])[0] is None:
            return None
        return values if name in _RAGGED else np.array(values, object if name == "label" else None)

    return Result(**{field.name: stack(field.name) for field in fields(Result)})
