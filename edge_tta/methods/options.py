"""A method's options: declared as dataclass fields, and checked whether they come as values or as `--set` strings."""

import dataclasses
import difflib
import math
import numbers
import operator
import typing
from collections.abc import Mapping
from typing import Any, Literal

from edge_tta_runtime.errors import InputError

from .base import Method

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def option(
    default: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """A field of an `Options` class whose value must lie in a range."""
    limits = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    return dataclasses.field(default=default, metadata={k: v for k, v in limits.items() if v is not None})


def _converted(value: Any, kind: Any) -> Any:
    """Raises KeyError or ValueError if `value` is not of that kind."""
    text = str(value).strip()
    if typing.get_origin(kind) is Literal:
        return {str(choice).lower(): choice for choice in typing.get_args(kind)}[text.lower()]
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind in (int, float):
        number = float(text if isinstance(value, bool) or not isinstance(value, numbers.Real) else value)
        if not math.isfinite(number) or kind(number) != number:
            raise ValueError(text)
        return kind(number)
    return text if kind is str else value


def _checked(field: dataclasses.Field[Any], kind: Any, value: Any, method: str) -> Any:
    if type(None) in typing.get_args(kind):
        if str(value).strip().lower() == "none":
            return None
        kind = typing.get_args(kind)[0]
    limits = {name: limit for name, limit in field.metadata.items() if name in _LIMITS}
    try:
        converted = _converted(value, kind)
        if all(_LIMITS[name](converted, limit) for name, limit in limits.items()):
            return converted
    except KeyError, OverflowError, ValueError:
        pass
    wanted = [_WORDS.get(kind) or f"one of {', '.join(map(str, typing.get_args(kind)))}"]
    wanted += [f"{name.replace('_', ' ')} {limit:g}" for name, limit in limits.items()]
    raise InputError(f"the option {field.name} of {method} cannot be {value!r}. It must be {', '.join(wanted)}")


def parse_options(method: type[Method], given: Mapping[str, Any]) -> Any:
    """An instance of `method.Options`. Values may be strings, and names may be written with hyphens."""
    fields = {field.name: field for field in dataclasses.fields(method.Options)}
    kinds = typing.get_type_hints(method.Options)
    parsed = {}
    for key, value in given.items():
        name = key.strip().replace("-", "_")
        if name not in fields:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, fields, 1))
            known = f"Its options are {', '.join(fields)}" if fields else "It takes none"
            raise InputError(f"the method {method.name} has no option {key!r}.{near} {known}")
        parsed[name] = _checked(fields[name], kinds[name], value, method.name)
    return method.Options(**parsed)
