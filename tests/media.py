"""Pictures, videos and sounds for the tests, made on the spot."""

import io
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from edge_tta.io import sources
from edge_tta_runtime.info import Input

SPEC = Input("image", (48, 48, 3), mean=(0.5,) * 3, std=(0.5,) * 3, crop_fraction=0.875, interpolation="bicubic")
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
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.thread_count = layout, 1
        tick = stream.codec_context.time_base = Fraction(1, 1000 if times_ms else rate)
        colour = {"dst_colorspace": extra.get("colorspace"), "dst_color_range": 2 if extra.get("full_range") else None}
        if "aspect" in extra:
            stream.codec_context.sample_aspect_ratio = extra["aspect"]
        if "rotation" in extra:
            stream.set_display_rotation(extra["rotation"], hflip=extra.get("mirrored", False))
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24").reformat(format=layout, **colour)
            if index == 0 and any(colour.values()):
                stream.codec_context.colorspace = frame.colorspace
                stream.codec_context.color_range = frame.color_range
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def video_bytes(frames, container="mpegts", **arguments):
    return write_video(io.BytesIO(), frames, container=container, **arguments).getvalue()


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
