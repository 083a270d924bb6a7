"""The docs' examples. Blocks marked `sh` or `python` are run; `bash` needs hardware, so its options are only parsed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from PIL import Image

from edge_tta.cli import main
from media import pictures, write_video

ROOT = Path(__file__).parents[2]
NAMES = ("cli", "media", "formats", "deployment", "api", "memory", "cameras", "pipeline")
PAGES = [ROOT / "docs" / f"{name}.md" for name in NAMES]


def blocks(page, language):
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", page.read_text())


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


def test_every_option_of_run_is_in_its_reference():
    flags = [option.opts[-1] for option in main.get_command(click.Context(main), "run").params]
    assert [flag for flag in flags if flag.startswith("-") and f"`{flag}" not in PAGES[0].read_text()] == []


def test_the_service_starts_a_command_that_works(folder):
    line = re.search(r"ExecStart=\S+ (.*)", (ROOT / "docker/edge-tta@.service").read_text().replace("\\\n", ""))[1]
    settings = {"BUNDLE": "model.etta", "EDGE_TTA_SOURCE": "clip.mp4", "MEMORY": "256MiB", "STATE_DIRECTORY": "."}
    subprocess.run(
        f"{shlex.quote(sys.executable)} -m edge_tta {line}", shell=True, check=True, env=os.environ | settings
    )
    assert len((folder / "frames.jsonl").read_text().splitlines()) == 9 and (folder / "camera.state").exists()


def test_damaged_bundles_and_state_files_never_crash_their_readers(tiny_bundle):
    command = [sys.executable, ROOT / "benchmarks/system/fuzz.py", tiny_bundle, "--cases", "100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("refused") == 2, done.stdout + done.stderr
