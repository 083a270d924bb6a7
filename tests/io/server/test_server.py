"""A server in this process, on loopback, and clients that behave well and badly."""

import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

import detectors
import edge_tta
from edge_tta.io.server import Listener, Server, forms
from edge_tta.io.server import listener as listening
from serving import Kept, boxes, encoded, running, until

SCENE, TRUTH, _ = detectors.scene(4, 2)
JPEG = encoded(SCENE)
HEAD = b"POST /v1/cameras/gate HTTP/1.1\r\nHost: box\r\n"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"))


class Held(Kept):
    """Keeps the model busy while `free` is clear."""

    def __init__(self):
        super().__init__()
        self.free = threading.Event()
        self.free.set()

    def write(self, answer):
        super().write(answer)
        assert self.free.wait(60)


class Site:
    def __init__(self, closing, bundle, loading=None, serving=None, **limits):
        self.adapter = closing.enter_context(
            edge_tta.load(bundle, **{"method": "frozen", "threads": 1, **(loading or {})})
        )
        self.listener, self.sink, self._closing = Listener(port=0, **limits), Held(), closing
        self.server = Server(self.adapter, self.listener, [self.sink], **(serving or {}))
        self.outcome = closing.enter_context(running(self.server))
        closing.callback(self.sink.free.set)
        self.session = closing.enter_context(requests.Session())
        self.session.trust_env = False  # no proxy

    def post(self, path="/v1/cameras/gate", **options):
        return self.session.post(self.listener.url + path, timeout=60, **(options or {"data": JPEG}))

    def send(self, data):
        client = self._closing.enter_context(socket.create_connection(("127.0.0.1", self.listener.port), 60))
        client.sendall(data)
        return client

    def queue(self, camera):
        return self.send(HEAD.replace(b"gate", camera) + b"Content-Length: %d\r\n\r\n%s" % (len(JPEG), JPEG))


def response(client):
    reply = http.client.HTTPResponse(client)
    reply.begin()
    return reply.status, reply.read().decode() if reply.length else ""


@pytest.fixture
def site(bundle, caplog):
    with contextlib.ExitStack() as closing:
        yield lambda bundle=bundle, **options: Site(closing, bundle, **options)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.mark.parametrize("layout", ["JPEG", "PNG", "WEBP", "BMP"])
def test_a_picture_gets_its_record_as_a_body_a_form_or_in_chunks(site, layout):
    site, picture = site(), encoded(SCENE, layout)
    ways = [{"data": picture}, {"files": {"image": picture}}, {"data": iter([picture[:99], picture[99:]])}]
    records = [site.post(**way).json() for way in ways]
    assert records == site.sink.records and [record["frame"] for record in records] == [0, 1, 2]
    assert all(boxes(record) == pytest.approx(TRUTH, abs=2) and record["camera"] == "gate" for record in records)


def test_each_camera_answers_as_an_adapter_of_its_own_does(site, bundle):
    learning = {"method": "tent", "batch_size": 2, "lr": 0.01, "threads": 1}
    site, scenes = site(loading=learning), [detectors.scene(index)[0] for index in range(6)]
    with edge_tta.load(bundle, **learning) as alone:
        for scene in scenes:
            site.post("/v1/cameras/yard", data=encoded(scene[::-1], "PNG"))
            record = site.post(data=encoded(scene, "PNG")).json()
            assert record["detections"] == alone.task.record(alone(scene))["detections"]
    assert record["adapted"] and site.server.report()["cameras"]["yard"]["updates"] == 3


@pytest.mark.parametrize(
    ("path", "camera"),
    [
        ("/v1/vision/detection", "camera"),
        ("/v1/vision/detection/gate", "gate"),
        ("/back%20yard/v1/vision/detection", "back yard"),
        ("/v1/vision/custom/..%2Fcaf%C3%A9", "../café"),
    ],
)
def test_frigate_and_home_assistant_get_what_they_read(site, path, camera):
    """The requests are those that their clients make."""
    site = site(token="hunter2")
    for fields in ({"api_key": "hunter2"}, {"api_key": "hunter2", "min_confidence": 0.1}):
        reply = site.post(path, data=fields, files={"image": JPEG}).json()
        found = {
            each["label"]: [each[key] for key in ("x_min", "y_min", "x_max", "y_max")] for each in reply["predictions"]
        }
        assert reply["success"] is True and np.array([found["red"], found["blue"]]) == pytest.approx(TRUTH, abs=3)
        assert {type(side) for side in found["red"]} == {int}
    assert list(site.adapter.cameras) == [camera]


def test_frigate_gets_no_more_boxes_than_its_table_holds_and_others_get_all_over_their_threshold():
    found = [{"box": [0.5, 1, 0.9, 2], "label": "car", "confidence": 1 - index / 100} for index in range(40)]
    given = [forms.as_deepstack({"detections": found, "adapted": False}, least) for least in (None, 0.0, 0.705)]
    assert [len(each["predictions"]) for each in given] == [20, 40, 30]
    assert given[0]["predictions"][0] == {
        "label": "car",
        "confidence": 1,
        "x_min": 0,
        "y_min": 1,
        "x_max": 1,
        "y_max": 2,
    }


def test_a_classifier_has_no_deepstack_form(site, tiny_bundle):
    site = site(tiny_bundle)
    assert site.post("/v1/vision/detection").status_code == 404 and "label" in site.post().json()


def test_without_the_token_nothing_is_answered_or_learnt_about_the_cameras(site):
    site = site(token="hunter2", loading={"cameras": ["gate"]})
    form = {"files": {"image": JPEG}}
    wrong = [{}, form, {**form, "data": {"api_key": "hunter"}}, {**form, "headers": {"Authorization": "Bearer é"}}]
    assert {site.post(f"/v1/cameras/{name}", **way).status_code for way in wrong for name in ("gate", "x")} == {401}
    right = {"data": JPEG, "headers": {"Authorization": "Bearer hunter2"}}
    assert [site.post(f"/v1/cameras/{name}", **right).status_code for name in ("gate", "x")] == [200, 404]
    assert (
        site.session.get(site.listener.url + "/health").json() == {"status": "ok"}
        and site.adapter.cameras["gate"].frames == 1
    )


def test_a_wide_address_without_a_token_is_refused_before_it_is_bound(monkeypatch):
    monkeypatch.setattr(listening.netutil, "bind_sockets", None)
    for host in ("0.0.0.0", "::"):
        with pytest.raises(edge_tta.InputError, match="needs a token"):
            Listener(host, token="")


def test_what_is_wrong_is_named_and_makes_no_camera(site):
    site = site(max_body_bytes=1 << 20)
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"
    for path, options, status, cause in [
        ("/v1/cameras/a", {"data": b""}, 400, "no picture"),
        ("/v1/cameras/a", {"data": b"text"}, 400, "cannot read the picture"),
        ("/v1/cameras/a", {"data": postscript}, 400, "cannot read the picture"),
        ("/v1/cameras/a", {"data": JPEG[:900]}, 400, "cannot read the picture"),
        ("/v1/cameras/a", {"data": JPEG, "headers": form}, 400, "cannot read the form"),
        ("/v1/cameras/a", {"files": {"photo": JPEG}}, 400, "no picture"),
        ("/v1/cameras/a", {"files": [("image", JPEG)] * 2}, 400, "one at a time"),
        ("/v1/cameras/a", {"data": JPEG, "headers": {"Origin": "http://page"}}, 403, "web page"),
        ("/v1/cameras/a", {"data": bytes(9 << 20)}, 413, "limit of 1MiB"),
        ("/v1/cameras/a", {"data": iter([bytes(1 << 20)] * 9)}, 413, "limit of 1MiB"),
        (
            "/v1/cameras/a",
            {"data": encoded(np.zeros((7000, 7000), np.uint8)[..., None].repeat(3, 2), "PNG")},
            413,
            "160MiB",
        ),
        ("/v1/cameras/a%0Ab", {}, 400, "printable"),
        ("/v1/cameras/%FF", {}, 400, "UTF-8"),
        ("/v1/cameras/" + "a" * 65, {}, 400, "64 bytes"),
        ("/v1/vision/detection", {"files": {"image": JPEG}, "data": {"min_confidence": "nan"}}, 400, "0 to 1"),
        ("/v1/vision/face", {}, 404, "/v1/cameras/NAME"),
    ]:
        reply = site.post(path, **options)
        assert (reply.status_code, reply.json()["success"]) == (status, False) and cause in reply.json()["error"]
    assert site.session.head(site.listener.url + "/v1/cameras/a").status_code == 405
    assert not site.adapter.cameras and site.post().status_code == 200


def test_what_is_not_http_and_what_stalls_stops_nobody_else(site, monkeypatch):
    monkeypatch.setattr(listening, "CONNECTIONS", 8)
    site = site(max_body_bytes=100_000, max_waiting=1)
    for sent in (
        b"\x16\x03\x01\r\n\r\n",
        HEAD + b"Content-Length: x\r\n\r\n",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\nz\r\n",
    ):
        assert response(site.send(sent))[0] == 400
    assert response(site.send(HEAD + b"Expect: 100-continue\r\nContent-Length: 999999999999\r\n\r\n"))[0] == 413
    uploads = [site.send(HEAD + b"Content-Length: 100000\r\n\r\n" + bytes(99_000)) for _ in range(4)]
    assert "full" in response(uploads[0])[1] and site.post().status_code == 200
    silent = [site.send(b"POST /v1/ca") for _ in range(20)]
    assert response(site.queue(b"gate"))[0] == 200 and response(uploads[-1])[0] == 503
    with contextlib.suppress(ConnectionResetError):
        assert silent[0].recv(1) == b""


def test_an_upload_that_stalls_is_cut_off_and_its_memory_freed(site, monkeypatch):
    monkeypatch.setattr(listening, "UPLOAD_SECONDS", 0.2)
    site = site()
    assert site.send(HEAD + b"Content-Length: 9000\r\n\r\n" + bytes(8000)).recv(1) == b""
    until(lambda: not site.listener.backlog._bytes)


def test_refusals_do_not_wait_for_a_busy_model_and_a_client_that_left_is_not_answered(site):
    site = site(max_waiting=3, serving={"max_cameras": 2})
    assert [site.post(f"/v1/cameras/{name}").status_code for name in ("gate", "yard")] == [200, 200]
    site.sink.free.clear()
    clients = [site.queue(b"gate")]
    until(lambda: len(site.sink.records) == 3)
    for count, camera in enumerate([b"yard", b"gate", b"gate"], 1):
        clients.append(site.queue(camera))
        until(lambda count=count: len(site.listener.backlog._waiting()) == count)
    clients.append(site.queue(b"gate"))
    status, text = response(clients.pop(2))
    assert status == 503 and "3 pictures are waiting" in text
    assert "limit of 2 cameras" in site.post("/v1/cameras/third").json()["error"]
    clients.pop().close()
    until(lambda: site.server.streams[0].counts()["dropped_frames"] == 2)
    site.sink.free.set()
    assert [response(client)[0] for client in clients] == [200] * 3 and len(site.sink.records) == 5


def test_sixty_four_clients_each_get_their_own_answer(site):
    site = site()

    def client(index):
        scene, truth, _ = detectors.scene(index, 2)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.listener.port, timeout=60)) as own:
            own.request("POST", f"/v1/cameras/{index % 4}", encoded(scene))
            return np.abs(boxes(json.load(own.getresponse())) - truth).max()

    with ThreadPoolExecutor(64) as clients:
        assert max(clients.map(client, range(128))) <= 2


def test_a_camera_that_the_ceiling_has_no_room_for_is_refused_and_the_others_go_on(site):
    def outputs(name):
        sink = Kept()
        sink.planned_bytes = 100 << 20
        return [sink], None

    site = site(loading={"memory": "256MiB"}, serving={"outputs": outputs})
    replies = [site.post(f"/v1/cameras/{name}") for name in ("gate", "yard", "gate")]
    assert [reply.status_code for reply in replies] == [200, 507, 200] and "ceiling that works" in replies[1].text


def test_a_damaged_state_refuses_its_camera_alone_and_is_left_as_it_was(site, tmp_path):
    (tmp_path / "gate").write_bytes(b"damaged")
    site = site(serving={"outputs": lambda name: ((), tmp_path / name)})
    assert [site.post(f"/v1/cameras/{name}").status_code for name in ("gate", "yard", "gate")] == [500, 200, 500]
    site.server.stop()
    site.outcome.result()
    assert (tmp_path / "gate").read_bytes() == b"damaged" and (tmp_path / "yard").exists() and site.sink.closed == 1
