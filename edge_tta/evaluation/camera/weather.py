"""What happens to light on its way to the sensor.

Light is linear float32, (channels, height, width), with 1 for white in the clear picture. Each shift is set up once
for a frame size, which fixes its lamps, smears and banks of fog, and gives a function of light, severity and frame
number. At severity 0 that changes nothing. Lengths are in pixels of a picture 480 high and scale with the frame.
"""

from collections.abc import Callable

import numpy as np

from edge_tta_runtime.info import Array

from ..filters import box_blur, clouds, convolve, disk, streak

Rng = np.random.Generator
Effect = Callable[[Array, float, int], Array]


def _patches(height: int, width: int, rng: Rng) -> Array:
    return clouds(height, width, 2.5, rng)[..., 0]


def _grid(height: int, width: int) -> tuple[Array, Array]:
    return np.linspace(0, 1, height, dtype=np.float32)[:, None], np.linspace(0, 1, width, dtype=np.float32)


def _glow(height: int, width: int, row: float, column: float, radius: float) -> Array:
    rows, columns = _grid(height, width)
    return 1 / (1 + ((rows - row) ** 2 + ((columns - column) * (width / height)) ** 2) / radius**2)


def _tint(light: Array, colour: tuple[float, float, float], power: float) -> Array:
    return np.array(colour if len(light) == 3 else [1], np.float32)[:, None, None] ** power


def _blurred(light: Array, radius: float, passes: int = 1) -> Array:
    for _ in range(passes):
        light = box_blur(light, radius * min(light.shape[1:]) / 480)
    return light


def night(height: int, width: int, rng: Rng) -> Effect:
    """Under a fifth of the light for each step of severity, left in pools under a few lamps, with little colour."""
    pools = np.sum(
        [_glow(height, width, row, column, 0.25) for row, column in rng.uniform(0.1, 0.9, (3, 2)).tolist()], 0
    )
    pools = pools / np.mean(pools)

    def effect(light: Array, severity: float, frame: int) -> Array:
        share = min(severity / 3, 1)
        faded = light * (1 - 0.6 * share) + light.mean(axis=0) * (0.6 * share)
        return faded * (pools**share * 0.18**severity) * _tint(light, (1.15, 1, 0.75), share)

    return effect


def fog(height: int, width: int, rng: Rng) -> Effect:
    """Koschmieder's law over level ground, so that the top of the picture is farthest. Banks of it drift slowly."""
    distance = 1 / (0.55 + 0.9 * _grid(height, width)[0])
    banks = [_patches(height, width, rng) - 0.5 for _ in range(2)]

    def effect(light: Array, severity: float, frame: int) -> Array:
        density = 1 + 0.4 * (banks[0] * float(np.cos(frame / 400)) + banks[1] * float(np.sin(frame / 400)))
        transmission = np.exp(-0.48 * severity * distance * density)
        return _blurred(light, 0.25 * severity) * transmission + 0.6 * (1 - transmission)

    return effect


def smear(height: int, width: int, rng: Rng) -> Effect:
    """Grease on the lens: it scatters most of the light a little way, unevenly, and veils the picture."""
    grease = 0.8 + 0.4 * _patches(height, width, rng)

    def effect(light: Array, severity: float, frame: int) -> Array:
        scattered = np.minimum(grease * min(severity / 3, 1), 1)
        veil = 0.06 * severity * scattered
        return (light + scattered * (_blurred(light, 1.5 * severity, 2) - light)) * (1 - veil) + veil * light.mean()

    return effect


def defocus(height: int, width: int, rng: Rng) -> Effect:
    return lambda light, severity, frame: _blurred(light, 2.2 * severity)


def _falling(height: int, width: int, rng: Rng, share: float, shape: Array) -> Callable[[int, int], Array]:
    """A sheet of drops or flakes of this shape, which wraps around, by how far down and across it has moved."""
    seeds = (rng.random((height, width, 1)) < share) * rng.uniform(0.3, 1, (height, width, 1))
    sheet = (convolve(seeds.astype(np.float32), shape)[..., 0] * float(shape.sum() / shape.max())).clip(0, 1)
    return lambda down, across: np.roll(sheet, (down, across), (0, 1))


def rain(height: int, width: int, rng: Rng) -> Effect:
    """Streaks that are new in every frame, a dull veil, and drops that stay on the lens."""
    scale = min(height, width) / 480
    streaks = _falling(height, width, rng, 0.006 / scale, streak(40 * scale, 25 * scale, rng.uniform(70, 110)))
    drops = _falling(height, width, rng, 2e-4 / scale**2, disk(22 * scale))(0, 0)

    def effect(light: Array, severity: float, frame: int) -> Array:
        cover = 0.09 * severity + 0.11 * severity * streaks(*rng.integers(height * width, size=2).tolist())
        wet = light * (1 - cover) + 0.45 * cover
        return (wet + np.minimum(drops * (0.6 * severity), 1) * (_blurred(wet, 7) - wet)) * 0.75**severity

    return effect


def snow(height: int, width: int, rng: Rng) -> Effect:
    """Small far flakes and large near ones, which fall faster, before a white veil."""
    scale = min(height, width) / 480
    far = _falling(height, width, rng, 0.012 / scale**2, disk(1.3 * scale))
    near = _falling(height, width, rng, 0.0008 / scale**2, disk(4 * scale))

    def effect(light: Array, severity: float, frame: int) -> Array:
        fall = round(frame * 7 * scale)
        cover = np.minimum(severity * (0.1 + 0.22 * (far(fall, fall // 4) + near(3 * fall, -fall // 2))), 1)
        return light * (1 - cover) + 0.8 * cover

    return effect


def glare(height: int, width: int, rng: Rng) -> Effect:
    """A low sun at the top of the picture. Its flare covers the scene, and the exposure closes down against it."""
    column = rng.uniform(0.15, 0.85)
    flare = 2 * _glow(height, width, 0.05, column, 0.22) + 0.3 * _glow(height, width, 0.7, 1 - column, 0.08) ** 2
    return lambda light, severity, frame: light + flare * severity * _tint(light, (1, 0.85, 0.6), 1)


def lamp(height: int, width: int, rng: Rng) -> Effect:
    """A dimmer, warmer lamp at one side, with the white balance unchanged. Mains flicker rolls down the picture."""
    reach = _glow(height, width, rng.uniform(0.2, 0.8), float(rng.integers(2)), 0.6)
    rows = _grid(height, width)[0]

    def effect(light: Array, severity: float, frame: int) -> Array:
        bands = 1 + 0.04 * severity * np.sin(18 * rows + 0.7 * frame)
        return light * (reach ** (severity / 3) * bands) * _tint(light, (0.8, 0.56, 0.3), severity)

    return effect


WEATHER = {shift.__name__: shift for shift in (night, fog, smear, defocus, rain, snow, glare, lamp)}
