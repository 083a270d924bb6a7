"""How long a frame takes to become a model's pixels, on one core, beside OpenCV and Pillow.

python -m benchmarks.speed.resizing
"""

import time
from collections.abc import Callable
from functools import partial

import av
import cv2
import numpy as np
from PIL import Image

from edge_tta.preprocess import resizing
from edge_tta.preprocess.geometry import place
from edge_tta.preprocess.video import Picture
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.native import BUILD

SIZES = {"720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}
SPECS = {
    "224, bilinear": Input("image", (224, 224, 3), crop_fraction=0.875),
    "224, bicubic": Input("image", (224, 224, 3), crop_fraction=0.875, interpolation="bicubic"),
    "640, letterbox": Input("image", (640, 640, 3), resize="letterbox", antialias=False),
}


def median_ms(work: Callable[[], object], repeats: int = 21) -> float:
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return 1000 * float(np.median(times))


def library_resize(pixels: Array, spec: Input) -> object:
    size = place(pixels.shape[1], pixels.shape[0], spec).size[::-1]
    if spec.antialias:
        return Image.fromarray(pixels).resize(size, Image.Resampling[spec.interpolation.upper()])
    return cv2.resize(pixels, size)


def fit_frame(frame: av.VideoFrame, spec: Input) -> object:
    return Picture(frame).fit(spec, resizing.Showing((frame.width, frame.height)))


def main() -> None:
    cv2.setNumThreads(1)
    print(f"{BUILD} kernels; milliseconds for an RGB array / a decoded 4:2:0 frame / the array in Pillow or OpenCV")
    for title, spec in SPECS.items():
        cells = []
        for name, (width, height) in SIZES.items():
            pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p")
            ours = median_ms(partial(resizing.fit_array, pixels, spec)), median_ms(partial(fit_frame, frame, spec))
            cells.append(
                f"{name} {ours[0]:.2f} / {ours[1]:.2f} / {median_ms(partial(library_resize, pixels, spec), 5):.2f}"
            )
        print(f"{title:16}", "   ".join(cells))


if __name__ == "__main__":
    main()
