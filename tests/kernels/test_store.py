"""Packing and unpacking saved activations. Like its neighbours it needs only NumPy, so it runs under emulation too."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_tta_runtime.engine import Storage
from edge_tta_runtime.native import kernels
from edge_tta_runtime.packing import fit_keep, pack, saved_bits

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def tensors(draw):
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 90), st.sampled_from([1, 3, 16, 24, 100, 257, 2100])))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    values = rng.standard_normal(shape, np.float32)
    form = draw(st.sampled_from(["normal", "heavy", "rectified", "uneven"]))
    values = {
        "heavy": values**3,
        "rectified": values.clip(0),
        "uneven": values * 10 ** rng.random((*shape[:2], 1)),
    }.get(form, values)
    return (values * 10.0 ** draw(st.integers(-6, 6))).astype(np.float32)


def round_trip(x, bits, keep, threads=2):
    pool, storage = kernels.Pool(threads), kernels.Storage(bits, keep)
    saved, out = np.full(kernels.saved_bytes(x.shape, storage), 0xA5, np.uint8), np.full_like(x, np.nan)
    kernels.pack(pool, x, saved, storage)()
    kernels.unpack(pool, saved, out, storage)()
    return out


@seeded
@given(tensors())
def test_exact_storage_returns_the_same_bits(x):
    assert np.array_equal(round_trip(x, 32, 1.0), x)


@seeded
@given(tensors(), st.floats(0, 0.9))
def test_pruning_keeps_the_largest_values_and_no_more_than_its_share(x, keep):
    out = round_trip(x, 32, keep)
    kept, allowed = out != 0, int(keep * x.size)
    assert np.array_equal(out[kept], x[kept])
    assert np.abs(x[~kept]).max(initial=0) <= np.abs(x[kept]).min(initial=np.inf)
    assert kept.sum() <= allowed
    slack = 2 if x.size <= 16384 else 0.08 * x.size  # a large tensor's threshold comes from a sample
    assert kept.sum() >= min(allowed, np.count_nonzero(x)) - slack


@seeded
@given(tensors())
def test_eight_bits_are_within_half_a_step(x):
    assert np.abs(round_trip(x, 8, 1.0) - x).max() <= 0.501 * np.abs(x).max() / 127


@seeded
@given(tensors(), st.sampled_from([2, 4, 8]), st.sampled_from([0.1, 0.3, 1.0]))
def test_coarse_codes_keep_the_signs_and_the_energy_of_what_is_kept(x, bits, keep):
    out, exact = round_trip(x, bits, keep).astype(float), round_trip(x, 32, keep).astype(float)
    assert (out * x >= 0).all()
    assert keep == 1 or np.array_equal(out != 0, exact != 0)
    assert (out * exact).sum() == pytest.approx((exact * exact).sum(), rel=0.01)


@seeded
@given(tensors(), st.sampled_from([2, 4, 8, 32]), st.floats(0, 1))
def test_the_result_does_not_depend_on_the_threads(x, bits, keep):
    assert np.array_equal(round_trip(x, bits, keep, 1), round_trip(x, bits, keep, 3))


@pytest.mark.parametrize("bits", [2, 4, 8, 32])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_not_hidden(bits, poison):
    x = np.ones((1, 5, 40), np.float32)
    x[0, 2, 3] = poison
    assert not np.isfinite(round_trip(x, bits, 1.0)).all()
    assert round_trip(x, bits, 0.2).shape == x.shape


def test_a_quarter_at_four_bits_takes_a_little_over_two_bits_an_element():
    x = np.random.default_rng(0).standard_normal(1 << 18, np.float32)
    assert 2 <= 8 * pack(x, Storage(4, 0.25)).nbytes / x.size < 2.1


def test_pruning_follows_the_worked_example():
    assert pack(np.float32([0.5, -3, 1, 2]), Storage(32, 0.5)).unpack().tolist() == [0, -3, 0, 2]


def test_unpacking_noise_stays_inside_its_buffers():
    storage, out = kernels.Storage(4, 0.3), np.zeros((2, 50, 100), np.float32)
    noise = np.random.default_rng(0).integers(0, 256, kernels.saved_bytes(out.shape, storage), np.uint8)
    kernels.unpack(kernels.Pool(1), noise, out, storage)()
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("budget", "most", "wanted"), [(9e9, 1, (0.5, 0.1)), (440, 1, (0.25, 0.05)), (1220, 1e6, (1, 0.4)), (1, 1, (0, 0))]
)
def test_keep_ratios_take_the_largest_common_factor_that_fits(budget, most, wanted):
    found = fit_keep({"a": 0.5, "b": 0.1}, lambda keep: saved_bits({"a": 100, "b": 100}, keep, 8) <= budget, most)
    assert tuple(found.values()) == pytest.approx(wanted, rel=2e-3)
