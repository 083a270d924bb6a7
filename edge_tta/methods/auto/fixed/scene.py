"""What stays put in some frames of one view, and what does not."""

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from .pictures import SPECK, aligned, around, cell_means, median, quantile, specks


def _gaps(picture: Array, usual: Array) -> Array:
    """Speck by speck, less what a change of exposure adds to all."""
    gaps = specks(picture) - usual
    return np.array([plane - quantile(plane, 0.5) for plane in gaps])


class Scene(NamedTuple):
    background: Array  # the median of the frames
    usual: Array  # its specks
    steady: Array  # for each speck, whether most frames agree on it. Where parts come and go, the median is no picture
    noise: float  # in grey levels

    @classmethod
    def of(cls, frames: list[Array], reference: Array) -> Scene:
        """It aligns the frames in their list."""
        aligned(frames, reference)
        background = median(frames)
        usual = specks(background)
        levels = np.sort([_gaps(frame, usual) for frame in frames], axis=0)
        spread = around((levels[-2] - levels[1]).mean(axis=0)).mean(axis=0)
        edges = around(usual.mean(axis=0)).std(axis=0)
        steady = spread <= 2 * quantile(spread, 0.25) + 0.5 + edges / 8  # they tremble
        # Differences along a row leave out changes of light.
        gaps = (np.subtract(frame[::SPECK, :, 0], background[::SPECK, :, 0], dtype=np.float32) for frame in frames)
        sizes = np.mean([np.abs(gap - np.roll(gap, 2, 1)) for gap in gaps], axis=0)
        return cls(background, usual, steady, quantile(cell_means(sizes.repeat(SPECK, 0), SPECK)[steady], 0.5))

    def brightening(self, picture: Array) -> float:
        """In grey levels, of what stays put."""
        return quantile((specks(picture) - self.usual)[:, self.steady], 0.5)

    def things(self, picture: Array) -> Array:
        """For each speck, whether it is on or beside something that the background lacks."""
        sizes = np.abs(_gaps(picture, self.usual)).mean(axis=0)
        unusual = sizes > 3.5 * quantile(sizes[self.steady], 0.5) + 0.25
        unusual &= around(unusual).sum(axis=0) > 1  # a lone speck is rain or snow
        return np.asarray(around(unusual).any(axis=0))
