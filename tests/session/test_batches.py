"""Frames that have to be copied before the model takes them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import edge_tta
from media import BUNDLE, pictures

GROWTH = """
import json, sys, numpy as np, edge_tta
from edge_tta.memory import system
batch = np.random.default_rng(0).integers(256, size=(8000, 32, 32, 3), dtype=np.uint8)
frames = {"list": list(batch), "reversed": batch[..., ::-1], "strided": batch.swapaxes(1, 2)}[sys.argv[2]]
with edge_tta.load(sys.argv[1], "frozen", threads=1) as adapter:
    adapter(batch)
    before = system.peak_bytes()
    adapter(frames)
    print(json.dumps([system.peak_bytes() - before, batch.nbytes]))
"""


@pytest.mark.parametrize("form", ["list", "reversed", "strided"])
def test_a_large_batch_is_never_copied_whole(form):
    done = subprocess.run([sys.executable, "-c", GROWTH, BUNDLE, form], stdout=subprocess.PIPE, check=True)
    grown_bytes, batch_bytes = json.loads(done.stdout)
    assert grown_bytes < batch_bytes / 4


@pytest.mark.parametrize("method", ["tent", "auto"])
def test_a_batch_in_parts_is_answered_as_it_is_whole(method):
    results = []
    for form in (np.stack, list):
        with edge_tta.load(
            BUNDLE, method, threads=1, compare=True, **({"batch_size": 12} if method == "tent" else {})
        ) as adapter:
            rows, columns, _ = adapter.info.inputs[0].shape
            results.append(adapter(form(pictures(50, columns, rows))))
    whole, parted = results
    assert (whole.logits == parted.logits).all() and (whole.frozen.logits == parted.frozen.logits).all()
    assert list(whole.adapted) == list(parted.adapted) and len(parted.geometry) == 50


def test_each_camera_has_its_own_range():
    (scene,) = pictures(1)
    with edge_tta.load(BUNDLE, "frozen", threads=1, value_range=(0, 4080)) as adapter:
        plain, twelve_bits = adapter(scene), adapter.camera("gate")(scene.astype(np.uint16) * 16)
        thermal = adapter.camera("oven", value_range=(29300, 30320))(29300 + scene.astype(np.uint16) * 4)
    assert twelve_bits.logits == pytest.approx(plain.logits, abs=0.05) and (thermal.logits == twelve_bits.logits).all()
