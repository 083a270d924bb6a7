from types import SimpleNamespace

import pytest

from edge_tta.io.server import backlog as module
from edge_tta.io.server.backlog import Backlog, Request


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


def made(most_requests=100, most_bytes=1000):
    backlog = Backlog(most_requests, most_bytes)
    backlog.cameras = {"gate", "yard"}
    return backlog


def posted(backlog, camera, size=1, whole=True):
    request = Request(camera, print, began=module.time.monotonic())
    left = backlog.grow(request, size)
    return request, left + (backlog.put(request, b"picture") if whole and request not in left else [])


def test_cameras_get_equal_time_however_many_pictures_they_post_and_whatever_those_cost(clock):
    backlog, seconds, order = made(), {"gate": 3, "yard": 1}, ""
    for camera in ["gate"] * 20 + ["yard"] * 6:
        posted(backlog, camera)
    for _ in range(9):
        request = backlog.take(0)
        clock.now += seconds[request.camera]
        backlog.finish(request)
        order += request.camera[0]
    assert order == "gyyygyyyg"


def test_a_camera_that_was_quiet_is_next_but_has_saved_up_no_time(clock):
    backlog, order = made(), ""
    for turn in range(16):
        for camera in ["gate"] + ["yard"] * 5 * (turn == 10):
            posted(backlog, camera)
        request = backlog.take(0)
        clock.now += 1
        backlog.finish(request)
        order += request.camera[0]
    assert order[10] == "y" and order[10:].count("g") >= 2


@pytest.mark.parametrize("names", [["gate"] * 3, ["a", "b", "c"]], ids=["one camera", "names that are made up"])
@pytest.mark.parametrize("limits", [{"most_requests": 4}, {"most_bytes": 4}])
def test_when_it_is_full_the_busiest_camera_loses_its_oldest(clock, names, limits):
    backlog = made(**limits)
    posted(backlog, "yard")
    first, *_ = [posted(backlog, name)[0] for name in names]
    assert posted(backlog, "yard")[1] == [first] and first.picture is None


def test_stalled_uploads_give_way_first_and_the_one_being_answered_never(clock):
    backlog = made(most_bytes=100)
    stalled = [posted(backlog, "yard", 10, whole=False)[0] for _ in range(3)]
    answered, _ = posted(backlog, "gate", 60)
    assert backlog.take(0) is answered
    clock.now += 1
    assert posted(backlog, "gate", 25)[1] == stalled[:2]
    large, left = posted(backlog, "gate", 50)
    assert left[0] is stalled[2] and left[-1] is large and answered.picture
