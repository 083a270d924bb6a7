"""From a video's signal to the sRGB that models are trained on. Tags are numbered as in ITU-T H.273."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

Shade = Callable[[Array], Array]

RGB, UNTAGGED = 0, 2
_YCGCO, _BT2020_CL, _YDZDX, _DERIVED, _DERIVED_CL, _ICTCP, _IPT, _YCGCO_RE, _YCGCO_RO = 8, *range(10, 18)
_LINEAR, _PQ, _HLG = 8, 16, 18
_BT709, _BT2020, _XYZ = 1, 9, 10
# The shares of red and of blue in luma, by matrix. Any other is taken as BT.601, as FFmpeg and OpenCV take it.
_LUMA_SHARES = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_BT601_SHARES = (0.299, 0.114)
_D65 = (0.3127, 0.3290)
_CHROMATICITIES = {  # x and y of red, green and blue
    _BT709: (0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    5: (0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    _BT2020: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
}
# ITU-R BT.2100, in 4096ths.
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_LMS_TO_ICTCP = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408: what paper white is shown at, on the reference display
_KNEE = 0.75  # of white; light under it is left as it is
_TABLE_STEPS = 1 << 14


class Tags(NamedTuple):
    matrix: int = UNTAGGED
    transfer: int = UNTAGGED
    primaries: int = UNTAGGED
    is_full_range: bool = False


def _to_xyz(primaries: int) -> Array:
    if primaries == _XYZ:
        return np.eye(3)
    x, y = np.reshape((*_CHROMATICITIES.get(primaries, _CHROMATICITIES[_BT709]), *_D65), (4, 2)).T
    points = np.stack([x / y, np.ones(4), (1 - x - y) / y])
    return points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3])


def _pq_light(signal: Array) -> Array:
    root = signal ** (32 / 2523)
    return 10000 / _WHITE_NITS * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _hlg_light(signal: Array) -> Array:
    """Of the scene, from 0 to 1."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


def _sdr_light(signal: Array) -> Array:
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _srgb(light: Array) -> Array:
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


_LIGHTS: dict[int, Callable[[Array], Array]] = {_PQ: _pq_light, _HLG: _hlg_light, _LINEAR: np.asarray}


def _looked_up(table: Array, signal: Array) -> Array:
    return table.take((signal * _TABLE_STEPS + 0.5).astype(np.int32), mode="clip")


def _tone_mapper(transfer: int, primaries: int, to_rgb: Array) -> Shade:
    """Keeps what an SDR picture could hold, and bends brighter light towards white without changing its hue."""
    steps = np.linspace(0, 1, _TABLE_STEPS + 1)
    lights, levels = _LIGHTS[transfer](steps).astype(np.float32), (_srgb(steps) + 0.5).astype(np.uint8)
    to_xyz = _to_xyz(primaries) @ to_rgb
    luminance, gamut = to_xyz[1].astype(np.float32), np.linalg.solve(_to_xyz(_BT709), to_xyz).astype(np.float32)

    def shade(signal: Array) -> Array:
        light = _looked_up(lights, np.moveaxis(signal, -1, 0))
        if transfer == _HLG:
            light *= _HLG_PEAK_NITS / _WHITE_NITS * np.maximum(np.einsum("j,j...", luminance, light), 0) ** 0.2
        light = np.einsum("ij,j...->i...", gamut, light)  # not BLAS, which maps a large buffer for each thread
        if transfer != _LINEAR:
            brightest = light.max(0, initial=_KNEE)
            over = brightest - _KNEE
            light *= (_KNEE + over * (1 - _KNEE) / (over + 1 - _KNEE)) / brightest
        return np.moveaxis(_looked_up(levels, light), 0, -1)

    return shade


def _constant_luminance(shares: tuple[float, float], transfer: int, then: Shade | None) -> Shade:
    """Here luma is the encoded luminance itself, so green has to be found in linear light."""
    steps = np.linspace(0, 1, _TABLE_STEPS + 1)
    lights = _LIGHTS.get(transfer, _sdr_light)(steps)
    (red, blue), peak = shares, lights[-1]

    def encoded(light: Array | float) -> Array:
        return np.asarray(np.interp(light, lights, steps))

    def restored(luma: Array, difference: Array, share: float) -> Array:
        return luma + 2 * difference * np.where(difference > 0, 1 - encoded(share * peak), encoded((1 - share) * peak))

    def shade(signal: Array) -> Array:
        luma = signal[..., 0]
        blues, reds = restored(luma, signal[..., 1], blue), restored(luma, signal[..., 2], red)
        rest = _looked_up(lights, luma) - red * _looked_up(lights, reds) - blue * _looked_up(lights, blues)
        colours = np.stack([reds, encoded(rest / (1 - red - blue)), blues], axis=-1)
        return then(colours) if then else (255 * colours.clip(0, 1) + 0.5).astype(np.uint8)

    return shade


def _luma_shares(tags: Tags) -> tuple[float, float]:
    if tags.matrix in (_DERIVED, _DERIVED_CL):
        red, _, blue = _to_xyz(tags.primaries)[1]
        return red, blue
    is_hdr = tags.transfer in (_PQ, _HLG)
    return _LUMA_SHARES.get(tags.matrix, _LUMA_SHARES[_BT2020] if is_hdr and tags.matrix == UNTAGGED else _BT601_SHARES)


def _unmixing(tags: Tags) -> Array:
    """From the three signals, as a column, to red, green and blue."""
    if tags.matrix in (RGB, _BT2020_CL, _DERIVED_CL):
        return np.eye(3)
    if tags.matrix == _YCGCO:
        return np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
    if tags.matrix in (_YCGCO_RE, _YCGCO_RO):  # these spend two more bits, or one, than the colours have
        return np.array([[2, -1, 1], [2, 1, 0], [2, -1, -1]]) * (2 if tags.matrix == _YCGCO_RE else 1)
    if tags.matrix == _YDZDX:
        return np.array([[0.991902, 0, 2], [1, 0, 0], [1 / 0.986566, 2 / 0.986566, 0]])
    if tags.matrix == _ICTCP:
        return np.linalg.inv(_LMS_TO_ICTCP[tags.transfer])
    red, blue = _luma_shares(tags)
    blues, reds, green = 2 - 2 * blue, 2 - 2 * red, 1 - red - blue
    return np.array([[1, 0, reds], [1, -blues * blue / green, -reds * red / green], [1, blues, 0]])


def _shade(tags: Tags) -> Shade | None:
    shade = None
    if tags.matrix == _ICTCP:
        shade = _tone_mapper(tags.transfer, _BT2020, np.linalg.inv(_RGB_TO_LMS))
    elif tags.transfer in _LIGHTS:
        untagged = _BT709 if tags.transfer == _LINEAR else _BT2020
        primaries = _XYZ if tags.matrix == _YDZDX else untagged if tags.primaries == UNTAGGED else tags.primaries
        shade = _tone_mapper(tags.transfer, primaries, np.eye(3))
    if tags.matrix in (_BT2020_CL, _DERIVED_CL):
        return _constant_luminance(_luma_shares(tags), tags.transfer, shade)
    return shade


@functools.lru_cache(8)
def conversion(
    tags: Tags, channels: int, bits: int, levels: tuple[float, float] | None = None
) -> tuple[Array, Shade | None]:
    """The `matrix` and `shade` of `Planes`, for one signal or three. `levels` are luma's black and white."""
    if tags.matrix == _IPT:
        raise InputError("its colours are Dolby Vision's own (IPT), which FFmpeg cannot show. Convert it to HDR10")
    if tags.matrix in (_ICTCP, _YDZDX) and tags.transfer != _HLG:
        tags = tags._replace(transfer=_PQ)
    step = 2.0 ** (bits - 8)
    black, white = levels or ((0, 2**bits - 1) if tags.is_full_range else (16 * step, 235 * step))
    gains, zeros = np.full(3, 1 / (white - black)), np.full(3, float(black))
    if tags.matrix != RGB:
        zeros[1:] = 128 * step
        gains[1:] *= 1 if tags.is_full_range or tags.matrix == _YCGCO else 219 / 224
    factors = (_unmixing(tags) * gains).T[:channels] if channels == 3 or tags.matrix != RGB else gains[None]
    shade = _shade(tags)
    matrix = np.vstack([factors, -(zeros[:channels, None] * factors).sum(0)]) * (1 if shade else 255)
    return np.ascontiguousarray(matrix, np.float32), shade
