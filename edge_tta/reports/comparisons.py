"""The report of `eval` as sentences and rows of text. The first method is the frozen model."""

from collections import Counter
from collections.abc import Callable

from .figures import MISSING, Report, Rows, counted, mib, number, share

_CLASS_FIGURES = {"recall": "recall", "precision": "precision", "iou": "IoU", "map": "mAP", "ap50": "AP50"}
_MOST_HEADING = 48  # characters
_MOST_IN_MATRIX = 20  # classes; past that, the commonest mistakes say more


def value(report: Report, figure: float | None, sign: str = "") -> str:
    return MISSING if figure is None else format(figure, sign + (".1f" if report["unit"] == "%" else ".3g"))


def scored(report: Report) -> list[int]:
    """The conditions that have a score."""
    return [index for index, own in enumerate(report["methods"][0]["conditions"]) if own["score"] is not None]


def measure_title(report: Report, key: str) -> str:
    against = "" if report["labelled"] else " against clear answers"
    return f"{report['measures'][key]}{against}{', ' * bool(report['unit'])}{report['unit']}"


def subject(report: Report) -> str:
    how = "under simulated shifts" if report["simulated"] else "with no shift added"
    frames = counted(report["frames"], "frame")
    return f"{report['model']} on {frames} of {report['dataset']}, {how}, in {report['order']} order."


def _verdict(report: Report, method: Report) -> str:
    if method["gain_interval"] is None:
        changed = f"{method['changed_frames']:,} of {report['frames']:,} answers"
        return f"{method['name']} changed {changed} ({share(method['changed_frames'], report['frames'])})."
    low, high = method["gain_interval"]
    points = " points" * (report["unit"] == "%")
    size = f"{value(report, abs(method['gain']))}{points} in {next(iter(report['measures'].values()))}"
    interval = f"(95% interval {value(report, low, '+')} to {value(report, high, '+')})"
    if high < 0:
        return f"{method['name']} is WORSE than the frozen model: it loses {size} {interval}."
    if low > 0:
        text = f"{method['name']} is better than the frozen model: it gains {size} {interval}."
    else:
        gain = value(report, method["gain"], "+")
        text = f"{method['name']} is within sampling error of the frozen model: {gain}{points} {interval}."
    if losses := [own for own in method["conditions"] if own["gain_interval"] and own["gain_interval"][1] < 0]:
        worst = min(losses, key=lambda own: own["gain"])
        text += f" But it is WORSE under {worst['name']}, where it loses {value(report, -worst['gain'])}{points}."
    if shares := [own["won_back"] for own in method["conditions"] if own["won_back"] is not None]:
        text += f" Where a shift did harm, it won back {sum(shares) / len(shares):.0%} of it." * (low > 0)
    return text


def findings(report: Report) -> list[str]:
    """A sentence or two for each method, the worst first, so that no loss hides behind a gain."""
    return [_verdict(report, method) for method in sorted(report["methods"][1:], key=lambda own: own["gain"] or 0)]


def caveats(report: Report) -> list[str]:
    if not report["simulated"]:
        if report["labelled"]:
            return []
        return ["With no labels and no added shift, nothing tells whether a changed answer is better or worse."]
    found = ["The shifts are simulated. Real ones may take more or less, and be easier or harder to win back."]
    if not report["labelled"]:
        found.append(
            "There are no labels, so the data is taken to be clear, and the frozen model's answers on it stand in for "
            "them. If it is dark or foggy already, use --shift clean, or give labels."
        )
    return found


def _score_rows(report: Report, key: str) -> Rows:
    methods = report["methods"]

    def row(title: str, results: list[Report]) -> list[str]:
        frozen, *others = (result["measures"][key] for result in results)
        gained = [f"{value(report, own['score'])} ({value(report, own['gain'], '+')})" for own in others]
        return [title, value(report, frozen["clear_score"]), value(report, frozen["score"]), *gained]

    def interval(method: Report) -> str:
        return " to ".join(value(report, end, "+") for end in method["measures"][key]["gain_interval"])

    rows = [[f"{measure_title(report, key)} (gain)", "no shift", *(method["name"] for method in methods)]]
    rows += [row(report["conditions"][n], [method["conditions"][n] for method in methods]) for n in scored(report)]
    rows += [row("Mean", methods)] * (len(rows) > 2)
    rows += [["95% interval of the gain", MISSING, MISSING, *map(interval, methods[1:])]] * (len(methods) > 1)
    return rows if report["simulated"] else [[row[0], *row[2:]] for row in rows]


def _won_back_rows(report: Report) -> Rows:
    def row(index: int, key: str, figure: str, ending: str) -> list[list[str]]:
        shares = [method["conditions"][index]["measures"][key][figure] for method in report["methods"][1:]]
        title = f"{report['conditions'][index]}, {report['measures'][key]}{ending}"
        return [[title, *(f"{each:.0%}" for each in shares)]] if shares and None not in shares else []

    figures = {"won_back": "", "won_back_late": ", last third"}
    rows = [
        each for key in report["measures"] for n in scored(report) for f in figures.items() for each in row(n, key, *f)
    ]
    return [["Won back, of what the shift took", *(method["name"] for method in report["methods"][1:])], *rows]


def score_tables(report: Report) -> list[Rows]:
    others = report["methods"][1:]
    changed = [["Answers changed", *(method["name"] for method in others)]]
    for index, name in enumerate(report["conditions"] if others else ()):
        results = (method["conditions"][index] for method in others)
        changed.append([name, *(share(own["changed_frames"], own["frames"]) for own in results)])
    scores = [_score_rows(report, key) for key in report["measures"]] if scored(report) else []
    return [rows for rows in (*scores, _won_back_rows(report), changed) if len(rows) > 1]


def cost_rows(report: Report) -> Rows:
    cells: dict[str, Callable[[Report], str]] = {
        "Cost": lambda method: method["name"],
        "Frames back-propagated": lambda method: f"{method['backward_share']:.0%}",
        "Frames a second": lambda method: number(method["frames_per_second"]),
        "Peak memory": lambda method: mib(method["peak_bytes"]),
    }
    return [[title, *map(cell, report["methods"])] for title, cell in cells.items()]


def _confusion_rows(title: str, confusion: Report) -> Rows:
    names = list(dict.fromkeys([*confusion, *(name for answers in confusion.values() for name in answers)]))
    if len(names) <= _MOST_IN_MATRIX:
        # Columns go by number where names would make the matrix too wide.
        keys = {name: f"[{n}]" for n, name in enumerate(names, 1)} if len("".join(names)) > _MOST_HEADING else {}
        rows = [
            [f"{keys.get(true, '')} {true}".strip(), *(f"{confusion.get(true, {}).get(name, 0):,}" for name in names)]
            for true in names
        ]
        return [[f"{title}: true \\ answered", *(keys.get(name, name) for name in names)], *rows]
    wrong = Counter({(true, name): n for true, row in confusion.items() for name, n in row.items() if name != true})
    rows = [[true, name, f"{count:,}"] for (true, name), count in wrong.most_common(_MOST_IN_MATRIX)]
    return [[f"{title}: commonest mistakes", "Answered", "Frames"], *rows]


def class_tables(report: Report, index: int) -> list[Rows]:
    """Of one condition: the figures of each class, then each method's confusion matrix."""
    results = [(method["name"], method["conditions"][index]) for method in report["methods"]]
    by_name = [{row["name"]: row for row in own.get("classes", ())} for _, own in results]
    first = {name: row for classes in reversed(by_name) for name, row in classes.items()}
    if not first:
        return []
    keys = [key for key in _CLASS_FIGURES if key in next(iter(first.values()))]
    counts = "count" in next(iter(first.values()))
    titles = [f"{name} {_CLASS_FIGURES[key]}" for key in keys for name, _ in results]
    rows = [[f"{report['conditions'][index]}, by class", *["count"] * counts, *titles]]
    for name, row in first.items():
        figures = [value(report, classes.get(name, {}).get(key)) for key in keys for classes in by_name]
        rows.append([name, *[f"{row.get('count', 0):,}"] * counts, *figures])
    return [rows, *(_confusion_rows(name, own["confusion"]) for name, own in results if "confusion" in own)]
