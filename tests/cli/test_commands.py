"""`profile`, `inspect` and `demo`."""

import json

import pytest
from click.testing import CliRunner

import nets
from edge_tta.cli import demo, main
from edge_tta.evaluation import profiling
from edge_tta_runtime.sizes import MIB


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_profile_measures_each_ceiling_and_marks_those_refused(tiny_bundle, tmp_path):
    options = ["--method=tent", "--set=batch_size=8", "--max-frames=16", "--threads=1", "--memory=32M,128M"]
    done = invoke("profile", tiny_bundle, *options, "--report", tmp_path / "a.json", "--report", tmp_path / "a.html")
    assert done.exit_code == 0, done.output
    refused, run = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert "smallest ceiling" in refused["refused"] and "refused" in done.stdout
    assert (run["frames"], run["updates"], run["ceiling_bytes"]) == (16, 2, 128 * MIB)
    assert 40 * MIB < run["peak_bytes"] < 128 * MIB  # a process of its own: this one holds PyTorch
    timed = {(op["phase"], op["kind"]) for op in json.loads((tmp_path / "a.json").read_text())["ops"]}
    assert {phase for phase, kind in timed if kind == "conv"} >= {"forward"} and "backward" in dict(timed)
    assert "Time by op" in done.stdout
    assert "Saved activations by layer" in (tmp_path / "a.html").read_text()


def test_profile_ends_with_status_3_when_no_ceiling_fits(tiny_bundle):
    done = invoke("profile", tiny_bundle, "--memory=32MiB", "--max-frames=2")
    assert done.exit_code == 3 and "smallest ceiling" in done.stderr


def test_a_sweep_runs_from_each_levels_least_ceiling_to_none():
    found = profiling.sweep({"gradients": 128 * MIB, "statistics": 100 * MIB, "frozen": 90 * MIB}, 1024 * MIB)
    assert found == [90 * MIB, 100 * MIB, 128 * MIB, 256 * MIB, 512 * MIB, None]


def test_inspect_counts_the_values_that_pytorch_does(tiny_bundle):
    facts = json.loads(invoke("inspect", tiny_bundle, "--json").stdout)
    norms = [layer for layer in nets.tiny_net().modules() if "Norm" in type(layer).__name__]
    values = sum(parameter.numel() for layer in norms for parameter in layer.parameters())
    assert sum(tensor["size"] for tensor in facts["trainable"]) == values
    assert "--prepare cafa" in facts["methods"]["cafa"]["unavailable"]
    assert f"{values} values in {2 * len(norms)} tensors" in invoke("inspect", tiny_bundle).stdout


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_file_that_is_no_bundle_is_wrong_input(command):
    done = invoke(command, __file__, *["--max-frames=2"] * (command == "profile"))
    assert done.exit_code == 2 and "not an edge-tta bundle" in done.stderr


def test_the_demo_sets_frozen_beside_adapted(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("edge_tta.exporting.export", lambda model, path: path.write_bytes(tiny_bundle.read_bytes()))
    for name, frames in {"_CLEAR": 20, "_FOGGY": 40, "_SCORED": 20}.items():
        monkeypatch.setattr(demo, name, frames)
    done = invoke("demo", "--threads=1", "--keep", tmp_path / "demo")
    assert done.exit_code == 0, done.output
    assert ["frozen", "auto"] in [line.split() for line in done.stdout.splitlines()]
    assert "60 frames" in (tmp_path / "demo/auto.html").read_text()
    assert invoke("demo", "--keep", tmp_path / "demo").exit_code == 2
