"""State files that edge-tta 0.1 wrote for `auto`."""

from pathlib import Path

import numpy as np

import edge_tta

FOLDER = Path(__file__).parents[2] / "released" / "v1"
SAVED = np.load(FOLDER / "answers.npz")


def resumed(path):
    adapter = edge_tta.load(FOLDER / "fp32.etta", threads=1)
    adapter.load_state(path)
    return adapter


def test_the_first_frame_is_answered_with_what_had_been_learnt():
    with resumed(FOLDER / "auto.state") as adapter:
        result = adapter(SAVED["frames"][0])
    assert result.adapted
    np.testing.assert_allclose(result.logits, SAVED["auto"], atol=1e-3)


def test_what_is_learnt_after_the_migration_survives_the_next_restart(tmp_path):
    with resumed(FOLDER / "auto.state") as adapter:
        adapter(SAVED["frames"])
        adapter.save_state(tmp_path / "camera.state")
        later = adapter.method.state()
    with resumed(FOLDER / "auto.state") as old, resumed(tmp_path / "camera.state") as new:
        assert not np.array_equal(old.method.state()["varied0.figures"], later["varied0.figures"])
        for key in ("varied0.figures", "varied0.statistics", "values.varied0"):
            np.testing.assert_allclose(new.method.state()[key], later[key], atol=1e-6)
