"""How large a video's frames are and how many its decoder keeps, read from the bitstream without decoding it."""

import re
from typing import NamedTuple

from edge_tta_runtime.sizes import MIB

_SAMPLES = (1.0, 1.5, 2.0, 3.0)  # for each pixel, by chroma format: grey, 4:2:0, 4:2:2, 4:4:4
_H264_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_H264_SPS = rb"[\x07\x27\x47\x67]"
_HEVC_SPS = rb"\x42\x01"
# A sequence parameter set follows a start code, or its own length: in a packet, an avcC record or an hvcC record.
_PARAMETER_SETS = {
    "h264": re.compile(rb"(?:\x00\x00\x01|\A(?:\x00\x00\x00\x02..)?\x00\x00\x00.|\A\x01.{7})" + _H264_SPS, re.DOTALL),
    "hevc": re.compile(rb"(?:\x00\x00\x01|\x00\x00\x00.|[\x21\x61\xa1]\x00..{2})" + _HEVC_SPS, re.DOTALL),
}
# Frames held at most, and the bytes for each pixel of the decoder's own tables.
_OTHER_CODECS = {
    "mjpeg": (1, 0.2),
    "vp8": (5, 0.2),
    "vp9": (9, 1.0),
    "libvpx": (10, 1.0),  # these two decode transparency, with a second decoder
    "libvpx-vp9": (18, 2.0),
    "rawvideo": (0, 0.0),  # its frames are its packets
    "prores": (1, 0.2),
    "libdav1d": (10, 2.0),
    "av1": (10, 2.0),
    "h264": (8, 3.0),
    "hevc": (8, 5.0),
}
CODE_BYTES = 5 * MIB // 2  # of the demuxer and the decoder
_CONTEXT_BYTES = MIB  # their contexts, and the thread that runs them


class Header(NamedTuple):
    width: int
    height: int
    frame_bytes_per_pixel: float  # with the motion vectors that are kept beside each frame
    frames: int
    table_bytes_per_pixel: float
    has_alpha: bool = False

    @property
    def padded_pixels(self) -> int:
        return (-(-self.width // 64) * 64) * (-(-self.height // 32) * 32 + 2)

    @property
    def decoder_bytes(self) -> int:
        per_pixel = self.frames * self.frame_bytes_per_pixel + self.table_bytes_per_pixel
        return int(self.padded_pixels * per_pixel) + CODE_BYTES + _CONTEXT_BYTES


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._bits = "".join(f"{byte:08b}" for byte in data.replace(b"\x00\x00\x03", b"\x00\x00"))
        self._at = 0

    def take(self, count: int = 1) -> int:
        self._at += count
        if self._at > len(self._bits):
            raise ValueError("the header is cut short")
        return int(self._bits[self._at - count : self._at] or "0", 2)

    def golomb(self, at_most: int = 1 << 32) -> int:
        zeros = self._bits.index("1", self._at) - self._at
        value = self.take(2 * zeros + 1) - 1
        if value > at_most:
            raise ValueError("the header holds an impossible value")
        return value

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def _skip_scaling_list(bits: _Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if scale == 0:
            return


def _h264(bits: _Bits) -> Header:
    """ITU-T H.264, 7.3.2.1.1."""
    profile, chroma, wide = bits.take(24) >> 16, 1, False
    bits.golomb(31)
    if profile in _H264_HIGH_PROFILES:
        chroma = bits.golomb(3)
        bits.take(chroma == 3)
        wide = bits.golomb(6) + bits.golomb(6) > 0
        bits.take()
        for index in range((12 if chroma == 3 else 8) if bits.take() else 0):
            if bits.take():
                _skip_scaling_list(bits, 16 if index < 6 else 64)
    bits.golomb(12)
    order_type = bits.golomb(2)
    if order_type == 0:
        bits.golomb(12)
    elif order_type == 1:
        bits.take()
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb(255))
    references = bits.golomb(16)
    bits.take()
    width, height = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1)
    height *= 2 - bits.take()
    reorders = order_type != 2 and profile != 66
    pixel_bytes = _SAMPLES[max(chroma, 1)] * (1 + wide)
    return Header(width, height, pixel_bytes + 0.56, max(references, 1) + 1 + reorders, 0.35)


def _hevc(bits: _Bits) -> Header:
    """ITU-T H.265, 7.3.2.2."""
    layers = bits.take(8) >> 1 & 7
    bits.take(96)
    present = [(bits.take(), bits.take()) for _ in range(layers)]
    bits.take(2 * (8 - layers) if layers else 0)
    bits.take(sum(88 * profile + 8 * level for profile, level in present))
    bits.golomb(15)
    chroma = bits.golomb(3)
    bits.take(chroma == 3)
    width, height = bits.golomb(), bits.golomb()
    bits.skip_golombs(4 * bits.take())
    wide = bits.golomb(8) + bits.golomb(8) > 0
    bits.golomb(12)
    for _ in range(layers + 1 if bits.take() else 1):
        frames = bits.golomb(15) + 1
        bits.skip_golombs(2)
    vector_bytes = 0.75 if bits.golomb(3) else 1.0  # as measured: it goes with the size of the smallest block
    return Header(width, height, _SAMPLES[chroma] * (1 + wide) + vector_bytes, frames + 1, 0.35)


def parameter_set(codec: str, data: bytes) -> Header | None:
    """What the sequence parameter set in an H.264 or HEVC packet or configuration record says, if there is one."""
    for match in _PARAMETER_SETS[codec].finditer(data) if codec in _PARAMETER_SETS else ():
        try:
            return (_h264 if codec == "h264" else _hevc)(_Bits(data[match.end() : match.end() + 512]))
        except ValueError:
            continue
    return None


def vp9_slots(data: bytes) -> int:
    """The reference slots that a VP9 frame between keyframes fills, as a bit mask (VP9 bitstream, 6.2)."""
    bits = _Bits(data[:4].ljust(4, b"\xff"))
    bits.take(bits.take(4) & 3 == 3)
    repeats, is_between, shown, resilient = (bits.take() for _ in range(4))
    if repeats or not is_between:
        return 0
    if not shown and bits.take():
        return 0xFF
    bits.take(0 if resilient else 2)
    return bits.take(8)


def is_progressive_jpeg(data: memoryview) -> bool:
    """Whether the frame's marker, after any metadata, is that of a progressive JPEG (ITU-T T.81, B.1.1)."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] not in (0xC0, 0xC1, 0xC2, 0xDA):
        at += 1 if data[at + 1] == 0xFF else 2 + (data[at + 2] << 8 | data[at + 3])
    return data[at : at + 2] == b"\xff\xc2"


def typical(codec: str, width: int, height: int, pixel_bytes: float, intra_only: bool) -> Header:
    """For codecs that do not state how many frames they keep: the most that the format allows."""
    frames, table_bytes = _OTHER_CODECS.get(codec, (3, 0.5) if intra_only else (4, 0.5))
    return Header(width, height, pixel_bytes + 0.2 * (not intra_only and codec != "vp8"), frames, table_bytes)
