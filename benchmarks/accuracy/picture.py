"""The README's picture: a detector on a fixed view, clear, and then in simulated fog, frozen beside adapted.

    python -m benchmarks.accuracy.picture yolov5n.etta WORK docs/fog.jpg

The scene is put together from scikit-image's photographs, so that anyone may use it: the photographer is by Lav
Varshney, and the brick, gravel and grass are by CC0Textures, all CC0. Figures walk past a wall, at other places and
sizes in the fog than while it was clear. Each panel is what `edge-tta run --compare --save-video` drew.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage
from skimage import data

from edge_tta.evaluation.camera.simulator import Simulator
from edge_tta.evaluation.trials import write_clip

WIDTH, HEIGHT, CLEAR, FOGGY = 640, 360, 240, 300
SHOWN = 150, CLEAR + FOGGY - 1


def yard():
    scene = Image.new("RGB", (WIDTH, HEIGHT))
    bands = [
        (data.brick().T, 0, ("#3a1c14", "#f0b090")),
        (data.grass(), 110, ("#10240c", "#a8d070")),
        (data.gravel(), 170, ("#4a463e", "#e0d8c4")),
    ]
    for texture, top, (dark, light) in bands:
        tile = ImageOps.colorize(Image.fromarray(texture).resize((160, 160)), dark, light)
        for corner in itertools.product(range(0, WIDTH, 160), range(top, HEIGHT, 160)):
            scene.paste(tile, corner)
    return scene


def photographer():
    """His coat is far darker than the field behind him."""
    grey = data.camera()[55:, :300]
    parts, _ = ndimage.label(ndimage.binary_opening(grey < 70, iterations=2))
    coat = parts == np.bincount(parts[parts > 0]).argmax()
    coat[:150] = ndimage.binary_closing(np.pad(coat[:150], 30), iterations=25)[30:-30, 30:-30]
    outline = Image.fromarray(ndimage.binary_fill_holes(coat)).convert("L").filter(ImageFilter.GaussianBlur(1.5))
    return Image.fromarray(grey), outline


def frames():
    rng, background, (grey, outline), camera = np.random.default_rng(0), yard(), photographer(), Simulator()
    walkers = []
    for start in range(-200, CLEAR + FOGGY, 28):
        feet, speed = rng.integers(190, HEIGHT), rng.choice([-1, 1]) * rng.uniform(3, 5)
        figure = ImageOps.colorize(grey, tuple(rng.integers(10, 70, 3)), "#ffe0c8")
        figure.putalpha(outline)
        figure = figure.resize((int(feet * 0.26), int(feet * 0.46)))
        walkers.append((feet, start, speed, figure if speed > 0 else ImageOps.mirror(figure)))
    for index in range(CLEAR + FOGGY):
        scene = background.copy()
        for feet, start, speed, figure in sorted(walkers, key=lambda walker: walker[0]):
            left = round(speed * (index - start)) + (-figure.width if speed > 0 else WIDTH)
            scene.paste(figure, (left, feet - figure.height), figure)
        yield camera(np.asarray(scene), "fog" if index >= CLEAR else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("bundle", "work", "picture"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    clip, both = given.work / "yard.mp4", given.work / "both.mp4"
    if not clip.exists():
        write_clip(clip, frames(), 14)
    options = ["--compare", "--save-video", both, "--output", given.work / "boxes.jsonl"]
    subprocess.run([sys.executable, "-m", "edge_tta", "run", given.bundle, clip, *options], check=True)
    with av.open(str(both)) as video:
        clear, foggy = (each.to_image() for n, each in enumerate(video.decode(video=0)) if n in SHOWN)
    picture = Image.new("RGB", (3 * WIDTH, HEIGHT))
    picture.paste(clear)  # its right half is covered next
    picture.paste(foggy, (WIDTH, 0))
    picture.resize((2 * WIDTH, 2 * HEIGHT // 3)).save(given.picture, quality=90)
