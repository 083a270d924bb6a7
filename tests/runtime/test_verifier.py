"""Bundles whose checksums are right, and whose graphs are not."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest

import edge_tta
import graphs
from edge_tta_runtime import bundle, container
from edge_tta_runtime.graph.ops import SPECS, Kind

RELEASED = Path(__file__).parents[1] / "released" / "v1" / "fp32.etta"


def first(graph, kind):
    return next(op for op in graph["ops"] if op[0] == kind)


def view(graph):
    """What the first sum reads: its name, offset, shape and strides."""
    return first(graph, "sum")[4][0][1]


def stride(graph, value):
    _, _, shape, strides = view(graph)
    strides[shape.index(max(shape))] = value


FAULTS = {
    "wrapping stride": lambda graph: stride(graph, 2**62),
    "large stride": lambda graph: stride(graph, 2**20),
    "backward stride": lambda graph: stride(graph, -1),
    "offset": lambda graph: view(graph).__setitem__(1, 1),
    "fraction": lambda graph: stride(graph, 1.0),
    "shape": lambda graph: view(graph)[2].__setitem__(0, 2),
    "wrapping window": lambda graph: first(graph, "conv")[3].update(stride=[2**63, 1]),
    "size": lambda graph: first(graph, "norm")[3].update(shape=[1, 1]),
    "missing role": lambda graph: first(graph, "norm")[1].pop("scale"),
    "derived role": lambda graph: first(graph, "conv")[1].update(residual=first(graph, "conv")[1]["x"]),
    "derived kind": lambda graph: first(graph, "conv").__setitem__(0, "conv_backward"),
    "unknown kind": lambda graph: first(graph, "conv").__setitem__(0, "fft"),
    "order": lambda graph: graph["ops"].reverse(),
    "written twice": lambda graph: graph["ops"].append(graph["ops"][-1]),
    "buffer type": lambda graph: graph["buffers"][first(graph, "conv")[2]["out"]].__setitem__(1, "uint8"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_graph_is_refused_on_opening(fault, tmp_path):
    file = container.Container(RELEASED, bundle.FORMAT)
    meta = copy.deepcopy(file.meta)
    container.write(tmp_path / "sound.etta", bundle.FORMAT, meta, file.arrays)
    bundle.Bundle(tmp_path / "sound.etta")
    FAULTS[fault](meta["graph"])
    container.write(tmp_path / "faulty.etta", bundle.FORMAT, meta, file.arrays)
    with pytest.raises(edge_tta.InputError, match="is damaged"):
        bundle.Bundle(tmp_path / "faulty.etta")


def test_every_kind_has_a_spec():
    assert set(SPECS) == set(Kind)


def test_onnx_runtime_is_asked_for_by_name_at_export_and_where_it_is_missing(tmp_path, caplog):
    text = """net (float[1, 3, 4, 4] x) => (float[1, 48] y) {
        a = CumSum(x, axis) b = BatchNormalization(a, v, v, v, v) y = Flatten(b) }"""
    path = graphs.saved(graphs.parsed(text, axis=3, v=graphs.floats(1, 2, 3)), tmp_path / "m.onnx")
    edge_tta.export(path, tmp_path / "m.etta", **graphs.PIXELS)
    assert "CumSum" in caplog.text and "edge-tta[onnxruntime]" in caplog.text
    script = "import sys, edge_tta; sys.modules['onnxruntime'] = None; edge_tta.load(sys.argv[1], 'frozen')"
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "m.etta"], capture_output=True, text=True)
    assert "InputError" in done.stderr and "edge-tta[onnxruntime]" in done.stderr.splitlines()[-1]
