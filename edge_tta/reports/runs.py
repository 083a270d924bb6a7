"""The report of a run as rows of text: first what adaptation did, then what it cost."""

import itertools

from .figures import MISSING, Report, Rows, counted, mib, number, share, some

_TROUBLES = ("dropped_frames", "skipped_frames", "dropped_records", "reconnections")
_REHEARSAL = ("rehearsal_before", "rehearsal_after")
_MOST_LISTED = 6


def event_name(event: Report) -> str:
    return " ".join(filter(None, [event.get("camera") and f"{event['camera']}:", event["kind"].replace("_", " ")]))


def rehearsal(report: Report) -> str | None:
    scores = [report["gauges"].get(key) for key in _REHEARSAL]
    return None if None in scores else "{:.0%} to {:.0%}".format(*scores)


def _changes(report: Report) -> str:
    total = report["event_counts"].get("change", 0)
    events = [event for event in report["events"] if event["kind"] == "change"][-_MOST_LISTED:]
    frames = [f"{event['frame']:,}" + f" ({event.get('camera')})" * bool(event.get("camera")) for event in events]
    when = f", {'at' if len(frames) == total else 'last at'} frame {', '.join(frames)}" if frames else ""
    return f"changed {counted(total, 'time')}{when}" if total else "no change was reported"


def _adapted(report: Report) -> str:
    """A point of a long history stands for many frames, so the spans are as exact as those are."""
    history, spans, start = report["history"], [], 0
    for adapted, points in itertools.groupby(history, lambda point: point["adapted"] >= 0.5):
        end = list(points)[-1]["frames"]
        spans += [f"{start:,} to {end - 1:,}"] * adapted
        start = end
    text = f"{report['adapted_frames']:,} of {counted(report['frames'], 'frame')}"
    if not spans or report.get("cameras"):
        return text
    return f"{text}: {'about ' * (len(history) < report['frames'])}{some(spans, _MOST_LISTED)}"


def summary_rows(report: Report) -> Rows:
    rows = [["Error", report["error"]]] if report.get("error") else []
    rows += [["Conditions", _changes(report)], ["Adapted", _adapted(report)]]
    if compared := report["compared_frames"]:
        changed = f"{report['changed_frames']:,} of {compared:,} answers ({share(report['changed_frames'], compared)})"
        rows.append(["Changed", f"{changed} differ from the frozen model's"])
    elif report["adapted_frames"]:
        rows.append(["Changed", "not counted: --compare sets each answer beside the frozen model's"])
    if scores := rehearsal(report):
        rows.append(["Rehearsal", f"agreement with the clear view's answers went from {scores}"])
    if report["found"]:
        found = [f"{count:,} {name.partition(',')[0]}" for name, count in report["found"].items()]
        rows.append(["Found", some(found, _MOST_LISTED)])
    if report.get("left_out"):
        rows.append(["Left out", "; ".join(f"{why}: {count:,}" for why, count in report["left_out"].items())])
    if troubles := [f"{report[key]:,} {key.replace('_', ' ')}" for key in _TROUBLES if report.get(key)]:
        rows.append(["Stream", ", ".join(troubles)])
    return rows


def _backing(report: Report) -> str:
    limit = report["kernel_limit_bytes"]
    text = "no kernel limit (cgroup) backs it"
    if limit is not None:
        text = f"the kernel's limit (cgroup) is {mib(limit)}" + ", above the ceiling" * (
            limit > report["ceiling_bytes"]
        )
    return text + "; a backstop refuses unplanned allocations" * report["backstop"]


def detail_rows(report: Report) -> Rows:
    explicit = report["ceiling_is_explicit"]
    memory = f"peak {mib(report['peak_bytes'])}, planned {mib(report['planned_bytes'])}"
    events = [f"{count:,} {kind.replace('_', ' ')}" for kind, count in report["event_counts"].items()]
    gauges = [f"{name} {value:.3g}" for name, value in report["gauges"].items() if name not in _REHEARSAL]
    rows = {
        "Model": f"{report['model']} ({report['precision']}), method {report['method']}",
        "Source": str(report.get("source", "")),
        "Plan": report["plan"]["summary"],
        "Frames": f"{report['frames']:,} in {report['seconds']:,.1f} s, {number(report['frames_per_second'])} a second",
        "Latency": ", ".join(f"{name} {number(value, ' ms')}" for name, value in report["latency_ms"].items()),
        "Memory": f"{memory}, {'ceiling' if explicit else 'available'} {mib(report['ceiling_bytes'])}",
        "Ceiling": _backing(report) * explicit,
        "Learning": f"{report['updates']:,} updates, {report['backward_frames']:,} frames back-propagated",
        "Gauges": ", ".join(gauges),
        "Events": ", ".join(events),
    }
    return [[title, text] for title, text in rows.items() if text]


def camera_rows(report: Report) -> Rows:
    def row(name: str, own: Report) -> list[str]:
        return [
            name,
            f"{own['frames']:,}",
            f"{own.get('dropped_frames', 0):,}",
            f"{own['event_counts'].get('change', 0):,}",
            share(own["adapted_frames"], own["frames"]),
            share(own["changed_frames"], own["compared_frames"]),
            rehearsal(own) or MISSING,
            f"{own['updates']:,}",
        ]

    titles = ["Camera", "Frames", "Dropped", "Changes", "Adapted", "Answers changed", "Rehearsal", "Updates"]
    return [titles, *itertools.starmap(row, report["cameras"].items())]
