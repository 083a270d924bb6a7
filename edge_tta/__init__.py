"""Test-time adaptation of vision models on small devices, under a memory ceiling.

Each name is imported on first use, so that `import edge_tta` costs no memory worth counting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_tta_runtime.errors import CeilingError, EdgeTTAError, InputError

    from .api import load, wrap
    from .evaluation import evaluate
    from .evaluation.profiling import profile
    from .exporting import export
    from .session.adapter import Adapter
    from .tasks.result import Result

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "CeilingError",
    "EdgeTTAError",
    "InputError",
    "Result",
    "__version__",
    "evaluate",
    "export",
    "load",
    "profile",
    "wrap",
]

_HOMES = {
    "Adapter": ".session.adapter",
    "CeilingError": "edge_tta_runtime.errors",
    "EdgeTTAError": "edge_tta_runtime.errors",
    "InputError": "edge_tta_runtime.errors",
    "Result": ".tasks.result",
    "evaluate": ".evaluation",
    "export": ".exporting",
    "load": ".api",
    "profile": ".evaluation.profiling",
    "wrap": ".api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
