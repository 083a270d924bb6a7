"""What decoding really holds and costs, beside what is planned for it from the header.

    python -m benchmarks.memory.decoders CLIP FOLDER

Encodes CLIP in several forms into FOLDER (once), and reads each in a process of its own, to 224 x 224.
"""

import itertools
import os
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from edge_tta.io import sources
from edge_tta.io.sources.reader import Reader
from edge_tta.memory import system
from edge_tta_runtime.info import Input
from edge_tta_runtime.sizes import MIB

SIZES = {"480p": (854, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
X265 = {"preset": "ultrafast", "x265-params": "log-level=none"}
CODECS = {
    "H.264 from a camera.ts": ("libx264", "yuv420p", {"preset": "ultrafast"}),
    "H.264 with B-frames.mp4": ("libx264", "yuv420p", {"preset": "superfast"}),
    "HEVC.mp4": ("libx265", "yuv420p", X265),
    "10-bit HEVC.mp4": ("libx265", "yuv420p10le", X265),
    "VP9.webm": ("libvpx-vp9", "yuv420p", {"deadline": "realtime", "cpu-used": "8"}),
    "MJPEG.avi": ("mjpeg", "yuvj420p", {}),
}
PHOTOS = {"JPEG.jpg": {}, "progressive JPEG.jpg": {"progressive": True}, "PNG.png": {"compress_level": 1}}


def make(clip: str, folder: Path) -> list[Path]:
    import av

    with av.open(clip) as file:
        frames = list(itertools.islice(file.decode(video=0), 20))
    paths = []
    for (name, (codec, layout, options)), (label, size) in itertools.product(CODECS.items(), SIZES.items()):
        paths.append(folder / f"{label} {name}")
        if not paths[-1].exists():
            with av.open(str(paths[-1]), "w") as file:
                stream = file.add_stream(codec, 25, options)
                encoder = stream.codec_context
                (encoder.width, encoder.height), encoder.pix_fmt = size, layout
                for index, frame in enumerate(frames):
                    scaled = frame.reformat(*size, layout)
                    scaled.pts, scaled.time_base, scaled.pict_type = index, Fraction(1, 25), 0
                    file.mux(stream.encode(scaled))
                file.mux(stream.encode())
    for name, options in PHOTOS.items():
        paths.append(folder / f"24-megapixel {name}")
        if not paths[-1].exists():
            frames[0].to_image().resize((6000, 4000)).save(paths[-1], **options)
    return paths


def measure(path: str) -> None:
    source = sources.open_source(path, Input("image", (224, 224, 3), crop_fraction=0.875, interpolation="bicubic"))
    before, planned, start = system.resident_bytes(), source.decoder_bytes, time.process_time()
    count = sum(1 for _ in Reader(source))
    cost_ms, used = 1000 * (time.process_time() - start) / count, system.peak_bytes() - before
    print(
        f"{Path(path).stem:32} planned {planned / MIB:6.1f}  measured {used / MIB:6.1f} MiB  {cost_ms:6.1f} ms a frame"
    )


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        Path(sys.argv[2]).mkdir(exist_ok=True)
        for made in make(sys.argv[1], Path(sys.argv[2])):
            subprocess.run([sys.executable, __file__, made], check=True)
