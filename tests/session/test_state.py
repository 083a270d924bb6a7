import threading
from dataclasses import replace

import numpy as np
import pytest

from edge_tta import EdgeTTAError, InputError
from edge_tta.session import state
from edge_tta_runtime.container import atomic_write
from edge_tta_runtime.info import Layer, ModelInfo
from media import SPEC

INFO = ModelInfo("model", "print", (SPEC,), {"logits": (2,)}, (), (Layer("norm", "batch_norm", 2, 8),), ("a", "b"))
LEARNT = {
    "values": np.float32([1, 2, 3]),
    "mean": np.float32([0, 1]),
    "var": np.float32([1, 2]),
    "steps": np.array(7),
    "seen": np.zeros((0, 4), bool),
}
CAMERA = {"frames_waiting": np.frombuffer(b"a private scene", np.uint8)}


@pytest.fixture
def path(tmp_path):
    state.save(tmp_path / "a.state", INFO, "tent", {**LEARNT, **CAMERA}, {"note": 1})
    return tmp_path / "a.state"


def test_what_was_saved_is_loaded(path):
    loaded = state.load(path, INFO, "tent")
    np.testing.assert_equal(loaded.arrays, LEARNT)
    assert loaded.details == {"note": 1} and loaded.arrays["values"].flags.writeable


def test_camera_frames_are_saved_only_when_asked_for(path):
    assert b"private" not in path.read_bytes()
    state.save(path, INFO, "tent", {**LEARNT, **CAMERA}, include_frames=True)
    assert state.load(path, INFO, "tent").arrays["frames_waiting"].tobytes() == b"a private scene"


@pytest.mark.parametrize(
    ("info", "method", "spoil", "cause"),
    [
        (replace(INFO, fingerprint="other"), "tent", bytes, "another model"),
        (INFO, "eata", bytes, "method 'tent'"),
        (INFO, "tent", lambda data: data[:-90], "damaged"),
        (INFO, "tent", lambda data: data.replace(np.float32(3).tobytes(), np.float32(4).tobytes()), "checksum"),
        (INFO, "tent", lambda data: data[:8] + b"\x09" + data[9:], "Upgrade"),
        (INFO, "tent", lambda data: b"a shopping list" * 9, "not an edge-tta state"),
    ],
)
def test_a_damaged_or_foreign_file_is_neither_loaded_nor_overwritten(path, info, method, spoil, cause):
    path.write_bytes(content := spoil(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        state.load(path, info, method)
    with pytest.raises(InputError, match=cause):
        state.save(path, info, method, LEARNT)
    assert path.read_bytes() == content


def test_values_that_are_not_finite_never_replace_good_ones(path):
    with pytest.raises(EdgeTTAError, match="not finite"):
        state.save(path, INFO, "tent", {**LEARNT, "values": np.float32([1, np.nan, 3])})
    assert state.load(path, INFO, "tent").arrays["values"][1] == 2


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(path):
    content = path.read_bytes()
    with pytest.raises(EdgeTTAError, match="Free some space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_files_permissions(path):
    path.chmod(0o600)
    state.save(path, INFO, "tent", LEARNT)
    assert path.stat().st_mode & 0o777 == 0o600


def test_two_writers_never_mix_their_bytes(path):
    def write(value):
        for _ in range(15):
            state.save(path, INFO, "tent", {"values": np.full(50000 * value, value, np.float32)})

    writers = [threading.Thread(target=write, args=(value,)) for value in (1, 2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        state.load(path, INFO, "tent")
    values = state.load(path, INFO, "tent").arrays["values"]
    assert values.tolist() == [values[0]] * 50000 * int(values[0])
