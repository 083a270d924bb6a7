"""`edge-tta run` under field conditions, against a real RTSP server that this starts on loopback.

    python -m benchmarks.system.field outages model.etta IMAGES    # the server killed, stalled and restarted; Ctrl-C
    python -m benchmarks.system.field latency model.etta IMAGES    # from arrival to result, while learning
    python -m benchmarks.system.field power model.etta LABELS.csv  # kill -9 at random moments; accuracy on resuming
    python -m benchmarks.system.field startup model.etta IMAGES    # from launch to the first record

IMAGES is a folder or a `file,label` CSV; noise is added to them. The first two need MediaMTX (`--mediamtx`).
"""

import argparse
import contextlib
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import edge_tta
from edge_tta.io import sources, tables
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Array, Input

from .rig import LOGIN, Camera, write_h264


def noisy(files: list[Path], spec: Input) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    for file in files:
        yield (sources.read_image(file, spec) + 66 * rng.standard_normal(spec.shape, "f")).clip(0, 255).astype("uint8")


def encode(options: argparse.Namespace, path: Path) -> None:
    """Every frame is a new scene, so learning never rests."""
    write_h264(path, noisy(tables.read_dataset(options.images).files[:450], Input("image", (240, 320, 3))), 640, 480)


def filmed(options: argparse.Namespace, folder: Path, rate: int) -> Camera:
    if not (folder / "clip.mp4").exists():
        encode(options, folder / "clip.mp4")
    return Camera(options.mediamtx, folder, folder / "clip.mp4", rate)


def launch(options: argparse.Namespace, folder: Path, source: Any, *more: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "edge_tta", "run", options.bundle, source, "-o", folder / "frames.jsonl", *more]
    with open(folder / "log.txt", "ab") as log:
        return subprocess.Popen([*map(str, command), *options.run_options], stderr=log)


def records(folder: Path) -> list[dict[str, Any]]:
    path = folder / "frames.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines()]


def wait_for(condition: Callable[[], Any], process: subprocess.Popen[bytes], folder: Path) -> float:
    start = time.monotonic()
    while not condition():
        if process.poll() is not None or time.monotonic() > start + 60:
            process.kill()
            sys.exit(f"the run ended or hung:\n{(folder / 'log.txt').read_text()[-2000:]}")
        time.sleep(0.02)
    return time.monotonic() - start


def more_records(process: subprocess.Popen[bytes], folder: Path) -> float:
    def size() -> int:
        return (folder / "frames.jsonl").stat().st_size if (folder / "frames.jsonl").exists() else 0

    target = size() + 1000
    return wait_for(lambda: size() > target, process, folder)


def interrupt(process: subprocess.Popen[bytes]) -> float:
    start = time.monotonic()
    process.send_signal(signal.SIGINT)
    process.wait(30)
    return time.monotonic() - start


@contextlib.contextmanager
def outage(camera: Camera, kind: str) -> Iterator[None]:
    camera.server.send_signal({"kill": signal.SIGKILL, "restart": signal.SIGTERM, "stall": signal.SIGSTOP}.get(kind, 0))
    yield
    if kind in ("kill", "restart"):
        camera.server.wait()
        camera.start()
    camera.server.send_signal(signal.SIGCONT)


def outages(options: argparse.Namespace, folder: Path) -> None:
    rng, kinds = random.Random(0), ["kill", "stall", "restart"]
    shared = ["--timeout", 2, "--state", folder / "camera.state", "--report", folder / "report.json"]
    with contextlib.closing(filmed(options, folder, 15)) as camera:
        camera.publishing.wait(20)
        process, recoveries = launch(options, folder, camera.url, *shared), []
        more_records(process, folder)
        for kind in itertools.islice(itertools.cycle(kinds), options.count or 20):
            with outage(camera, kind):
                time.sleep(rng.uniform(0.5, 5))
            recoveries.append(more_records(process, folder))
        interrupt(process)
        report, numbers = json.loads((folder / "report.json").read_text()), [r["frame"] for r in records(folder)]
        print(
            f"survived {len(recoveries)} outages, status {process.returncode}, {report['reconnections']} reconnections"
        )
        print(f"frames flowed again after {np.median(recoveries):.1f} s (median), {max(recoveries):.1f} s at most")
        print(f"{len(numbers)} records, numbers rising: {numbers == sorted(set(numbers))}; {report['updates']} updates")
        print(f"peak {report['peak_bytes'] >> 20} MiB, planned {report['planned_bytes'] >> 20} MiB")
        stops: dict[str, list[float]] = {}
        for kind in ["start-up", "serving", *kinds] * 4:
            time.sleep(1)
            camera.publishing.wait(20)
            process = launch(options, folder, camera.url, *shared)
            if kind != "start-up":
                more_records(process, folder)
            with outage(camera, kind):
                time.sleep(rng.uniform(0.1, 1 if kind == "start-up" else 5))
                stops.setdefault(kind, []).append(interrupt(process))
        print("Ctrl-C to exit, at most:", ", ".join(f"{kind} {max(times):.2f} s" for kind, times in stops.items()))
    written = b"".join(
        (folder / name).read_bytes() for name in ("log.txt", "report.json", "camera.state", "frames.jsonl")
    )
    print(f"password shown: {LOGIN.split(':')[1].encode() in written}; tracebacks: {written.count(b'Traceback')}")


def latency(options: argparse.Namespace, folder: Path) -> None:
    for rate in options.rates:
        (folder / "frames.jsonl").unlink(missing_ok=True)
        with contextlib.closing(filmed(options, folder, rate)) as camera:
            camera.publishing.wait(20)
            process = launch(options, folder, camera.url, "--report", folder / "report.json")
            time.sleep(options.count or 40)
            interrupt(process)
        report, lines = json.loads((folder / "report.json").read_text()), records(folder)
        times = np.percentile([record["latency_ms"] for record in lines], [50, 99, 100])
        # Frames that queued in the socket would not show in `latency_ms`, but would fall behind the stream's clock.
        behind = [record["received"] - record["time"] for record in lines[len(lines) // 10 :]]
        print(
            f"{rate} fps: p50 {times[0]:.1f}, p99 {times[1]:.1f}, max {times[2]:.1f} ms; "
            f"arrivals at most {1000 * np.ptp(behind):.0f} ms behind the stream's clock; {report['frames']} answered, "
            f"{report['dropped_frames']} dropped, {report['updates']} updates on {report['backward_frames']} frames"
        )


def power(options: argparse.Namespace, folder: Path) -> None:
    info, rng, state = Bundle(options.bundle).info, random.Random(0), folder / "camera.state"
    dataset = tables.read_dataset(options.images, info.labels)
    frames = np.stack(list(noisy(dataset.files[:1600], info.inputs[0])))
    np.save(folder / "first.npy", frames[:1000])
    np.save(folder / "last.npy", frames[1000:])
    np.save(folder / "whole.npy", frames)

    def accuracy(source: str, *more: Any) -> float:
        launch(options, folder, folder / source, *more).wait()
        return 100 * np.mean(
            [record["class_id"] for record in records(folder)[-600:]] == np.array(dataset.labels[1000:1600])
        )

    if options.accuracy:
        accuracy("first.npy", "--state", state)
        print(f"accuracy on the last 600 frames: never stopped {accuracy('whole.npy'):.1f}%,", end=" ")
        print(f"resumed {accuracy('last.npy', '--state', state):.1f}%, started afresh {accuracy('last.npy'):.1f}%")
    in_mid_save = 0
    for _ in range(count := options.count or 200):
        (folder / "frames.jsonl").unlink(missing_ok=True)
        (folder / ".camera.state.partial").unlink(missing_ok=True)
        process = launch(options, folder, folder / "whole.npy", "--state", state, "--state-interval", 0)
        more_records(process, folder)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.wait()
        in_mid_save += (folder / ".camera.state.partial").exists()
        assert (folder / "frames.jsonl").read_bytes().endswith(b"\n") and records(folder)
        with edge_tta.load(options.bundle, threads=1) as adapter:
            adapter.load_state(state)
    print(f"after each of {count} kills the state loaded and every line was whole; {in_mid_save} fell in mid-save")


def startup(options: argparse.Namespace, folder: Path) -> None:
    encode(options, folder / "clip.mp4")
    command = [sys.executable, "-m", "edge_tta", "run", "--quiet", options.bundle, str(folder / "clip.mp4")]
    times = []
    for _ in range(options.count or 9):
        start = time.monotonic()
        with subprocess.Popen([*command, *options.run_options], stdout=subprocess.PIPE) as process:
            assert process.stdout is not None and json.loads(process.stdout.readline())["frame"] == 0
            times.append(time.monotonic() - start)
            process.kill()
    print(f"first prediction after {np.median(times):.2f} s (median), {max(times):.2f} s at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["outages", "latency", "power", "startup"])
    parser.add_argument("bundle")
    parser.add_argument("images")
    parser.add_argument("--mediamtx", default="mediamtx")
    parser.add_argument("--count", type=int, help="outages, seconds, kills or launches")
    parser.add_argument("--rates", type=int, nargs="+", default=[15, 300], help="frames a second, for latency")
    parser.add_argument("--no-accuracy", dest="accuracy", action="store_false", help="only the kills, for power")
    options, options.run_options = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or a background job's children would ignore Ctrl-C
    with tempfile.TemporaryDirectory() as folder:
        {"outages": outages, "latency": latency, "power": power, "startup": startup}[options.trial](
            options, Path(folder)
        )


if __name__ == "__main__":
    main()
