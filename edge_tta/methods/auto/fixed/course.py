"""What becomes of a condition that has not been seen before: it is compared with the clear view, and perhaps rehearsed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from ...base import Method
from ..config import Config
from ..statistics import Weights
from .imitation import Imitation, Scene
from .rehearsal import Rehearsal
from .view import Sample, Window

_BACKGROUND_FRAMES = 7
_LIVE_FRAMES = 3


class Finding(NamedTuple):
    """`elsewhere`: the clear view is not to be seen. `clearer`: this should replace it. `clear`: this is as good."""

    kind: Literal["elsewhere", "clearer", "clear", "harmless", "rehearsed"]
    weights: Weights | None = None
    scores: tuple[float, float] = (0.0, 0.0)
    samples: Sequence[Sample] = ()  # of a clearer view


def _imitation(clear: list[Array], recent: list[Array]) -> Imitation:
    then = Scene.of(clear[:: -(-len(clear) // _BACKGROUND_FRAMES)], clear[0])
    background, noise = then.background, then.noise
    del then
    return Imitation(background, noise, Scene.of(recent, background))


def course(
    method: Method,
    config: Config,
    window: Window,
    kept: list[Sample],
    recent: list[Sample],
    known: Weights | None,
    seed: int,
) -> Iterator[Finding | None]:
    """Each `next` is one learning job. The lists are its own. `known` is what is served meanwhile, if not frozen."""
    clear = [sample.picture for sample in kept]
    imitation = _imitation(clear, [sample.picture for sample in recent])
    if not imitation.is_matched or imitation.clarity > config.clarity:
        yield Finding("clearer", samples=recent) if imitation.is_matched else Finding("elsewhere")
        return
    live = [sample.picture for sample in recent[:: -(-len(recent) // _LIVE_FRAMES)]]
    recent.clear()
    yield None

    rehearsal = Rehearsal(method, config, window, clear, imitation, seed)
    sure_then = float(np.mean([sample.confidence for sample in kept]))
    sure_now = rehearsal.confidence(live, rehearsal.frozen)
    if imitation.clarity > -config.clarity and sure_now > (1 - config.least_gain) * sure_then:
        # Neither picture is the better one, as under two lamps, so the older answers may well be the wrong ones.
        yield Finding("clear")
        return
    before = rehearsal.examine(rehearsal.frozen)
    yield Finding("harmless") if known is None or before.agreement > 1 - config.least_gain else None
    if before.agreement > 1 - config.least_gain:
        return

    for best in rehearsal.improve(before, known):
        if best is None or best[1].agreement < before.agreement + config.least_gain:
            yield None
        # Lessons flatter a model that was trained on their like, so it must not have lost its way on real frames.
        elif rehearsal.confidence(live, best[0]) < min(sure_now, sure_then) - config.live_slack:
            yield Finding("harmless")
        else:
            yield Finding("rehearsed", best[0], (before.agreement, best[1].agreement))
