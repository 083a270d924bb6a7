"""Feed damaged bundles and state files to their readers, and count crashes, hangs and runaway allocations.

    python -m benchmarks.system.fuzz model.etta --cases 5000

Most cases have their checksums made right again, so that the damage reaches the code behind them. Each case runs in a
process of its own, which loads the file, answers frames and learns from them. Use a small model.
"""

import argparse
import collections
import json
import logging
import os
import random
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

import edge_tta
from edge_tta.memory.system import peak_bytes

PREFIX = struct.Struct("<8sIIQ")
PAGE = 1 << 16
CEILING_BYTES = 256 << 20
SECONDS = 20
STRANGE = [
    None,
    True,
    "",
    "x",
    -1,
    0,
    1,
    2,
    3,
    255,
    65536,
    2**31,
    2**40,
    2**63,
    -(2**63),
    0.5,
    1e308,
    [],
    {},
    [[]],
    [0],
]


def slots(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def mutate(data: bytes, rng: random.Random) -> tuple[bytes, str]:
    magic, version, _, length = PREFIX.unpack_from(data)
    choice = rng.random()
    if choice < 0.05:
        return data[: rng.randrange(rng.choice([64, length, len(data)]))], "cut short"
    if choice < 0.15:
        at = rng.randrange(rng.choice([PREFIX.size, length, len(data)]))
        return data[:at] + rng.randbytes(4) + data[at + 4 :], f"bytes at {at}"
    header = json.loads(data[PREFIX.size : PREFIX.size + length])
    body = bytearray(data[-(-(PREFIX.size + length) // PAGE) * PAGE :])
    if choice < 0.3:
        name = rng.choice(list(header["arrays"]))
        dtype, shape, offset, _ = header["arrays"][name]
        for _ in range(4 if (size := np.dtype(dtype).itemsize * int(np.prod(shape))) else 0):
            body[offset + rng.randrange(size)] = rng.choice([0, 127, 255, rng.randrange(256)])
        what = f"contents of {name}"
    else:
        places = list(slots(header))
        node, key = rng.choice(places)
        old, (other, other_key) = node[key], rng.choice(places)
        near = [old + 1, old - 1, old * 2, old * 1000] * 4 if isinstance(old, int) else []
        node[key] = rng.choice([*STRANGE, *near, *[json.loads(json.dumps(other[other_key]))] * 4])
        what = f"{key!r}: {old!r:.60} became {node[key]!r:.60}"
        if rng.random() < 0.1:
            del node[key]
            what = f"{key!r}: {old!r:.60} removed"
    for entry in header["arrays"].values() if isinstance(header.get("arrays"), dict) else ():
        try:
            entry[3] = zlib.crc32(body[entry[2] : entry[2] + np.dtype(entry[0]).itemsize * int(np.prod(entry[1]))])
        except TypeError, ValueError, LookupError, OverflowError:
            continue
    text = json.dumps(header).encode()
    head = PREFIX.pack(magic, version, zlib.crc32(text), len(text)) + text
    return head + bytes(-len(head) % PAGE) + body, what


def exercise(bundle: Path, method: str, state: Path | None = None, save: Path | None = None) -> None:
    with edge_tta.load(bundle, method, memory=CEILING_BYTES, threads=1, batch_size=4) as adapter:
        if state:
            adapter.load_state(state)
        for seed in range(6):
            noise = np.random.default_rng(seed)
            adapter(
                {
                    spec.name: noise.integers(
                        256, size=(40, 56, 3) if spec.kind == "image" else spec.shape, dtype="uint8"
                    )
                    for spec in adapter.info.inputs
                }
            )
        if save:
            adapter.save_state(save)


def outcome(*arguments: Any) -> str:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS)
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            exercise(*arguments)
            said = "ran"
        except edge_tta.EdgeTTAError:
            said = "refused"
        except BaseException as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            said = f"{type(error).__name__} at {Path(where.filename).name}:{where.lineno}"
        os.write(writing, (said if peak_bytes() < 2 * CEILING_BYTES else "runaway allocation").encode())
        os._exit(0)
    os.close(writing)
    status = os.waitpid(child, 0)[1]
    with open(reading) as pipe:
        return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else pipe.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--cases", type=int, default=1000, help="of each kind of file")
    parser.add_argument("--kinds", default="bundle,state")
    parser.add_argument("--method", default="auto", help="whose state is damaged")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        state, damaged = Path(folder, "sound.state"), Path(folder, "damaged")
        exercise(options.bundle, options.method, save=state)
        for kind in options.kinds.split(","):
            data, counts = (options.bundle if kind == "bundle" else state).read_bytes(), collections.Counter[str]()
            for case in range(options.seed, options.seed + options.cases):
                content, what = mutate(data, random.Random(case))
                damaged.write_bytes(content)
                result = (
                    outcome(damaged, "tent") if kind == "bundle" else outcome(options.bundle, options.method, damaged)
                )
                counts[result] += 1
                if result not in ("ran", "refused"):
                    faults += 1
                    if counts[result] <= 2:
                        print(f"{kind} case {case}: {result} after {what}", flush=True)
            print(kind, dict(counts))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
