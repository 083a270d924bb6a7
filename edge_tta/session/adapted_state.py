"""What a method has learnt, in a form that no longer depends on the plan that it was learnt under."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from edge_tta_runtime.info import Array, ModelInfo, Parameter, spans


@dataclass(frozen=True)
class AdaptedState:
    """A method's `state()`, with the parameters that its `values` vectors are laid out by."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()

    @classmethod
    def named(cls, arrays: Mapping[str, Array], names: Sequence[str], info: ModelInfo) -> AdaptedState:
        """From a state file, which knows its parameters by name."""
        known = {parameter.name: parameter for parameter in info.parameters}
        parameters = tuple(known[name] for name in names)
        size = sum(parameter.size for parameter in parameters)
        for key, array in arrays.items():
            if key.startswith("values") and (array.shape[-1:], array.dtype) != ((size,), np.float32):
                raise ValueError(f"{key!r} is {array.dtype} of shape {array.shape}, for {size} values")
        return cls(arrays, parameters)

    def _vector(self, key: str, parameters: tuple[Parameter, ...], rest: AdaptedState) -> Array:
        """One vector in a new layout. What this lacks comes from `rest`, and what both lack is zero."""
        if key in self.arrays and parameters == self.parameters:
            return self.arrays[key]
        sources = [(side.arrays[key], spans(side.parameters)) for side in (rest, self) if key in side.arrays]
        vector = np.zeros((*sources[-1][0].shape[:-1], sum(parameter.size for parameter in parameters)), np.float32)
        for name, span in spans(parameters).items():
            for array, found in sources:
                if name in found:
                    vector[..., span] = array[..., found[name]]
        return vector

    def over(self, rest: AdaptedState, parameters: tuple[Parameter, ...]) -> AdaptedState:
        """This, laid out by `parameters`, with its gaps filled from `rest`."""
        for key in self.arrays.keys() & rest.arrays.keys():
            ours, theirs = np.asarray(self.arrays[key]), np.asarray(rest.arrays[key])
            if (ours.ndim, ours.dtype.kind) != (theirs.ndim, theirs.dtype.kind):
                raise ValueError(f"{key!r} is {ours.dtype} of shape {ours.shape}")
        merged = {**rest.arrays, **self.arrays}
        return AdaptedState(
            {key: self._vector(key, parameters, rest) if key.startswith("values") else merged[key] for key in merged},
            parameters,
        )

    def without_frames(self) -> AdaptedState:
        return AdaptedState(
            {key: array for key, array in self.arrays.items() if not key.startswith("frames")}, self.parameters
        )

    def only(self, kept: Collection[Parameter]) -> AdaptedState:
        return self.over(AdaptedState(), tuple(parameter for parameter in self.parameters if parameter in kept))
