import os
import threading
import time
from fractions import Fraction

import av
import numpy as np
import pytest

from edge_tta import InputError
from edge_tta.io import sources
from edge_tta.io.sources import headers
from media import SPEC, expected, gap, picture, pictures, read, video_bytes, write_video

ROUNDING = 2.0


def assert_shows(frames, scenes):
    assert [frame.number for frame in frames] == list(range(len(scenes)))
    assert max(gap(frame.pixels, expected(scene)) for frame, scene in zip(frames, scenes, strict=True)) < ROUNDING


@pytest.mark.parametrize(
    ("name", "codec", "layout", "extra"),
    [
        ("plain.mp4", "libx264", "yuv420p", {}),
        ("UPPER CASE 街角: 100%d.MKV", "libx264", "yuv420p", {}),
        ("bare.h264", "libx264", "yuv420p", {}),
        ("camera.ts", "libx265", "yuv420p", {}),
        ("ten-bit.mp4", "libx265", "yuv420p10le", {}),
        ("ten-bit.mkv", "libx264", "yuv422p10le", {}),
        ("full-range.mp4", "libx264", "yuv420p", {"full_range": True}),
        ("bt709.mp4", "libx264", "yuv420p", {"colorspace": "ITU709"}),
        ("bt709-full.webm", "libvpx-vp9", "yuv420p", {"colorspace": "ITU709", "full_range": True}),
        ("old.avi", "mpeg4", "yuv420p", {"options": {"qmin": "1", "qmax": "1"}}),
        ("old.flv", "flv", "yuv420p", {"options": {"qmin": "1", "qmax": "1"}}),
        ("browser.webm", "libvpx", "yuv420p", {"options": {"qmin": "0", "qmax": "1", "b": "9M"}}),
        ("webcam.avi", "mjpeg", "yuvj422p", {}),
        ("raw.y4m", "rawvideo", "yuv420p", {}),
        ("raw.avi", "rawvideo", "bgr24", {}),
        ("lossless.mkv", "ffv1", "yuv444p", {}),
        ("edited.mov", "prores", "yuv422p10le", {}),
        ("stills.mov", "png", "rgb24", {}),
        ("interlaced.ts", "libx264", "yuv420p", {"options": {"x264-params": "interlaced=1:cqm=jvt"}}),
    ],
)
def test_every_form_of_video_gives_the_pixels_that_were_filmed(tmp_path, name, codec, layout, extra):
    scenes, events = pictures(7, 480, 288), []
    assert_shows(read(write_video(tmp_path / name, scenes, codec, layout, **extra), events=events), scenes)
    assert events == []


def test_greyscale_video_has_three_equal_channels(tmp_path):
    scene = picture()[..., :1].repeat(3, axis=2)
    assert_shows(read(write_video(tmp_path / "grey.mkv", [scene], "ffv1", "gray")), [scene])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_phone_video_is_turned_upright(tmp_path, degrees, mirrored):
    scene = picture()
    stored = np.rot90(scene[:, ::-1] if mirrored else scene, -degrees // 90)  # the tag turns it anticlockwise
    assert_shows(
        read(write_video(tmp_path / "phone.mov", [stored] * 2, rotation=degrees, mirrored=mirrored)), [scene] * 2
    )


def test_pixels_that_are_not_square_are_stretched_back(tmp_path):
    assert_shows(read(write_video(tmp_path / "dv.mp4", [picture(240, 288)], aspect=Fraction(2))), [picture(480, 288)])


def test_odd_sizes_are_read(tmp_path):
    assert_shows(read(write_video(tmp_path / "odd.webm", [picture(161, 97)], "libvpx-vp9")), [picture(161, 97)])


def test_a_variable_frame_rate_keeps_its_true_timestamps(tmp_path):
    times_ms = [0, 33, 50, 400, 410, 2000]
    frames = read(write_video(tmp_path / "screen.mkv", pictures(6), times_ms=times_ms))
    assert [(frame.number, round(1000 * frame.time)) for frame in frames] == list(enumerate(times_ms))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.mpg", "mpeg2video"), ("a.h264", "libx264")]
)
def test_formats_with_few_timestamps_get_evenly_spaced_ones(tmp_path, name, codec):
    frames = read(write_video(tmp_path / name, [picture()] * 9, codec, rate=30, options={"bf": "2"}))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([1 / 30] * 8, abs=1e-4)
    assert frames[0].time == 0 or name == "a.mpg"


def test_a_stride_keeps_the_numbers_and_times_of_the_source(tmp_path):
    frames = read(write_video(tmp_path / "clip.mp4", pictures(8)), stride=3)
    assert [(frame.number, frame.time) for frame in frames] == [(0, 0.0), (3, 0.12), (6, 0.24)]


@pytest.mark.parametrize(
    ("codec", "container", "layout"),
    [("libx264", "mpegts", "yuv420p"), ("libx265", "hevc", "yuv420p"), ("mjpeg", "mjpeg", "yuvj420p")],
)
def test_a_larger_frame_in_mid_stream_is_reserved_for_before_it_is_decoded(tmp_path, codec, container, layout):
    parts = [pictures(4, 480, 288), pictures(4, 960, 576), pictures(4)]
    path = tmp_path / f"changing.{container}"
    path.write_bytes(b"".join(video_bytes(part, container, codec=codec, layout=layout) for part in parts))
    source, frames, asked = sources.open_source(path, SPEC), [], []
    first_bytes = source.decoder_bytes
    source.event = lambda kind, message: pytest.fail(message)
    source.reserve = lambda size: asked.append((len(frames), size))
    frames.extend(frame for frame in source)
    assert_shows(frames, [scene for part in parts for scene in part])
    assert asked[0][0] == 4 and asked[0][1] > first_bytes + 1.5 * (960 * 576 - 480 * 288)


def packet_spans(path):
    with av.open(str(path)) as file:
        return [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("clip.mp4", "libx264", "yuv420p"),
        ("clip.mkv", "libx264", "yuv420p"),
        ("clip.ts", "libx264", "yuv420p"),
        ("hevc.mp4", "libx265", "yuv420p"),
        ("clip.avi", "mjpeg", "yuvj420p"),
    ],
)
def test_a_damaged_stretch_is_skipped_and_reported_and_the_rest_keeps_its_numbers(tmp_path, name, codec, layout):
    scenes = [np.roll(picture(), 3 * shift, axis=1) for shift in range(60)]
    path = write_video(tmp_path / name, scenes, codec, layout, options={"g": "10"})
    data, spans = bytearray(path.read_bytes()), packet_spans(path)
    start, end = spans[20][0] + spans[20][1] // 2, spans[24][0]
    if name.endswith(".avi"):  # it has no timestamps, so frames can only be counted while their headers survive
        end = sum(spans[20]) - 2
    data[start:end] = np.random.default_rng(0).bytes(end - start)
    path.write_bytes(data)
    events = []
    frames = read(path, events=events)
    numbers = [frame.number for frame in frames]
    assert events and "damaged" in events[0]
    assert numbers[:15] == list(range(15)) and numbers[-10:] == list(range(50, 60)) and len(numbers) < 60
    assert max(gap(frame.pixels, expected(scenes[frame.number])) for frame in frames) < ROUNDING


def test_damage_with_no_keyframe_after_it_does_not_end_the_run(tmp_path):
    scenes = [np.roll(picture(), shift, axis=1) for shift in range(40)]
    path = write_video(tmp_path / "clip.mp4", scenes, options={"g": "999", "bf": "0", "sc_threshold": "0"})
    data, (start, size) = bytearray(path.read_bytes()), packet_spans(path)[20]
    data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    events = []
    assert [frame.number for frame in read(path, events=events)] == [*range(20), *range(21, 40)]
    assert len(events) == 1


def test_a_file_that_is_cut_short_gives_what_it_has_and_says_so(tmp_path):
    path, events = tmp_path / "cut.mkv", []
    data = video_bytes(pictures(20), "matroska")
    path.write_bytes(data[: len(data) // 2])
    assert 5 <= len(read(path, events=events)) <= 10
    assert "damaged" in events[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [("empty.mp4", b""), ("noise.mp4", np.random.default_rng(1).bytes(9000)), ("notes.txt", b"words\n" * 999)],
    ids=["empty", "noise", "text"],
)
def test_a_file_that_is_no_video_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read(tmp_path / name)


def test_a_frame_past_the_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n")
    with pytest.raises(InputError, match=r"16000x16000.*limit"):
        sources.open_source(tmp_path / "huge.y4m", SPEC)


def test_a_glob_of_videos_plays_them_in_natural_order(tmp_path):
    scenes = pictures(4)
    write_video(tmp_path / "part10.mp4", scenes[2:])
    write_video(tmp_path / "part9.mp4", scenes[:2])
    assert_shows(read(tmp_path / "part*.mp4"), scenes)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("container", ["mp4", "mpegts"])
@pytest.mark.parametrize("options", [{"bf": "0"}, {"bf": "3", "refs": "5"}])
def test_the_header_counts_the_buffers_that_the_decoder_really_uses(tmp_path, codec, container, options):
    scenes = [np.roll(picture(), shift, axis=1) for shift in range(24)]
    path = write_video(tmp_path / "clip", scenes, codec, container=container, options=options)
    with av.open(str(path)) as file:
        context = file.streams.video[0].codec_context
        context.thread_count = 1
        header = headers.parameter_set(context.name, context.extradata)
        buffers = set()
        for packet in file.demux(video=0):
            buffers |= {frame.planes[0].buffer_ptr for frame in packet.decode()}
    assert header[:2] == (160, 96)
    assert len(buffers) <= header.frames <= len(buffers) + 2


@pytest.mark.parametrize("paced", [False, True])
def test_a_pipe_is_live_only_if_it_comes_at_the_speed_that_it_plays(tmp_path, paced):
    os.mkfifo(tmp_path / "pipe")
    frames = [video_bytes([scene], "mjpeg", codec="mjpeg", layout="yuvj420p") for scene in pictures(30)]

    def feed():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            for data in frames:
                pipe.write(data)
                time.sleep(0.04 * paced)

    threading.Thread(target=feed, daemon=True).start()
    source = sources.open_source(tmp_path / "pipe", SPEC)
    assert source.live == paced
    assert_shows(list(source), pictures(30))
