"""SGD and Adam on flat vectors, with PyTorch's arithmetic. Neither changes an array in place."""

import math
from typing import Literal

import numpy as np

from edge_tta_runtime.info import Array

Kind = Literal["sgd", "adam"]
_EPSILON = 1e-8


class Optimiser:
    """What it learns goes into `state`, under keys fit for `Method.state`. An absent key means zero."""

    def __init__(
        self,
        kind: Kind,
        momentum: float = 0.9,
        state: dict[str, Array] | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        self.kind, self.momentum, self.betas = kind, momentum, betas
        self.state = {} if state is None else state

    def step(self, values: Array, gradient: Array, lr: float | Array) -> Array:
        """The new values. `lr` is one rate, or one for each value."""
        if self.kind == "sgd":
            change = self._decayed("values.momentum", self.momentum, gradient) * -np.asarray(lr, gradient.dtype)
        else:
            steps = int(self.state.get("steps", 0)) + 1
            self.state["steps"] = np.array(steps)
            first = self._decayed("values.first_moment", self.betas[0], (1 - self.betas[0]) * gradient)
            change = np.sqrt(
                self._decayed("values.second_moment", self.betas[1], (1 - self.betas[1]) * gradient * gradient)
            )
            change /= math.sqrt(1 - self.betas[1] ** steps)
            change += _EPSILON
            np.divide(first, change, out=change)
            change *= -lr / (1 - self.betas[0] ** steps)
        change += values
        return change.astype(values.dtype, copy=False)

    def _decayed(self, key: str, decay: float, addition: Array) -> Array:
        self.state[key] = decay * self.state[key] + addition if key in self.state else addition
        return self.state[key]
