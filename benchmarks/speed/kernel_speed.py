"""Times each kernel beside `memcpy` of its input, on one thread, on a batch too large for the caches.

python -m benchmarks.speed.kernel_speed            # EDGE_TTA_KERNELS=avx2 times another build
"""

import math
import time
import timeit

import numpy as np

from edge_tta_runtime.graph import weights as layouts
from edge_tta_runtime.native import BUILD, kernels

FRAMES, SIDE, CHANNELS = 16, 56, 256
SHAPE, MAPS = (FRAMES, SIDE * SIDE, CHANNELS), (FRAMES, SIDE, SIDE, CHANNELS)
POOL, RELU, GELU = kernels.Pool(1), kernels.Activation("clip", 0, math.inf), kernels.Activation("gelu")
PLAIN = kernels.Epilogue(None, None, None, None, None, 0, None, RELU)


def milliseconds(call):
    return 1e3 * min(timeit.repeat(call, timer=time.thread_time, number=1, repeat=7))


def window(size, stride=1):
    return kernels.Window((size, size), (stride, stride), (1, 1), (size // 2, size // 2))


def streaming(x, out):
    ones, mask = np.ones(CHANNELS, np.float32), np.empty(kernels.mask_bytes(SHAPE), np.uint8)
    for title, bits, keep in [("exact", 32, 1), ("8 bits", 8, 1), ("4 bits", 4, 1), ("a quarter at 4 bits", 4, 0.25)]:
        storage = kernels.Storage(bits, keep)
        saved = np.empty(kernels.saved_bytes(SHAPE, storage), np.uint8)
        yield f"pack, {title}", kernels.pack(POOL, x, saved, storage)
        yield f"unpack, {title}", kernels.unpack(POOL, saved, out, storage)
        layer = kernels.Norm(
            ones, ones, ones[:1], np.empty((1, 4, CHANNELS), np.float32), 0, 1e-5, RELU, saved, mask, storage
        )
        yield f"batch norm + ReLU + save, {title}", kernels.norm(POOL, x, None, out, ones, ones, layer)
        yield f"its backward pass, {title}", kernels.norm_backward(POOL, x, None, out, None, ones * 0, ones * 0, layer)
    storage, inverses = kernels.Storage(8, 1), np.empty(FRAMES * SIDE * SIDE, np.float32)
    saved = np.empty(kernels.saved_bytes(SHAPE, storage), np.uint8)
    yield "layer norm + save, 8 bits", kernels.layer_norm(POOL, x, ones, ones, out, 1e-5, saved, inverses, storage)
    yield (
        "its backward pass",
        kernels.layer_norm_backward(POOL, x, None, ones, out, None, None, saved, inverses, storage),
    )
    yield "ReLU + one-bit mask", kernels.activate(POOL, x, None, out, RELU, None, mask, storage)
    yield "GELU + save, 8 bits", kernels.activate(POOL, x, None, out, GELU, saved, None, storage)
    yield "softmax", kernels.softmax(POOL, x, out)
    yield "product of two tensors", kernels.combine(POOL, out, x, x, None, 1)
    x, out, taps = x.reshape(MAPS), out.reshape(MAPS), np.ones((9, CHANNELS), np.float32)
    yield "depthwise 3x3", kernels.depthwise(POOL, x, taps, out, window(3), False, PLAIN)
    yield "max pool 3x3, stride 2", kernels.max_pool(POOL, x, out[:, ::2, ::2].copy(), None, window(3, 2))


def main():
    rng = np.random.default_rng(0)
    x, out = rng.standard_normal(SHAPE, np.float32), np.zeros(SHAPE, np.float32)
    copy_ms = milliseconds(lambda: np.copyto(out, x))
    print(f"{BUILD}: memcpy of {x.nbytes >> 20} MiB takes {copy_ms:.1f} ms\n\n| kernel | time / memcpy |\n|---|--:|")
    for title, kernel in streaming(x, out):
        print(f"| {title} | {milliseconds(kernel) / copy_ms:.1f} |")
    print()
    x, out = x.reshape(MAPS)[:2], out.reshape(MAPS)[:2]
    for title, size, stride in [("1x1", 1, 1), ("3x3, stride 2, direct", 3, 2), ("3x3, by Winograd's method", 3, 1)]:
        exact, y = rng.standard_normal((CHANNELS, CHANNELS, size, size), np.float32), out[:, ::stride, ::stride].copy()
        for precision, (weights, scale) in {"fp32": (exact, None), "int8": layouts.quantise(exact)}.items():
            kernel = kernels.conv(POOL, [x], layouts.pack(weights, 1), scale, y, window(size, stride), False, PLAIN)
            operations = 2 * y.size * CHANNELS * size * size
            print(f"{title}, {precision}: {operations / milliseconds(kernel) / 1e6:.0f} G operations/s")


if __name__ == "__main__":
    main()
