"""Files that were saved in each released format keep opening, and keep giving the answers that they gave then.

`released/vN/` holds `nets.tiny_net()` in both precisions, a state of each method that needs no preparation, and the
logits that were served. `fixed/` holds a detector that has rehearsed fog.
Never regenerate a folder; add one for each new format version.
"""

from pathlib import Path

import numpy as np
import pytest

import edge_tta

RELEASED = Path(__file__).with_name("released")


def short(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.etta")), ids=short)
def test_a_released_bundle_answers_as_it_did_and_still_learns(path):
    saved = np.load(path.with_name("answers.npz"))
    with edge_tta.load(path, "tent", batch_size=8) as adapter:
        tolerance = 1e-3 if adapter.info.precision == "fp32" else 0.5  # int8 rounds differently on each processor
        np.testing.assert_allclose(adapter(saved["frames"][0]).logits, saved["source"], atol=tolerance)
        adapter(saved["frames"])
        assert adapter.report()["updates"] == 1


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.state")), ids=short)
def test_a_released_state_serves_what_it_had_learnt(path):
    saved = np.load(path.with_name("answers.npz"))
    with edge_tta.load(path.with_name("fp32.etta"), path.stem) as adapter:
        adapter.load_state(path)
        logits = adapter.method.predict({"image": saved["frames"][:1]})[0]
    np.testing.assert_allclose(logits, saved[path.stem], atol=1e-3)


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/fixed")), ids=short)
def test_a_released_state_of_a_fixed_camera_knows_its_conditions(folder):
    saved = np.load(folder / "answers.npz")
    with edge_tta.load(folder / "detector.etta") as adapter:
        adapter.load_state(folder / "auto.state")
        clear, foggy = map(adapter, saved["frames"])
    assert foggy.adapted and not clear.adapted
    np.testing.assert_allclose([clear.logits, foggy.logits], saved["logits"], atol=1e-2)
