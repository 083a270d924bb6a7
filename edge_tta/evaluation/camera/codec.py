"""H.264 as cameras send it: constant quality up to a cap on the bit rate, and no frame held back."""

from fractions import Fraction

import av
import numpy as np

from edge_tta_runtime.info import Array

RATE = 25
_BITS_PER_PIXEL = 0.15  # 7.8 Mbit/s at 1080p
_LEAST_BIT_RATE = 500_000


def settings(height: int, width: int) -> dict[str, str]:
    cap = str(max(_LEAST_BIT_RATE, round(_BITS_PER_PIXEL * height * width * RATE)))
    quality = {"crf": "23", "maxrate": cap, "bufsize": cap, "g": str(2 * RATE)}
    return {"preset": "veryfast", "tune": "zerolatency", "threads": "1", **quality}


class Codec:
    """Encodes each frame and decodes it again. Frames are uint8 (height, width, 1 or 3), all of one size."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        height, width = (side + side % 2 for side in shape[:2])  # colour is stored at half size
        self._encoder, self._decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
        self._encoder.height, self._encoder.width, self._encoder.pix_fmt = height, width, "yuv420p"
        self._encoder.time_base, self._encoder.framerate = Fraction(1, RATE), Fraction(RATE)
        self._encoder.options = {**settings(height, width)}
        self._decoder.thread_count = 1

    def __call__(self, pixels: Array) -> Array:
        height, width, channels = pixels.shape
        even = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        picture, form = (even, "rgb24") if channels == 3 else (even[..., 0], "gray")
        (packet,) = self._encoder.encode(av.VideoFrame.from_ndarray(picture, form))
        (decoded,) = self._decoder.decode(packet)
        return np.atleast_3d(decoded.to_ndarray(format=form))[:height, :width]
