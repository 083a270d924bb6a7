"""Reports as plain text."""

import textwrap

from . import comparisons, figures, runs
from .figures import Report, Rows

_WIDTH = 120
_MOST_CLASS_ROWS = 48


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def aligned(rows: Rows, numeric: bool = True) -> str:
    """Columns after the first are set to the right if they hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numeric else str.ljust
    lines = ["  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:], strict=True)]).rstrip() for row in rows]
    return "\n".join(map(printable, lines))


def _paragraph(sentences: list[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(each), _WIDTH, break_long_words=False, break_on_hyphens=False) for each in sentences
    )


def _run(report: Report) -> list[str]:
    cameras = [aligned(runs.camera_rows(report))] if report.get("cameras") else []
    return [aligned(runs.summary_rows(report) + runs.detail_rows(report), numeric=False), *cameras]


def _profile(report: Report) -> list[str]:
    title = f"{report['model']} ({report['precision']}), method {report['method']}, on {report['source']}"
    timed = [figures.kind_rows(report), figures.op_rows(report, 5)] if report.get("ops") else []
    return [printable(title), *map(aligned, [figures.profile_rows(report), figures.level_rows(report), *timed])]


def _eval(report: Report) -> list[str]:
    blocks = [*comparisons.score_tables(report), comparisons.cost_rows(report)]
    notes = comparisons.caveats(report)
    by_class = [rows for index in comparisons.scored(report) for rows in comparisons.class_tables(report, index)]
    if sum(map(len, by_class)) > _MOST_CLASS_ROWS:
        by_class, notes = [], [*notes, "For the figures of each class, write a --report."]
    opening = _paragraph([comparisons.subject(report), *comparisons.findings(report)])
    return [opening, *map(aligned, blocks + by_class), *[_paragraph(notes)] * bool(notes)]


def table(report: Report) -> str:
    """The terminal's view of a report of any kind."""
    return "\n\n".join({"run": _run, "profile": _profile, "eval": _eval}[report["kind"]](report))
