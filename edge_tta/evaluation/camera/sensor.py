"""From a clear frame to what a camera would have made of the same scene under a shift."""

import numpy as np

from edge_tta_runtime.info import Array

from .weather import WEATHER, Effect

_FULL_WELL = 4000  # electrons in a white pixel of the clear picture
_READ_NOISE = 3  # electrons
_MOST_GAIN = 40
_EXPOSURE_RATE = 0.2  # of the error, in stops, that each frame corrects
_LEVELS = 2**14  # of linear light: enough to tell the darkest 8-bit values apart

_CODES = np.arange(256) / 255
_TO_LINEAR = np.where(_CODES <= 0.04045, _CODES / 12.92, ((_CODES + 0.055) / 1.055) ** 2.4).astype(np.float32)
_TO_SRGB = np.rint(np.interp(np.linspace(0, 1, _LEVELS), _TO_LINEAR, np.arange(256))).astype(np.uint8)


class Sensor:
    """Frames are uint8 (height, width, channels), all of one size. The exposure follows the light with a lag."""

    def __init__(self, shape: tuple[int, ...], seed: int = 0) -> None:
        self._size, self._seed, self._rng = (shape[0], shape[1]), seed, np.random.default_rng(seed)
        # Drawing noise costs more than all the rest, so each frame takes a stretch of one long draw.
        self._noise = self._rng.standard_normal(2 * int(np.prod(shape)), np.float32)
        self._effects: dict[str, Effect] = {}
        self._gain, self._frame = 1.0, 0

    def _effect(self, shift: str) -> Effect:
        """A shift that comes again has its lamps and smears where they were."""
        if shift not in self._effects:
            rng = np.random.default_rng([self._seed, list(WEATHER).index(shift)])
            self._effects[shift] = WEATHER[shift](*self._size, rng)
        return self._effects[shift]

    def __call__(self, pixels: Array, shift: str | None = None, severity: float = 3) -> Array:
        clear = _TO_LINEAR.take(pixels.transpose(2, 0, 1))
        light = self._effect(shift)(clear, severity, self._frame) if shift and severity > 0 else clear
        # The clear frame was exposed as its own camera saw fit, so its mean is what the meter aims for.
        aim, metered = (float(image.mean()) + 1e-6 for image in (clear, light))
        self._gain *= (min(aim / metered, _MOST_GAIN) / self._gain) ** (_EXPOSURE_RATE if self._frame else 1)
        self._frame += 1

        start = self._rng.integers(light.size)
        exposed = np.sqrt(light / _FULL_WELL + (_READ_NOISE / _FULL_WELL) ** 2, dtype=np.float32)
        exposed *= self._noise[start : start + light.size].reshape(light.shape)
        exposed += light
        exposed *= self._gain * (_LEVELS - 1)
        return np.stack(list(_TO_SRGB.take((exposed + 0.5).astype(np.intp), mode="clip")), axis=-1)
