"""Rows that are copied rather than computed, against the same convolutions computed whole."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_tta_runtime.graph import weights as layouts
from edge_tta_runtime.native import kernels

POOL, NONE = kernels.Pool(3), kernels.Activation("none")
ROWS, COLUMNS = 60, 21
WINDOWS = st.tuples(st.sampled_from([1, 3, 3, 6]), st.integers(1, 2), st.integers(1, 2), st.integers(0, 3))


def convolve(x, weights, geometry, repeats, residual=None):
    """Into a slice of a wider array."""
    kernel, stride, dilation, padding = geometry
    sides = [(side + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1 for side in x.shape[1:3]]
    out = np.zeros((1, *sides, len(weights) + 3), np.float32)
    epilogue = kernels.Epilogue(None, None, None, None, None, 0, residual, NONE, False, repeats)
    window = kernels.Window(*((each, each) for each in geometry))
    kernels.conv(POOL, [x], layouts.pack(weights, 1), None, out[..., 3:], window, False, epilogue)()
    assert not out[..., :3].any()
    return out[..., 3:]


def found_in(image):
    repeats = kernels.Repeats()
    kernels.find_repeats(image.reshape(1, ROWS, -1), repeats)()
    return repeats


def letterboxed(rng, top, bottom):
    image = rng.integers(0, 255, (1, ROWS, COLUMNS, 3), np.uint8)
    image[0, :top], image[0, ROWS - bottom :] = image[0, 0], image[0, -1]
    return image


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, ROWS), st.integers(0, ROWS), WINDOWS, st.integers(0, 4 * ROWS))
def test_bars_change_no_answer_and_hide_no_speck(top, bottom, geometry, speck):
    rng = np.random.default_rng(top)
    image = letterboxed(rng, top, bottom)
    image[0, speck : speck + 1, -1, -1] += 1  # one level of one channel, in the frame for a quarter of the cases
    first, second = (
        rng.standard_normal((32, inputs, size, size), np.float32) for inputs, size in ((3, geometry[0]), (32, 3))
    )
    one = kernels.Repeats([found_in(image)], [])
    results = []
    for links in ((None, None), (one, kernels.Repeats([one], [one]))):
        x = convolve(np.float32(image) - 128, first, geometry, links[0])
        results.append((x, convolve(x, second, (3, 1, 1, 1), links[1], x)))
    np.testing.assert_array_equal(results[1][0], results[0][0])
    np.testing.assert_allclose(results[1][1], results[0][1], atol=1e-5 * np.abs(results[0][1]).max())


def test_rows_inside_the_bars_are_not_read():
    image = letterboxed(np.random.default_rng(0), 20, 20)
    x, weights = np.float32(image), np.ones((4, 3, 3, 3), np.float32)
    wanted = convolve(x, weights, (3, 1, 1, 1), None)
    x[0, 3:18] = x[0, 43:58] = np.nan
    np.testing.assert_array_equal(convolve(x, weights, (3, 1, 1, 1), kernels.Repeats([found_in(image)], [])), wanted)
