"""What a source says that it will hold, against the operating system's count and against what it asks for later."""

import io
import json
import subprocess
import sys

import av
import pytest
from PIL import Image

from edge_tta.io import sources
from media import SPEC, expected, gap, picture, pictures, read, write_long_video, write_video

MEASURE = """
import itertools, json, sys
from edge_tta.io import sources
from edge_tta.memory import system
from edge_tta_runtime.info import Input
spec = Input("image", (48, 48, 3))
list(sources.open_source(sys.argv[2], spec))  # for the libraries, which a plan measures
before = system.resident_bytes()
source = sources.open_source(sys.argv[1], spec)
opened, asked = system.peak_bytes() - before, [source.decoder_bytes]
source.reserve = asked.append
frames = len(list(itertools.islice(source, 400)))
print(json.dumps([opened, system.peak_bytes() - before, asked, frames, source.total]))
"""


def measured(path):
    small = write_video(path.with_name("small.mp4"), pictures(2))
    return json.loads(subprocess.run([sys.executable, "-c", MEASURE, path, small], stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.avi", {})]
)
def test_a_long_recordings_index_is_planned_before_it_is_read(tmp_path, name, options):
    opened, peak, asked, frames, total = measured(write_long_video(tmp_path / name, 150_000, **options))
    assert opened < 3 << 20 and frames == 400 and (total == 150_000 or options)
    assert 4 << 20 < peak <= asked[0] == max(asked) < 2 * peak + (5 << 20)


def test_a_long_recording_gives_the_frames_and_times_of_a_short_one(tmp_path):
    short, long = (write_long_video(tmp_path / f"{count}.mp4", count, sound=True) for count in (400, 20_000))
    with sources.open_source(long, SPEC) as source:
        assert source.connection.is_brief and source.rate == 25
        for ours, theirs in zip(source, read(short), strict=False):
            assert ours[:2] == theirs[:2] and (ours.pixels == theirs.pixels).all()
    assert ours.number == 399


def test_progressive_mjpeg_is_planned_with_its_coefficients(tmp_path):
    jpeg = io.BytesIO()
    Image.fromarray(picture(2560, 1440)).save(jpeg, "JPEG", progressive=True, subsampling=0)
    (tmp_path / "a.mjpeg").write_bytes(jpeg.getvalue() * 2)
    _, peak, asked, frames, _ = measured(tmp_path / "a.mjpeg")
    assert frames == 2 and 9 * 2560 * 1440 * 0.9 < peak <= asked[0] == max(asked) < 1.5 * peak
    assert gap(read(tmp_path / "a.mjpeg")[0].pixels, expected(picture(2560, 1440))) < 1


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("a.mov", "prores", "yuv422p10le"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mkv", "prores", "yuv444p10le"),
        ("a.y4m", "rawvideo", "yuv420p"),
        ("a.y4m", "rawvideo", "yuv444p"),
        ("a.gif", "gif", "rgb8"),
        ("a.mkv", "ffv1", "yuv444p16le"),
        ("a.avi", "huffyuv", "rgb24"),
        ("a.mov", "png", "rgb48be"),
        ("a.mov", "v210", "yuv422p10le"),
        ("a.mpg", "mpeg2video", "yuv422p"),
        ("a.avi", "mjpeg", "yuvj444p"),
        ("a.webm", "libvpx-vp9", "yuv444p"),
    ],
)
def test_what_the_header_promises_is_all_that_is_asked_for(tmp_path, name, codec, layout):
    """Or else a ceiling that a refusal has named would be refused in its turn."""
    source = sources.open_source(write_video(tmp_path / name, pictures(3, 320, 192), codec, layout), SPEC)
    planned, asked = source.decoder_bytes, []
    source.reserve = asked.append
    assert len(list(source)) == 3 and max(asked, default=0) <= planned


def test_a_raw_frame_is_not_read_before_it_is_planned_for(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W3840 H2160 F25:1 C420\n" + (b"FRAME\n" + bytes(3840 * 3240)) * 3)
    opened, peak, asked, frames, total = measured(tmp_path / "a.y4m")
    assert opened < 3 << 20 and frames == total == 3 and peak <= asked[0] == max(asked)


def test_damage_in_a_long_recording_is_skipped_to_the_next_keyframe(tmp_path):
    path, events = write_long_video(tmp_path / "a.mp4", 20_000), []
    with av.open(str(path)) as file:
        entry = file.streams.video[0].index_entries[30]
        start, size = entry.pos, entry.size
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)
    with sources.open_source(path, SPEC) as source:
        source.event = lambda kind, message: events.append(message)
        numbers = [frame.number for _, frame in zip(range(60), source, strict=False)]
    assert len(events) == 1 and numbers[:25] == list(range(25)) and numbers[-1] > 70 and 50 in numbers
