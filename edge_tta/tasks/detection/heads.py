"""How a detector's raw output says where its boxes are.

The output has a row for each candidate: the numbers of its box, then those of its scores. Rows run through the levels
of a feature pyramid, the cells of each level line by line, and the anchors of each cell. That is the order in which
channels-last convolutions write them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edge_tta_runtime.info import Array

from ..prediction import sigmoid

Options = Mapping[str, Any]


def corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


class Head:
    """Reads one kind of raw output. A subclass needs only `boxes`, and the attributes in which it differs."""

    box_values = 4  # how many numbers of a row belong to its box
    scoring = "sigmoid"  # or "objectness", "background first" or "background last"
    nms = True  # false if it was trained to give each object once
    every_class = False  # a candidate is offered under each class that passes, and not only under its best

    def __init__(self, size: tuple[int, int], rows: int, options: Options) -> None:
        """`size` is the input's height and width, and `options` the bundle's `task_options`."""
        self.size = size

    def code(self, values: Array) -> Array:
        """The four numbers that a box's values come down to."""
        return values

    def boxes(self, code: Array, rows: Array) -> Array:
        """Left, top, right and bottom in the input's pixels, for the candidates in `rows`."""
        raise NotImplementedError

    def box_loss(self, values: Array, code: Array) -> tuple[Array, Array]:
        """For each row, a loss that is zero where `values` give the box of `code`; and its gradient."""
        gap = values - code
        slope = np.clip(gap, -1, 1)  # Huber's loss
        return (slope * (gap - slope / 2)).sum(axis=1), slope


class _Squashed(Head):
    """A head whose box is made of sigmoids, for which the natural loss is their divergence."""

    def box_loss(self, values: Array, code: Array) -> tuple[Array, Array]:
        wanted = sigmoid(code)
        divergence = np.logaddexp(0, values) - np.logaddexp(0, code) - wanted * (values - code)
        return 2 * divergence.sum(axis=1), 2 * (sigmoid(values) - wanted)


class _Pyramid(Head):
    """For each level, `grids` has its lines and columns, `strides` a cell's side, or its width and height, and
    `anchors` the width and height of each anchor, if there are any. All are in the input's pixels."""

    def __init__(self, size: tuple[int, int], rows: int, options: Options) -> None:
        super().__init__(size, rows, options)
        grids = np.array(options["grids"], np.int64).reshape(-1, 2)
        anchors = [np.array(each, np.float32).reshape(-1, 2) for each in options.get("anchors", [[0, 0]] * len(grids))]
        self._strides = np.array([np.broadcast_to(stride, 2) for stride in options["strides"]], np.float32)
        self._columns, self._depths = grids[:, 1], np.array([len(each) for each in anchors])
        self._starts = np.cumsum([0, *(grids.prod(axis=1) * self._depths)])
        self._anchors, self._first_anchors = np.concatenate(anchors), np.cumsum([0, *self._depths])
        if not len(grids) == len(self._strides) == len(anchors) or grids.min() < 1 or self._starts[-1] != rows:
            raise ValueError(f"its grids do not make {rows} candidates")

    def cells(self, rows: Array) -> tuple[Array, Array, Array]:
        """The centre of each row's cell, the cell's size, and the size of the row's anchor."""
        level = np.searchsorted(self._starts, rows, "right") - 1
        cell, anchor = np.divmod(rows - self._starts[level], self._depths[level])
        place, stride = np.stack(np.divmod(cell, self._columns[level])[::-1], axis=1), self._strides[level]
        return (place + 0.5).astype(np.float32) * stride, stride, self._anchors[self._first_anchors[level] + anchor]


class Anchored(_Squashed, _Pyramid):
    """YOLOv5 and YOLOv7: the centre lies within a cell's width of the cell's own, and sides within four anchors."""

    scoring = "objectness"

    def boxes(self, code: Array, rows: Array) -> Array:
        (centre, stride, anchor), doubled = self.cells(rows), 2 * sigmoid(code)
        return corners(centre + (doubled[:, :2] - 1) * stride, np.square(doubled[:, 2:]) * anchor)


class AnchorFree(_Pyramid):
    """YOLOv8 and later: the distance in cells from a cell's centre to each side.

    Each is given as it is, or as the logits of a distribution over `bins` whole distances, whose mean counts.
    """

    def __init__(self, size: tuple[int, int], rows: int, options: Options) -> None:
        super().__init__(size, rows, options)
        self._bins, self.nms = int(options["bins"]), bool(options["nms"])
        self.box_values, self.every_class = 4 * self._bins, not self.nms

    def _distribution(self, values: Array) -> tuple[Array, Array]:
        """The share of each bin, and the distance that it stands for."""
        logits = values.reshape(-1, 4, self._bins)
        shares = logits - logits.max(axis=2, keepdims=True)
        shares /= np.exp(shares, out=shares).sum(axis=2, keepdims=True)
        return shares, np.arange(self._bins, dtype=np.float32)

    def code(self, values: Array) -> Array:
        return values if self._bins == 1 else np.einsum("rsb,b->rs", *self._distribution(values))

    def boxes(self, code: Array, rows: Array) -> Array:
        centre, stride, _ = self.cells(rows)
        return np.concatenate([centre - code[:, :2] * stride, centre + code[:, 2:] * stride], axis=1)

    def box_loss(self, values: Array, code: Array) -> tuple[Array, Array]:
        means = self.code(values)
        loss, slope = super().box_loss(means, code)
        if self._bins == 1:
            return loss, slope
        shares, distances = self._distribution(values)
        return loss, (slope[..., None] * shares * (distances - means[..., None])).reshape(values.shape)


class Ssd(_Pyramid):
    """SSD: the centre's offset in anchors and the logarithm of the sides, each times one of `weights`."""

    scoring = "background first"
    every_class = True
    _LARGEST = np.log(np.float32(1000 / 16))  # of a side, in anchors, as in training

    def __init__(self, size: tuple[int, int], rows: int, options: Options) -> None:
        super().__init__(size, rows, options)
        self._weights = np.array(options["weights"], np.float32).reshape(4)

    def boxes(self, code: Array, rows: Array) -> Array:
        (centre, _, anchor), code = self.cells(rows), code / self._weights
        boxes = corners(centre + code[:, :2] * anchor, np.exp(np.minimum(code[:, 2:], self._LARGEST)) * anchor)
        return np.clip(boxes, 0, self.size[::-1] * 2)


class Detr(_Squashed):
    """DETR: a row for each query, with the logits of the centre and the sides as shares of the input."""

    scoring = "background last"
    nms = False

    def boxes(self, code: Array, rows: Array) -> Array:
        scaled = sigmoid(code) * np.array(self.size[::-1] * 2, np.float32)
        return corners(scaled[:, :2], scaled[:, 2:])


HEADS: dict[str, type[Head]] = {"anchored": Anchored, "anchor-free": AnchorFree, "ssd": Ssd, "detr": Detr}
