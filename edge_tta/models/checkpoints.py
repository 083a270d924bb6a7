"""Weights from a state dict, or from wherever a trainer's checkpoint keeps them."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from edge_tta_runtime.errors import InputError

from . import unpickling
from .found import Weights
from .names import weights_file

log = logging.getLogger("edge_tta")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # found at any depth
_TRAINING_ONLY = re.compile(r"aux|criterion|loss|n_averaged|.*num_batches_tracked$", re.IGNORECASE)
_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
_USUAL = re.compile(r"(state_dict|model_state_dict|model)\.")
_MAX_DEPTH = 4
_ODD_COUNT = 1013  # of classes: no other layer is as wide, so it shows which tensors are the head's


def _flat(content: Any, prefix: str = "", depth: int = 0) -> dict[str, torch.Tensor]:
    """Every tensor by its dotted path, so that a nested key and a wrapper's prefix are the same thing."""
    found: dict[str, torch.Tensor] = {}
    if isinstance(content, Mapping) and "_modules" not in content and depth < _MAX_DEPTH:  # not a pickled module
        for key, value in content.items():
            name = _WRAPPERS.sub("", f"{prefix}{key}")
            found |= {name: value} if isinstance(value, torch.Tensor) else _flat(value, f"{name}.", depth + 1)
    return found


class Checkpoint:
    """`weights` is a path, which may end in `#KEY` to choose among the sets of weights that the file holds."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.path, self._key = weights_file(weights)
        try:
            is_plain = self.path.lower().endswith(".safetensors")
            content = safetensors.torch.load_file(self.path) if is_plain else unpickling.read(self.path)
        except Exception as error:
            raise InputError(
                f"cannot read the weights {self.path}: {error}. Give a state dict saved by torch.save or safetensors"
            ) from error
        self.tensors = _flat(content)
        if not self.tensors:
            raise InputError(
                f"{self.path} holds no state dict, and a pickled model is not opened, since that would run its code. "
                "Save the model's state_dict() with torch.save or safetensors"
            )
        self.arguments: Mapping[str, Any] = content["args"] if isinstance(content.get("args"), Mapping) else {}
        self._swapped = "message_hub" in content  # MMEngine saves the average as `state_dict`, and the rest as its EMA

    def _places(self, names: list[str]) -> list[str]:
        """The prefixes under which all of `names` are found, or else the one with the most of them."""
        wanted = set(names)
        counts: dict[str, int] = {}
        for path in self.tensors:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", path))):
                if path[start:] in wanted and (not self._key or path.startswith(f"{self._key}.")):
                    counts[path[:start]] = counts.get(path[:start], 0) + 1
        if self._key and not counts:
            raise InputError(f"{self.path} has no weights for this model under {self._key!r}. Leave out #{self._key}")
        whole = [place for place, count in counts.items() if count == len(wanted)]
        if whole:
            return whole
        nearest = max(counts, key=counts.__getitem__, default="")
        raise self._misfit(f"lacks {next(name for name in names if nearest + name not in self.tensors)!r}")

    def _misfit(self, problem: str) -> InputError:
        return InputError(
            f"{self.path} {problem}. Check that the weights belong to this model. If you changed its layers, give a "
            "function that builds it, as package.module:function"
        )

    def _choose(self, module: Any) -> tuple[str, list[str]]:
        """Where the weights that the trainer's own loader would take are, and where the others are."""
        names = [name for name in _flat(module.state_dict()) if not name.endswith("num_batches_tracked")]
        places = self._places(names)

        def rank(place: str) -> tuple[bool, bool, bool]:
            return place == f"{self._key}.", bool(_AVERAGED.search(place)) != self._swapped, bool(_USUAL.match(place))

        best, *others = sorted(places, key=rank, reverse=True)
        for other in others:
            if rank(other) == rank(best) and not all(
                self.tensors[best + n].equal(self.tensors[other + n]) for n in names
            ):
                raise InputError(
                    f"{self.path} holds weights for this model under both {best[:-1]!r} and {other[:-1]!r}. "
                    f"Choose, as in --weights {self.path}#{best[:-1]}"
                )
        return best, others

    def state(self, module: Any) -> dict[str, torch.Tensor]:
        """The tensors for `module`, whatever their shapes."""
        place, others = self._choose(module)
        inside = tuple(other for other in others if len(other) > len(place))
        return {
            path.removeprefix(place): tensor
            for path, tensor in self.tensors.items()
            if path.startswith(place) and not path.startswith(inside)
        }

    def load(self, module: Any) -> Any:
        state, own = self.state(module), {_WRAPPERS.sub("", name): name for name in module.state_dict()}
        for name in state:
            if name not in own and not _TRAINING_ONLY.match(name):
                raise self._misfit(f"has {name!r}, which the model does not")
        try:
            module.load_state_dict({own[name]: state[name] for name in state if name in own}, strict=False)
        except RuntimeError as error:
            raise self._misfit(f"does not fit: {str(error).splitlines()[1].strip().rstrip('.')}") from error
        place, others = self._choose(module)
        if place or others:
            kind = "averaged (EMA) weights" if _AVERAGED.search(place) else "weights"
            choice = f"; for the others, give --weights {self.path}#{others[0][:-1]}" if others else ""
            log.info("taking the %s under %r in %s%s", kind, place[:-1], self.path, choice)
        return module

    def count_classes(self, build: Callable[[int], Any]) -> int:
        """The size of the head that was trained. `build` makes the model for a given number of classes."""
        module = build(_ODD_COUNT)
        state = self.state(module)
        for name, tensor in module.state_dict().items():
            anchors, background = divmod(len(tensor) if tensor.ndim else 0, _ODD_COUNT)  # as a detector's head has
            if anchors and background <= 1 and len(state[name]) != len(tensor):
                return (len(state[name]) - background) // anchors
        return 0


def load(module: Any, weights: Weights) -> Any:
    return module if weights is None else Checkpoint(weights).load(module)
