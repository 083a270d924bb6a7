"""From what each frame adds to a score, to gains over the frozen model with paired confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edge_tta_runtime.info import Array

from .scores.base import Score

_RESAMPLES = 1000
_AT_ONCE = 50  # resamples


@dataclass
class Tallies:
    """Of one condition. The first method is the frozen model."""

    name: str
    methods: list[list[Any]]  # each one's tally of each scored frame
    changed: list[int]  # each one's count of answers that differ from the frozen model's
    frames: int = 0
    units: list[int] = field(default_factory=list)  # of each scored frame, as are the next two
    late: list[bool] = field(default_factory=list)
    clear: list[Any] = field(default_factory=list)  # the frozen model's tallies of the frames before they were shifted


def resampled(score: Score, tallies: Sequence[Any], units: Array, count: int) -> Array:
    """(1 + resamples, measures): the sample itself, then a Bayesian bootstrap over `count` units.

    Every call draws the same weights. That pairs the methods, and the conditions too, since the same image is easy or
    hard in each of them.
    """
    rng, pooled = np.random.default_rng(0), score.pooled(tallies)
    draws = (rng.exponential(size=(_AT_ONCE, count))[:, units] for _ in range(_RESAMPLES // _AT_ONCE))
    return np.concatenate([pooled(np.ones((1, len(units)))), *map(pooled, draws)])


def _number(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _plain(score: Score, tallies: Sequence[Any], chosen: Sequence[bool] | None = None) -> Array:
    tallies = tallies if chosen is None else [tally for tally, kept in zip(tallies, chosen, strict=True) if kept]
    return score.pooled(tallies)(np.ones((1, len(tallies))))[0] if tallies else np.full(len(score.measures), np.nan)


def _mean(figures: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Over the conditions that have a score."""
    found = [each for each in figures if np.isfinite(each).all()]
    return np.mean(found, axis=0) if found else np.full(shape, np.nan)


def _figures(score: Score, own: Array, frozen: Array, clear: Array, late: Array) -> dict[str, Any]:
    """`late` has the scores of the last third alone: the method's, the frozen model's, and with no shift."""
    sign, found = 1 if score.higher_is_better else -1, {}
    for index, key in enumerate(score.measures):
        gains, taken = sign * (own - frozen)[:, index] + 0.0, sign * (clear[index] - frozen[:, index][0])
        late_gain, late_taken = sign * (late[[0, 2], index] - late[1, index])
        # A share of next to nothing would be noise.
        least = 0.05 * max(abs(clear[index]), abs(frozen[0, index]))
        found[key] = {
            "score": _number(own[0, index]),
            "gain": _number(gains[0]),
            "gain_interval": np.percentile(gains[1:], (2.5, 97.5)).tolist() if np.isfinite(gains).all() else None,
            "clear_score": _number(clear[index]),
            "won_back": _number(gains[0] / taken) if taken > least else None,
            "won_back_late": _number(late_gain / late_taken) if min(taken, late_taken) > least else None,
        }
    return {**next(iter(found.values())), "measures": found}


def compare(score: Score, conditions: Sequence[Tallies]) -> list[dict[str, Any]]:
    """For each method, its figures in each condition and their mean. A gain above zero is always for the better."""
    units = np.unique([unit for condition in conditions for unit in condition.units])
    width = len(score.measures)

    def scored(method: int, condition: Tallies) -> Array:
        if not condition.units:
            return np.full((1 + _RESAMPLES, width), np.nan)
        return resampled(score, condition.methods[method], np.searchsorted(units, condition.units), len(units))

    def late(tallies: Sequence[Any], condition: Tallies) -> Array:
        return _plain(score, tallies, condition.late if tallies else None)

    frozen = [scored(0, condition) for condition in conditions]
    clear = [_plain(score, condition.clear) for condition in conditions]
    results = []
    for method in range(len(conditions[0].methods)):
        own = [scored(method, condition) for condition in conditions] if method else frozen
        ends = [np.array([late(side, c) for side in (c.methods[method], c.methods[0], c.clear)]) for c in conditions]
        rows = [
            {
                "name": condition.name,
                **_figures(score, *figures),
                "frames": condition.frames,
                "changed_frames": condition.changed[method],
                **(score.details(condition.methods[method]) if condition.units else {}),
            }
            for condition, *figures in zip(conditions, own, frozen, clear, ends, strict=True)
        ]
        mean = _figures(
            score, _mean(own, own[0].shape), _mean(frozen, own[0].shape), np.full(width, np.nan), ends[0] * np.nan
        )
        results.append({**mean, "changed_frames": sum(row["changed_frames"] for row in rows), "conditions": rows})
    return results
