"""The convolution kernels against a direct sum in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_tta_runtime.graph import weights as layouts
from edge_tta_runtime.native import kernels

POOL = kernels.Pool(2)
PLAIN = kernels.Epilogue(None, None, None, None, None, 0, None, kernels.Activation("none"))
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


class Case:
    def __init__(self, seed, size, channels, kernel, stride, dilation, padding):
        rng, (self.groups, inputs, outputs) = np.random.default_rng(seed), channels
        self.geometry = (kernel, kernel), (stride, stride), (dilation, dilation), (padding, padding)
        span = (kernel - 1) * dilation + 1
        self.x = rng.standard_normal((2, span + size[0], span + size[1], self.groups * inputs), np.float32)
        self.w = rng.standard_normal((self.groups * outputs, inputs, kernel, kernel), np.float32)
        self.y = self.direct(self.x, self.w)
        self.g = rng.standard_normal(self.y.shape, np.float32)

    def direct(self, x, w):
        (kernel, _), (stride, _), (dilation, _), (padding, _) = self.geometry
        padded = np.pad(x.astype(float), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, [(kernel - 1) * dilation + 1] * 2, (1, 2))
        windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
        patches = windows.reshape(-1, self.groups, w[0].size).swapaxes(0, 1)
        sums = patches @ w.reshape(self.groups, -1, w[0].size).swapaxes(1, 2)
        return sums.swapaxes(0, 1).reshape(*windows.shape[:3], -1)

    def run(self, x, weights, scale, shape, transposed):
        out, window = np.full(shape, np.nan, np.float32), kernels.Window(*self.geometry)
        packed = layouts.pack(weights, self.groups)
        if packed.ndim == 2:
            kernels.depthwise(POOL, x, packed, out, window, transposed, PLAIN)()
            return out
        if transposed:
            swapped = np.empty(layouts.transposed_shape(packed, shape[3], x.shape[3]), packed.dtype)
            kernels.transpose_weights(POOL, packed, swapped)()
            packed = swapped
        kernels.conv(POOL, [x], packed, scale, out, window, transposed, PLAIN)()
        return out


def cases(*channels):
    dense = [(1, 3, 20), (1, 16, 70), (1, 37, 9), (1, 200, 17), (4, 4, 4), (3, 6, 18), (2, 16, 32)]
    sizes = st.tuples(st.integers(0, 22), st.integers(0, 22))
    geometry = st.sampled_from([1, 1, 2, 3]), st.integers(1, 3), st.integers(1, 2), st.sampled_from([0, 0, 1, 3])
    return st.builds(Case, st.integers(0, 999), sizes, st.sampled_from([*dense, *channels]), *geometry)


def distance(a, b):
    return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-9)


SIZES = st.tuples(st.integers(5, 30), st.integers(5, 30))
SEEDS, ONE = st.integers(0, 999), st.just(1)
WIDE = st.sampled_from([(1, 32, 32), (1, 37, 70), (1, 150, 33)])
WINOGRAD = st.builds(Case, SEEDS, SIZES, WIDE, st.just(3), ONE, ONE, st.sampled_from([0, 1, 1, 3]))
WIDER = st.sampled_from([(1, 64, 64), (1, 67, 70), (1, 150, 65)])
INTEGER_WINOGRAD = st.builds(
    Case, SEEDS, st.tuples(*[st.integers(19, 23)] * 2), WIDER, st.just(3), ONE, ONE, st.sampled_from([0, 1, 3])
)
DEPTHWISE = st.builds(
    Case,
    SEEDS,
    SIZES,
    st.sampled_from([(5, 1, 1), (100, 1, 1)]),
    *(st.integers(1, most) for most in (7, 3, 2)),
    st.integers(0, 3),
)


@settings(seeded, max_examples=100)
@given(cases() | WINOGRAD | DEPTHWISE)
def test_float_convolution_matches_and_both_gradients_are_its_adjoints(case):
    assert distance(case.run(case.x, case.w, None, case.y.shape, False), case.y) < 1e-5
    product, scale = (case.y * case.g).sum(), np.linalg.norm(case.y) + 1
    assert abs((case.run(case.g, case.w, None, case.x.shape, True) * case.x).sum(dtype=float) - product) < 1e-4 * scale
    dw = np.zeros_like(case.w)
    kernels.weight_gradient(POOL, case.x, case.g, dw.reshape(*dw.shape[:2], -1), kernels.Window(*case.geometry))()
    assert abs((dw * case.w).sum(dtype=float) - product) < 1e-4 * scale


@seeded
@given(cases() | INTEGER_WINOGRAD, st.sampled_from([1e-6, 1.0, 1e4]))
def test_int8_follows_float_in_both_directions_at_any_scale(case, gain):
    levels, scale = layouts.quantise(case.w)
    assert distance(case.run(gain * case.x, levels, scale, case.y.shape, False) / gain, case.y) < 0.04
    exact = case.run(case.g, case.w, None, case.x.shape, True)
    assert distance(case.run(gain * case.g, levels, scale, case.x.shape, True) / gain, exact) < 0.04


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("curve", ["clip", "swish"])
@pytest.mark.parametrize("channels", [(1, 7, 21), (1, 40, 35), (21, 1, 1)], ids=["direct", "winograd", "depthwise"])
def test_a_norm_a_residual_and_an_activation_follow_in_the_same_pass(channels, curve, bf16):
    case = Case(0, (11, 8), channels, 3, 1, 1, 1)
    bias, scale, shift, mean, var = np.random.default_rng(1).uniform(0.5, 2, (5, case.y.shape[3])).astype(np.float32)
    x, out = ((array.view(np.uint32) >> 16).astype(np.uint16) if bf16 else array.copy() for array in (case.x, case.g))
    epilogue = kernels.Epilogue(bias, scale, shift, mean, var, 1e-3, out, kernels.Activation(curve, 1, 6))
    packed, window = layouts.pack(case.w, case.groups), kernels.Window(*case.geometry)
    if packed.ndim == 2:
        kernels.depthwise(POOL, x, packed, out, window, False, epilogue)()
    else:
        kernels.conv(POOL, [x], packed, None, out, window, False, epilogue)()
    sums = (case.y + bias - mean) / np.sqrt(var + 1e-3) * scale + shift + case.g
    found = (out.astype(np.uint32) << 16).view(np.float32) if bf16 else out
    assert distance(found, sums.clip(1, 6) if curve == "clip" else sums / (1 + np.exp(-sums))) < (
        0.02 if bf16 else 1e-5
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_does_not_saturate_on_the_largest_products(sign):
    case = Case(0, (3, 3), (1, 512, 16), 3, 1, 1, 0)
    levels, scale = np.full(case.w.shape, 127 * sign, np.int8), np.full(16, 1 / 127, np.float32)
    out = case.run(np.ones_like(case.x), levels, scale, case.y.shape, False)
    np.testing.assert_allclose(out, sign * 512 * 9, rtol=1e-5)


@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (1, -1, 1, -1), (1, 1, -1, -1), (1, -1, -1, 1)])
def test_winograd_in_integers_does_not_overflow_on_the_patterns_that_its_transforms_magnify(signs):
    case, wave = Case(0, (19, 19), (1, 256, 64), 3, 1, 1, 0), np.resize(np.float32(signs), 22)
    case.x[:], case.w[:] = np.outer(wave, wave)[..., None], np.outer(wave[:3], wave[:3])
    out = case.run(case.x, np.int8(127 * case.w), np.full(64, 1 / 127, np.float32), case.y.shape, False)
    np.testing.assert_allclose(out, case.direct(case.x, case.w), atol=0.02 * 256 * 9)


@pytest.mark.parametrize("shape", [(20, 3, 6, 6), (16, 40, 1, 1), (16, 10, 3, 3), (16, 64), (16, 2)])
@pytest.mark.parametrize("draw", ["normal", "uniform"])
def test_quantised_weights_cannot_overflow_a_sum_of_sixteen_bits(shape, draw):
    weights = np.float32(getattr(np.random.default_rng(0), draw)(size=shape))
    levels, scale = layouts.quantise(weights)
    words = layouts.pack(levels, 1)[0].astype(int)
    words = words.reshape(len(words), -1, 16, 2, 2)
    together = np.concatenate([words[:, :-1], words[:, 1:]], axis=-1)
    assert 127 * max(np.maximum(sign * together, 0).sum(-1).max(initial=0) for sign in (1, -1)) < 2**15
    assert (np.abs(levels.T * scale - weights.T) <= 0.501 * scale).all()
    assert np.abs(levels).reshape(len(levels), -1).max(axis=1).min() >= 64


@pytest.mark.parametrize("share", [0, 0.03, 0.5, 0.97])
def test_int8_leaves_out_pixels_that_are_all_zero_and_keeps_the_others_in_place(share):
    case = Case(0, (23, 29), (1, 255, 70), 1, 1, 1, 0)
    weights, kept = layouts.quantise(case.w), np.random.default_rng(0).random((*case.x.shape[:3], 1)) < share
    whole, some = (case.run(x, *weights, case.y.shape, False) for x in (case.x, case.x * kept))
    np.testing.assert_array_equal(some, whole * kept)


@pytest.mark.parametrize("spread", [30, 60, 127])
def test_int8_sums_are_exact_whichever_weights_could_overflow_sixteen_bits(spread):
    rng = np.random.default_rng(spread)
    levels = (spread * rng.standard_normal((16, 900, 1, 1))).clip(-127, 127).astype(np.int8)
    case = Case(0, (5, 5), (1, 900, 16), 1, 1, 1, 0)
    x = np.float32(rng.random(case.x.shape) < 0.9)  # nearly all at the top level
    out = case.run(x, levels, np.ones(16, np.float32), case.y.shape, False)
    np.testing.assert_allclose(out, case.direct(x, levels), atol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(("inputs", "kernel"), [(3, 3), (70, 3), (70, 1), (230, 1)])
def test_slices_of_wider_arrays_give_what_their_copies_give(inputs, kernel, precision):
    case = Case(0, (9, 12), (1, inputs, 21), kernel, 1, 1, kernel // 2)
    weights, scale = layouts.quantise(case.w) if precision == "int8" else (case.w, None)
    wide = np.pad(case.x, [(0, 0)] * 3 + [(5, 2)], constant_values=np.nan)
    parts = [wide[..., 5:7], case.x[..., 2:].copy()]
    out = np.zeros((2, case.y.shape[1] + 1, case.y.shape[2], 30), np.float32)
    residual = np.pad(case.g, [(0, 0)] * 3 + [(1, 0)])[..., 1:]
    epilogue = kernels.Epilogue(None, None, None, None, None, 0, residual, kernels.Activation("clip", 0, 6), True)
    window = kernels.Window(*case.geometry)
    kernels.conv(POOL, parts, layouts.pack(weights, 1), scale, out[:, 1:, :, 4:25], window, False, epilogue)()
    wanted = np.zeros_like(out)
    wanted[:, 1:, :, 4:25] = case.run(case.x, weights, scale, case.y.shape, False).clip(0, 6) + case.g
    np.testing.assert_allclose(out, wanted, atol=1e-4)


@pytest.mark.parametrize(("size", "channels", "kernel"), [(3, 8, 1), (19, 64, 3)], ids=["direct", "winograd"])
def test_int8_does_not_hide_a_value_that_is_not_finite(size, channels, kernel):
    case = Case(0, (size, size), (1, channels, channels), kernel, 1, 1, 0)
    case.x[1, 2, 2, 5] = np.nan
    out = case.run(case.x, *layouts.quantise(case.w), case.y.shape, False)
    assert np.isfinite(out[0]).all() and np.isnan(out[1, 2, 2]).all()


def test_max_pool_sends_each_gradient_to_its_winner():
    x = np.random.default_rng(0).permutation(2 * 6 * 6 * 21).reshape(2, 6, 6, 21).astype(np.float32)
    window = kernels.Window((2, 2), (2, 2), (1, 1), (0, 0))
    out, winners, back = np.empty((2, 3, 3, 21), np.float32), np.empty(2 * 9 * 21, np.uint8), np.empty_like(x)
    kernels.max_pool(POOL, x, out, winners, window)()
    kernels.max_pool_backward(POOL, out, winners, back, window)()
    assert np.array_equal(out, x.reshape(2, 3, 2, 3, 2, 21).max(axis=(2, 4)))
    assert np.array_equal(back, np.where(x == out.repeat(2, 1).repeat(2, 2), x, 0))


def frozen(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((1, 4, 4, 8))}, "x has the wrong element type"),
        ({"x": np.zeros((1, 4, 4, 9), np.float32)}, "weights has the wrong shape"),
        ({"x": np.zeros((1, 4, 8, 8), np.float32)[:, :, :4]}, "x is not evenly spaced"),
        ({"x": None}, "x is required"),
        ({"out": np.zeros((2, 4, 4, 16), np.float32)}, "out has the wrong shape"),
        ({"out": frozen(np.zeros((1, 4, 4, 16), np.float32))}, "out is read-only"),
    ],
)
def test_wrong_arguments_are_refused_by_name(change, message):
    given = {"x": np.zeros((1, 4, 4, 8), np.float32), "out": np.zeros((1, 4, 4, 16), np.float32), **change}
    weights, window = layouts.pack(np.zeros((16, 8), np.float32), 1), kernels.Window((1, 1), (1, 1), (1, 1), (0, 0))
    with pytest.raises(ValueError, match=message):
        kernels.conv(POOL, [given["x"]], weights, None, given["out"], window, False, PLAIN)
