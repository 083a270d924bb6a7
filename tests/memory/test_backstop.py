"""Allocations that nobody planned, under the real command, with the peak counted by the operating system."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from edge_tta_runtime.sizes import MIB
from media import pictures, write_video

BUNDLE = Path(__file__).parents[1] / "released/v1/fp32.etta"
GREEDY = """
from dataclasses import dataclass

import numpy as np

from edge_tta.methods.batched import Descent


class Greedy(Descent):
    @dataclass(frozen=True)
    class Options(Descent.Options):
        mib: float = 0  # more at each step

    hoard = []

    def adapt(self, inputs):
        import _decimal  # the room that is made for a library must not outlast its loading

        self.hoard.append(np.ones(int(self.options.mib * 2**20), np.uint8))
        np.ones((200, 200)) @ np.ones((200, 200))  # the matrix library maps a large buffer for this
        self.learnt["steps"] = self.learnt.get("steps", np.array(0)) + 1
        return self.predict(inputs)
"""


def run(folder, mib, *options):
    (folder / "greedy.py").write_text(GREEDY)
    write_video(folder / "clip.mp4", pictures(60))
    command = ["run", BUNDLE, "clip.mp4", "--method=greedy:Greedy", f"--set=mib={mib}", "--set=batch_size=1"]
    command += ["--memory=80MiB", "--state=camera.state", "--report=run.json", *options]
    command = [sys.executable, "-m", "edge_tta", *command]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert (folder / "run.json").exists(), done.stderr
    return done, json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("mib", [2, 40, 400])
def test_an_unplanned_allocation_ends_the_run_under_its_ceiling_with_its_state_saved(tmp_path, mib):
    done, report = run(tmp_path, mib, "--threads=1")
    assert done.returncode == 3 and "clip.mp4" in done.stderr and "--memory" in done.stderr, done.stderr
    assert report["backstop"] and report["peak_bytes"] <= 80 * MIB
    assert (tmp_path / "camera.state").exists() == bool(report["frames"]) == (mib == 2)


def test_threads_and_libraries_that_map_more_than_they_touch_do_not_trip_it(tmp_path):
    done, report = run(tmp_path, 0, "--threads=8", "--live", "--reconnect-for=0")
    assert done.returncode == 0 and report["backstop"] and report["frames"], done.stderr


def test_a_thread_starts_even_when_the_cap_leaves_no_room():
    script = """
import threading
from edge_tta.memory.backstop import Backstop

backstop, started = Backstop(2), threading.Event()
backstop.follow(1, 0)
threading.Thread(target=started.set).start()
backstop.lift()
assert started.wait(10)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=30)
