"""What the tests of the serving loop share: a camera on loopback, a sink that keeps all, and ways to wait."""

import contextlib
import http.server
import io
import itertools
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from click.testing import CliRunner
from PIL import Image

import detectors
from edge_tta.cli import main
from edge_tta.io.sinks import Sink
from media import write_video

PATH = f"{os.environ['PATH']}:/usr/sbin"  # where Debian puts Mosquitto


class Kept(Sink):
    def __init__(self):
        self.records, self.closed = [], 0

    def write(self, answer):
        self.records.append(answer.record)

    def of(self, camera):
        return [record for record in self.records if record["camera"] == camera]

    def close(self):
        self.closed += 1


def invoke(*arguments, status=0, command="run"):
    """A command, in this process. Returns what it logged."""
    result = CliRunner().invoke(main, [command, "--threads", "1", *map(str, arguments)])
    assert result.exit_code == status and "Traceback" not in result.output, result.output
    return result.output


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def squares(path, count, scale=2, start=0):
    """A clip of the scene that `detectors.bundle` knows."""
    return write_video(path, [detectors.scene(start + index, scale)[0] for index in range(count)])


def encoded(pixels, layout="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, layout, quality=95, subsampling=0)
    return file.getvalue()


def boxes(record):
    """The red square's, then the blue one's."""
    return np.array([found["box"] for found in sorted(record["detections"], key=lambda found: found["class_id"])])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def running(pipeline):
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(pipeline.run)
        try:
            yield outcome
        finally:
            pipeline.stop()
            outcome.result()


class _Frames(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for data in itertools.takewhile(lambda _: not self.server.done, itertools.cycle(self.server.pictures)):
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
                self.wfile.write(head + data + b"\r\n")
                time.sleep(0.02)


@contextlib.contextmanager
def camera(port=0, pictures=None):
    """An MJPEG camera. Gives its address, which has a password."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), _Frames) as server:
        server.done, server.pictures = False, pictures or [encoded(detectors.scene(index)[0]) for index in range(5)]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield address(server.server_port)
        finally:
            server.done = True
            server.shutdown()


def address(port):
    return f"http://admin:hunter2@127.0.0.1:{port}/video"
