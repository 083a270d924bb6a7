import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import av
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import edge_tta
import serving
from edge_tta.cli import main
from media import picture, pictures, read, video_bytes, write_video, write_wave

COMMAND = [sys.executable, "-m", "edge_tta", "run", "--threads", "1"]
LEARNING = ["--method", "tent", "--set", "batch_size=4", "--set", "lr=0.05"]


def run(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run([*COMMAND, *map(str, arguments)], timeout=120, **options)
    done.stderr = done.stderr.decode()
    assert "Traceback" not in done.stderr or "--debug" in arguments
    return done


def records(data):
    return [json.loads(line) for line in data.splitlines()]


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "clip.mp4", pictures(12))


def test_the_command_answers_as_the_api_does(tiny_bundle, clip, tmp_path):
    done = run(tiny_bundle, clip, *LEARNING, "--report", tmp_path / "run.json", "--memory", "200 mb")
    with edge_tta.load(tiny_bundle, "tent", batch_size=4, lr=0.05, threads=1) as adapter:
        results = [adapter(frame.pixels) for frame in read(clip, adapter.info.inputs[0])]
    assert records(done.stdout) == [
        {
            "frame": number,
            "time": pytest.approx(number / 25),
            "class_id": result.class_id,
            "label": result.label,
            "confidence": pytest.approx(result.confidence, abs=1e-5),
            "adapted": result.adapted,
        }
        for number, result in enumerate(results)
    ]
    report = json.loads((tmp_path / "run.json").read_text())
    assert (done.returncode, report["frames"], report["updates"], report["backward_frames"]) == (0, 12, 3, 12)
    assert 30 << 20 < report["peak_bytes"] <= report["planned_bytes"] <= 200 << 20


def test_a_recording_on_standard_input_loses_no_frame(tiny_bundle):
    done = run(tiny_bundle, "-", "--stride", 2, "--max-frames", 40, input=video_bytes(pictures(90)))
    assert [record["frame"] for record in records(done.stdout)] == list(range(0, 80, 2))


def test_a_resumed_run_goes_on_as_if_it_had_never_stopped(tiny_bundle, tmp_path):
    for index, scene in enumerate(pictures(16)):
        Image.fromarray(scene).save(tmp_path / f"{'ab'[index // 8]}{index}.png")
    whole = records(run(tiny_bundle, tmp_path / "*.png", *LEARNING).stdout)
    run(tiny_bundle, tmp_path / "a*.png", *LEARNING, "--state", tmp_path / "camera.state")
    resumed = records(run(tiny_bundle, tmp_path / "b*.png", *LEARNING, "--state", tmp_path / "camera.state").stdout)
    assert [record["confidence"] for record in resumed] == [record["confidence"] for record in whole[8:]]
    assert resumed[0]["time"] is None and resumed[0]["file"].endswith("b8.png")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_state_even_while_the_reader_of_the_output_stalls(tiny_bundle, tmp_path, number):
    np.save(tmp_path / "frames.npy", np.zeros((5000, 32, 32, 3), np.uint8))
    arguments = [tiny_bundle, tmp_path / "frames.npy", "--method", "norm", "--state", tmp_path / "camera.state"]
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, pipesize=4096
    ) as process:
        assert json.loads(process.stdout.readline())["frame"] == 0
        time.sleep(0.3)
        process.send_signal(number)
        assert process.wait(30) == 0
    with edge_tta.load(tiny_bundle, "norm") as adapter:
        adapter.load_state(tmp_path / "camera.state")


def test_a_frame_that_cannot_fit_saves_the_state_and_exits_with_3(tiny_bundle, tmp_path):
    path = tmp_path / "growing.ts"
    large = video_bytes([np.zeros((4320, 7680, 3), np.uint8)], options={"preset": "ultrafast"})
    path.write_bytes(video_bytes(pictures(6)) + large)
    done = run(tiny_bundle, path, *LEARNING, "--memory", "128MiB", "--state", tmp_path / "camera.state")
    assert (done.returncode, len(records(done.stdout))) == (3, 6)
    assert "smallest ceiling" in done.stderr and (tmp_path / "camera.state").exists()


def test_the_ceiling_that_a_refusal_names_works(tiny_bundle, tmp_path):
    path = write_video(tmp_path / "hd.mp4", [picture(1920, 1080)] * 8, options={"qp": "30"})
    arguments = [tiny_bundle, path, "--save-video", tmp_path / "drawn.mp4", "--report", tmp_path / "run.json"]
    refused = run(*arguments, "--memory", "40MiB", "--output", tmp_path / "frames.jsonl")
    assert refused.returncode == 3 and os.listdir(tmp_path) == ["hd.mp4"]
    named = int(refused.stderr.partition("works is ")[2].partition("MiB")[0])
    assert run(*arguments, "--memory", f"{named}MiB").returncode == 0
    assert json.loads((tmp_path / "run.json").read_text())["peak_bytes"] <= named << 20


def test_a_full_disk_and_a_closed_pipe_end_in_a_clear_message(tiny_bundle, clip, tmp_path):
    done = run(tiny_bundle, clip, "--output", "/dev/full", "--report", tmp_path / "run.json")
    assert done.returncode == 1 and "No space left" in done.stderr
    assert "No space left" in json.loads((tmp_path / "run.json").read_text())["error"]
    reading, writing = os.pipe()
    os.close(reading)
    done = run(tiny_bundle, clip, "--state", tmp_path / "camera.state", stdout=writing)
    os.close(writing)
    assert done.returncode == 1 and "pipe was closed" in done.stderr and (tmp_path / "camera.state").exists()


def test_a_disk_that_fills_in_mid_line_leaves_whole_lines(tiny_bundle, clip, tmp_path):
    limited = ["bash", "-c", 'ulimit -f 1; exec "$@"', "bash", *COMMAND]
    clip = write_video(clip, pictures(30))
    done = subprocess.run([*limited, tiny_bundle, clip, "-o", tmp_path / "frames.jsonl"], capture_output=True)
    assert done.returncode == 1 and b"cannot write" in done.stderr
    assert 5 < len(records((tmp_path / "frames.jsonl").read_text())) < 30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{bundle}", "Missing argument"),
        ("{bundle} absent.mp4", "cannot find absent.mp4"),
        ("{bundle} 97", "no camera /dev/video97"),
        ("absent.etta clip.mp4", "cannot read the bundle"),
        ("clip.mp4 clip.mp4", "not an edge-tta bundle"),
        ("{bundle} clip.mp4 --method tnet", "tnet"),
        ("{bundle} clip.mp4 --set threads=2", "no option"),
        ("{bundle} clip.mp4 --set lr", "KEY=VALUE"),
        ("{bundle} clip.mp4 --memory lots", "cannot read the size"),
        ("{bundle} clip.mp4 --device cuda", "runs on the CPU"),
        ("nets:tiny_net clip.mp4 --size 32 --mean 0.5,0.5,0.5 --std 1 --device cuda:77", "cuda"),
        ("{bundle} clip.mp4 --input sound=a.wav", "no input 'sound'"),
        ("{bundle} clip.mp4 --masks masks", "segmentation"),
        ("{bundle} clip.mp4 --threshold 0.5", "means nothing"),
        ("{bundle} clip.mp4 --crop 10,10,5,5", "not its width"),
        ("{bundle} clip.mp4 --task regress", "Export it again"),
        ("{bundle} clip.mp4 --report run.pdf", ".html or .json"),
        ("{bundle} clip.mp4 --save-video out.gif", ".mp4"),
        ("{bundle} clip.mp4 --metrics port", "9464"),
        ("{bundle} clip.mp4 -o nowhere/frames.jsonl", "folder that exists"),
        ("{bundle} clip.mp4 -o clip.mp4", "would overwrite the input"),
        ("{bundle} clip.mp4 --save-video link.mp4", "would overwrite the input"),
        ("{bundle} clip.mp4 --state {bundle}", "would overwrite the input"),
        ("{bundle} clip.mp4 -o a.json --report ./a.json", "both name"),
        ("{bundle} clip.mp4 --state notes.txt -o frames.jsonl", "not an edge-tta state file"),
    ],
)
def test_bad_input_gets_one_clear_message_and_changes_no_file(tiny_bundle, clip, monkeypatch, arguments, cause):
    monkeypatch.chdir(clip.parent)
    os.link(clip, "link.mp4")
    (clip.parent / "notes.txt").write_text("the only copy of my notes, which is no state file")
    before = {path: path.read_bytes() for path in [tiny_bundle, *clip.parent.iterdir()]}
    result = CliRunner().invoke(main, ["run", *arguments.format(bundle=tiny_bundle).split()])
    assert result.exit_code == 2 and cause in result.output and "Traceback" not in result.output
    assert {path: path.read_bytes() for path in [tiny_bundle, *clip.parent.iterdir()]} == before


def test_debug_shows_the_traceback(tiny_bundle):
    assert "Traceback" in run(tiny_bundle, "absent.mp4", "--debug").stderr


def test_a_terminal_gets_a_status_line_and_a_summary_instead_of_records(tiny_bundle, clip):
    ours, theirs = os.openpty()
    subprocess.run([*COMMAND, tiny_bundle, clip], stdout=theirs, stderr=theirs, check=True)
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "frame 1/12" in shown and "\r\x1b[K" in shown and "Memory" in shown and "class_id" not in shown


def test_running_a_bundle_imports_nothing_heavy(tiny_bundle, clip):
    done = run(tiny_bundle, clip, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "av" in imported and not imported & {"torch", "onnx", "scipy", "ssl", "PIL.Image"}


@pytest.mark.parametrize("name", ["drawn.mp4", "drawn.mkv", "drawn.webm", "drawn.avi"])
def test_the_saved_video_is_the_source_with_a_caption(tiny_bundle, tmp_path, name):
    scenes = pictures(5, 480, 288)
    assert run(tiny_bundle, write_video(tmp_path / "clip.mp4", scenes), "--save-video", tmp_path / name).returncode == 0
    with av.open(str(tmp_path / name)) as file:
        frames = list(file.decode(video=0))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 4, abs=1e-3)
    for frame, scene in zip(frames, scenes, strict=True):
        drawn = frame.to_ndarray(format="rgb24").astype(int)
        assert np.abs(drawn - scene)[40:].mean() < 6
        assert np.median(drawn[:28, :50]) < 20 and drawn[:28, :50].max() > 200


def invoke(*arguments):
    """In this process, which has PyTorch loaded already."""
    serving.invoke("--method", "frozen", *arguments)


def brightest_channel():
    import torch

    layer = torch.nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = torch.eye(3)[..., None, None]
    return torch.nn.Sequential(layer, torch.nn.BatchNorm2d(3)).eval()


def test_a_named_segmentation_model_writes_its_masks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_models", sys.modules[__name__])
    scene = picture(40, 24)
    Image.fromarray(scene).save(tmp_path / "scene.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    described = ["--size", "24x40", "--mean", "0,0,0", "--std", "1,1,1", "--labels", tmp_path / "labels.txt"]
    outputs = ["--masks", tmp_path / "masks", "-o", tmp_path / "out.jsonl", "--save-video", tmp_path / "drawn.mp4"]
    invoke("my_models:brightest_channel", tmp_path / "scene.png", *described, *outputs)
    (record,) = records((tmp_path / "out.jsonl").read_text())
    assert (np.asarray(Image.open(record["mask"])) == scene.argmax(axis=2)).all()
    assert record["coverage"]["blue"] == pytest.approx((scene.argmax(axis=2) == 2).mean(), abs=1e-5)


def test_a_dense_map_is_saved_and_named_in_its_record(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_models", sys.modules[__name__])
    Image.fromarray(picture(40, 24)).save(tmp_path / "scene.png")
    described = ["--size", "24x40", "--mean", "0,0,0", "--std", "1,1,1", "--task", "regress"]
    outputs = ["--masks", tmp_path / "maps", "-o", tmp_path / "out.jsonl", "--save-video", tmp_path / "drawn.mp4"]
    invoke("my_models:brightest_channel", tmp_path / "scene.png", *described, *outputs, "--metrics", 0)
    (record,) = records((tmp_path / "out.jsonl").read_text())
    assert np.load(record["output"]) == pytest.approx(picture(40, 24).transpose(2, 0, 1) / 255, abs=1e-4)


def test_top_k_classes_and_compare_reach_the_records(tiny_bundle, clip, tmp_path):
    options = ["--top-k", 2, "--classes", "1,2", "--classes", 3, "--compare", "-o", tmp_path / "out.jsonl"]
    serving.invoke(tiny_bundle, clip, *LEARNING, *options)
    with edge_tta.load(tiny_bundle, "frozen") as adapter:
        logits = adapter(read(clip, adapter.info.inputs[0])[-1].fitted).logits
    last = serving.lines(tmp_path / "out.jsonl")[-1]
    assert [entry["class_id"] for entry in last["frozen"]["top"]] == list(1 + np.argsort(-logits[1:4])[:2])
    assert last["adapted"] and last["confidence"] != last["frozen"]["confidence"]


def live_run(bundle, place, folder, **options):
    arguments = [bundle, place, *LEARNING, "--state", folder / "camera.state", "--report", folder / "run.json"]
    return subprocess.Popen([*COMMAND, *arguments, "--state-interval", "0"], **options)


def test_a_live_run_goes_on_saving_while_nothing_reads_its_output_or_its_log(tiny_bundle, tmp_path):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writing, bytes(4096))
    with serving.camera() as place, live_run(tiny_bundle, place, tmp_path, stdout=writing, stderr=writing) as process:
        try:
            first = serving.until(
                lambda: (tmp_path / "camera.state").exists() and (tmp_path / "camera.state").read_bytes()
            )
            serving.until(lambda: (tmp_path / "camera.state").read_bytes() != first)
        finally:
            process.terminate()
    os.close(reading), os.close(writing)
    report = json.loads((tmp_path / "run.json").read_text())
    assert process.returncode == 0 and report["dropped_records"] == report["frames"] > 0


def test_a_bundle_that_is_overwritten_ends_in_a_state_a_report_and_a_message(tiny_bundle, tmp_path):
    (tmp_path / "model.etta").write_bytes(tiny_bundle.read_bytes())
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with serving.camera() as place, live_run(tmp_path / "model.etta", place, tmp_path, **streams) as process:
        process.stdout.readline()
        (tmp_path / "model.etta").write_bytes(b"shorter")
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "model.etta" in log.splitlines()[-1] and "hunter2" not in log
    assert "model.etta" in json.loads((tmp_path / "run.json").read_text())["error"]
    with edge_tta.load(tiny_bundle, "tent") as adapter:
        adapter.load_state(tmp_path / "camera.state")


def test_an_input_that_drops_out_does_not_stop_the_run(tmp_path):
    import torch

    class Fused(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = torch.nn.LayerNorm(4), torch.nn.Linear(4, 2)

        def forward(self, sound, image):
            return self.head(self.norm(torch.cat([image.mean((2, 3)), sound.mean(1, keepdim=True)], 1)))

    bundle = tmp_path / "fused.etta"
    edge_tta.export(
        Fused().eval(), bundle, inputs={"sound": (800,), "image": {"size": 8, "mean": [0.5] * 3, "std": 0.5}}
    )
    video, sound = write_video(tmp_path / "a.mp4", pictures(6), rate=10), write_wave(tmp_path / "a.wav", np.ones(3200))
    invoke(bundle, video, "--input", f"sound={sound}", "-o", tmp_path / "out.jsonl")
    missing = [record.get("missing") for record in records((tmp_path / "out.jsonl").read_text())]
    assert missing == [None] * 4 + [["sound"]] * 2
