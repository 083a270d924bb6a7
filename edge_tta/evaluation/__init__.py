"""Methods side by side on real and simulated shifts, always with the frozen model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison import evaluate
    from .scores.base import Score

__all__ = ["Score", "evaluate"]
_HOMES = {"Score": "scores.base", "evaluate": "comparison"}


def __getattr__(name: str) -> Any:
    # A method's own process imports this package too, and whatever it loads counts towards its peak.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
