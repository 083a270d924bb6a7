import base64
import contextlib
import http.server
import io
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import av
import pytest

from edge_tta import EdgeTTAError, InputError
from edge_tta.io import sources
from edge_tta.io.sources.alignment import Aligned
from edge_tta.io.sources.reader import Reader
from media import BUNDLE, SPEC, expected, gap, pictures, read, silent_packets, video_bytes, write_long_video

SCENES = pictures(10)
JPEGS = [video_bytes([scene], "mjpeg", codec="mjpeg", layout="yuvj420p") for scene in SCENES]
RECORDING = video_bytes(SCENES * 6)
LOGIN = "admin:hunter2"


class Camera(http.server.BaseHTTPRequestHandler):
    """`/hangs-up` and `/stalls` do so after ten frames; `/recording` is a file, and `/half` is half of it."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if (
            "private" in self.path
            and self.headers["Authorization"] != f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        ):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        self.send_response(200)
        with contextlib.suppress(ConnectionError):
            if self.path in ("/recording", "/half"):
                self.send_header("Content-Length", len(RECORDING))
                self.end_headers()
                return self.wfile.write(RECORDING[: len(RECORDING) // (1 + (self.path == "/half"))])
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for data in JPEGS:
                self.wfile.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(data), data)
                )
                time.sleep(0.01)
            if "stalls" in self.path:
                self.server.done.wait()


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        server.done, server.address = threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.mark.parametrize("fault", ["hangs-up", "stalls"])
def test_a_lost_camera_is_connected_to_again_and_no_frame_is_invented(server, fault):
    source = sources.open_source(f"http://{server.address}/{fault}", SPEC, timeout_seconds=1)
    frames = list(itertools.islice(source, 20))
    assert source.live and source.reconnections == 1
    assert [frame.number for frame in frames] == list(range(20))
    assert all(gap(frame.pixels, expected(SCENES[frame.number % 10])) < 2 for frame in frames)


def test_a_camera_that_stays_away_is_given_up_on_if_asked(server):
    source = sources.open_source(f"http://{server.address}/hangs-up", SPEC, timeout_seconds=0.5, reconnect_seconds=0.3)
    server.shutdown()
    with pytest.raises(EdgeTTAError, match="gave up"):
        list(source)


def test_a_slow_model_gets_the_newest_frame_and_the_rest_are_counted(server):
    source = sources.open_source(f"http://{server.address}/hangs-up", SPEC, reconnect_seconds=0)
    reader = Reader(source)
    while source.count < 10 or reader.dropped < 9:
        time.sleep(0.01)
    assert ([frame.number for frame in reader], reader.dropped) == ([9], 9)


def test_a_decoder_that_falls_behind_passes_over_its_backlog(server, monkeypatch):
    monkeypatch.setattr("edge_tta.io.sources.video._BEHIND_SECONDS", 0.3)
    monkeypatch.setattr(
        "edge_tta.io.sources.video._WAIT_SECONDS", 0.25
    )  # so that a busy machine is not taken for a wait
    source, frames = sources.open_source(f"http://{server.address}/hangs-up", SPEC, reconnect_seconds=0), []
    for frame in source:
        frames.append(frame)
        time.sleep(0.1)
    assert source.dropped == 10 - len(frames) > 0


def test_when_the_first_camera_falls_silent_the_second_sets_the_pace(server):
    places = {"front": "stalls", "rear": "hangs-up"}
    feed = Aligned(
        {
            name: sources.open_source(f"http://{server.address}/{path}", SPEC, timeout_seconds=2)
            for name, path in places.items()
        }
    )
    seen, deadline = [], time.monotonic() + 30
    while seen[-1:] != [{"rear"}] or not any("front" in names for names in seen):
        assert time.monotonic() < deadline
        seen += [set(frame.pixels) for frame in [feed.take()] if frame]
    feed.close()


class Frozen(Camera):
    """Sends the server's `data` slowly, and never ends."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.server.start)
            while not self.server.done.wait(0.02):
                self.wfile.write(self.server.sound)


def test_a_camera_whose_video_stops_while_its_sound_goes_on_is_lost(server):
    data = io.BytesIO()
    with av.open(io.BytesIO(RECORDING)) as source, av.open(data, "w", "mpegts") as file:
        video, audio = file.add_stream_from_template(source.streams[0]), file.add_stream("aac", 8000)
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.stream = video
        file.mux([*packets, *silent_packets(audio, 200)])
    server.RequestHandlerClass, server.start, server.sound = Frozen, data.getvalue(), data.getvalue()[-188 * 20 :]
    source, events = sources.open_source(f"http://{server.address}/", SPEC, timeout_seconds=1), []
    source.event = lambda kind, message: events.append(message)
    assert len(list(itertools.islice(source, 70))) == 70
    assert source.reconnections == 1 and "its video stopped" in events[0]


class Broadcast(Camera):
    """Live HLS: a further second of the server's `folder` is listed every second, until all of them are."""

    def do_GET(self):
        self.server.began = began = self.server.began or time.monotonic()
        names = sorted(path.name for path in self.server.folder.glob("a*[0-9].*"))
        count = 2 + int(time.monotonic() - began)
        lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", *['#EXT-X-MAP:URI="init.mp4"'] * names[0].endswith(".m4s")]
        lines += [f"#EXTINF:1,\n{name}" for name in names[:count]]
        data = "\n".join(lines + ["#EXT-X-ENDLIST"] * (count >= len(names))).encode() + b"\n"
        data = (self.server.folder / self.path[1:]).read_bytes() if self.path != "/live.m3u8" else data
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)


@pytest.mark.parametrize(("segments", "connections"), [("mpegts", 1), ("fmp4", 2)])
def test_live_hls_is_handed_on_as_it_was_filmed_and_ends_with_its_broadcast(
    server, tmp_path, monkeypatch, segments, connections
):
    monkeypatch.setattr("edge_tta.io.sources.connection._RENEWED_PACKETS", 10)  # its index is let go of, with no gap
    monkeypatch.setattr("edge_tta.io.sources.video._BEHIND_SECONDS", 60)  # so that a busy machine skips nothing
    write_long_video(tmp_path / "a.m3u8", 75, hls_time="1", hls_list_size="0", hls_segment_type=segments)
    server.RequestHandlerClass, server.folder, server.began = Broadcast, tmp_path, None
    source = sources.open_source(f"http://{server.address}/live.m3u8", SPEC)
    frames, used = zip(*((frame, source.connection) for frame in source), strict=True)
    assert [(frame.number, round(25 * (frame.time - frames[0].time))) for frame in frames] == [
        (n, n) for n in range(75)
    ]
    assert source.live and source.reconnections == 0 and min(2, len(set(used))) == connections
    # A reader keeps only the newest frame, so none may come before its time.
    assert all(frame.arrived - server.began > 0.9 * (frame.time - frames[0].time) - 0.2 for frame in frames)


def test_a_recording_over_http_is_read_once_and_in_full(server):
    assert len(read(f"http://{server.address}/recording")) == 60
    with pytest.raises(EdgeTTAError, match=r"before its end|cannot"):
        read(f"http://{server.address}/half")


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_opening_times_out_without_showing_the_password(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="no answer") as caught:
        sources.open_source(f"{scheme}://{LOGIN}@127.0.0.1:{silent.getsockname()[1]}/a", SPEC, timeout_seconds=0.2)
    assert "hunter2" not in str(caught.value)


def test_a_live_run_appends_serves_metrics_stops_on_a_signal_and_never_shows_the_password(server, tmp_path):
    output = tmp_path / "frames.jsonl"
    output.write_text('{"frame": 41}\n{"frame": 42, "ti')
    command = [
        sys.executable,
        "-m",
        "edge_tta",
        "run",
        BUNDLE,
        f"http://{LOGIN}@{server.address}/private-hangs-up",
    ]
    command += [
        "-o",
        output,
        "--state",
        tmp_path / "a.state",
        "--report",
        tmp_path / "run.json",
        "--metrics",
        "0",
        "--debug",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while "reconnected" not in log:
            log += process.stderr.readline() or pytest.fail(log)
        url = log.partition("metrics at ")[2].split()[0]
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).read().decode()
        process.send_signal(signal.SIGINT)
        log += process.communicate(timeout=30)[1]
    metrics = dict(line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    assert process.returncode == 0 and url.startswith("http://127.0.0.1:")
    assert float(metrics["edge_tta_reconnections_total"]) >= 1
    assert float(metrics["edge_tta_frames_total"]) == float(metrics['edge_tta_latency_seconds_bucket{le="+Inf"}']) >= 1
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert records[0] == {"frame": 41} and len(records) - 1 == json.loads((tmp_path / "run.json").read_text())["frames"]
    assert not any(
        b"hunter2" in data for data in [log.encode(), page.encode(), *(p.read_bytes() for p in tmp_path.iterdir())]
    )
