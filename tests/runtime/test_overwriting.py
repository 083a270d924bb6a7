"""A bundle that is written over while in use, as `cp` does it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import edge_tta

FRAMES = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
FORKING = """
import os, sys
import numpy as np
import edge_tta

adapter = edge_tta.load(sys.argv[1], "tent", batch_size=8, threads=2, background=True)
frames = np.zeros((8, 32, 32, 3), np.uint8)
adapter(frames)
if not (child := os.fork()):
    try:
        adapter(frames)
    except edge_tta.EdgeTTAError as error:
        print(error)
    if sys.argv[2] == "close":
        adapter.close()
    sys.exit(0)
print(os.waitpid(child, 0)[1], adapter(frames).logits.shape[0])
"""


def cut_short(path):
    os.truncate(path, 0)


def scramble(path):
    with open(path, "r+b") as file:
        file.seek(1 << 16)
        file.write(np.random.default_rng(0).bytes(path.stat().st_size - (1 << 16)))


@pytest.fixture
def path(tiny_bundle, tmp_path):
    shutil.copy(tiny_bundle, tmp_path / "model.etta")
    os.utime(tmp_path / "model.etta", (0, 0))  # as any file is that was not made within this tick of the clock
    return tmp_path / "model.etta"


@pytest.mark.parametrize("damage", [cut_short, scramble])
def test_nothing_is_answered_or_learnt_from_it_and_the_state_can_be_saved(path, tiny_bundle, damage):
    with edge_tta.load(path, "tent", batch_size=8) as adapter:
        adapter(FRAMES)
        learnt = adapter.method.values
        damage(path)
        for frames in (FRAMES, FRAMES[0]):
            with pytest.raises(edge_tta.EdgeTTAError, match="overwritten"):
                adapter(frames)
        adapter.save_state(path.with_name("state"))
    with edge_tta.load(tiny_bundle, "tent", batch_size=8) as resumed:
        resumed.load_state(path.with_name("state"))
        np.testing.assert_array_equal(resumed.method.values, learnt)


def test_touching_it_or_moving_another_into_its_place_changes_nothing(path):
    with edge_tta.load(path, "frozen") as adapter:
        expected = adapter(FRAMES).logits
        path.touch()
        np.testing.assert_array_equal(adapter(FRAMES).logits, expected)
        path.with_name("new").write_bytes(b"another")
        path.with_name("new").replace(path)
        np.testing.assert_array_equal(adapter(FRAMES).logits, expected)


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_forked_child_is_refused_and_ends_and_its_parent_goes_on(tiny_bundle, ending):
    done = subprocess.run(
        [sys.executable, "-c", FORKING, tiny_bundle, ending], capture_output=True, text=True, timeout=120
    )
    assert "forked" in done.stdout and done.stdout.endswith("0 8\n"), done.stderr
