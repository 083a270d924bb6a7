"""Pictures, videos and sounds for the tests, made on the spot."""

import io
import struct
import wave
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from edge_tta.io import sources
from edge_tta_runtime.info import Input

SPEC = Input("image", (48, 48, 3), mean=(0.5,) * 3, std=(0.5,) * 3, crop_fraction=0.875, interpolation="bicubic")
BUNDLE = Path(__file__).parent / "released/v1/int8.etta"  # one that needs no PyTorch to make
_OPTIONS = {
    "libx264": {"preset": "veryfast", "qp": "4"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:qp=4:pools=1:frame-threads=1"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "4", "b": "0"},
    "mjpeg": {"qmin": "1", "qmax": "1"},
}


def picture(width=160, height=96, seed=0):
    """Smooth, colourful and with no symmetry; the same scene at any size."""
    blobs = np.random.default_rng(seed).integers(30, 226, (4, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC))


def pictures(count, width=160, height=96):
    return [picture(width, height, seed) for seed in range(count)]


def expected(pixels, spec=SPEC):
    """Resize and crop with Pillow alone."""
    height, width = pixels.shape[:2]
    side, crop = int(spec.shape[0] / spec.crop_fraction), spec.shape[0]
    size = (int(side * width / height), side) if width > height else (side, int(side * height / width))
    scaled = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    top, left = round((size[1] - crop) / 2), round((size[0] - crop) / 2)
    return scaled[top : top + crop, left : left + crop]


def gap(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def write_video(path, frames, codec="libx264", layout="yuv420p", *, rate=25, times_ms=None, container=None, **extra):
    """`extra` may hold `options`, `colorspace`, `full_range`, `aspect`, `rotation` and `mirrored`."""
    with av.open(path if isinstance(path, io.IOBase) else f"file:{path}", "w", container) as file:
        stream = file.add_stream(codec, rate, {**_OPTIONS.get(codec, {}), **extra.get("options", {})})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.thread_count = layout, 1
        tick = context.time_base = Fraction(1, 1000 if times_ms else rate)
        colour = {"dst_colorspace": extra.get("colorspace"), "dst_color_range": 2 if extra.get("full_range") else None}
        if "aspect" in extra:
            context.sample_aspect_ratio = extra["aspect"]
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgb24" if pixels.shape[2] == 3 else "rgba"
            )
            frame = frame.reformat(format=layout, **colour)
            if index == 0 and any(colour.values()):
                context.colorspace = frame.colorspace
                context.color_range = frame.color_range
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    if "rotation" in extra:
        _tag_rotation(path, extra["rotation"], extra.get("mirrored", False))
    return path


def _tag_rotation(path, degrees, mirrored):
    """Sets the matrix in an MP4's track header."""
    data, sign = bytearray(path.read_bytes()), -1 if mirrored else 1
    cos, sin = (round(65536 * function(np.radians(degrees))) for function in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, sign * cos, -sin, 0, sign * sin, cos)
    path.write_bytes(data)


def video_bytes(frames, container="mpegts", **arguments):
    return write_video(io.BytesIO(), frames, container=container, **arguments).getvalue()


def write_long_video(path, count, sound=False, container=None, **options):
    """One second of H.264 over and over, which is far quicker than encoding it all. Sound gets a packet a frame."""
    second = video_bytes(
        [np.roll(picture(32, 32), shift, 1) for shift in range(25)],
        "avi" if path.suffix == ".avi" else "mp4",
        options={"qp": "40"},
    )
    with av.open(io.BytesIO(second)) as source, av.open(str(path), "w", container, container_options=options) as file:
        video = file.add_stream_from_template(source.streams[0])
        video.time_base = Fraction(1, 25)
        tick = source.streams[0].time_base * 25
        packets = [
            (bytes(p), p.is_keyframe, int((p.pts or 0) * tick), int(p.dts * tick)) for p in source.demux() if p.size
        ]
        audio = file.add_stream("aac", 48000) if sound else None
        silence = sound and bytes(silent_packets(audio, 3)[-1])
        for number in range(count):
            data, is_keyframe, pts, dts = packets[number % 25]
            start = number - number % 25
            file.mux(_packet(data, video, start + max(pts, dts), start + dts, is_keyframe))
            if sound:
                file.mux(_packet(silence, audio, number, number, True))
    return path


def _packet(data, stream, pts, dts, is_keyframe):
    packet = av.Packet(data)
    packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), is_keyframe
    packet.pts, packet.dts, packet.duration = pts, dts, 1
    return packet


def silent_packets(stream, count):
    packets = []
    for number in range(count):
        sound = av.AudioFrame.from_ndarray(np.zeros((2, 1024), np.float32), "fltp", "stereo")
        sound.sample_rate, sound.pts = stream.codec_context.sample_rate, 1024 * number
        packets += stream.encode(sound)
    return packets


def png_chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def write_wave(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return path


def read(place, spec=SPEC, events=None, **options):
    with sources.open_source(place, spec, **options) as source:
        if events is not None:
            source.event = lambda kind, message: events.append(message)
        return list(source)
