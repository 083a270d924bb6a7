"""The sources that ceilings are checked on. Each is made once, from the pictures in DATA."""

import io
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, PngImagePlugin

from edge_tta.evaluation import shifts

LONG, LONG_FRAMES = "long-severe-480p.mp4", 960
SEVERE = "severe-480p.mp4"  # transformers shrug off milder noise, and rightly take no steps on it
_X264 = {"preset": "veryfast"}
_HDR = {"preset": "ultrafast", "x265-params": "log-level=none:transfer=smpte2084:colorprim=bt2020:colormatrix=bt2020nc"}
VIDEOS = {  # width, height, frames, codec, pixel format, options
    "480p.mp4": (854, 480, 160, "libx264", "yuv420p", _X264),
    "1080p.mp4": (1920, 1080, 40, "libx264", "yuv420p", _X264),
    "4k.mp4": (3840, 2160, 24, "libx264", "yuv420p", _X264),
    "4k-hdr-hevc.mp4": (3840, 2160, 10, "libx265", "yuv420p10le", _HDR),
    "4k-prores.mov": (3840, 2160, 4, "prores", "yuv422p10le", {}),
    "4k.y4m": (3840, 2160, 4, "rawvideo", "yuv420p", {}),
    "1080p.gif": (1920, 1080, 4, "gif", "rgb8", {}),
}
PHOTOS = {
    "24mp-jpeg": ("jpg", {}),
    "24mp-progressive": ("jpg", {"progressive": True}),
    "24mp-png": ("png", {"compress_level": 1}),
    "24mp-avif": ("avif", {"speed": 10}),
}


def shifted_images(data: Path, count: int, size: tuple[int, int], severity: int = 3) -> Iterator[Image.Image]:
    for number, path in enumerate(sorted((data / "imagenet").rglob("*.[jJpP]*[gG]"))[:count]):
        pixels = shifts.apply("gaussian_noise", np.asarray(Image.open(path).convert("RGB")), severity, number)
        picture = Image.new("RGB", size, "grey")
        picture.paste(Image.fromarray(pixels).resize((size[1], size[1])), ((size[0] - size[1]) // 2, 0))
        yield picture


def _encode(
    path: Path, frames: Iterable[av.VideoFrame], size: tuple[int, int], codec: str, layout: str, options: dict[str, str]
) -> None:
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, options)
        context = stream.codec_context
        (context.width, context.height), context.pix_fmt = size, layout
        for frame in frames:
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def _video(path: Path, data: Path) -> None:
    width, height, count, *form = VIDEOS[path.name.rpartition("severe-")[2]]
    count, severity = LONG_FRAMES if path.name == LONG else count, 5 if SEVERE in path.name else 3
    pictures = shifted_images(data, count, (width, height), severity)
    _encode(path, map(av.VideoFrame.from_image, pictures), (width, height), *form)


def _photos(path: Path, data: Path) -> None:
    path.mkdir()
    suffix, options = PHOTOS[path.name]
    for number, picture in enumerate(shifted_images(data, 2 if suffix == "avif" else 4, (6000, 4000))):
        picture.save(path / f"{number}.{suffix}", **options)


def _foggy_camera(path: Path, data: Path) -> None:
    """A fixed view, clear at first, that an even fog then closes over."""

    def frames(source: av.container.InputContainer) -> Iterator[av.VideoFrame]:
        for number, frame in enumerate(itertools.islice(source.decode(video=0), 500)):
            pixels = frame.to_ndarray(format="rgb24")
            yield av.VideoFrame.from_ndarray(pixels // 6 + 150 if number >= 250 else pixels, "rgb24")

    with av.open(str(data / "detection/pets/pets.avi")) as source:
        _encode(path, frames(source), (1920, 1080), "libx264", "yuv420p", {"preset": "superfast"})


def _repeat(path: Path, clip: Path, seconds: int) -> None:
    """A second of video and of sound, over and over, which is far quicker than encoding it all."""
    with av.open(str(clip)) as source, av.open(str(path), "w") as file:
        video, sound = file.add_stream_from_template(source.streams[0]), file.add_stream("aac", 48000)
        packets = [
            (bytes(p), p.is_keyframe, int(p.pts * p.time_base * 25), int(p.dts * p.time_base * 25))
            for p in source.demux()
            if p.size
        ]
        quiet = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp", "stereo")
        quiet.sample_rate = 48000
        silence = bytes(sound.encode(quiet)[-1])

        def write(data: bytes, stream: av.stream.Stream, tick: Fraction, pts: int, dts: int, is_keyframe: bool) -> None:
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, tick, is_keyframe
            packet.pts, packet.dts, packet.duration = pts, dts, 1
            file.mux(packet)

        frame_tick, sound_tick = Fraction(1, 25), Fraction(1024, 48000)
        for second in range(seconds):
            for data, is_keyframe, pts, dts in packets:
                write(data, video, frame_tick, 25 * second + pts, 25 * second + dts, is_keyframe)
            for number in range(int(second / sound_tick), int((second + 1) / sound_tick)):
                write(silence, sound, sound_tick, number, number, True)


def _eight_hours(path: Path, data: Path) -> None:
    """After a clip that is short enough for a brief run to get past it."""
    path.mkdir()
    still = next(shifted_images(data, 1, (96, 64)))
    for name, count in (("2.mp4", 25), ("1.mp4", 5)):
        frames = (av.VideoFrame.from_image(still) for _ in range(count))
        _encode(path / name, frames, still.size, "libx264", "yuv420p", {"crf": "45"})
    _repeat(path / "3.mp4", path / "2.mp4", 8 * 3600)
    (path / "2.mp4").unlink()


def _progressive_mjpeg(path: Path, data: Path) -> None:
    with path.open("wb") as file:
        for picture in shifted_images(data, 4, (3840, 2160)):
            picture.save(jpeg := io.BytesIO(), "JPEG", progressive=True)
            file.write(jpeg.getvalue())


def _png_with_xmp(path: Path, data: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", os.urandom(8_000_000).hex())
    next(shifted_images(data, 1, (640, 480))).save(path, pnginfo=notes)


def _long_names(path: Path, data: Path) -> None:
    path.mkdir()
    rng, picture = np.random.default_rng(0), next(shifted_images(data, 1, (320, 240)))
    for number in range(100_000):
        name = path / f"{rng.bytes(100).hex()}.jpg"
        if number % 10_000 == 0:  # a file can have only so many links
            picture.save(original := name)
        else:
            name.hardlink_to(original)


_MAKERS: dict[str, Callable[[Path, Path], None]] = {
    **dict.fromkeys(VIDEOS, _video),
    **dict.fromkeys(PHOTOS, _photos),
    "8-hours": _eight_hours,
    "4k-progressive.mjpeg": _progressive_mjpeg,
    "16mb-of-xmp.png": _png_with_xmp,
    "100000-long-names": _long_names,
}
SWEPT = tuple(_MAKERS)


def made(name: str, data: Path, work: Path) -> Path:
    if not (work / name).exists():
        shutil.rmtree(unfinished := work / "unfinished", ignore_errors=True)
        unfinished.mkdir()
        {**_MAKERS, "fog-1080p.mp4": _foggy_camera, SEVERE: _video, LONG: _video}[name](unfinished / name, data)
        (unfinished / name).rename(work / name)
    return work / name
