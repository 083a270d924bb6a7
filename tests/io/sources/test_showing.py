"""Video as a player shows it: one field, its clean aperture, and nothing under transparent pixels."""

import struct
from dataclasses import replace

import av
import numpy as np
import pytest

from edge_tta.io import sources
from edge_tta_runtime.info import Input
from media import SPEC, expected, gap, picture, pictures, read, write_video

WHOLE = Input("image", (200, 320, 3), resize="stretch")


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.ts", "libx264", {"x264-params": "tff=1"}),
        ("a.mp4", "libx264", {"x264-params": "bff=1"}),
        ("a.mpg", "mpeg2video", {"flags": "+ildct+ilme", "qmin": "1", "qmax": "1"}),
    ],
)
def test_two_fields_are_not_woven_into_one_picture(tmp_path, name, codec, options):
    first, second = (scene[..., :1].repeat(3, 2) for scene in pictures(2, 480, 288))
    woven = np.where(np.arange(288)[:, None, None] % 2, second, first)
    still = read(write_video(tmp_path / "still.mkv", [first]), WHOLE)[0].pixels
    frames = read(write_video(tmp_path / name, [woven] * 3, codec, options=options), WHOLE)
    assert len(frames) == 3 and max(gap(frame.pixels, still) for frame in frames) < 1
    (cut, *_) = read(tmp_path / name, replace(SPEC, region=(33, 17, 301, 288)))
    assert gap(cut.pixels, expected(first[17:, 33:301])) < 1


def framed(left, right, top, bottom):
    return np.pad(picture(160, 96), ((top, bottom), (left, right), (0, 0)), constant_values=255)


def with_clean_aperture(data, box):
    """Adds a box to the sample description of an MP4 file whose index is at its end."""
    data, start = bytearray(data), data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(kind, start) - 4
        (size,) = struct.unpack_from(">I", data, at)
        struct.pack_into(">I", data, at, size + len(box))
    return data[: at + size] + box + data[at + size :]


@pytest.mark.parametrize("where", ["the bitstream", "MP4", "Matroska"])
def test_pixels_outside_the_clean_aperture_are_not_seen(tmp_path, where):
    scenes, path = [framed(70, 10, 4, 28)] * 2, tmp_path / ("a.mkv" if where == "Matroska" else "a.mp4")
    write_video(path, scenes, options={"x264-params": "crop-rect=70,4,10,28"} if where == "the bitstream" else {})
    if where != "the bitstream":
        aperture = struct.pack(">I4s4IiIiI", 40, b"clap", 160, 1, 96, 1, 30, 1, -12, 1)
        (tmp_path / "b.mp4").write_bytes(
            with_clean_aperture(write_video(tmp_path / "b.mp4", scenes).read_bytes(), aperture)
        )
        with av.open(str(tmp_path / "b.mp4")) as source, av.open(str(path), "w") as copy:
            stream = copy.add_stream_from_template(source.streams[0])
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                copy.mux(packet)
        if where == "MP4":
            path = tmp_path / "b.mp4"
        elif b"\x54\xcc" not in path.read_bytes()[:600]:
            pytest.skip("this PyAV does not copy a stream's crop")
    frames = read(path)
    assert [frame.geometry[:2] for frame in frames] == [(160, 96)] * 2
    assert gap(frames[1].pixels, expected(picture())) < 2


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("a.mov", "png", "rgba"),
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_transparent_video_shows_white(tmp_path, name, codec, layout):
    scene = np.dstack([picture(), np.where(np.arange(160) < 80, 255, 0)[None].repeat(96, 0).astype(np.uint8)])
    frames = read(write_video(tmp_path / name, [scene] * 3, codec, layout))
    white = expected(np.where(scene[..., 3:], scene[..., :3], 255).astype(np.uint8))
    assert len(frames) == 3 and max(gap(frame.pixels, white) for frame in frames) < 2


def test_the_fourth_byte_of_a_windows_recording_is_padding(tmp_path):
    scene = np.dstack([picture(), np.zeros((96, 160), np.uint8)])
    (frame,) = read(write_video(tmp_path / "screen.avi", [scene], "rawvideo", "bgra"))
    assert gap(frame.pixels, expected(picture())) < 0.6


@pytest.mark.parametrize("tags", ["colormatrix=bt2020c", "colormatrix=YCgCo", "colormatrix=ICtCp", "transfer=log316"])
def test_rare_colour_tags_reach_the_conversion(tmp_path, tags):
    plain = read(write_video(tmp_path / "plain.mp4", pictures(2)))
    frames = read(write_video(tmp_path / "a.mp4", pictures(2), options={"x264-params": tags}))
    assert len(frames) == 2 and (gap(frames[1].pixels, plain[1].pixels) > 2) == ("matrix" in tags)


@pytest.mark.parametrize(("transfer", "signal"), [("smpte2084", 0.58), ("arib-std-b67", 0.75)])
def test_the_reference_white_of_hdr_video_is_nearly_white(tmp_path, transfer, signal):
    options = {"x264-params": f"colormatrix=bt2020nc:colorprim=bt2020:transfer={transfer}"}
    scene = np.full((96, 160, 3), round(255 * signal), np.uint8)
    (frame,) = read(write_video(tmp_path / "a.mp4", [scene], layout="yuv420p10le", options=options))
    assert 236 < frame.pixels.min() <= frame.pixels.max() < 245


def test_the_default_track_is_shown_and_the_others_are_counted(tmp_path):
    with av.open(str(tmp_path / "dash.mkv"), "w") as file:
        streams = [file.add_stream("ffv1", 25) for _ in range(2)]
        for stream, disposition in zip(streams, (0, 1), strict=True):
            stream.codec_context.width, stream.codec_context.height, stream.disposition = 160, 96, disposition
        for stream, scene in zip(streams, pictures(2), strict=True):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene, "rgb24")) + stream.encode())
    source = sources.open_source(tmp_path, SPEC)
    assert [gap(frame.pixels, expected(picture(seed=1))) < 2 for frame in source] == [True]
    assert source.left_out == {"further video tracks": 1}
