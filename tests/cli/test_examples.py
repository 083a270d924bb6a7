"""The docs' examples. Blocks marked `sh` or `python` are run; `bash` needs hardware, so its options are only parsed."""

import ast
import contextlib
import getpass
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml
from paho.mqtt import subscribe
from PIL import Image

import detectors
import edge_tta
import serving
from edge_tta.cli import main
from media import pictures, write_video

ROOT = Path(__file__).parents[2]
NAMES = ("cli", "media", "formats", "deployment", "api", "memory", "cameras", "pipeline", "http")
PAGES = [ROOT / "docs" / f"{name}.md" for name in NAMES]


def blocks(page, language):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for kind, text in found if kind in language.split("|")]


@pytest.fixture
def folder(tmp_path, tiny_bundle, monkeypatch):
    shutil.copy(tiny_bundle, tmp_path / "model.etta")
    (tmp_path / "photos").mkdir()
    for index, scene in enumerate(pictures(9)):
        Image.fromarray(scene).save(tmp_path / "photos" / f"{index}.jpg")
    for name in ("clip.mp4", "clip.ts"):
        write_video(tmp_path / name, pictures(9))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "sh")], ids=lambda text: text[:30])
def test_shell_examples_run(folder, block):
    command = f'edge-tta() {{ {shlex.quote(sys.executable)} -m edge_tta "$@"; }}\n{block}'
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", command], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in blocks(page, "python")], ids=lambda text: text[:9]
)
def test_python_examples_run(folder, block):
    exec(block, {})


@pytest.mark.parametrize("page", [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_command_in_the_docs_has_options_that_exist(page):
    text = "\n".join(blocks(page, "sh|bash|console|")).replace("\\\n", " ")
    context = click.Context(main)
    for name, arguments in re.findall(r"(?m)(?:^|[ /])edge-tta ([a-z]+)\b([^|#\n]*)", text):
        command = main.get_command(context, name)
        known = {flag for option in command.get_params(context) for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r" (--?[a-z][a-z-]*)", arguments)) <= known


@pytest.mark.parametrize(("name", "pages"), [("run", ["cli"]), ("serve", ["cli", "http"])])
def test_every_option_is_in_its_reference(name, pages):
    flags = [option.opts[-1] for option in main.get_command(click.Context(main), name).params]
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    assert [flag for flag in flags if flag.startswith("-") and f"`{flag}" not in text] == []


def start(unit, folder, **settings):
    line = re.search(r"ExecStart=\S+ (.*)", (ROOT / "docker" / unit).read_text().replace("\\\n", ""))[1]
    command = f"{shlex.quote(sys.executable)} -m edge_tta {line.replace('/etc/edge-tta/', '')}"
    subprocess.run(command, shell=True, check=True, env={**os.environ, "STATE_DIRECTORY": ".", **settings})
    return serving.lines(folder / "frames.jsonl")


def test_the_service_of_one_camera_starts_a_command_that_works(folder):
    records = start("edge-tta@.service", folder, BUNDLE="model.etta", EDGE_TTA_SOURCE="clip.mp4", MEMORY="256MiB")
    assert len(records) == 9 and (folder / "camera.state").exists()


def test_the_service_of_a_site_starts_a_command_that_works(folder):
    shutil.copy(ROOT / "examples/site.toml", folder)
    assert len(start("edge-tta.service", folder, GATE="clip.mp4", YARD="clip.ts")) == 18
    assert (folder / "gate.state").exists() and (folder / "yard.state").exists()


def test_the_commands_of_the_compose_file_publish_to_its_broker(folder):
    """Without Docker: its paths become this folder, and its broker listens on loopback."""
    shutil.copy(ROOT / "examples/site.toml", folder)
    port, text = serving.free_port(), (ROOT / "examples/compose.yaml").read_text()
    for theirs, ours in {
        "${GATE:?}": "clip.mp4",
        "${YARD:?}": "clip.ts",
        "${BROKER_PASSWORD:?}": "hunter2",
        "$$": "$",
        "@broker": f"@127.0.0.1:{port}",
        "listener 1883": f"user {getpass.getuser()}\\nlistener {port} 127.0.0.1",
        **dict.fromkeys(["/tmp/", "/site/", "/data/"], "./"),
    }.items():
        text = text.replace(theirs, ours)
    runner, broker = yaml.safe_load(text)["services"].values()
    with subprocess.Popen(broker["command"], env={"PATH": serving.PATH, **broker["environment"]}) as process:
        try:
            serving.until(lambda: serving.is_listening(port))
            command = [sys.executable, "-m", "edge_tta", *runner["command"].split()]
            subprocess.run(command, check=True, env=os.environ | runner["environment"])
            login = {"username": "edge", "password": "hunter2"}
            result = subscribe.simple("edge-tta/yard/result", hostname="127.0.0.1", port=port, auth=login)
        finally:
            process.kill()
    assert json.loads(result.payload)["camera"] == "yard" and (folder / "states/gate.state").exists()


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(detectors.bundle(tmp_path)), *map(str, arguments)])
        names = runpy.run_path(ROOT / "examples" / name)
        return capsys.readouterr().out.splitlines(), names

    monkeypatch.chdir(tmp_path)
    return run


def test_the_opencv_example_tells_red_from_blue(example, tmp_path):
    printed, _ = example("opencv.py", serving.squares(tmp_path / "clip.mp4", 3))
    assert serving.boxes(ast.literal_eval(printed[2])) == pytest.approx(detectors.scene(2, 2)[1], abs=2)


class Picamera2(contextlib.nullcontext):
    """A stand-in. As in the real one, a format's name lists the channels last to first."""

    def __init__(self):
        super().__init__(self)

    def create_video_configuration(self, main):
        return {"main": main}

    def configure(self, configuration):
        self.step = {"BGR888": 1, "RGB888": -1}[configuration["main"]["format"]]

    def start(self):
        self.waiting = [detectors.scene(3, 2)[0][..., :: self.step]]

    def capture_array(self):
        if not self.waiting:
            raise KeyboardInterrupt
        return self.waiting.pop()


def test_the_picamera_example_tells_red_from_blue_and_resumes(example, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", sys.modules[__name__])
    for _ in range(2):
        printed, _ = example("picamera.py")
        assert serving.boxes(ast.literal_eval(printed[0])) == pytest.approx(detectors.scene(3, 2)[1], abs=2)
    assert (tmp_path / "picamera.state").exists()


def test_the_observe_example_serves_with_onnx_runtime(example, tmp_path):
    edge_tta.export(detectors.onnx_file(tmp_path), tmp_path / "live.onnx", format="onnx-live")
    printed, names = example("observe.py", "live.onnx", serving.squares(tmp_path / "clip.mp4", 7))
    rows = names["outputs"][0][0]
    centre = rows[(rows[:, 4] * rows[:, 5]).argmax(), :2]
    assert len(printed) == 7 and centre == pytest.approx(detectors.scene(6)[1][0, :2] + detectors.SIDE / 2, abs=1)


def test_damaged_bundles_and_state_files_never_crash_their_readers(tiny_bundle):
    command = [sys.executable, ROOT / "benchmarks/system/fuzz.py", tiny_bundle, "--cases", "100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("refused") == 2, done.stdout + done.stderr
