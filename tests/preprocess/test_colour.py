"""Colours are encoded here by the forward equations of BT.2100, BT.2020 and H.273, and must come back as they were."""

import av
import numpy as np
import pytest

from edge_tta import InputError
from edge_tta.preprocess.resizing import Showing
from edge_tta.preprocess.video import Picture
from edge_tta_runtime.info import Input
from media import gap, picture

SCENE = (picture(48, 32) * 0.9).astype(np.uint8)
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
LUMA = np.array([0.2627, 0.6780, 0.0593])


def linear(pixels):
    values = pixels / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    scene = nits / 1000 * ((nits @ LUMA)[..., None] / 1000) ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


def ycbcr(colours, red=0.2627, blue=0.0593):
    luma = colours @ [red, 1 - red - blue, blue]
    return luma, (colours[..., 2] - luma) / (2 - 2 * blue), (colours[..., 0] - luma) / (2 - 2 * red)


def shown(signals, matrix, transfer=2, primaries=2, chroma_span=896, channels=3):
    height, width = signals[0].shape
    frame = av.VideoFrame(width, height, "yuv444p10le")
    codes = 64 + 876 * signals[0], 512 + chroma_span * signals[1], 512 + chroma_span * signals[2]
    for plane, values in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, "<u2").reshape(height, -1)[:, :width] = values.round()
    frame.colorspace, frame.color_trc, frame.color_primaries = matrix, transfer, primaries
    return Picture(frame).fit(Input("image", (height, width, channels)), Showing((width, height))).pixels


@pytest.mark.parametrize(("encode", "transfer"), [(pq, 16), (hlg, 18)], ids=["PQ", "HLG"])
def test_hdr_gives_the_sdr_picture_that_it_holds(encode, transfer):
    signals = ycbcr(encode(203 * linear(SCENE) @ TO_BT2020.T))
    assert gap(shown(signals, 9, transfer, 9), SCENE) < 0.7
    assert gap(shown(signals, 9, transfer, 9, channels=1)[..., 0], SCENE @ [0.299, 0.587, 0.114]) < 0.7
    assert gap(shown(signals, 9), SCENE) > 10


def test_highlights_keep_their_order_and_their_hue():
    nits = np.array([100, 203, 400, 1000, 10000])[None, :, None] * [[[1, 1, 1]], [[1, 0.5, 0.1]]]
    greys, oranges = shown(ycbcr(pq(nits @ TO_BT2020.T)), 9, 16, 9).astype(int)
    assert (np.diff(greys[:, 0]) > 0).all() and 235 < greys[1, 0] < 245 and greys[-1, 0] == 255
    assert linear(oranges[:, 1]) / linear(oranges[:, 0]) == pytest.approx([0.5] * 5, abs=0.02)


@pytest.mark.parametrize(
    ("matrix", "primaries", "shares"),
    [
        (1, 2, (0.2126, 0.0722)),
        (3, 3, (0.299, 0.114)),
        (4, 2, (0.30, 0.11)),
        (7, 2, (0.212, 0.087)),
        (9, 2, (0.2627, 0.0593)),
        (12, 9, (0.2627, 0.0593)),
        (12, 1, (0.2126, 0.0722)),
    ],
)
def test_each_matrix_of_luma_and_differences(matrix, primaries, shares):
    assert gap(shown(ycbcr(SCENE / 255, *shares), matrix, 2, primaries), SCENE) < 0.3


def test_ycgco():
    red, green, blue = np.moveaxis(SCENE / 255, 2, 0)
    signals = green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2
    assert gap(shown(signals, 8, chroma_span=876), SCENE) < 0.3


@pytest.mark.parametrize("matrix", [10, 13])
def test_constant_luminance(matrix):
    colours = SCENE / 255
    luma = 1.099 * ((((colours + 0.099) / 1.099) ** (1 / 0.45)) @ LUMA) ** 0.45 - 0.099
    blue, red = colours[..., 2] - luma, colours[..., 0] - luma
    signals = luma, blue / np.where(blue > 0, 1.5816, 1.9404), red / np.where(red > 0, 0.9936, 1.7184)
    assert gap(shown(signals, matrix, 14, 9), SCENE) < 0.5


def test_ictcp():
    red, green, blue = np.moveaxis(203 * linear(SCENE) @ TO_BT2020.T, 2, 0)
    rows = (1688, 2146, 262), (683, 2951, 462), (99, 309, 3688)
    long, medium, short = (pq((a * red + b * green + c * blue) / 4096) for a, b, c in rows)
    tritan, protan = 6610 * long - 13613 * medium + 7003 * short, 17933 * long - 17390 * medium - 543 * short
    assert gap(shown(((long + medium) / 2, tritan / 4096, protan / 4096), 14, 16, 9), SCENE) < 0.7


def test_the_xyz_differences_of_smpte_2085():
    x, y, z = np.moveaxis(pq(203 * linear(SCENE) @ TO_XYZ.T), 2, 0)
    assert gap(shown((y, (0.986566 * z - y) / 2, (x - 0.991902 * y) / 2), 11, 16, 10), SCENE) < 1.5


def test_colours_that_need_dolbys_own_data_are_refused_by_name():
    with pytest.raises(InputError, match="Dolby Vision"):
        shown(ycbcr(SCENE / 255), 15)
