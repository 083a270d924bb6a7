"""The Python API's ceiling, and what `close` gives back, as the operating system counts them.

    python -m benchmarks.memory.host_memory BUNDLE VIDEO --memory 160MiB

Give it a shifted video. Frames are decoded beforehand, so that all growth is the adapter's.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

DECODE = (
    "import av, itertools, sys, numpy; "
    "frames = itertools.islice(av.open(sys.argv[1]).decode(video=0), int(sys.argv[2])); "
    "[numpy.save(sys.stdout.buffer, frame.to_ndarray(format='rgb24')) for frame in frames]"
)


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("video")
    parser.add_argument("--memory", required=True)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--frames", type=int, default=96)
    given = parser.parse_args()
    with tempfile.TemporaryFile() as file:  # decoded by another process, so that this one has not loaded FFmpeg
        subprocess.run([sys.executable, "-c", DECODE, given.video, str(given.frames)], stdout=file, check=True)
        file.seek(0)
        frames = [np.load(file) for _ in range(given.frames)]
    start = status_mib("VmRSS")
    import edge_tta

    for lap in (1, 2, 3):
        before = status_mib("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        with edge_tta.load(given.bundle, given.method, memory=given.memory, threads=given.threads) as adapter:
            for frame in frames:
                adapter(frame)
        report = adapter.report()
        print(
            f"adapter {lap}: grew {status_mib('VmHWM') - before:.1f} MiB, "
            f"planned {report['planned_bytes'] / 2**20:.1f}, "
            f"{report['updates']} updates; after close, {status_mib('VmRSS') - start:.1f} MiB above the start"
        )


if __name__ == "__main__":
    main()
