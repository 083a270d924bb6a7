"""Resampling against dense filter matrices in float64."""

import numpy as np
import pytest

from edge_tta_runtime.native import kernels

RNG = np.random.default_rng(0)


def filter_matrix(axis, count, side, cubic, antialias):
    start, stop, low, high = axis
    step = (stop - start) / count
    centres = np.clip(start + (np.arange(count) + 0.5) * step, low, high)
    x = np.abs(np.arange(side) + 0.5 - centres[:, None]) / (max(step, 1) if antialias else 1)
    near, far = 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2  # Keys, with a = -0.5
    weights = np.select([x < 1, x < 2], [near, far]) if cubic else np.maximum(1 - x, 0)
    weights *= (np.arange(side) >= low) & (np.arange(side) < high)
    return weights / weights.sum(1, keepdims=True)


def planes(form, height, width):
    def random(*shape, dtype=np.uint8):
        return RNG.integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)

    if form in ("4:2:0", "deep"):
        dtype = np.uint16 if form == "deep" else np.uint8
        return [(random(-(-height >> s), -(-width >> s), 1, dtype=dtype), s, s) for s in (0, 1, 1)]
    packed = random(height, width, {"grey": 1, "padded": 4, "four": 4}.get(form, 3))
    views = {"padded": packed[..., :3], "bgr": packed[..., ::-1], "backwards": packed[::-1, ::-1]}
    return [(views.get(form, packed), 0, 0)]


@pytest.mark.parametrize("form", ["rgb", "bgr", "padded", "four", "grey", "backwards", "4:2:0", "deep"])
@pytest.mark.parametrize(("cubic", "antialias"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("source", "size"), [((61, 97), (19, 35)), ((7, 5), (33, 17)), ((1, 1), (2, 3))])
def test_resample(form, cubic, antialias, source, size):
    given = planes(form, *source)
    axes = [(0, side, 0, side) if side < 9 else (3.3, side - 4.6, 2, side - 1) for side in source]
    full = np.dstack([p.repeat(1 << y, 0).repeat(1 << x, 1)[: source[0], : source[1]] for p, y, x in given])
    rows, columns = (filter_matrix(*each, cubic, antialias) for each in zip(axes, size, source, strict=True))
    filtered = np.einsum("jx,ixc->ijc", columns, np.einsum("iy,yxc->ixc", rows, full))
    for outputs in (1, 3):
        matrix = RNG.uniform(-0.5, 1, (full.shape[2] + 1, outputs)).astype(np.float32) / (256 if form == "deep" else 1)
        wanted = filtered @ matrix[:-1] + matrix[-1]
        floats, canvas = np.empty(wanted.shape, np.float32), np.full((size[0] + 2, size[1] + 2, outputs), 7, np.uint8)
        turned = np.empty((*size[::-1], outputs), np.uint8).swapaxes(0, 1)[::-1]
        for out in (floats, canvas[1:-1, 1:-1], turned):
            kernels.resample(given, *axes, matrix, out, cubic, antialias)()
            assert np.abs(out - (wanted if out is floats else wanted.clip(0, 255))).max() < (
                0.01 if out is floats else 0.51
            )
        canvas[1:-1, 1:-1] = 7
        assert (canvas == 7).all()


@pytest.mark.parametrize("axis", [(0, 9, 0, 9), (-3, 8, 0, 8), (0, 8, -1, 8), (4, 4, 0, 8), (0, np.nan, 0, 8)])
def test_an_axis_that_leaves_the_plane_is_refused(axis):
    plane, matrix = np.zeros((8, 8, 1), np.uint8), np.ones((2, 1), np.float32)
    with pytest.raises(ValueError, match="axis"):
        kernels.resample([(plane, 0, 0)], axis, (0, 8, 0, 8), matrix, np.empty((4, 4, 1), np.uint8), False, True)
