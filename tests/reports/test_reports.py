import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import toy
from edge_tta import Adapter, InputError, reports, tasks
from edge_tta.evaluation import results, scores
from edge_tta.reports import charts

HOSTILE = '<script>alert("x")</script>\x1b[2J'


def run_report(frames=3):
    with Adapter(toy.Model(), toy.Counting, memory="200MiB") as adapter:
        for _ in range(frames):
            adapter(toy.FRAME)
            adapter.event(HOSTILE, HOSTILE)
            adapter.context.saved_bytes = {"first": 2048, HOSTILE: 1024}
        return {**adapter.report(), "model": HOSTILE}


def profile_report():
    run = {**run_report(), "refused": None}
    refused = {"refused": "too small", "ceiling_bytes": 1 << 20, "ceiling_is_explicit": True}
    return {**run, "kind": "profile", "source": HOSTILE, "runs": [refused, run]}


def eval_report(*hits):
    """Of a classifier whose frozen model is right in 8 frames of 20, with a condition for each count of `auto`'s."""
    score = scores.of(tasks.of(replace(toy.INFO, labels=("a", "b", HOSTILE))))

    def right(count):
        return [(2, 2 if frame < count else 0) for frame in range(20)]

    tallies = [
        results.Tallies(name, [right(8), right(count)], [0, abs(count - 8)], 20, range(20), [False] * 20, right(20))
        for name, count in zip(("fog", "night"), hits or [17], strict=False)
    ]
    costs = {"backward_share": 0.25, "frames_per_second": 50, "peak_bytes": 1 << 27, "plan": "a plan", "events": []}
    found = zip(("frozen", "auto"), results.compare(score, tallies), strict=True)
    about = {"model": "toy", "dataset": HOSTILE, "order": "video", "labelled": True, "simulated": True, "frames": 20}
    about |= {"kind": "eval", "measures": score.measures, "unit": "%", "conditions": [each.name for each in tallies]}
    return {**about, "methods": [{"name": name, **costs, **own} for name, own in found]}


def cameras_report():
    gate = {**run_report(), "gauges": {"rehearsal_before": 0.41, "rehearsal_after": 0.88}, "dropped_frames": 7}
    return {**gate, "cameras": {HOSTILE: gate, "idle": run_report(0)}, "error": HOSTILE, "left_out": {HOSTILE: 2}}


def texts(report, folder):
    reports.write(folder / "report.html", report)
    return " ".join(reports.table(report).split()), Page((folder / "report.html").read_text()).text


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("make", [run_report, lambda: run_report(0), cameras_report, profile_report, eval_report])
def test_a_page_fetches_nothing_and_keeps_names_as_text(tmp_path, make):
    reports.write(tmp_path / "report.HTML", make())
    page = Page((tmp_path / "report.HTML").read_text())
    assert HOSTILE in page.text and "url(" not in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.elements)


@pytest.mark.parametrize("make", [run_report, lambda: run_report(0), cameras_report, profile_report, eval_report])
def test_a_table_lets_no_escape_sequence_reach_the_terminal(make):
    table = reports.table(make())
    assert "alert" in table and "\x1b" not in table


def test_the_eval_table_sets_methods_side_by_side():
    rows = [line.split() for line in reports.table(eval_report()).splitlines()]
    assert ["fog", "100.0", "40.0", "85.0", "(+45.0)"] in rows and ["fog,", "Accuracy", "75%"] in rows


@pytest.mark.parametrize(
    ("hits", "words"),
    [
        ([17], "auto is better than the frozen model: it gains 45.0 points"),
        ([8], "auto is within sampling error"),
        ([1], "auto is WORSE than the frozen model: it loses 35.0 points"),
        ([20, 3], "But it is WORSE under night, where it loses 25.0 points"),
    ],
)
def test_the_headline_says_which_way_it_went(tmp_path, hits, words):
    assert all(words in text for text in texts(eval_report(*hits), tmp_path))


def test_a_run_s_report_opens_with_what_adaptation_did(tmp_path):
    report = cameras_report() | {"cameras": None, "error": None, "adapted_frames": 2, "compared_frames": 3}
    report |= {"changed_frames": 1, "event_counts": {"change": 1}, "kernel_limit_bytes": None}
    report["events"] = [{"frame": 1, "kind": "change", "message": "dusk"}]
    for point, adapted in zip(report["history"], (0, 1, 1), strict=True):
        point.update(adapted=adapted, confidence=0)
    table, page = texts(report, tmp_path)
    assert table.startswith("Conditions changed 1 time, at frame 1 Adapted 2 of 3 frames: 1 to 2 Changed 1 of 3")
    assert all(
        words in text for words in ("41% to 88%", "3 b", "no kernel limit", "7 dropped") for text in (table, page)
    )
    assert "Confidence" not in page


def test_a_line_is_drawn_where_its_axes_say():
    page = Page(charts.lines([charts.Series("speed", [(0, 0), (5, 75), (20, 100)], "c0")], "x", "y"))
    assert [a["points"] for tag, a in page.elements if tag == "polyline"] == ["0.0,1000.0 250.0,250.0 1000.0,0.0"]


def test_json_is_strict(tmp_path):
    reports.write(tmp_path / "report.json", {"a": float("nan"), "b": np.float32(0.5), "c": np.arange(2)})
    assert json.loads((tmp_path / "report.json").read_text()) == {"a": None, "b": 0.5, "c": [0, 1]}


@pytest.mark.parametrize("name", ["report.pdf", "absent/report.html"])
def test_a_path_that_cannot_be_a_report_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="report"):
        reports.write(tmp_path / name, run_report())
    assert not any(tmp_path.iterdir())
