"""Several cameras in one `run`, from `--camera` and from a site file."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import detectors
from media import video_bytes
from serving import boxes, invoke, lines, squares

SITE = """\
# The north gate
bundle = "model.etta"
method = "tent"
state = "states"
output = "all.jsonl"
classes = [
    "red",
]
max-frames = 4
set = { batch_size = 2 }

[cameras.gate]
source = "${GATE}.mp4"

[cameras."yard/1"]
source = "clip.mp4"
stride = 2
crop = [0, 0, 192, 128]
output = "yard.jsonl"
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def folder(bundle, tmp_path, monkeypatch):
    os.link(bundle, tmp_path / "model.etta")
    squares(tmp_path / "clip.mp4", 8)
    monkeypatch.setenv("GATE", "clip")
    return tmp_path


def test_each_camera_has_its_own_state_video_and_records(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("EDGE_TTA_SOURCE", "left from another deployment")
    arguments = ["model.etta", "--camera", "gate=clip.mp4", "--camera", "../é=clip.mp4", "--state", "states/"]
    arguments += ["--max-frames", 3, "-o", "all.jsonl", "--report", "run.json", "--save-video", "drawn.mp4"]
    arguments += ["--method", "tent"]
    invoke(*arguments)
    assert sorted(os.listdir("states")) == ["%2E%2E%2Fé.state", "gate.state"]
    assert {"drawn-gate.mp4", "drawn-%2E%2E%2Fé.mp4"} <= set(os.listdir())
    assert sorted(record["camera"] for record in lines(folder / "all.jsonl")) == ["../é"] * 3 + ["gate"] * 3
    assert json.loads((folder / "run.json").read_text())["frames"] == 6
    assert invoke(*arguments).count("resumed from") == 2


@pytest.mark.parametrize("saved", [SITE, "\ufeff" + SITE.replace("\n", "\r\n")], ids=["plain", "Windows"])
def test_a_site_file_gives_options_and_cameras_and_the_command_line_overrides_it(folder, saved):
    (folder / "site.toml").write_bytes(saved.encode())
    invoke("--site", folder / "site.toml", "--max-frames", 3)
    gate, yard = lines(folder / "all.jsonl"), lines(folder / "yard.jsonl")
    assert [record["frame"] for record in gate + yard] == [0, 1, 2, 0, 2, 4] and gate[2]["adapted"]
    assert boxes(yard[1]) == pytest.approx(detectors.scene(2, 2)[1][:1], abs=2)
    assert sorted(os.listdir(folder / "states")) == ["gate.state", "yard%2F1.state"]


def test_each_camera_has_its_range_and_the_summary_counts_what_was_left_out(folder):
    grey = np.random.default_rng(0).integers(256, size=(64, 96), dtype=np.uint8)
    for name, pixels in {"plain": grey, "thermal": 7000 + 4 * grey.astype(np.uint16)}.items():
        (folder / name).mkdir()
        Image.fromarray(pixels).save(folder / name / "0.png")
        (folder / name / "notes.txt").write_text("no picture")
    site = '[cameras.plain]\nsource = "plain"\n[cameras.thermal]\nsource = "thermal"\nrange = [7000, 8020]'
    (folder / "site.toml").write_text(site)
    outputs = ["--threshold=0", "--top-k=3", "-o", folder / "all.jsonl", "--report", folder / "run.json"]
    log = invoke(folder / "model.etta", "--site", folder / "site.toml", *outputs)
    plain, thermal = lines(folder / "all.jsonl")
    assert plain["detections"] == thermal["detections"] != []
    assert re.search(r"Left out +not a picture or video: 2", log)
    assert json.loads((folder / "run.json").read_text())["cameras"]["plain"]["left_out"] == {
        "not a picture or video": 1
    }


@pytest.mark.parametrize(
    ("right", "wrong", "line", "cause"),
    [
        ('"tent"', "tent", 3, "not TOML"),
        ('"tent"', '"tnet"', 3, "tnet"),
        ("method", "metod", 3, "Did you mean method"),
        ('"model.etta"', '"absent.etta"', 2, "absent.etta"),
        ('"red"', '"green"', 6, "no class 'green'"),
        ("max-frames = 4", "max-frames = 4.5", 9, "integer"),
        ("max-frames = 4", 'memory = "lots"', 9, "size"),
        ("max-frames = 4", 'mqtt = "mqtt://box:hunter2"', 9, "--mqtt"),
        ("batch_size", "batch", 10, "no option"),
        ("{GATE}", "{UNSET}", 13, "UNSET"),
        ("${GATE}", "absent", 13, "absent.mp4"),
        ('source = "${GATE}.mp4"', "", 12, "no source"),
        ('source = "${GATE}.mp4"', "source = rtsp://box:hunter2@127.0.0.1", 13, "not TOML"),
        ("[cameras.gate]", "[[cameras.gate]]", 12, "table of its own"),
        ("[cameras.gate]", "[camera.gate]", 12, "cameras"),
        ('"yard/1"', "gate", 15, "twice"),
        ('"yard/1"', '""', 15, "name"),
        ("stride = 2", "seed = 2", 17, "all cameras"),
        ("stride = 2", 'range = "5"', 17, "0:4095"),
        ("stride = 2", 'range = "5:5"', 17, "empty"),
        ("192, 128]", "192]", 18, "four"),
    ],
)
def test_a_wrong_site_file_names_its_line(folder, right, wrong, line, cause):
    (folder / "site.toml").write_text(SITE.replace(right, wrong))
    log = invoke("--site", folder / "site.toml", status=2)
    assert f"site.toml, line {line}: " in log and cause in log and "hunter2" not in log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--camera rtsp://box:hunter2@127.0.0.1/a?b=c", "NAME=SOURCE"),
        ("--camera a=clip.mp4 --camera a=clip.mp4", "two cameras"),
        ("--camera a=clip.mp4 clip.mp4", "take the place"),
        ("--camera a=clip.mp4 --camera b=absent.mp4", "absent.mp4"),
        ("--camera a=- --camera b=-", "standard input"),
        ("--camera a=clip.mp4 --state model.etta", "folder"),
        ("--camera a=clip.mp4 -o clip.mp4", "would overwrite"),
    ],
)
def test_wrong_cameras_are_refused(folder, monkeypatch, arguments, cause):
    monkeypatch.chdir(folder)
    log = invoke("model.etta", *arguments.split(), status=2)
    assert cause in log and "hunter2" not in log


def run(folder, memory, *cameras, method="tent"):
    command = [sys.executable, "-m", "edge_tta", "run", "model.etta", "--threads", "1", "--report", "run.json"]
    command += ["--method", method, "--memory", memory, *(f"--camera={name}" for name in cameras)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_too_many_cameras_are_refused_before_the_first_frame_with_a_ceiling_that_works(folder):
    squares(folder / "large.mp4", 3, scale=10)
    cameras = [f"{index}=large.mp4" for index in range(12)]
    # Tent on so small a model needs hardly more than the frozen one, so the level would say nothing of the ceiling.
    refused = run(folder, "96MiB", *cameras, method="auto")
    assert (refused.returncode, refused.stdout) == (3, "")
    ceiling = int(re.search(r"works is (\d+)MiB", refused.stderr)[1])
    done = run(folder, f"{ceiling}MiB", *cameras, method="auto")
    report = json.loads((folder / "run.json").read_text())
    assert (done.returncode, report["frames"]) == (0, 36) and report["peak_bytes"] <= ceiling << 20
    assert report["plan"]["level"] == "frozen"
    adapting = run(folder, re.search(r"warning: .*Adapting needs --memory (\w+)", done.stderr)[1], *cameras)
    assert "warning" not in adapting.stderr
    assert json.loads((folder / "run.json").read_text())["plan"]["level"] != "frozen"


def test_a_camera_that_turns_enormous_is_the_only_one_to_stop(folder):
    large = video_bytes([np.zeros((4320, 7680, 3), np.uint8)], options={"preset": "ultrafast"})
    (folder / "growing.ts").write_bytes(video_bytes([detectors.scene(0)[0]] * 2) + large)
    done = run(folder, "112MiB", "growing=growing.ts", "gate=clip.mp4")
    report = json.loads((folder / "run.json").read_text())
    assert done.returncode == 3 and "growing.ts" in report["error"] and report["peak_bytes"] <= 112 << 20
    assert [own["frames"] for own in report["cameras"].values()] == [2, 8]
