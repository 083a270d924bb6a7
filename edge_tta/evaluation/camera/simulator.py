"""Sensor and codec together."""

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from .codec import Codec
from .sensor import Sensor


class Simulator:
    """What a camera would send of a scene under a shift. A frame of a new size starts a new camera."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._shape: tuple[int, ...] = ()

    def __call__(self, pixels: Array, shift: str | None = None, severity: float = 3) -> Array:
        if pixels.dtype != "uint8" or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
            raise InputError(
                "the simulated camera takes grey or colour images. For other inputs, use --order filmed or shuffled "
                "with --shift gaussian_noise"
            )
        if pixels.shape != self._shape:
            self._shape, self._sensor, self._codec = pixels.shape, Sensor(pixels.shape, self._seed), Codec(pixels.shape)
        return self._codec(self._sensor(pixels, shift, severity))
