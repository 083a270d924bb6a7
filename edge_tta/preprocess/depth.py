"""Which values are black and white, in pictures of more than 8 bits."""

import math
from collections.abc import Sequence

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

Levels = tuple[float, float]  # of black and of white

SIXTEEN_BITS = (0.0, 65535.0)
_WIDE_SPAN = 1 << 14  # data of 14 bits or fewer cannot span more, and a thermal camera's does not
_OUTLIERS = 0.5  # per cent at either end: dead and hot pixels
_SAMPLED_SIDE = 128


class AmbiguousRange(InputError):
    """The data does not say which values are black and white."""


def value_range(given: Sequence[float]) -> Levels:
    """A caller's `value_range`, checked."""
    try:
        low, high = map(float, () if isinstance(given, str) else given)
    except TypeError, ValueError:
        raise InputError(f"a range is two numbers: the values to show as black and as white. Got {given!r}") from None
    if not math.isfinite(high - low) or low == high:
        raise InputError(f"the range {low:g}:{high:g} is empty or endless. Give the values to show as black and white")
    return low, high


def eight_bits(values: Array, levels: Levels) -> Array:
    low, high = levels
    scaled = (values.astype(np.result_type(values.dtype, np.float32)) - low) * (255 / (high - low)) + 0.5
    return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)  # these make a NaN black


def sampling_step(side: int) -> int:
    return -(-side // _SAMPLED_SIDE)


def judged(sample: Array, name: str, stated_bits: int | None = None, may_be_scaled: bool = False) -> Levels:
    """The levels of a picture, from a sample of its values. Raises `AmbiguousRange` if there is no telling.

    With `may_be_scaled`, values beyond the stated depth have been scaled up to 16 bits. Without, they belie it.
    """
    if sample.dtype.kind == "f":
        finite = sample[np.isfinite(sample)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        raise _refusal(f"{name} holds floats", f"{low:.4g}", f"{high:.4g}")
    low, high = np.percentile(sample, [_OUTLIERS, 100 - _OUTLIERS]).round().astype(int)
    if stated_bits and high < 1 << stated_bits:
        return 0.0, 2.0**stated_bits - 1
    is_widened = (stated_bits and may_be_scaled) or not (sample.astype(np.int64) % 257).any()  # or from 8 bits
    if low >= 0 and high <= SIXTEEN_BITS[1] and (high - low >= _WIDE_SPAN or is_widened):
        return SIXTEEN_BITS
    raise _refusal(f"{name} holds more than 8 bits", low, high)


def _refusal(what: str, low: object, high: object) -> AmbiguousRange:
    return AmbiguousRange(
        f"{what}, from about {low} to {high}, and does not say which values are black and white. "
        "Give --range LOW:HIGH (value_range in Python), such as 0:4095 for 12 bits or 0:65535 for 16"
    )
