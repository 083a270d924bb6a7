"""Reads what torch.save wrote, without importing or running anything that the file names.

Trainers store their options, metrics and callbacks beside the weights, as objects of any class. PyTorch's own
`weights_only` refuses such a file whole. Here each such object becomes an inert dictionary of its attributes.
"""

import pickle
import zipfile
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

_BUILT = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *given: torch._utils._rebuild_tensor_v2(*given[:4], False, {}),
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
}


class _Inert(dict[Any, Any]):
    """Takes whatever pickle does to an object."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *arguments: Any) -> _Inert:
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _BUILT.get((module, name), _Inert)


def read(path: str) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):  # torch.load would run it
                raise ValueError("it is a TorchScript program")
    restricted = SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    return torch.load(path, "cpu", restricted, weights_only=False)
