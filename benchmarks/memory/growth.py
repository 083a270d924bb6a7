"""Does memory grow with the stream? 100,000 frames of cycling shifts, with reporting and state saving on.

    python -m benchmarks.memory.growth BUNDLE IMAGES [--through api]

Use a small model, such as the CIFAR-10 ResNet-20. IMAGES is a folder of images for it.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

import edge_tta
from edge_tta import reports
from edge_tta.evaluation import shifts

CONDITIONS = ("gaussian_noise", "contrast", "fog", "defocus_blur")
CONDITION_FRAMES = 500
SETTLED = 5_000


def lap(folder: Path) -> list[np.ndarray]:
    files = random.Random(0).sample(sorted(folder.rglob("*.jpg")), CONDITION_FRAMES)
    images = [np.asarray(Image.open(file).convert("RGB")) for file in files]
    return [shifts.apply(name, image, 4, seed) for name in CONDITIONS for seed, image in enumerate(images)]


def through_api(bundle: str, frames: Iterator[np.ndarray], folder: Path, threads: int) -> Iterator[int]:
    with edge_tta.load(bundle, memory="128MiB", threads=threads) as adapter:
        for count, _ in enumerate(adapter.stream(frames), 1):
            if count % 1000 == 0:
                adapter.save_state(folder / "state")
                reports.write(folder / "report.html", adapter.report())
            yield os.getpid()
        print(adapter.report()["updates"], "updates")


def through_cli(bundle: str, frames: Iterator[np.ndarray], folder: Path, threads: int) -> Iterator[int]:
    with av.open(str(folder / "clip.mkv"), "w") as file:
        stream = file.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "12", "threads": "1"})
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    command = [sys.executable, "-m", "edge_tta", "run", bundle, folder / "clip.mkv", "--memory=128MiB", "--quiet"]
    command += [f"--threads={threads}", f"--state={folder / 'state'}", f"--report={folder / 'report.html'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        yield from (child.pid for _ in child.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("images", type=Path)
    parser.add_argument("--through", choices=["cli", "api"], default="cli")
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    # The stream runs on past the last reading, which must be taken while the process is still at work.
    frames = itertools.islice(itertools.cycle(lap(given.images)), given.frames + 2000)
    resident = {}
    with tempfile.TemporaryDirectory() as folder:
        answers = {"cli": through_cli, "api": through_api}[given.through](
            given.bundle, frames, Path(folder), given.threads
        )
        for count, pid in enumerate(answers, 1):
            if count % SETTLED == 0:
                resident[count] = psutil.Process(pid).memory_info().rss / 2**20
                print(f"frame {count:>7,}: {resident[count]:.2f} MiB", flush=True)
    print(f"grew {resident[max(resident)] - resident[SETTLED]:+.2f} MiB from frame {SETTLED:,} to {max(resident):,}")


if __name__ == "__main__":
    main()
