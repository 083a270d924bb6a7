"""Telling scenes apart, so that a thousand frames of one view count as one sample."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from .glance import SPREAD, Glance

LONG_TAKE = 75  # frames
_SAME = 0.8  # layouts at least this alike show one scene
_LEAP = 0.07  # between frames, in loss of likeness times the signature's mean square move; unrelated pictures make more
_PICTURES = 0.85  # a share of recent frames that were cuts, from which the stream is not footage at all
_AWAY_TAKES, _AWAY_LOOKS = 8, 256  # either of which takes a stream away from home
_REMEMBERED = 64
_FIRST_PAUSE, _LONGEST_PAUSE = 24, 48  # frames between looks at a scene that holds still
_MOVED = 0.6  # in spreads of the signature


class View(NamedTuple):
    cut: bool  # nothing like the frame before
    held: bool  # part of footage, where one decision serves many frames; not one in a run of unrelated pictures
    look: bool  # worth a look: it has moved on from the last frame that was, or that was long ago
    fresh: bool  # the look is not for the sake of time alone
    steady_frames: int  # since the last fresh look
    take: int = 0  # counts the cuts to something unrelated, as against fast movement


def is_leap(before: Glance, after: Glance) -> bool:
    """Whether two frames in a row differ more than movement makes them."""
    likeness = float(before.layout @ after.layout)
    if likeness >= _SAME:
        return False
    moves = (after.signature - before.signature).reshape(-1, len(SPREAD)) / SPREAD
    return (1 - likeness) * float((moves * moves).mean()) > _LEAP


class Home:
    """The view that a stream opened with. However odd it looks, it is most likely how this camera's pictures are."""

    def __init__(self) -> None:
        self.nearness = 1.0  # falls to 0 as the stream moves on to other views
        self._layout: Array | None = None
        self._uncut_frames, self._has_lingered = 0, False

    def follow(self, layout: Array, view: View, is_unrelated: bool) -> None:
        self._layout = layout if self._layout is None else self._layout
        self._uncut_frames = 1 if view.cut else self._uncut_frames + 1
        self._has_lingered |= self._uncut_frames >= LONG_TAKE
        takes = _AWAY_TAKES if self._has_lingered else _AWAY_TAKES / 4
        self.nearness = max(self.nearness - is_unrelated / takes - view.fresh / _AWAY_LOOKS, 0)
        may_return = view.held and (self.nearness > 0 or view.steady_frames >= LONG_TAKE)  # not on a passing likeness
        if may_return and layout @ self._layout >= _SAME:
            self.nearness = 1.0


class Watcher:
    """Compares each frame with the one before, and with the last one that got a look."""

    def __init__(self, spread: Array) -> None:
        self.home = Home()
        self._tolerance = _MOVED * spread
        self._previous: Glance | None = None
        self._anchor: Glance | None = None
        self._was_cut, self._cut_share, self._take = True, 1.0, 0
        self._steady, self._age, self._pause = 0, 0, _FIRST_PAUSE

    def __call__(self, seen: Glance, insist: bool) -> View:
        previous, anchor = self._previous, self._anchor
        cut = previous is None or bool(seen.layout @ previous.layout < _SAME)
        self._cut_share += (cut - self._cut_share) / 8
        is_unrelated = cut and previous is not None and (self._cut_share > _PICTURES or is_leap(previous, seen))
        self._take += is_unrelated
        fresh = bool(
            cut
            or anchor is None
            or seen.layout @ anchor.layout < _SAME
            or (np.abs(seen.signature - anchor.signature) > self._tolerance).any()
        )
        self._steady = 0 if fresh else self._steady + 1
        look = fresh or insist or self._age >= self._pause
        view = View(cut, not (cut and self._was_cut), look, fresh, self._steady, self._take)
        self.home.follow(seen.layout, view, is_unrelated)
        self._previous, self._was_cut, self._age = seen, view.cut, self._age + 1
        if fresh or self._age >= self._pause:
            self._anchor, self._age = seen, 0
            self._pause = _FIRST_PAUSE if fresh else min(2 * self._pause, _LONGEST_PAUSE)
        return view


class Scenes:
    """Numbers scenes in order of appearance, and knows the latest ones again."""

    def __init__(self) -> None:
        self.count = 0
        self.layouts = np.zeros((0, 0), np.float32)

    def number(self, layout: Array, surely_new: bool) -> tuple[int, bool]:
        """The scene's number, and whether it is new."""
        if not self.layouts.size:
            self.layouts = np.zeros((_REMEMBERED, len(layout)), np.float32)
        likeness = np.einsum("sc,c->s", self.layouts, layout)
        slot = int(likeness.argmax())
        if likeness[slot] >= _SAME and not surely_new:
            return self.count - 1 - (self.count - 1 - slot) % _REMEMBERED, False
        self.layouts[self.count % _REMEMBERED] = layout
        self.count += 1
        return self.count - 1, True
