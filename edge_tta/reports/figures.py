"""A report's figures as rows of text, which the terminal and the page both show. The first row is the heading."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edge_tta_runtime.sizes import MIB

Report = Mapping[str, Any]
Rows = list[list[str]]

PARTS = {
    "libraries": "Interpreter and libraries",
    "weights": "Weights",
    "working": "Working buffers",
    "saved": "Saved activations",
    "frames": "Frame bank",
    "method": "Method's state",
    "decoder": "Decoder",
    "input": "Inputs and results",
    "histories": "Cameras' histories",
}
LEVELS = {"gradients": "Gradient steps", "statistics": "Statistics only", "frozen": "Frozen"}
MISSING = "-"


def mib(count: float) -> str:
    return f"{count / MIB:,.1f}".removesuffix(".0") + " MiB"


def number(value: float | None, unit: str = "") -> str:
    """About three significant digits."""
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: int, whole: int) -> str:
    """Some is never rounded to none, nor most to all."""
    return f"{min(max(part / whole, 0.001), 0.999) if 0 < part < whole else part / whole:.1%}" if whole else MISSING


def some(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)


def part_name(key: str) -> str:
    return PARTS.get(key, key.capitalize())


def part_keys(runs: Sequence[Report]) -> list[str]:
    used = [key for run in runs for key, size in run["plan"]["parts"].items() if size >= MIB / 20]
    return [key for key in dict.fromkeys([*PARTS, *used]) if key in used]


def completed(report: Report) -> list[Report]:
    return [run for run in report["runs"] if not run["refused"]]


def profile_rows(report: Report) -> Rows:
    """A column for each ceiling."""

    def row(title: str, cell: Callable[[Report], str], refused: str = MISSING) -> list[str]:
        return [title, *(refused if run["refused"] else cell(run) for run in report["runs"])]

    def part(key: str) -> list[str]:
        return row(f"  {part_name(key)}", lambda run: f"{run['plan']['parts'].get(key, 0) / MIB:,.1f}")

    def latency(name: str) -> list[str]:
        return row(f"Latency {name}, ms", lambda run: number(run["latency_ms"][name]))

    def saved_as(plan: Report) -> str:
        return (
            MISSING
            if plan["level"] != "gradients"
            else f"{plan['saved_bits']} bits, {plan['replay']} at a time"
            if plan["replay"]
            else f"{plan['saved_bits']} bits"
        )

    return [
        ["Ceiling", *(mib(run["ceiling_bytes"]) if run["ceiling_is_explicit"] else "none" for run in report["runs"])],
        row("Adaptation", lambda run: run["plan"]["level"], "refused"),
        row("Batch", lambda run: str(run["plan"]["batch"])),
        row("Activations", lambda run: saved_as(run["plan"])),
        row("Measured peak, MiB", lambda run: f"{run['peak_bytes'] / MIB:,.1f}"),
        row("Planned peak, MiB", lambda run: f"{run['planned_bytes'] / MIB:,.1f}"),
        *map(part, part_keys(completed(report))),
        row("Frames a second", lambda run: number(run["frames_per_second"])),
        *map(latency, ("p50", "p90", "p99")),
        row("Updates", lambda run: f"{run['updates']:,}"),
    ]


def level_rows(report: Report) -> Rows:
    ceilings = report["smallest_ceilings"]
    found = [[title, mib(ceilings[level])] for level, title in LEVELS.items() if level in ceilings]
    return [["Level of adaptation", "Smallest ceiling"], *found]


def layer_rows(run: Report) -> Rows:
    found = [
        [layer["name"], f"{layer['saved_bytes'] / 1024:,.0f}", f"{layer['pruning_ratio']:.0%}"]
        for layer in run["layers"]
    ]
    return [["Layer", "Saved, KiB", "Pruned"], *found]


def op_rows(report: Report, most: int) -> Rows:
    """The slowest ops, for one frame."""
    ops = sorted(report["ops"], key=lambda op: -op["seconds"])[:most]
    found = [[op["layer"], op["phase"], op["kind"], op["shape"], f"{1000 * op['seconds']:.2f}"] for op in ops]
    return [["Slowest ops", "Pass", "Kind", "Shape", "ms"], *found]


def kind_rows(report: Report) -> Rows:
    """Milliseconds a frame, with a row for each kind of op and a column for each pass."""
    phases = list(dict.fromkeys(op["phase"] for op in report["ops"]))
    kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for op in report["ops"]:
        for kind in (op["kind"], "All"):
            kinds[kind][op["phase"]] += 1000 * op["seconds"]
    ranked = sorted(kinds, key=lambda kind: (kind == "All", -kinds[kind].total()))
    found = [[kind, *(f"{kinds[kind][p]:.2f}" if p in kinds[kind] else MISSING for p in phases)] for kind in ranked]
    return [["Time by op, ms a frame", *map(str.capitalize, phases)], *found]
