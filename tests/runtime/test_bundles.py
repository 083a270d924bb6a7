"""The API on a real bundle, with memory counted by the operating system in a process of its own."""

import json
import subprocess
import sys

import numpy as np
import pytest

import edge_tta
import nets
from edge_tta.evaluation import trials
from edge_tta.memory import governor
from edge_tta_runtime.sizes import MIB

FRAMES = np.stack(list(trials.noisy_scenes(48, 32, 32)))
HOST = """
import json, re, sys
import numpy as np

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

frames = np.frombuffer(bytes(range(251)) * 2**14, np.uint8)[: 1024 * 3072].reshape(1024, 32, 32, 3)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
import edge_tta

with edge_tta.load(sys.argv[1], "tent", memory=sys.argv[2], batch_size=1024, threads=1) as adapter:
    adapter(frames)
grown, left = status("VmHWM") - before, status("VmRSS") - before
print(json.dumps({**adapter.report(), "grown": grown, "left": left}))
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, "-c", *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout


def logits(adapter, frames=FRAMES):
    return np.stack([adapter(frame).logits for frame in frames])


def test_importing_the_package_loads_nothing_large():
    assert (
        python("import sys, edge_tta; edge_tta.load, edge_tta.InputError; print('numpy' in sys.modules)") == "False\n"
    )


def test_every_public_name_exists():
    assert all(getattr(edge_tta, name) for name in edge_tta.__all__)


def test_a_host_grows_by_less_than_the_ceiling_and_gets_it_back(tiny_bundle):
    found = json.loads(python(HOST, tiny_bundle, "80MiB"))
    assert found["updates"] > 0 and found["plan"]["batch"] < 1024
    assert 50 * MIB < found["grown"] < 80 * MIB
    assert found["peak_bytes"] == pytest.approx(found["grown"], abs=2 * MIB)
    assert found["left"] < 10 * MIB  # Python keeps the modules that it has imported


def test_two_adapters_with_one_seed_agree_and_leave_each_other_alone(tiny_bundle):
    def load():
        return edge_tta.load(tiny_bundle, "surgeon", memory="64MiB", batch_size=8, threads=1, seed=3)

    with load() as alone:
        expected = logits(alone)
    with load() as first, load() as second:
        found = [(first(frame).logits, second(255 - frame))[0] for frame in FRAMES]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("method", ["auto", "tent", "eata", "surgeon", "sar", "rotta", "norm"])
def test_answers_after_a_step_down_to_frozen_and_back_are_the_adapted_ones(tiny_bundle, method, monkeypatch):
    monkeypatch.setattr(governor, "CALM_FRAMES", 1)
    options = {} if method == "auto" else {"batch_size": 16}
    with edge_tta.load(tiny_bundle, method, memory="64MiB", threads=1, **options) as adapter:
        probe = {adapter.info.inputs[0].name: FRAMES[:2]}
        source = adapter.method.predict(probe)
        logits(adapter)
        adapted = adapter.method.predict(probe)
        adapter.reserve("other", 64 * MIB - adapter.report()["smallest_ceilings"]["frozen"])
        adapter.reserve("other", 0)
        adapter.context.learn = lambda *job, **how: False
        logits(adapter, np.zeros_like(FRAMES[:2]))
        assert [kind for kind in adapter.report()["event_counts"] if "step" in kind] == ["step_down", "step_up"]
        assert np.abs(adapted - source).max() > 0.01
        np.testing.assert_allclose(adapter.method.predict(probe), adapted, atol=1e-5)


def test_wrap_answers_as_the_bundle_does(tiny_bundle):
    with edge_tta.wrap(nets.tiny_net(), "tent", size=32, mean=nets.MEAN, std=nets.STD, batch_size=16, threads=1) as one:
        expected = logits(one)
    with edge_tta.load(tiny_bundle, "tent", batch_size=16, threads=1) as other:
        np.testing.assert_allclose(logits(other), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("wrong", "named"), [({"path": None}, "wrap"), ({"device": "cuda"}, "CPU"), ({"memory": 256}, "256MiB")]
)
def test_load_names_the_mend(tiny_bundle, wrong, named):
    with pytest.raises(edge_tta.InputError, match=named):
        edge_tta.load(**{"path": tiny_bundle, **wrong})
