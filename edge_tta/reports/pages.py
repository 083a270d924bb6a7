"""One self-contained page for each kind of report: no script, and nothing to fetch."""

import itertools
from collections.abc import Sequence
from importlib import resources

from edge_tta_runtime.sizes import MIB

from .. import __version__
from . import charts, comparisons, figures, runs
from .charts import BarPart, Mark, Series
from .figures import Report, counted, mib, number, share
from .markup import Markup, details, join, section, table, tag, tiles

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_BARS = 12
Content = tuple[str, str, list[Markup]]  # the title, the finding in a sentence, and the sections


def _budget(done: Sequence[Report]) -> Markup:
    """Planned bytes by use, over the measured peak, for each run."""
    shades = {key: charts.colour(n) for n, key in enumerate(figures.part_keys(done))}
    used = max(max(run["planned_bytes"], run["peak_bytes"]) for run in done)
    # A ceiling far above what was used would leave the bars too small to read.
    limits = [run["ceiling_bytes"] if run["ceiling_bytes"] < 3 * used else 0 for run in done]
    full = max(used, *limits) / MIB
    groups = []
    for run, limit_bytes in zip(done, limits, strict=True):
        parts, limit = run["plan"]["parts"], limit_bytes / MIB or None
        planned = [BarPart(figures.part_name(key), parts.get(key, 0) / MIB, shade) for key, shade in shades.items()]
        measured = [BarPart("Measured peak", run["peak_bytes"] / MIB, "measured")]
        bars = [
            charts.bar("Planned", planned, full, mib(sum(parts.values())), limit),
            charts.bar("Measured", measured, full, mib(run["peak_bytes"]), limit),
        ]
        groups.append(charts.group(f"With {_ceiling_name(run)}" if len(done) > 1 else "", bars))
    sizes = done[0]["plan"]["parts"] if len(done) == 1 else {}
    keys = [
        (figures.part_name(key) + (f", {mib(sizes[key])}" if sizes else ""), shade) for key, shade in shades.items()
    ]
    key = charts.legend([*keys, *[("Ceiling", "limit")] * any(limits)])
    note = "The plan is made before the first frame. The measured peak is the operating system's own count."
    return section("Where the memory goes", note, *groups, key)


def _ceiling_name(run: Report) -> str:
    return f"a ceiling of {mib(run['ceiling_bytes'])}" if run["ceiling_is_explicit"] else "no ceiling"


def _marks(run: Report) -> list[Mark]:
    shades = {kind: charts.colour(n + 1) for n, kind in enumerate(run["event_counts"])}
    return [
        Mark(event["frame"], event["kind"].replace("_", " ").capitalize(), shades[event["kind"]], event["message"])
        for event in run["events"]
    ]


def _memory_over_time(run: Report) -> Markup:
    def trace(key: str) -> list[charts.Point]:
        return [(point["seconds"], point[key] / MIB) for point in run["history"]]

    series = [Series("Resident between frames", trace("resident_bytes"), "c0", "area")]
    series.append(Series("Peak so far", trace("peak_bytes"), "measured"))
    if run["ceiling_bytes"] < 3 * run["peak_bytes"]:
        level = [(seconds, run["ceiling_bytes"] / MIB) for seconds in (0, run["history"][-1]["seconds"])]
        series.append(Series("Ceiling", level, "limit", "dashed"))
    return charts.lines(series, "Seconds", "MiB")


def _trend(points: list[charts.Point]) -> list[charts.Point]:
    reach = len(points) // 24
    around = (points[max(0, n - reach) : n + reach + 1] for n in range(len(points)))
    return [(x, sum(y for _, y in near) / len(near)) for (x, _), near in zip(points, around, strict=True)]


def _adaptation(run: Report, title: str = "Adaptation") -> Markup:
    history = run["history"]

    def trace(key: str, scale: float = 100) -> list[charts.Point]:
        return [(point["frames"], scale * point[key]) for point in history]

    adapted = [Series("Answered by the adapted model", trace("adapted"), "c0", "area")]
    drawn = [charts.lines(adapted, "Frame", "Frames answered by the adapted model, %", _marks(run), y_top=100)]
    note = ""
    if any(point["confidence"] for point in history):  # a task may have none
        series = [
            Series("Confidence", trace("confidence"), "c8"),
            Series("Its trend", _trend(trace("confidence")), "c0"),
        ]
        drawn.append(charts.lines(series, "Frame", "Confidence, %", y_top=100))
        note = "Confidence is the model's own. It is not accuracy, which edge-tta eval measures."
    if run["updates"]:
        updates = [Series("Updates so far", trace("updates", 1), "c2", "area")]
        drawn.append(charts.lines(updates, "Frame", "Optimiser steps"))
    return section(title, note, *drawn)


def _found(run: Report) -> list[Markup]:
    found = list(run["found"].items())[:_MOST_BARS]
    if not found:
        return []
    bars = [charts.bar(name, [BarPart(name, count, "c0")], found[0][1], f"{count:,}") for name, count in found]
    note = "Each thing counts once in every frame that it was found in."
    note += f" These are the commonest of {len(run['found']):,} classes." * (len(run["found"]) > _MOST_BARS)
    return [section("What was found", note, tag("div", *bars, class_="named"))]


def _layers(run: Report, under: str = "") -> list[Markup]:
    layers = run["layers"]
    if not layers:
        return []
    saved = [BarPart(layer["name"], layer["saved_bytes"] / MIB, "c3") for layer in layers]
    pruned = [BarPart(layer["name"], 100 * layer["pruning_ratio"], "c4") for layer in layers]
    drawn = [charts.columns(saved, "Layers, first to last", "Saved, MiB")]
    if any(bar.size for bar in pruned):
        drawn.append(charts.columns(pruned, "Layers, first to last", "Pruning ratio, %", y_top=100))
    held = mib(sum(layer["saved_bytes"] for layer in layers))
    note = f"The latest learning step{under} held {held} for its backward pass."
    note += "" if len(drawn) > 1 else " The pruning ratio was zero in every layer."
    listed = details("Figures for each layer", table(figures.layer_rows(run)))
    return [section("Saved activations by layer", note, tag("div", *drawn, class_="pair"), listed)]


def _events(run: Report) -> list[Markup]:
    events, total = run["events"], sum(run["event_counts"].values())
    if not events:
        return []
    rows = [[f"{event['frame']:,}", runs.event_name(event), event["message"]] for event in events]
    listed = table([["Frame", "Event", "Detail"], *rows], "text")
    note = f"The last {len(events)} of {total:,}." if total > len(events) else ""
    return [section("Events", note, details("Show them all", listed) if len(events) > 12 else listed)]


def _run(run: Report) -> Content:
    peak, ceiling, frames = mib(run["peak_bytes"]), mib(run["ceiling_bytes"]), run["frames"]
    finding = f"The run ended in an error: {run['error'].rstrip('.')}. " if run.get("error") else ""
    finding += f"{run['model']} answered {counted(frames, 'frame')} with the method {run['method']}. "
    finding += f"Memory peaked at {peak}"
    if run["ceiling_is_explicit"]:
        finding += f", {'under' if run['peak_bytes'] <= run['ceiling_bytes'] else 'OVER'} its ceiling of {ceiling}"
    headline = [("Answered adapted", share(run["adapted_frames"], frames), f"of {counted(frames, 'frame')}")]
    if compared := run["compared_frames"]:
        headline.append(("Answers changed", share(run["changed_frames"], compared), f"of {compared:,} compared"))
    if scores := runs.rehearsal(run):
        headline.append(("Rehearsal score", scores, "before and after"))
    headline += [
        ("Peak memory", peak, "the whole process" if run["scope"] == "process" else "growth of the host program"),
        ("Frames a second", number(run["frames_per_second"]), f"on {counted(run['threads'], 'thread')}"),
    ]
    content = [tiles(*headline), section("What happened", "", table(runs.summary_rows(run), "facts"))]
    if cameras := run.get("cameras"):
        content.append(section("Cameras", "", table(runs.camera_rows(run))))
        content += [_adaptation(own, f"Camera {name}") for name, own in cameras.items() if own["history"]]
    elif run["history"]:
        content.append(_adaptation(run))
    content += [*_found(run), *_events(run), _budget([run])]
    if run["history"]:
        content.append(section("Memory over time", "", _memory_over_time(run)))
    content += [*_layers(run), section("Details", "", table(runs.detail_rows(run), "facts"))]
    return "Run report", finding + ".", content


def _speed(done: Sequence[Report]) -> Markup:
    def point(run: Report) -> charts.Point:
        ceiling_bytes = run["ceiling_bytes"] if run["ceiling_is_explicit"] else run["planned_bytes"]
        return ceiling_bytes / MIB, run["frames_per_second"]

    series = [
        Series(title, sorted(point(run) for run in done if run["plan"]["level"] == level), charts.colour(n), "dots")
        for n, (level, title) in enumerate(figures.LEVELS.items())
    ]
    chart = charts.lines([one for one in series if one.points], "Ceiling, MiB", "Frames a second")
    note = "A low ceiling can be faster, since it learns less. A run with no ceiling stands at its planned peak."
    return section("Speed against ceiling", note, chart)


def _profile(report: Report) -> Content:
    done, smallest = figures.completed(report), report["smallest_ceilings"]
    levels = [
        (title, mib(smallest[key]), "smallest ceiling") for key, title in figures.LEVELS.items() if key in smallest
    ]
    finding = f"{report['model']} ({report['precision']}) with the method {report['method']}, on {report['source']}."
    if done:
        over = sum(run["peak_bytes"] > run["ceiling_bytes"] for run in done)
        finding += f" {over} of the runs went OVER the ceiling." if over else " Every run stayed under its ceiling."
    content = [tiles(*levels)]
    if done:
        content.append(_budget(done))
        content.append(_speed(done))
    content.append(
        section("Every ceiling", "Each column is a run of its own process.", table(figures.profile_rows(report)))
    )
    if done:
        plans = [[_ceiling_name(run).removeprefix("a ceiling of "), run["plan"]["summary"]] for run in done]
        tightest = next((run for run in done if run["layers"]), done[0])
        under = f", with {_ceiling_name(tightest)},"
        content += [
            section("What each plan gave up", "", table(plans, "facts")),
            section("Memory over time", f"The run with {_ceiling_name(tightest)}.", _memory_over_time(tightest)),
            *_layers(tightest, under),
            _adaptation(tightest),
        ]
    if report.get("ops"):
        slowest = details("The slowest ops", table(figures.op_rows(report, 40)))
        note = f"Timed apart from the runs, under this plan: {report['ops_plan']}."
        content.append(section("Where the time goes", note, table(figures.kind_rows(report)), slowest))
    return "Memory budget", finding, content


def _score_bars(report: Report) -> list[Markup]:
    methods, scored = report["methods"], comparisons.scored(report)
    shades = ["frozen", *map(charts.colour, range(len(methods)))]
    groups = [
        [
            (method["name"], method["conditions"][index]["score"], shade)
            for method, shade in zip(methods, shades, strict=False)
        ]
        + [("no shift", clear, "c2") for clear in [methods[0]["conditions"][index]["clear_score"]] if clear is not None]
        for index in scored
    ]
    full = max([100 if report["unit"] == "%" else 1e-9, *(score or 0 for group in groups for _, score, _ in group)])

    def bar(name: str, score: float | None, shade: str) -> Markup:
        return charts.bar(name, [BarPart(name, max(score or 0, 0), shade)], full, comparisons.value(report, score))

    return [
        charts.group(report["conditions"][index], list(itertools.starmap(bar, group)))
        for index, group in zip(scored, groups, strict=True)
    ]


def _eval(report: Report) -> Content:
    methods, content = report["methods"], []
    if caveats := comparisons.caveats(report):
        content.append(section("How to read this", "", *(tag("p", caveat) for caveat in caveats)))
    if bars := _score_bars(report):
        title = comparisons.measure_title(report, next(iter(report["measures"])))
        content.append(section(title, "Every method saw the same frames in the same order.", *bars))
    content.append(
        section("Figures", "", *map(table, [*comparisons.score_tables(report), comparisons.cost_rows(report)]))
    )
    by_class = [
        details(report["conditions"][index], join(map(table, tables)))
        for index in comparisons.scored(report)
        if (tables := comparisons.class_tables(report, index))
    ]
    content += [section("Class by class", "", *by_class)] * bool(by_class)
    content.append(section("Plans", "", table([[method["name"], method["plan"]] for method in methods], "facts")))
    events = [
        [f"{event['frame']:,}", method["name"], event["message"]] for method in methods for event in method["events"]
    ]
    if events:
        listed = table([["Frame", "Method", "Detail"], *events], "text")
        content.append(section("Events", "", details(f"Show all {len(events)}", listed)))
    return "Evaluation", " ".join([comparisons.subject(report), *comparisons.findings(report)]), content


def page(report: Report) -> str:
    title, finding, content = {"run": _run, "profile": _profile, "eval": _eval}[report["kind"]](report)
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    head = tag("head", _HEAD, tag("title", f"{title}: {report['model']}"), tag("style", style))
    header = tag("header", tag("span", "edge-tta"), tag("h1", title), tag("p", finding))
    body = tag("body", tag("main", header, *content, tag("footer", f"Made by edge-tta {__version__}")))
    return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"
