"""Recognising the torch functions that a module calls, whichever of their spellings it uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

NORMS = ("batch_norm", "layer_norm", "group_norm")
WEIGHTED = {"linear": "linear"} | {f"conv{kind}{n}d": "conv" for kind in ("", "_transpose") for n in (1, 2, 3)}
_ARGUMENTS = {
    "batch_norm": ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "group_norm": ("input", "num_groups", "weight", "bias", "eps"),
    "hardtanh": ("input", "min_val", "max_val"),
}
_FUNCTIONAL_BATCH_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class Call(NamedTuple):
    name: str  # without the marks of in-place and overloaded forms
    arguments: dict[str, Any]

    @property
    def anchor(self) -> Tensor | None:
        """The tensor whose owner names the layer."""
        return self.arguments.get("running_mean" if self.name == "batch_norm" else "weight")


def recognise(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    name = getattr(function, "__name__", "").partition(".")[0].strip("_")
    order = _FUNCTIONAL_BATCH_NORM if function is functional.batch_norm else _ARGUMENTS.get(name, ("input", "weight"))
    return Call(name, {**dict(zip(order, args, strict=False)), **kwargs})


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)
