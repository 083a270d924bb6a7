"""Clips of fixed views, clear and under simulated shifts, made once and kept as arrays.

There are two simulators. `eval`'s camera works in linear light. The other is crude and shares nothing with it: FFmpeg's
filters on the coded values, then another encoder at a low rate.
"""

import io
import itertools
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageFilter

from edge_tta.evaluation.camera.simulator import Simulator
from edge_tta.evaluation.camera.weather import WEATHER

CLEAR, SHIFTED = 360, 240  # frames
GUESTS, STAY = 50, 2  # pairs of photographs that are laid into the view after those, and frames for each
DWELL = 4  # frames for which a part lies in the jig

FILTERS = {
    "dusk": "curves=all='0/0 0.5/0.1 1/0.35',vignette=0.9,gblur=sigma=0.8,noise=alls=14:allf=t",
    "haze": "gblur=sigma=1.2,curves=r='0/0.6 1/0.78':g='0/0.62 1/0.8':b='0/0.66 1/0.84',noise=alls=4:allf=t",
    "infrared": "colorchannelmixer=.6:.5:0:0:.6:.5:0:0:.6:.5:0,vignette=1.1,gblur=sigma=1.5,noise=alls=26:allf=t",
    "streak": "gblur=sigma=5:sigmaV=1,curves=all='0/0.15 1/0.9'",
    "sodium": "colorchannelmixer=.5:.3:0:0:.25:.2:0:0:0:0:.08,noise=alls=20:allf=t",
}


class Clip(NamedTuple):
    file: str
    size: tuple[int, int]
    clear: int  # its first frame
    shifted: int


CLIPS = {
    "pets": Clip("detection/pets/pets.avi", (640, 480), 120, 555),
    "highway": Clip("videos/highway.mp4", (320, 240), 0, 1400),
    "car-park": Clip("videos/car-park.mp4", (320, 240), 0, 420),
    "bottles": Clip("videos/bottle-detection.mp4", (640, 360), 0, 600),
}


def kept(path, make):
    if not path.exists():
        np.save(path.with_suffix(".part.npy"), np.array(make()))
        path.with_suffix(".part.npy").rename(path)
    return np.load(path, mmap_mode="r")


def decoded(file, size=(None, None), first=0, count=None):
    with av.open(file if isinstance(file, io.BytesIO) else str(file)) as video:
        frames = itertools.islice(video.decode(video=0), first, count and first + count)
        return [
            frame.to_ndarray(format="rgb24", width=size[0], height=size[1], interpolation="AREA") for frame in frames
        ]


def filtered(frames, filters):
    """Through FFmpeg's filters, then x264 with B-frames at a rate factor of 28."""
    (height, width), graph, file = frames[0].shape[:2], av.filter.Graph(), io.BytesIO()
    source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=Fraction(1, 25))
    steps = [graph.add(*step.split("=", 1)) for step in f"{filters},format=yuv420p".split(",")]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    with av.open(file, "w", "matroska") as video:
        stream = video.add_stream("libx264", 25, {"crf": "28", "preset": "faster", "g": "75", "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = index
            graph.push(frame)
            video.mux(stream.encode(graph.pull()))
        video.mux(stream.encode())
    return decoded(io.BytesIO(file.getvalue()))


def greased(frame):
    """Through a lens of which broad patches are blurred, and the rest is clean."""
    image, patches = Image.fromarray(np.asarray(frame)), np.random.default_rng(0).random((4, 5)) < 0.6
    mask = Image.fromarray(np.uint8(255 * patches)).resize(image.size, Image.BICUBIC)
    return np.asarray(Image.composite(image.filter(ImageFilter.GaussianBlur(image.width / 130)), image, mask))


def shifted(frames, shift):
    """`shift` is `grease`, a filter, or a weather with perhaps a severity. The exposure starts as in clear weather."""
    name, _, severity = shift.partition(":")
    if name == "grease":
        return filtered(list(map(greased, frames)), "null")
    if name not in WEATHER:
        return filtered(frames, FILTERS[name])
    camera = Simulator()
    camera(frames[0])
    return [camera(frame, name, float(severity or 3)) for frame in frames]


class Footage:
    """A view's clear frames, and later ones that are never seen clear. `jig` is office objects on a backdrop."""

    def __init__(self, data, cache, name):
        self.data, self.cache, self.name = data, cache, name

    def clear(self):
        return kept(self.cache / f"{self.name}-clear.npy", lambda: list(map(Simulator(), self._frames(False))))

    def later(self, shift=None):
        """`SHIFTED` frames, and then those with guests. With no shift, they have been through no camera either."""
        if shift is None:
            return kept(self.cache / f"{self.name}-later.npy", lambda: self._with_guests(self._frames(True)))
        return kept(self.cache / f"{self.name}-{shift}.npy", lambda: shifted(self.later(), shift))

    def parts(self, is_later):
        """The file of the part in each frame of the jig."""
        files = sorted((self.data / "office/amazon").glob("*/*.jpg"))[::5]  # which `models/office.py` holds out
        order = np.random.default_rng(0).permutation(len(files)).repeat(DWELL)
        return [files[index] for index in (order[CLEAR:][:SHIFTED] if is_later else order[:CLEAR])]

    def _frames(self, is_later):
        if self.name != "jig":
            clip = CLIPS[self.name]
            span = (clip.shifted, SHIFTED) if is_later else (clip.clear, CLEAR)
            return decoded(self.data / clip.file, clip.size, *span)
        backdrop = decoded(self.data / CLIPS["highway"].file, (256, 256), 0, 1)[0]
        frames = [backdrop.copy() for _ in self.parts(is_later)]
        for frame, file in zip(frames, self.parts(is_later), strict=True):
            frame[40:216, 40:216] = Image.open(file).convert("RGB").resize((176, 176))
        return frames

    def guests(self, visit):
        """The two photographs of a visit, each with its file, its left and its top."""
        photographs, (width, height) = sorted((self.data / "detection/voc/JPEGImages").iterdir()), CLIPS[self.name].size
        for file, left in zip(photographs[2 * visit :], (width // 20, width // 2), strict=False):
            guest = Image.open(file).convert("RGB")
            guest.thumbnail((width * 2 // 5, height // 2))
            yield guest, file, left, height * 9 // 20

    def _with_guests(self, frames):
        for visit in range(GUESTS * (self.name != "jig")):
            frame = frames[SHIFTED - 1].copy()
            for guest, _, left, top in self.guests(visit):
                frame[top:, left:][: guest.height, : guest.width] = guest
            frames += [frame] * STAY
        return frames
