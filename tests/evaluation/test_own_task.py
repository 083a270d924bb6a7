"""A task that edge-tta knows nothing of, written as a user would write it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import graphs
from edge_tta.cli import main

GAUGE = '''
from edge_tta.evaluation import Score
from edge_tta.tasks import Result, Task


class WithinFive(Score):
    def label(self, cells, header, folder):
        return float(cells[0])

    def tally(self, result, truth):
        return 100 * (abs(result.output - truth) <= 5)


class Level(Task):
    """How full a tank is, in percent."""

    metric = WithinFive

    def result(self, logits, geometry):
        return Result(output=round(100 * float(logits.mean())))

    def record(self, result):
        return {"level": result.output}
'''
MODEL = """
tank (float[1, 3, 20, 20] image) => (float[1, 3] levels) {
    scaled = BatchNormalization(image, ones, zeros, zeros, ones)  means = GlobalAveragePool(scaled)
    levels = Flatten(means)
}"""


def invoke(*arguments):
    done = CliRunner().invoke(main, [*arguments, "--task", "tank_gauge:Level"])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_a_third_task_goes_through_export_run_profile_and_eval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tank_gauge.py").write_text(GAUGE)
    onnx.save(graphs.parsed(MODEL, ones=np.ones(3, np.float32), zeros=np.zeros(3, np.float32)), "tank.onnx")
    (tmp_path / "shots").mkdir()
    for level in (25, 50, 75, 100):
        Image.fromarray(np.uint8(255) * (np.arange(400).reshape(20, 20) < 4 * level)).save(f"shots/{level}.png")
    rows = [f"shots/{level}.png,{truth}" for level, truth in {25: 27, 50: 50, 75: 60, 100: 96}.items()]
    (tmp_path / "levels.csv").write_text("\n".join(["file,level", *rows]))

    invoke("export", "tank.onnx", "-o", "tank.etta", "--mean=0,0,0", "--std=1,1,1")
    invoke("run", "tank.etta", "shots", "--method=frozen", "--output=levels.jsonl")
    lines = (tmp_path / "levels.jsonl").read_text().splitlines()
    assert [json.loads(line)["level"] for line in lines] == [25, 50, 75, 100]
    assert "Measured peak" in invoke("profile", "tank.etta", "shots", "--method=frozen", "--memory=200M")
    report = json.loads(invoke("eval", "tank.etta", "levels.csv", "--json", "--threads=1"))
    assert report["metric"] == "WithinFive" and report["methods"][0]["score"] == pytest.approx(75)
    assert [(method["name"], method["scope"]) for method in report["methods"]] == [
        ("frozen", "process"),
        ("auto", "process"),
    ]

    command = [sys.executable, "-m", "edge_tta", "eval", "tank.etta", "levels.csv"]
    unnamed = subprocess.run(command, capture_output=True, text=True)
    assert unnamed.returncode == 2 and "--task package.module:Class" in unnamed.stderr
