"""Contenders take turns, each in a process of its own, so that all meet the same state of the machine."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TURNS, TURN_SECONDS = 5, 0.12


def _start(job, log):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    environment.update(OPENBLAS_NUM_THREADS="1", CI="true")  # CI stops OpenVINO's and NNCF's usage reports
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(Path(job["folder"]) / f"compiled-{job['isa']}")
    command = [sys.executable, "-m", "benchmarks.speed.worker", json.dumps(job)]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
    )


def _turn(process, frames, seconds):
    """None once the contender has failed."""
    try:
        print([frames, seconds], file=process.stdin, flush=True)
    except BrokenPipeError:
        return None
    line = process.stdout.readline()
    time.sleep(0.03)  # idle workers of most runtimes spin for a while
    return json.loads(line) if line else None


def race(field, log):
    """`field` maps names to jobs, whose `turn` is the least number of frames in a turn.

    A frozen or stepping contender warms up for a turn, and is timed by its median frame. `auto` is timed over all its
    frames, since what it spends early in a condition is part of its cost.
    """
    processes = {name: _start(job, log) for name, job in field.items()}
    lengths = {name: (job["turn"], 0 if job["method"] == "auto" else TURN_SECONDS) for name, job in field.items()}
    for name, job in field.items():
        _turn(processes[name], *((0, 0) if job["method"] == "auto" else lengths[name]))
    turns = [{name: _turn(processes[name], *lengths[name]) for name in field} for _ in range(TURNS)]
    rows = {}
    for name, process in processes.items():
        process.kill(), process.wait()
        own = [turn[name] for turn in turns]
        if None in own:
            print(f"{name} did not run: see {log.name}", file=sys.stderr)
            continue
        average = statistics.mean if field[name]["method"] == "auto" else statistics.median
        rows[name] = {
            "ms": 1e3 * average(seconds for turn in own for seconds in turn["seconds"]),
            "peak_mib": own[-1]["peak_bytes"] / 2**20,
            "updates": own[-1].get("updates"),
        }
    return rows
