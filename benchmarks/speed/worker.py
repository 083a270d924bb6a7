"""One contender in a process of its own. It runs a stretch of its stream each time that it is asked to.

Nothing is imported before the instruction set is narrowed, since libraries look at the processor as they load.
"""

import ctypes
import importlib
import json
import os
import sys
import time
from pathlib import Path

# Bits of CPUID leaf 7, as (subleaf, register, bits), with eax to edx numbered from 0.
_BEYOND_VNNI = [(0, 3, (22, 23, 24, 25)), (1, 0, (5, 21, 23)), (1, 3, (4, 5, 8, 10, 19))]  # AMX, 16-bit floats, AVX10
_AVX512 = [(0, 1, (16, 17, 21, 26, 27, 28, 30, 31)), (0, 2, (1, 6, 11, 12, 14)), (0, 3, (2, 3, 8))]
HIDDEN = {"avx512": _BEYOND_VNNI, "avxvnni": _BEYOND_VNNI + _AVX512, "avx2": [*_BEYOND_VNNI, *_AVX512, (1, 0, (4,))]}


def narrow(isa, library):
    masks = (ctypes.c_uint * 8)()
    for subleaf, register, bits in HIDDEN[isa]:
        masks[4 * subleaf + register] |= sum(1 << bit for bit in bits)
    if ctypes.CDLL(library).hide(masks):
        sys.exit("this processor or kernel cannot hide instruction sets. Use --isa native")


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main():
    job = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    if job["isa"] != "native":
        narrow(job["isa"], job["mask"])
    stream = importlib.import_module("benchmarks.speed.contenders").batches(job)
    module, builder = job["builder"].split(".")
    answer = getattr(importlib.import_module(f"benchmarks.speed.{module}"), builder)(job)
    for line in sys.stdin:
        least_frames, least_seconds = json.loads(line)
        seconds = []
        while len(seconds) < least_frames or sum(seconds) < least_seconds:
            start = time.perf_counter()
            frames = next(stream)
            start = start if job["stream"] == "video" else time.perf_counter()  # only there does decoding count
            answer(frames)
            seconds += [(time.perf_counter() - start) / len(frames)] * len(frames)
        notes = getattr(answer, "notes", dict)()
        print(json.dumps({"seconds": seconds, "peak_bytes": peak_bytes(), **notes}), file=replies)


if __name__ == "__main__":
    main()
