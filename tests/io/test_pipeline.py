import json
import socket

import numpy as np
import pytest

import detectors
import edge_tta
from edge_tta.io import feed
from edge_tta.io.pipeline import Pipeline
from edge_tta.io.sinks import Sink
from media import video_bytes
from serving import Kept, address, boxes, camera, free_port, running, squares, until

LEARNING = {"method": "tent", "batch_size": 2, "lr": 0.01, "threads": 1}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"))


def served(bundle, sources, max_frames=None, **options):
    kept = Kept()
    with edge_tta.load(bundle, **LEARNING) as adapter:
        pipeline = Pipeline(adapter)
        for name, source in sources.items():
            pipeline.add(source, [kept], camera=name, **options)
        pipeline.run(max_frames)
    return kept, pipeline.report()


def test_boxes_are_in_the_pixels_of_the_source_even_with_a_crop(bundle, tmp_path):
    scene, truth, _ = detectors.scene(4, 2)
    framed = np.pad(scene, ((20, 12), (40, 8), (0, 0)), constant_values=120)
    (tmp_path / "clip.ts").write_bytes(video_bytes([framed]))
    kept, report = served(bundle, {None: tmp_path / "clip.ts"}, crop=(40, 20, 232, 148))
    assert boxes(kept.records[0]) == pytest.approx(truth + [40, 20] * 2, abs=2)
    assert "camera" not in kept.records[0] and "cameras" not in report and kept.closed == 1


def test_each_camera_answers_as_it_does_alone_and_the_report_covers_all(bundle, tmp_path):
    clips = {"gate": squares(tmp_path / "a.mp4", 12), "yard": squares(tmp_path / "b.mp4", 5, scale=3, start=9)}
    kept, report = served(bundle, clips, max_frames=8)
    for name, clip in clips.items():
        assert kept.of(name) == served(bundle, {name: clip}, max_frames=8)[0].records
    assert [report["cameras"][name]["frames"] for name in clips] == [8, 5] and kept.closed == 1
    assert (report["frames"], report["updates"], report["found"]) == (13, 6, {"red": 13, "blue": 13})
    assert report["cameras"]["yard"]["source"].endswith("b.mp4")


def test_cameras_that_all_have_frames_ready_take_turns(bundle, tmp_path):
    class Slow(Kept):
        def write(self, answer):
            super().write(answer)
            for stream in pipeline.streams:
                until(lambda stream=stream: stream.feed._reader._items)

    kept, clip = Slow(), squares(tmp_path / "a.mp4", 8)
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        pipeline = Pipeline(adapter)
        for name in "abc":
            pipeline.add(clip, [kept], camera=name)
        pipeline.run(4)
    order = [record["camera"] for record in kept.records]
    assert all(set(order[start : start + 3]) == set("abc") for start in range(0, 8))


def test_a_camera_that_is_dead_or_mute_at_the_start_holds_up_no_other_and_joins_later(bundle, monkeypatch):
    monkeypatch.setattr(feed, "GRACE_SECONDS", 0.1)
    kept, port = Kept(), free_port()
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        camera() as gate,
        edge_tta.load(bundle, "frozen", threads=1) as adapter,
    ):
        pipeline = Pipeline(adapter)
        for name, place in {"dead": address(port), "mute": address(mute.getsockname()[1]), "gate": gate}.items():
            pipeline.add(place, [kept], camera=name, timeout_seconds=600)
        with running(pipeline):
            until(lambda: len(kept.of("gate")) > 3 and adapter.camera("dead").history.event_counts)
            with camera(port):
                until(lambda: kept.of("dead"))
        report = pipeline.report()
    assert [event["kind"] for event in report["cameras"]["dead"]["events"]][:2] == ["disconnected", "reconnected"]
    assert not kept.of("mute") and "hunter2" not in json.dumps([report, kept.records])


def test_a_camera_that_is_given_up_on_sets_the_error_after_the_others_have_finished(bundle, tmp_path):
    kept = Kept()
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        pipeline = Pipeline(adapter)
        pipeline.add(address(free_port()), [kept], camera="dead", reconnect_seconds=0)
        pipeline.add(squares(tmp_path / "a.mp4", 9), [kept], camera="gate")
        with pytest.raises(edge_tta.InputError, match="refused"):
            pipeline.run()
    cameras = pipeline.report()["cameras"]
    assert len(kept.of("gate")) == 9 and "refused" in cameras["dead"]["error"] and cameras["gate"]["error"] is None


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (MemoryError(), edge_tta.CeilingError), (OSError("no"), OSError)],
)
def test_however_it_ends_every_state_is_saved_and_every_sink_closed(bundle, tmp_path, failure, raised):
    class Failing(Sink):
        def write(self, answer):
            if all(stream.frames for stream in pipeline.streams):
                raise failure

    kept, clip = Kept(), squares(tmp_path / "a.mp4", 6)
    with edge_tta.load(bundle, **LEARNING) as adapter:
        pipeline = Pipeline(adapter)
        for name in "ab":
            pipeline.add(clip, [Failing(), kept], camera=name, state=tmp_path / f"{name}.state")
        with pytest.raises(raised, match=r"a\.mp4.*--memory" if isinstance(failure, MemoryError) else None):
            pipeline.run()
        for name in "ab":
            adapter.load_state(tmp_path / f"{name}.state")
    assert kept.closed == 1 and pipeline.report()["error"]


def test_two_sources_cannot_share_a_camera(bundle, tmp_path):
    with edge_tta.load(bundle, "frozen") as adapter:
        pipeline = Pipeline(adapter)
        pipeline.add(squares(tmp_path / "a.mp4", 2))
        with pytest.raises(edge_tta.InputError, match="camera of its own"):
            pipeline.add(tmp_path / "a.mp4")
