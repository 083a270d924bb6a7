"""The element-wise functions of the `math` op, which are too rare or too steep to be activations.

An activation saves its slope in a few bits, which suits only a bounded one. These save their input exactly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..info import Array

_BLOCK = 8192  # elements at once, so that NumPy's temporaries stay in the cache and out of the plan
Formula = Callable[[Array, float], Array]  # of the input and the function's one constant


class Function(NamedTuple):
    value: Formula
    slope: Formula | None  # None where it is zero


def _softplus(x: Array, _: float) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Array, _: float) -> Array:
    return 1 / (1 + np.exp(-x))


def _mish_slope(x: Array, a: float) -> Array:
    gate = np.tanh(_softplus(x, a))
    return gate + x * (1 - gate * gate) * _sigmoid(x, a)


def _erf(x: Array, _: float) -> Array:
    """Abramowitz and Stegun 7.1.26, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


FUNCTIONS = {
    # A root has no slope at zero. Taking zero there keeps the norm of an all-zero vector from spoiling the rest.
    "power": Function(lambda x, a: x**a, lambda x, a: np.where((x == 0) & (a < 1), 0, a * x ** (a - 1))),
    "exp": Function(lambda x, _: np.exp(x), lambda x, _: np.exp(x)),
    "log": Function(lambda x, _: np.log(x), lambda x, _: 1 / x),
    "sin": Function(lambda x, _: np.sin(x), lambda x, _: np.cos(x)),
    "cos": Function(lambda x, _: np.cos(x), lambda x, _: -np.sin(x)),
    "erf": Function(_erf, lambda x, _: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "elu": Function(lambda x, a: np.where(x > 0, x, a * np.expm1(x)), lambda x, a: np.where(x > 0, 1, a * np.exp(x))),
    "softplus": Function(_softplus, _sigmoid),
    "mish": Function(lambda x, a: x * np.tanh(_softplus(x, a)), _mish_slope),
    "detach": Function(lambda x, _: x, None),
    "step": Function(lambda x, _: x >= 0, None),
}


def bind_math(x: Array, out: Array, name: str, constant: float, slope: bool = False) -> Callable[[], None]:
    """`x` and `out` are whole float32 buffers, and may be the same one."""
    formula, x, out = FUNCTIONS[name][slope], x.reshape(-1), out.reshape(-1)
    assert formula is not None

    def run() -> None:
        with np.errstate(all="ignore"):
            for start in range(0, len(x), _BLOCK):
                out[start : start + _BLOCK] = formula(x[start : start + _BLOCK], constant)

    return run
