"""Pictures that ride through a fixed view on a conveyor belt, with no cut between them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from edge_tta_runtime.info import Array

from ..filters import clouds, resample

FRAMES_EACH = 12
_SIZE = 0.9  # of the view's sides; the rest is the belt's rails and the gap between pictures
_IN_VIEW = 1  # frames either side of the middle one in which a picture fills the view enough to be scored


def ride(
    items: Sequence[int], picture: Callable[[int], Array], rng: np.random.Generator
) -> Iterator[tuple[int, bool, Array]]:
    """For each frame: the item nearest the middle, whether it is there to be scored, and the view."""
    height, width, channels = picture(items[0]).shape
    rows, columns = max(1, round(_SIZE * height)), max(1, round(_SIZE * width))
    rubber = (50 + 40 * clouds(height, width, 1.2, rng)).astype(np.uint8).repeat(channels, 2)
    rails = np.abs(np.linspace(-1, 1, height)) > (1 + _SIZE) / 2

    def tile(position: int) -> Array:
        view = rubber.copy()
        if position < len(items):
            top, left = (height - rows) // 2, rng.integers(width - columns + 1)
            view[top : top + rows, left : left + columns] = resample(picture(items[position]), rows, columns) + 0.5
        view[rails] = 150
        return view

    tiles = [tile(len(items)), tile(0)]
    for position, item in enumerate(items):
        tiles = [*tiles[-2:], tile(position + 1)]
        strip = np.concatenate(tiles, axis=1)
        for step in range(-FRAMES_EACH // 2, FRAMES_EACH // 2):
            left = width + step * width // FRAMES_EACH
            yield item, abs(step) <= _IN_VIEW, strip[:, left : left + width]
