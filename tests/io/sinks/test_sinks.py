import contextlib
import ctypes
import gc
import json
import os
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import av
import numpy as np
import pytest

import detectors
import edge_tta
from edge_tta.io.pipeline import Pipeline
from edge_tta.io.sinks import Answer, Sink, drawing, records, video
from edge_tta.io.sinks.metrics import Metrics
from edge_tta.io.sinks.records import Records
from edge_tta.io.sources import Frame, Reading
from edge_tta.preprocess.geometry import Geometry
from edge_tta.tasks import Overlay
from serving import Kept, camera, invoke, lines, running, squares, until

GREY = np.full((120, 320, 3), 128, np.uint8)
WHOLE = Geometry.whole(320, 120)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"), labels=['r"ed\\', "blü"])


@pytest.fixture
def pipeline(bundle):
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        yield Pipeline(adapter, state_interval=0)


class Padding(Sink):
    def write(self, answer):
        answer.record["padding"] = "x" * 30_000


@pytest.fixture
def fifo(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BACKLOG_BYTES", 50_000)
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def test_a_stalled_reader_stops_no_live_answers_or_saves_and_what_it_missed_is_counted(pipeline, fifo, tmp_path):
    with camera() as place, ThreadPoolExecutor(1) as reader:
        stream = pipeline.add(place, [Padding(), Records(fifo)], state=tmp_path / "camera.state")
        with running(pipeline):
            until(lambda: stream.dropped_records > 3 and stream.saved_frames > 5)
            read = reader.submit(lines, fifo)
            until(lambda: "output_resumed" in stream.camera.history.event_counts)
    report = pipeline.report()
    assert len(read.result()) + report["dropped_records"] == report["frames"]
    assert report["event_counts"]["output_stalled"] >= 1


def test_a_recording_waits_for_its_reader_and_loses_nothing(pipeline, fifo, tmp_path):
    stream = pipeline.add(squares(tmp_path / "a.mp4", 12), [Padding(), Records(fifo)])
    with running(pipeline):
        until(lambda: stream.frames == 3)
        assert [record["frame"] for record in lines(fifo)] == list(range(12))


def test_metrics_count_by_camera_class_and_kind(bundle, tmp_path):
    class Scraper(Kept):
        def close(self):
            self.page = urllib.request.urlopen(metrics.url).read().decode()

    metrics, scraper = Metrics(0), Scraper()
    with edge_tta.load(bundle, "tent", batch_size=2, compare=True, threads=1) as adapter:
        pipeline = Pipeline(adapter)
        for name, count in {'ga"te': 6, "yard": 3}.items():
            stream = pipeline.add(squares(tmp_path / f"{count}.mp4", count), [scraper, metrics], camera=name)
        stream.camera.event("change", "fog")
        stream.camera.context.gauges["gate"] = 0.5
        pipeline.run()
    values = {name: float(value) for name, value in re.findall(r"(?m)^edge_tta_(.*) (\S+)$", scraper.page)}
    adapted = sum(record["adapted"] for record in scraper.of('ga"te'))
    assert values['frames_total{camera="ga\\"te"}'] == values['compared_frames_total{camera="ga\\"te"}'] == 6
    assert values['adapted_frames_total{camera="ga\\"te"}'] == adapted > 0
    assert (
        values['found_total{camera="yard",class="r\\"ed\\\\"}'] == values['found_total{camera="yard",class="blü"}'] == 3
    )
    assert values['events_total{camera="yard",kind="change"}'] == 1
    assert values['method_value{camera="yard",name="gate"}'] == 0.5
    assert values['latency_seconds_bucket{camera="yard",le="+Inf"}'] == 3


def test_letters_of_any_script_are_drawn_as_themselves():
    """A letter that a font lacks is drawn as the same box as any other that it lacks."""
    letters = ["é", "ñ", "ß", "猫", "犬", "я", "ж", "λ", "ق", "고", "ม", "\u0378"]
    drawn = {drawing.draw(GREY, Overlay(letter), WHOLE).tobytes() for letter in letters}
    assert len(drawn) == len(letters)
    assert drawing.draw(GREY, Overlay("cafe\u0301"), WHOLE) == drawing.draw(GREY, Overlay("café"), WHOLE)


@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_a_mask_covers_what_the_model_saw_without_its_bars(kind):
    mask = np.zeros((8, 8), kind)
    mask[:2], mask[4:6], mask[6:] = 1, 1, 0  # of the rows from 2 to 6, which hold picture, the lower half is 1
    geometry = Geometry(640, 240, (160, -40, 480, 280), (160, 40, 480, 200))
    drawn = np.asarray(drawing.draw(GREY, Overlay("", mask), geometry))
    changed = (drawn != 128).any(axis=2)
    assert changed[20:100, 80:240].all() and changed.sum() == 80 * 160
    assert (drawn[20:60, 80:240] == drawn[20, 80]).all() and (drawn[60:100, 80:240] == drawn[99, 80]).all()
    assert (drawn[20, 80] != drawn[99, 80]).any()


def test_compare_draws_both_answers_boxes_side_by_side(bundle, tmp_path):
    outputs = ["--method=frozen", "-o", tmp_path / "out.jsonl", "--save-video", tmp_path / "both.mp4"]
    invoke(bundle, squares(tmp_path / "a.mp4", 1, scale=10, start=5), "--compare", "--classes", "blü", *outputs)
    (record,) = lines(tmp_path / "out.jsonl")
    assert record["frozen"] == {"detections": record["detections"]} and len(record["detections"]) == 1
    with av.open(str(tmp_path / "both.mp4")) as file:
        drawn = next(file.decode(video=0)).to_ndarray(format="rgb24").astype(int)
    left, top, _, bottom = (round(edge * 640 / 960) for edge in record["detections"][0]["box"])
    assert drawn.shape == (426, 1280, 3)
    for shift in (0, 640):
        assert np.abs(drawn[bottom - 2 : bottom, shift + left + 9] - drawing.PALETTE[1]).sum(axis=1).min() < 90
        assert np.abs(drawn[top - 2, shift + left : shift + left + 30] - drawing.PALETTE[1]).sum(axis=1).min() < 60


@pytest.mark.parametrize(("name", "index"), [("a.mp4", b"mfra"), ("a.avi", b"idx1"), ("a.mkv", b"\x1c\x53\xbb\x6b")])
def test_a_long_video_keeps_no_index_and_still_plays(bundle, tmp_path, monkeypatch, name, index):
    monkeypatch.setattr(video, "INDEXED_FRAMES", 3)
    invoke(
        bundle, squares(tmp_path / "in.mp4", 4), "--method=frozen", "-o", os.devnull, "--save-video", tmp_path / name
    )
    with contextlib.closing(av.open(str(tmp_path / name))) as file:
        assert len(list(file.decode(video=0))) == 4 and (name == "a.avi" or not file.streams.video[0].frames)
    assert index not in (tmp_path / name).read_bytes()


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [(name, ctypes.c_size_t) for name in ["a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"]]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_an_endless_mp4_does_not_grow_by_the_frame(bundle, tmp_path):
    mallinfo, sizes = ctypes.CDLL(None).mallinfo2, []
    mallinfo.restype = Heap
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        feed = SimpleNamespace(first=SimpleNamespace(rate=25), reading=Reading(), total=None)
        frame, result = Frame(0, None, None, preview=np.zeros((32, 32, 3), np.uint8)), adapter(detectors.scene(0)[0])
        with contextlib.closing(video.AnnotatedVideo(tmp_path / "a.mp4", adapter.info)) as sink:
            for count in (510, 3060):
                for _ in range(count):
                    sink.write(Answer(SimpleNamespace(feed=feed, camera=adapter), frame, result, {}, 0))
                gc.collect()
                sizes.append(mallinfo().used + mallinfo().mapped)
    assert sizes[1] - sizes[0] < 3060 * 10  # an index takes 75 bytes a frame


def test_a_live_file_is_appended_to_after_its_torn_last_line(pipeline, tmp_path):
    (tmp_path / "out.jsonl").write_text(json.dumps({"frame": 7}) + '\n{"frame": 8, "ti\0\0')
    with camera() as place:
        pipeline.add(place, [Records(tmp_path / "out.jsonl")])
        pipeline.run(2)
    assert [len(record) > 1 for record in lines(tmp_path / "out.jsonl")] == [False, True, True]
