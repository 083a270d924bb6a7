"""Inline SVG charts. Positions are percentages, so a chart fits any width while its text keeps its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .markup import Markup, join, tag

Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    colour: str  # one of the style sheet's variables
    style: str = "line"  # or area, dashed, or dots (a line with its points marked)


class Mark(NamedTuple):
    x: float
    name: str
    colour: str
    hint: str


class BarPart(NamedTuple):
    name: str
    size: float
    colour: str


def colour(index: int) -> str:
    return f"c{index % 10}"


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def _ticks(top: float, whole: bool = False) -> list[float]:
    """Round numbers from zero to `top` or just past it."""
    rough = max(top / 5, 1.0 if whole else 1e-3)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * n for n in range(max(1, math.ceil(top / step - 1e-9)) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 10 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def legend(entries: Sequence[tuple[str, str]]) -> Markup:
    keys = (tag("span", tag("i", style=f"background:var(--{shade})"), name) for name, shade in dict(entries).items())
    return tag("div", *keys, class_="legend")


def _frame(ticks: list[float], y_title: str, x_title: str, drawn: Sequence[Markup], key: Markup | str = "") -> Markup:
    grid = []
    for tick in ticks:
        y = _percent(1 - tick / ticks[-1])
        grid += [
            tag("line", x1=0, x2="100%", y1=y, y2=y, class_="grid"),
            tag("text", _short(tick), x=-8, y=y, class_="y"),
        ]
    picture = tag("svg", *grid, *drawn, role="img", aria_label=f"{y_title} against {x_title}")
    return tag("figure", tag("figcaption", y_title), tag("div", picture, class_="plot"), tag("p", x_title), key)


def lines(series: Sequence[Series], x_title: str, y_title: str, marks: Sequence[Mark] = (), y_top: float = 0) -> Markup:
    points = [point for one in series for point in one.points]
    x_top = max(x for x, _ in points) or 1
    ticks = _ticks(y_top or max(y for _, y in points))
    x_ticks = [x for x in _ticks(x_top, whole=x_top >= 5) if x <= x_top]
    drawn = [tag("text", _short(x), x=_percent(x / x_top), y="100%", dy=18, class_="x") for x in x_ticks]
    for mark in marks:
        at = _percent(min(1, mark.x / x_top))
        style = f"stroke:var(--{mark.colour})"
        drawn.append(tag("line", tag("title", mark.hint), x1=at, x2=at, y1=0, y2="100%", class_="mark", style=style))
    for one in series:
        shares = [(x / x_top, 1 - y / ticks[-1]) for x, y in one.points]
        path = " ".join(f"{1000 * x:.1f},{1000 * y:.1f}" for x, y in shares)
        shapes = [tag("polyline", points=path, class_=one.style, style=f"stroke:var(--{one.colour})")]
        fill = f"fill:var(--{one.colour})"
        if one.style == "area":
            closed = f"{1000 * shares[0][0]:.1f},1000 {path} {1000 * shares[-1][0]:.1f},1000"
            shapes.append(tag("polygon", points=closed, style=fill))
        drawn.append(tag("svg", *shapes, viewBox="0 0 1000 1000", preserveAspectRatio="none"))
        if one.style == "dots" or len(shares) == 1:
            drawn += [tag("circle", cx=_percent(x), cy=_percent(y), r=4, style=fill) for x, y in shares]
    keys = [(one.name, one.colour) for one in series] + [(mark.name, mark.colour) for mark in marks]
    return _frame(ticks, y_title, x_title, drawn, legend(keys) if len(keys) > 1 else "")


def columns(bars: Sequence[BarPart], x_title: str, y_title: str, y_top: float = 0) -> Markup:
    ticks = _ticks(y_top or max(bar.size for bar in bars))
    drawn = [
        tag(
            "rect",
            tag("title", f"{bar.name}: {bar.size:.3g}"),
            x=_percent((n + 0.1) / len(bars)),
            width=_percent(0.8 / len(bars)),
            y=_percent(1 - bar.size / ticks[-1]),
            height=_percent(bar.size / ticks[-1]),
            style=f"fill:var(--{bar.colour})",
        )
        for n, bar in enumerate(bars)
    ]
    return _frame(ticks, y_title, x_title, drawn)


def bar(title: str, segments: Sequence[BarPart], full: float, value: str, limit: float | None = None) -> Markup:
    """One stacked horizontal bar, on a scale that ends at `full`."""
    drawn, start = [], 0.0
    for segment in segments:
        hint, fill = tag("title", f"{segment.name}: {segment.size:,.1f}"), f"fill:var(--{segment.colour})"
        size = _percent(segment.size / full)
        drawn.append(tag("rect", hint, x=_percent(start / full), width=size, height="100%", style=fill))
        start += segment.size
    if limit is not None:
        drawn.append(tag("line", x1=_percent(limit / full), x2=_percent(limit / full), y1=-4, y2=24, class_="limit"))
    return tag("div", tag("span", title), tag("svg", *drawn), tag("span", value), class_="bar")


def group(title: str, bars: Sequence[Markup]) -> Markup:
    return tag("div", tag("h3", title) if title else "", join(bars), class_="group")
