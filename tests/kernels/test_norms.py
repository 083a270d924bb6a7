"""Norm layers, activations and strided products against their formulas in float64."""

import math
import os
import signal
import threading

import numpy as np
import pytest

from edge_tta_runtime.native import kernels

POOL, EXACT, NONE = kernels.Pool(2), kernels.Storage(32, 1.0), kernels.Activation("none")
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def slope_along(function, x, direction, step=1e-6):
    return (function(x + step * direction.astype(float)) - function(x - step * direction.astype(float))) / (2 * step)


def run_norm(x, g, scale, shift, *, share=1.0, groups=0, residual=None, relu=False, storage=EXACT):
    """The output, and the gradients of the input, the scale and the shift. Prior statistics are 0.5 and 2."""
    channels = x.shape[2]
    saved = np.empty(kernels.saved_bytes(x.shape, storage), np.uint8)
    mask = np.empty(kernels.mask_bytes(x.shape), np.uint8) if relu else None
    moments = np.empty((len(x) if groups else 1, 4, channels), np.float32)
    activation = kernels.Activation("clip", 0, math.inf) if relu else NONE
    layer = kernels.Norm(scale, shift, np.float32([share]), moments, groups, 1e-5, activation, saved, mask, storage)
    y, dx, dscale, dshift = np.empty_like(x), np.empty_like(x), np.zeros_like(scale), np.zeros_like(scale)
    kernels.norm(POOL, x, residual, y, np.full_like(scale, 0.5), np.full_like(scale, 2), layer)()
    kernels.norm_backward(POOL, g, None, dx, None, dscale, dshift, layer)()
    return y, dx, dscale, dshift


@pytest.mark.parametrize(
    ("keep", "dscale", "dx"),
    [
        (1.0, 0.267261, (0.238626, -0.849508, 0.734967, -0.124085)),
        (0.5, -0.267261, (0.162266, -0.868598, 0.734967, -0.009545)),
    ],
)
def test_batch_norm_follows_the_worked_example(keep, dscale, dx):
    x, g = (np.float32(values).reshape(4, 1, 1) for values in ((1, 2, 3, 6), (1, -1, 2, 0.5)))
    _, *found = run_norm(x, g, np.float32([1]), np.float32([0]), storage=kernels.Storage(32, keep))
    np.testing.assert_allclose(np.concatenate([each.ravel() for each in found]), [*dx, dscale, 2.5], atol=1e-5)


@pytest.mark.parametrize(("share", "groups"), [(1.0, 0), (0.3, 0), (0.0, 0), (1.0, 3)])
@pytest.mark.parametrize("shape", [(3, 301, 21), (2, 3, 2100)])
def test_norm_with_residual_and_relu_matches_its_formula_and_derivative(shape, share, groups):
    x, g, residual, scale, shift = (
        normal(*shape) + 1,
        normal(*shape),
        normal(*shape),
        normal(shape[2]),
        normal(shape[2]),
    )

    def formula(x, scale=scale, shift=shift):
        x, axes = x.astype(float).reshape(*shape[:2], groups or shape[2], -1), (1, 3) if groups else (0, 1, 3)
        mean = (1 - share) * 0.5 + share * x.mean(axes, keepdims=True)
        var = (1 - share) * 2 + share * x.var(axes, keepdims=True)
        return (((x - mean) / np.sqrt(var + 1e-5)).reshape(shape) * scale + shift + residual).clip(0)

    y, *gradients = run_norm(x, g, scale, shift, share=share, groups=groups, residual=residual, relu=True)
    np.testing.assert_allclose(y, formula(x), atol=2e-5)
    for name, value, gradient in zip(("x", "scale", "shift"), (x, scale, shift), gradients, strict=True):
        direction = normal(*value.shape)
        slope = slope_along(lambda v, name=name: (formula(**{"x": x, name: v}) * g).sum(), value, direction, 1e-8)
        assert abs((gradient * direction).sum(dtype=float) - slope) < 1e-4 * np.linalg.norm(gradient)


def test_a_large_mean_does_not_swamp_a_small_variance():
    x = 1000 + 0.1 * normal(4, 5000, 3)
    y, *_ = run_norm(x, x, np.ones(3, np.float32), np.zeros(3, np.float32))
    np.testing.assert_allclose(y.std(axis=(0, 1), dtype=float), 1, atol=1e-3)


def test_one_value_a_channel_falls_back_to_the_prior_statistics():
    x = normal(1, 1, 5)
    y, *_ = run_norm(x, x, np.ones(5, np.float32), np.zeros(5, np.float32))
    np.testing.assert_allclose(y, (x - 0.5) / np.sqrt(2 + 1e-5), rtol=1e-5)


def test_layer_norm_and_softmax_match_their_formulas_and_derivatives():
    x, g, direction, scale = normal(2, 70, 37), normal(2, 70, 37), normal(2, 70, 37), normal(37)
    y, dx, inverses = np.empty_like(x), np.empty_like(x), np.empty(140, np.float32)
    saved = np.empty(kernels.saved_bytes(x.shape, EXACT), np.uint8)

    def check(formula):
        np.testing.assert_allclose(y, formula(x), atol=1e-5)
        assert (dx * direction).sum() == pytest.approx(
            slope_along(lambda v: (formula(v) * g).sum(), x, direction), abs=1e-3
        )

    kernels.layer_norm(POOL, x, scale, scale, y, 1e-5, saved, inverses, EXACT)()
    kernels.layer_norm_backward(POOL, g, None, scale, dx, None, None, saved, inverses, EXACT)()
    check(lambda v: (v - v.mean(2, keepdims=True)) / np.sqrt(v.var(2, keepdims=True) + 1e-5) * scale + scale)
    kernels.softmax(POOL, x, y)()
    kernels.softmax_backward(POOL, g, y, dx)()
    check(lambda v: np.exp(v) / np.exp(v).sum(2, keepdims=True))


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (("swish", 1.0), lambda x: x / (1 + np.exp(-x))),
        (("gelu",), lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        (("tanh",), np.tanh),
        (("hard_swish",), lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    ],
)
def test_smooth_activations_and_their_slopes_hold_far_into_the_tails(activation, formula):
    x = np.float32([*np.linspace(-9.05, 9.05, 97), -300, 300]).reshape(1, 1, -1)
    y, slope, saved = np.empty_like(x), np.empty_like(x), np.empty(kernels.saved_bytes(x.shape, EXACT), np.uint8)
    kernels.activate(POOL, x, None, y, kernels.Activation(*activation), saved, None, EXACT)()
    kernels.activate_backward(POOL, np.ones_like(x), slope, kernels.Activation(*activation), saved, None, EXACT)()
    np.testing.assert_allclose(y, formula(x.astype(float)), atol=3e-6, rtol=1e-6)
    np.testing.assert_allclose(slope, slope_along(formula, x, np.ones(1)), atol=1e-5)
    bf16 = np.empty(x.shape, np.uint16)  # for which cheaper forms are used
    kernels.activate(POOL, x, None, bf16, kernels.Activation(*activation), saved, None, EXACT)()
    kernels.activate_backward(POOL, np.ones_like(x), slope, kernels.Activation(*activation), saved, None, EXACT)()
    np.testing.assert_allclose((bf16.astype(np.uint32) << 16).view(np.float32), y, atol=6e-4, rtol=6e-3)
    np.testing.assert_allclose(slope, slope_along(formula, x, np.ones(1)), atol=3e-3)


def test_sixteen_bits_round_to_nearest_over_the_whole_range():
    x = (normal(1, 3, 37) * 10.0 ** RNG.integers(-30, 30, (1, 3, 37))).astype(np.float32)
    half, back = np.empty(x.shape, np.uint16), np.empty_like(x)
    kernels.combine(POOL, half, x, None, None, 1)()
    kernels.combine(POOL, back, half, None, None, 1)()
    np.testing.assert_allclose(back, x, rtol=2**-8)


@pytest.mark.parametrize("flip", ["", "a", "b", "out"])
def test_matmul_takes_operands_in_either_order(flip):
    def operand(name, rows, columns):
        return normal(2, columns, rows).swapaxes(1, 2) if name == flip else normal(2, rows, columns)

    a, b, out = operand("a", 230, 410), operand("b", 410, 75), operand("out", 230, 75)
    expected = 0.5 * a.astype(float) @ b + out
    kernels.matmul(POOL, out, a, b, out, 0.5)()
    np.testing.assert_allclose(out, expected, atol=2e-4)


@pytest.mark.parametrize("depth", [33, 64, 197, 410])
def test_matmul_of_sixteen_bit_operands_keeps_faint_rows_and_columns_and_shows_what_is_not_finite(depth):
    a, b = normal(2, 45, depth) * np.logspace(-6, 6, 45)[:, None], normal(2, depth, 75) * np.logspace(-6, 6, 75)
    a[0, 7], b[0, :, 9], a[1, 3, 5] = 1, 1, np.inf  # the largest sum that there can be, and a fault
    a, b = (np.float32(each).view(np.uint32) >> 16 for each in (a, b))
    out = np.empty((2, 45, 75), np.float32)
    kernels.matmul(POOL, out, np.uint16(a), np.uint16(b), None, 0.5)()
    a, b = ((each << 16).view(np.float32).astype(float) for each in (a, b))
    sizes = np.linalg.norm(a[0], axis=1)[:, None] * np.linalg.norm(b[0], axis=0)
    np.testing.assert_allclose(out[0] / sizes, 0.5 * a[0] @ b[0] / sizes, atol=2e-4)
    assert np.array_equal(np.flatnonzero(~np.isfinite(out[1]).any(axis=1)), [3])


def test_a_kernel_lets_other_python_threads_run():
    a, out = normal(1, 600, 600), np.zeros((1, 600, 600), np.float32)
    halfway = False
    for _ in range(50):  # with the interpreter locked, the output could never be seen half written
        out[:] = 0
        worker = threading.Thread(target=kernels.matmul(kernels.Pool(1), out, a, a, None, 1))
        worker.start()
        while worker.is_alive() and not halfway:
            halfway = out[0, 0, 0] != 0 and out[0, -1, -1] == 0
        worker.join()
        if halfway:
            break
    assert halfway


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_drop_a_pool_whose_workers_it_lacks():
    x, pool = normal(1, 600, 600), kernels.Pool(3)
    kernels.softmax(pool, x, x)()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        del pool
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
