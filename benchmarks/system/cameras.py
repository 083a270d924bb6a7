"""`edge-tta run` with several cameras, each a real MediaMTX that this starts on loopback.

    python -m benchmarks.system.cameras memory model.etta VIDEO --cameras 4 --height 720 --memory 256MiB
    python -m benchmarks.system.cameras rate model.etta VIDEO     # frames a second, against one camera's
    python -m benchmarks.system.cameras chaos model.etta VIDEO    # cameras and a Mosquitto are killed at random
    python -m benchmarks.system.cameras gains model.etta VIDEO    # a detector on recordings, together and alone

VIDEO is 400 frames or more of a fixed, clear view. A simulated shift is added after its first 100.
Options that are not listed go to `edge-tta run`.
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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
from paho.mqtt import subscribe

import edge_tta

from .field import interrupt, records, wait_for
from .rig import CLEAR_FRAMES, LOGIN, SHIFTS, Camera, free_port, scorer, shifted_clip


class Broker:
    def __init__(self, program: str) -> None:
        self.port = free_port()
        self._command = [program, "-p", str(self.port)]  # with no settings, it listens on loopback only
        self.start()

    def start(self) -> None:
        self.server = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def close(self) -> None:
        self.server.kill()
        self.server.wait()


def launch(
    options: argparse.Namespace, folder: Path, sources: Mapping[str, Any], *more: Any
) -> subprocess.Popen[bytes]:
    (folder / "frames.jsonl").unlink(missing_ok=True)
    command = [sys.executable, "-m", "edge_tta", "run", options.bundle, "-o", folder / "frames.jsonl", *more]
    command += ["--report", folder / "report.json", *(f"--camera={name}={place}" for name, place in sources.items())]
    with open(folder / "log.txt", "wb") as log:
        return subprocess.Popen([*map(str, command), *options.run_options], stderr=log)


@contextlib.contextmanager
def site(options: argparse.Namespace, folder: Path, count: int, rate: int, *more: Any) -> Iterator[dict[str, Camera]]:
    """Within it, every camera is being answered. After it, the run has ended well."""
    clip = shifted_clip(options.video, "fog", options.height, options.clips or folder)
    with contextlib.ExitStack() as closing:
        cameras = {
            f"camera{index}": closing.enter_context(contextlib.closing(Camera(options.mediamtx, folder, clip, rate)))
            for index in range(count)
        }
        for camera in cameras.values():
            camera.publishing.wait(20)
        urls = {name: camera.url for name, camera in cameras.items()}
        process = launch(options, folder, urls, "--memory", options.memory, *more)
        closing.callback(process.kill)
        wait_for(lambda: len({record["camera"] for record in records(folder)}) == count, process, folder)
        yield cameras
        interrupt(process)
    if process.returncode:
        sys.exit(f"the run ended with status {process.returncode}:\n{(folder / 'log.txt').read_text()[-2000:]}")


def summary(folder: Path) -> dict[str, Any]:
    report = json.loads((folder / "report.json").read_text())
    print(
        f"{report['plan']['summary']}\npeak {report['peak_bytes'] / 2**20:.1f} MiB of {report['ceiling_bytes'] >> 20}"
    )
    for key in ("frames", "updates", "adapted_frames"):
        print(f"{key} of each camera: {[own[key] for own in report['cameras'].values()]}")
    return report


def memory(options: argparse.Namespace, folder: Path) -> None:
    with site(options, folder, options.cameras, options.rate or 3):
        time.sleep(options.seconds or 90)
    print({name: round(size / 2**20, 1) for name, size in summary(folder)["plan"]["parts"].items()})


def rate(options: argparse.Namespace, folder: Path) -> None:
    """One camera is sent as many frames as all the others together, which must be more than the model can answer."""
    rates, each, seconds = [], options.rate or 25, options.seconds or 15
    for count in (1, options.cameras):
        with site(options, folder, count, each * options.cameras // count):
            process = next(child for child in psutil.Process().children() if "edge_tta" in child.cmdline())
            start, before = time.time(), sum(process.cpu_times()[:2])
            time.sleep(seconds)
            cpu_seconds = sum(process.cpu_times()[:2]) - before
        answered = sum(start <= record["received"] < start + seconds for record in records(folder))
        rates.append((answered / seconds, answered / cpu_seconds))
        summary(folder)
        print(f"{count} at {options.height}p, {each * options.cameras} frames a second sent:", end=" ")
        print("{:.1f} answered a second, {:.1f} a CPU-second".format(*rates[-1]))
    shares = (several / one for one, several in zip(*rates, strict=True))
    print("{} cameras reach {:.0%} of one camera's rate; by CPU time {:.0%}".format(options.cameras, *shares))


def _gaps(lines: list[dict[str, Any]], outages: list[tuple[float, float]]) -> Iterator[tuple[float, float, float]]:
    """Seconds between two answers of a camera that was not killed meanwhile; when; and the later frame's latency."""
    for one, other in itertools.pairwise(lines):
        start, end = (record["received"] + record["latency_ms"] / 1e3 for record in (one, other))
        if not any(start < up and down < end for down, up in outages):
            yield end - start, end, other["latency_ms"] / 1e3


def chaos(options: argparse.Namespace, folder: Path) -> None:
    rng, outages = random.Random(0), {}
    with contextlib.closing(Broker(options.mosquitto)) as broker:
        more = ["--state", folder / "states", "--state-interval", 5, "--mqtt", f"mqtt://127.0.0.1:{broker.port}"]
        with site(options, folder, options.cameras, options.rate or 3, *more) as cameras:
            start = time.time()
            while time.time() < start + (options.seconds or 900):
                time.sleep(rng.uniform(2, 12))
                name, victim = rng.choice([*cameras.items(), ("broker", broker)])
                down = time.time()
                victim.server.kill()
                victim.server.wait()
                time.sleep(rng.uniform(1, 8))
                victim.start()
                outages.setdefault(name, []).append((down - 1, time.time()))
            end = time.time()
            time.sleep(20)
            status = subscribe.simple(
                "edge-tta/+/status", msg_count=len(cameras), port=broker.port, hostname="127.0.0.1"
            )
    summary(folder)
    lines = [record for record in records(folder) if record["received"] > start]
    answers = {name: [record for record in lines if record["camera"] == name] for name in cameras}
    with edge_tta.load(options.bundle, json.loads((folder / "report.json").read_text())["method"]) as adapter:
        for name in cameras:
            adapter.load_state(folder / "states" / f"{name}.state")
    written = b"".join(path.read_bytes() for path in folder.rglob("*.*") if path.suffix not in (".yml", ".mp4"))
    print(f"kills in {end - start:.0f} s:", {name: len(own) for name, own in outages.items()})
    gaps = sorted((*gap, name) for name, own in answers.items() for gap in _gaps(own, outages.get(name, [])))
    print(f"waits for an answer, of a camera that was not killed: {sum(gap[0] > 1 for gap in gaps)} over a second")
    for seconds, when, latency, name in gaps[:-6:-1]:
        back = max((up for _, up in outages.get(name, []) if up < when), default=start)
        print(f"  {seconds:.2f} s at {when - start:.1f}: {name}, up for {when - back:.1f} s, latency {latency:.2f} s")
    print(f"answered at the end: {sum(own[-1]['received'] > end + 15 for own in answers.values())}", end="; ")
    print(f"online at the broker: {sum(message.payload == b'online' for message in status)}; every state loads")
    print(f"password shown: {LOGIN.split(':')[1].encode() in written}; tracebacks: {written.count(b'Traceback')}")


def gains(options: argparse.Namespace, folder: Path) -> None:
    """AP50 over the last 100 frames, against the frozen model's answers on the clear clip."""

    def answers(shifts: Any, *more: Any) -> dict[str, list[dict[str, Any]]]:
        clips = {name: shifted_clip(options.video, name, options.height, options.clips or folder) for name in shifts}
        if launch(options, folder, {str(name): clip for name, clip in clips.items()}, *more).wait():
            sys.exit((folder / "log.txt").read_text())
        return {name: [r for r in records(folder) if r["camera"] == str(name)][-CLEAR_FRAMES:] for name in shifts}

    ap50 = scorer(options.bundle, answers([None], "--method=frozen")[None])
    shifts, shared = SHIFTS[: options.cameras], ["--threshold", 0.01, "--memory", options.memory]
    together = answers(shifts, *shared, "--compare")
    summary(folder)
    for shift in shifts:
        frozen, alone = ap50([record["frozen"] for record in together[shift]]), ap50(answers([shift], *shared)[shift])
        print(
            f"{shift}: frozen {frozen:.1f}, alone {alone:.1f}, with the others {ap50(together[shift]):.1f}", flush=True
        )


def main() -> None:
    trials = {trial.__name__: trial for trial in (memory, rate, chaos, gains)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("trial", choices=trials)
    parser.add_argument("bundle")
    parser.add_argument("video", type=Path)
    parser.add_argument("--cameras", type=int, default=4)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--rate", type=int, help="frames a second of each camera")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--clips", type=Path, help="a folder that keeps the clips for the next trial")
    parser.add_argument("--mediamtx", default="mediamtx")
    parser.add_argument("--mosquitto", default="mosquitto")
    options, options.run_options = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or a background job's children would ignore Ctrl-C
    with tempfile.TemporaryDirectory() as folder:
        trials[options.trial](options, Path(folder))


if __name__ == "__main__":
    main()
