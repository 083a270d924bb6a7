"""`edge-tta serve`, as a process of its own on loopback."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import detectors
from serving import boxes, encoded, free_port, invoke, lines

SCENE, TRUTH, _ = detectors.scene(4, 2)
SITE = """\
method = "tent"
token = "${SECRET}"
state = "states"
output = "frames.jsonl"

[cameras.gate]
[cameras.yard]
crop = [40, 20, 232, 148]
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"))


def command(bundle, *arguments):
    return [sys.executable, "-m", "edge_tta", "serve", bundle, "--port=0", "--threads=1", *map(str, arguments)]


@contextlib.contextmanager
def server(bundle, folder, *arguments):
    """Gives its port, and a dictionary that holds its report and its log once it has ended."""
    ended, log = {}, ""
    with subprocess.Popen(
        command(bundle, "--report=run.json", *arguments), cwd=folder, stderr=-1, text=True
    ) as process:
        try:
            while not (found := re.search(r"listening on http://127.0.0.1:(\d+)\n", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield int(found[1]), ended
        finally:
            process.terminate()
            log += process.stderr.read()
    assert process.returncode == 0 and "Traceback" not in log, log
    ended |= {**json.loads((folder / "run.json").read_text()), "log": log}


def fetch(port, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET" if body is None else "POST", path, body, headers)
        reply = client.getresponse()
        return reply.status, reply.read().decode()


def test_a_site_is_served_with_its_crops_metrics_and_states_and_resumes(bundle, tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(SITE)
    monkeypatch.setenv("SECRET", "hunter2")
    framed, metrics = np.pad(SCENE, ((20, 12), (40, 8), (0, 0)), constant_values=120), free_port()
    arguments = ["--site=site.toml", "--metrics", metrics, "--compare", "--classes=red"]
    with server(bundle, tmp_path, *arguments) as (port, ended):
        for name, scene, status in [("gate", SCENE, 200), ("yard", framed, 200), ("lane", SCENE, 404)]:
            assert fetch(port, f"/v1/cameras/{name}", encoded(scene), Authorization="Bearer hunter2")[0] == status
        assert fetch(port, "/v1/cameras/gate", b"damaged", Authorization="Bearer hunter2")[0] == 400
        page = fetch(metrics, "/metrics")[1]
    gate, yard = lines(tmp_path / "frames.jsonl")
    assert boxes(gate) == pytest.approx(TRUTH[:1], abs=2) and boxes(yard["frozen"]) == pytest.approx(
        TRUTH[:1] + [40, 20] * 2, abs=2
    )
    assert 'found_total{camera="yard",class="red"} 1' in page and 'skipped_frames_total{camera="gate"} 1' in page
    assert ended["frames"] == 2 and "hunter2" not in json.dumps([ended, page])
    with server(bundle, tmp_path, *arguments) as (_, ended):
        pass
    assert ended["log"].count("resumed from") == 2


def test_the_ceiling_that_a_refusal_names_holds_under_a_flood_and_no_picture_stops_learning(bundle, tmp_path):
    arguments = ["--method=tent", "--set=batch_size=2", *(f"--camera={index}" for index in range(4))]
    refused = subprocess.run(command(bundle, "--memory=64MiB", *arguments), capture_output=True, text=True)
    assert refused.returncode == 3 and "listening" not in refused.stderr
    ceiling = int(re.search(r"steps need (\d+)MiB", refused.stderr)[1])
    sound = encoded(detectors.scene(0, 10)[0])
    pictures = {
        "sound": sound,
        "heavy": sound + bytes(4_000_000 - len(sound)),
        "huge": bytes(9 << 20),
        "enormous": encoded(np.zeros((3000, 4000, 3), np.uint8), "PNG"),
    }

    def client(index):
        kind = list(pictures)[index // 4 % 4]
        return kind, fetch(port, f"/v1/cameras/{index % 4}", pictures[kind])[0]

    with server(bundle, tmp_path, f"--memory={ceiling}MiB", *arguments) as (port, ended):
        with contextlib.ExitStack() as closing, ThreadPoolExecutor(64) as clients:
            for _ in range(150):
                stalled = closing.enter_context(socket.create_connection(("127.0.0.1", port)))
                stalled.sendall(
                    b"POST /v1/cameras/0 HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n" + bytes(60000)
                )
            outcomes = Counter(clients.map(client, range(128)))
        assert [client(index)[1] for index in (0, 4, 8, 12)] == [200, 200, 413, 413]
    assert {status for _, status in outcomes} <= {200, 413, 503} and outcomes["huge", 413] == 32
    assert ended["peak_bytes"] <= ceiling << 20 and ended["plan"]["level"] == "gradients"
    assert "step_down" not in ended["event_counts"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--port {taken}", "already in use"),
        ("--max-body 4", "no unit"),
        ("--camera gate=rtsp://box:hunter2@127.0.0.1", "not an address"),
        ("--masks masks", "segmentation"),
        ("--state {bundle}", "folder"),
    ],
)
def test_wrong_options_are_refused_at_the_start(bundle, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = arguments.format(taken=taken.getsockname()[1], bundle=bundle).split()
        log = invoke(bundle, "--port=0", *arguments, status=2, command="serve")
    assert cause in log and "hunter2" not in log
