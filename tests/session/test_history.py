import numpy as np
import pytest

import toy
from edge_tta import tasks
from edge_tta.session import history


def filled(latencies):
    record, clock = history.History(lambda: {"resident_bytes": 9 if record.frames == 1 else 1}), 0.0
    for latency in latencies:
        record.answered([tasks.Result(0, "a", 0.25)], tasks.of(toy.INFO), clock, clock + latency)
        clock += latency
    return record


def test_latency_percentiles_agree_with_numpys():
    latencies = np.random.default_rng(0).lognormal(-5, 0.5, 5000)
    found = filled(latencies).report()["latency_ms"]
    assert list(found.values()) == pytest.approx(1000 * np.percentile(latencies, [50, 90, 99, 100]), rel=0.02)


def test_a_long_run_keeps_few_points_that_span_it_and_keep_its_highest_memory():
    points = filled([0.001] * 20_001).report()["history"]
    assert history.POINTS / 2 <= len(points) <= history.POINTS
    assert points[-1]["frames"] == 20_001 and points[0]["resident_bytes"] == 9
    assert {point["confidence"] for point in points} == {0.25}


def test_only_the_latest_events_are_kept_but_all_are_counted():
    record = filled([])
    for number in range(1000):
        record.event("change", str(number))
    report = record.report()
    assert len(report["events"]) == history.EVENTS and report["events"][-1]["message"] == "999"
    assert report["event_counts"] == {"change": 1000}
