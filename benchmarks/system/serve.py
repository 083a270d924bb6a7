"""`edge-tta serve` on loopback, with 720p JPEGs made from VIDEO. Other options go to the command.

python -m benchmarks.system.serve overhead model.etta VIDEO  # what HTTP adds to decoding and answering
python -m benchmarks.system.serve flood model.etta VIDEO     # 64 clients, among malformed, huge and stalled ones
"""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from .rig import free_port

FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


def encoded(image: Image.Image, layout: str = "JPEG") -> bytes:
    image.save(file := io.BytesIO(), layout, quality=85)
    return file.getvalue()


def form(picture: bytes) -> bytes:
    return b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n%s\r\n--edge--\r\n' % picture


def post(port: int, camera: str, picture: bytes) -> tuple[int, Any]:
    """As Frigate does: a form, on a new connection."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("POST", f"/v1/cameras/{camera}", form(picture), FORM)
        response = client.getresponse()
        return response.status, json.loads(response.read())


@contextlib.contextmanager
def server(options: argparse.Namespace, *more: str) -> Iterator[int]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "edge_tta", "serve", options.bundle, f"--port={port}", "--memory=256MiB"]
        command += ["--report", f"{folder}/report.json", f"--threads={options.threads}", *more, *options.serve_options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            if not any("listening" in line or print(line, end="") for line in process.stderr):
                sys.exit(1)
            try:
                yield port
            finally:
                process.terminate()
                log = process.stderr.read()
        report = json.loads(Path(folder, "report.json").read_text())
    print(f"status {process.returncode}, {report['frames']} frames, {log.count('Traceback')} tracebacks")
    print(
        f"{report['plan']['summary']}\npeak {report['peak_bytes'] / 2**20:.1f} MiB of {report['ceiling_bytes'] >> 20}"
    )


def overhead(options: argparse.Namespace, pictures: list[bytes]) -> None:
    """A record's `latency_ms` runs from the request's last byte to the result: parsing, decoding and the model."""
    import edge_tta
    from edge_tta.io.sources.images import decode_image

    posted, direct, outside = [], [], []
    with (
        server(options, "--method=frozen") as port,
        edge_tta.load(options.bundle, "frozen", threads=options.threads) as adapter,
    ):
        for picture in itertools.islice(itertools.cycle(pictures), options.count or 200):
            start = time.perf_counter()
            adapter(decode_image(picture, adapter.info.inputs[0], lambda size: None))
            direct.append(time.perf_counter() - start)
            time.sleep(0.02)  # each side's threads are asleep again before the other is timed
            start = time.perf_counter()
            record = post(port, "gate", picture)[1]
            posted.append(time.perf_counter() - start)
            outside.append(1000 * posted[-1] - record["latency_ms"])
            time.sleep(0.02)
    print(f"{np.mean([len(picture) for picture in pictures]) / 1024:.0f} KiB a picture; medians, in ms:")
    print(f"decoded and answered in-process {1000 * np.median(direct):.2f}, posted {1000 * np.median(posted):.2f}")
    print(f"added {1000 * np.median(np.subtract(posted, direct)):.2f}; outside `latency_ms` {np.median(outside):.2f}")


def flood(options: argparse.Namespace, pictures: list[bytes]) -> None:
    bad = {
        "malformed": b"\xff\xd8\xff" + bytes(5000),
        "huge": bytes(20 << 20),
        "large": pictures[0] + bytes(3 << 20),
        "bomb": encoded(Image.new("RGB", (8000, 6000)), "PNG"),
    }
    stalls = [
        b"POST /v1/ca",
        b"POST /v1/cameras/a HTTP/1.1\r\nHost: a\r\nContent-Length: 4000000\r\n\r\n" + bytes(60_000),
    ]

    def client(index: int) -> Iterator[tuple[str, int]]:
        for turn in range(options.count or 5):
            kind = list(bad)[index // 8 % 4] if (index + turn) % 8 == 0 else "sound"
            yield kind, post(port, f"camera{index % 4}", bad.get(kind, pictures[turn % len(pictures)]))[0]

    with server(options) as port, contextlib.ExitStack() as closing, ThreadPoolExecutor(64) as clients:
        for sent in stalls * 150:
            closing.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(sent)
        time.sleep(1)
        outcomes = sum(clients.map(lambda index: Counter(client(index)), range(64)), Counter())
        print(", ".join(f"{count} {kind}: {status}" for (kind, status), count in sorted(outcomes.items())))
        print(f"afterwards a sound picture gets {post(port, 'camera0', pictures[0])[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["overhead", "flood"])
    parser.add_argument("bundle")
    parser.add_argument("video")
    parser.add_argument("--count", type=int, help="requests of each client")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options, options.serve_options = parser.parse_known_args()
    with av.open(options.video) as file:
        frames = itertools.islice(file.decode(video=0), 10)
        pictures = [encoded(frame.to_image(width=1280, height=720)) for frame in frames]
    {"overhead": overhead, "flood": flood}[options.trial](options, pictures)


if __name__ == "__main__":
    main()
