"""The kernel that makes lessons, against the same sum in NumPy."""

import numpy as np
import pytest

from edge_tta_runtime.native import kernels


@pytest.mark.parametrize("squares", [False, True])
@pytest.mark.parametrize(("shape", "tall", "wide"), [((9, 37, 3), 3, 7), ((20, 16, 1), 1, 1), ((4, 5, 3), 11, 13)])
def test_a_picture_is_blurred_mixed_dimmed_and_veiled(shape, tall, wide, squares):
    rng, power = np.random.default_rng(0), 1 + squares
    picture, grain = rng.integers(256, size=shape, dtype=np.uint8), rng.integers(108, 148, shape, np.uint8)
    down, across = (np.float32(rng.dirichlet(np.ones(taps))) for taps in (tall, wide))
    colours = rng.random((shape[2], shape[2]), np.float32)
    gain, veil = rng.random((2, 2, *shape[1:]), np.float32)
    veil = (veil - 0.3) * 120**power

    light = np.pad(picture.astype(float) ** power, [(tall // 2,) * 2, (wide // 2,) * 2, (0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(light, (tall, wide), (0, 1))
    share = np.clip((np.arange(shape[0]) + 0.5) * 2 / shape[0] - 0.5, 0, 1)[:, None, None]
    light = np.einsum("yxcij,i,j,cd->yxd", windows, down, across, colours)
    light = light * (gain[0] + share * (gain[1] - gain[0])) + veil[0] + share * (veil[1] - veil[0])
    wanted = (light.clip(0, 255**power) ** (1 / power) + grain - 128).clip(0, 255)

    out = np.empty(shape, np.uint8)
    kernels.imitate(picture, down, across, colours, gain, veil, squares, grain, out)()
    np.testing.assert_allclose(out, wanted, atol=0.55)
