"""The decoding kernels against NumPy and a plain NMS."""

import numpy as np
import pytest

from edge_tta_runtime.native import kernels
from suppression import plain_nms

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("columns", [1, 3, 16, 21, 80])
def test_row_maxima_reads_only_its_columns_and_the_rows_that_pass(columns):
    table, best = RNG.standard_normal((50, columns + 6), np.float32) - 5, np.empty(50, np.float32)
    table[:, -1] = 9
    kernels.row_maxima(table[:, 5:-1], None, 0, best)
    assert np.array_equal(best, table[:, 5:-1].max(axis=1))
    kernels.row_maxima(table[:, 5:-1], table[:, 4], -5, best)
    assert np.array_equal(best, np.where(table[:, 4] > -5, table[:, 5:-1].max(axis=1), -np.inf))


@pytest.mark.parametrize("columns", [1, 3, 16, 21, 80])
def test_rows_reach_the_bar_by_any_column_or_by_not_being_numbers(columns):
    table = RNG.standard_normal((51, columns), np.float32) - 3
    table[7, -1], table[8, 0], table[50, -1] = np.nan, -1, 5
    assert kernels.rows_reaching(table, -1) == np.flatnonzero(~(table < -1).all(axis=1)).tolist()


@pytest.mark.parametrize(
    ("count", "iou", "most"), [(1, 0.5, 9), (400, 0.45, 400), (400, 0, 400), (400, 1, 33), (9, 0.2, 0)]
)
def test_nms_keeps_what_a_plain_one_keeps(count, iou, most):
    starts = RNG.uniform(-20, 60, (count, 2))
    boxes = np.float32(np.hstack([starts, starts + RNG.uniform(1, 40, (count, 2))]))
    classes = np.float32(RNG.integers(3, size=count))
    assert kernels.nms(boxes, classes, iou, most) == plain_nms(boxes, classes, iou)[:most]


def test_arrays_that_do_not_fit_are_refused():
    table = np.zeros((4, 4), np.float32)
    with pytest.raises(ValueError, match="classes has the wrong shape"):
        kernels.nms(table, table[0, :3], 0.5, 4)
    with pytest.raises(ValueError, match="not contiguous"):
        kernels.row_maxima(table.T, None, 0, np.empty(4, np.float32))
