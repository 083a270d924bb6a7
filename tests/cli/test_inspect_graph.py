import json

from click.testing import CliRunner

import edge_tta
import graphs
from edge_tta.cli import main


def test_the_schedule_with_its_shapes_and_bytes(tmp_path):
    path = tmp_path / "m.etta"
    edge_tta.export(graphs.saved(graphs.folded(), tmp_path / "m.onnx"), path, **graphs.PIXELS)
    ops = json.loads(CliRunner().invoke(main, ["inspect", str(path), "--graph", "--json"]).output)["graph"]["ops"]
    by_place = {(op["phase"], op["layer"]): op for op in ops}
    stem, norm = by_place["serve", "stem"], by_place["forward", "stem.norm"]
    assert (stem["fused"], stem["shape"], stem["output_bytes"]) == ("norm clip", "16x16x3 to 16x16x8, 3x3", 4 * 2048)
    assert stem["weight_bytes"] >= 4 * 8 * 27 and not stem["saved_bytes"]
    assert 4 * 2048 + 2048 // 8 <= norm["saved_bytes"] < 5 * 2048  # its input, and a bit for the ReLU
    assert (ops[-1]["phase"], ops[-1]["layer"]) == ("backward", "stem.norm")
    text = CliRunner().invoke(main, ["inspect", str(path), "--graph"]).output
    assert "16x16x3 to 16x16x8, 3x3" in text and "Learning: backward" in text
