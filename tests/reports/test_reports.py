import json
from html.parser import HTMLParser

import numpy as np
import pytest

import toy
from edge_tta import Adapter, InputError, reports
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


def eval_report():
    def method(name, score, gain):
        scores = {"score": score, "gain": gain, "gain_interval": [gain - 2, gain + 2]}
        costs = {"backward_share": 0.25, "frames_per_second": 50, "peak_bytes": 1 << 27, "plan": "a plan", "events": []}
        return {**scores, **costs, "name": name, "conditions": [{**scores, "name": "fog"}]}

    about = {"model": "toy", "dataset": HOSTILE, "order": "video", "metric": "accuracy", "labelled": True, "frames": 9}
    return {
        **about,
        "kind": "eval",
        "conditions": ["fog"],
        "methods": [method("frozen", 40, 0), method("auto", 55.5, 15.5)],
    }


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("make", [run_report, lambda: run_report(0), profile_report, eval_report])
def test_a_page_fetches_nothing_and_keeps_names_as_text(tmp_path, make):
    reports.write(tmp_path / "report.HTML", make())
    page = Page((tmp_path / "report.HTML").read_text())
    assert HOSTILE in page.text and "url(" not in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.elements)


@pytest.mark.parametrize("make", [run_report, lambda: run_report(0), profile_report, eval_report])
def test_a_table_lets_no_escape_sequence_reach_the_terminal(make):
    table = reports.table(make())
    assert "alert" in table and "\x1b" not in table


def test_the_eval_table_sets_methods_side_by_side():
    rows = [line.split() for line in reports.table(eval_report()).splitlines()]
    assert ["Condition", "frozen", "auto"] in rows and ["fog", "40.0", "55.5", "(+15.5)"] in rows


def test_a_gain_within_sampling_error_is_not_claimed(tmp_path):
    report = eval_report()
    report["methods"][1]["gain_interval"] = [-1, 30]
    reports.write(tmp_path / "report.html", report)
    assert "No method gains" in (tmp_path / "report.html").read_text()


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
