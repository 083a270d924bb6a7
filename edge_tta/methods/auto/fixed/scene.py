"""What stays put in some frames of one view, and what does not."""

from typing import NamedTuple

import numpy as np

from edge_tta_runtime.info import Array

from .pictures import SPECK, aligned, around, cell_means, grey, median, quantile, softened, specks

_DARK = 16  # grey levels; the colour of anything darker is mostly noise


def _gaps(picture: Array, usual: Array) -> Array:
    """Speck by speck, less what a change of exposure adds to all."""
    gaps = specks(picture) - usual
    return np.array([plane - quantile(plane, 0.5) for plane in gaps])


class Scene(NamedTuple):
    background: Array  # the median of the frames
    usual: Array  # its specks
    steady: Array  # for each speck, whether most frames agree on it. Where parts come and go, the median is no picture
    bare: Array  # whether it is among the steady ones with less detail. Leaves and edges tremble, which is no noise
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
        detail = cell_means(np.abs(np.subtract(grey(background), grey(softened(background)), dtype=np.int16)), SPECK)
        detail = around(detail).mean(axis=0)
        bare = steady & (detail <= max(quantile(detail, 0.33), quantile(detail[steady], 0.1)))
        # Differences along a row leave out changes of light.
        gaps = (np.subtract(frame[::SPECK, :, 0], background[::SPECK, :, 0], dtype=np.float32) for frame in frames)
        sizes = [cell_means(np.abs(gap - np.roll(gap, 2, 1)).repeat(SPECK, 0), SPECK)[bare] for gap in gaps]
        # The median of the frames, since a speck is steady even if something crosses it in one of them.
        return cls(background, usual, steady, bare, quantile(median(sizes), 0.5))

    @property
    def cast(self) -> float:
        """How far what stays put is from grey: the logarithm of the brightest channel over the dimmest."""
        return float(np.ptp(np.log([quantile(plane[self.steady], 0.5) + _DARK for plane in self.usual])))

    def brightening(self, picture: Array) -> float:
        """In grey levels, of what stays put."""
        return quantile((specks(picture) - self.usual)[:, self.steady], 0.5)

    def things(self, picture: Array) -> Array:
        """For each speck, whether it is on or beside something that the background lacks."""
        sizes = np.abs(_gaps(picture, self.usual)).mean(axis=0)
        unusual = sizes > 3.5 * quantile(sizes[self.steady], 0.5) + 0.25
        unusual &= around(unusual).sum(axis=0) > 1  # a lone speck is rain or snow
        return np.asarray(around(unusual).any(axis=0))
