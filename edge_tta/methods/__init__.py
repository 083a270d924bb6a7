"""Adaptation methods, by name. Each is imported only when it is asked for, since imports count under the ceiling."""

import importlib
import inspect

from edge_tta_runtime.errors import InputError

from ..plugins import imported
from .base import Context, Method
from .options import option, parse_options

__all__ = ["NAMES", "Context", "Method", "find", "option", "parse_options"]

_BUILT_IN = {
    "auto": "auto:Auto",
    "frozen": "frozen:Frozen",
    "norm": "published.norm:Norm",
    "tent": "published.tent:Tent",
    "eata": "published.eata:Eata",
    "surgeon": "published.surgeon:Surgeon",
    "sar": "published.sar:Sar",
    "rotta": "published.rotta:Rotta",
    "roid": "published.roid:Roid",
    "cafa": "published.cafa:Cafa",
    "swr-nsp": "published.swr_nsp:SwrNsp",
    "dpal": "published.dpal:Dpal",
    "2ltta": "published.two_level:TwoLevel",
    "qmf": "published.qmf:Qmf",
}
NAMES = tuple(_BUILT_IN)


def find(method: str | type[Method]) -> type[Method]:
    """The class behind a built-in name or a `package.module:Class` string. A class is checked and passed through."""
    found: object = method
    if isinstance(method, str):
        name = method.strip().lower().replace("_", "-")
        if name in _BUILT_IN:
            module, _, attribute = _BUILT_IN[name].partition(":")
            found = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        elif ":" in method:
            found = imported(method, "method")
        else:
            raise InputError(f"there is no method {method!r}. Choose {', '.join(NAMES)}, or package.module:Class")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{method!r} is not a method. Give a method's name, or a subclass of edge_tta.methods.Method")
    if inspect.isabstract(found):
        raise InputError(f"the method {found.__name__} must define {', '.join(sorted(found.__abstractmethods__))}")
    return found
