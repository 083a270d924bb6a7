"""Every page and frame of an image file, and data of more than 8 bits."""

import struct
import tracemalloc
import zlib
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from edge_tta import InputError
from edge_tta.io import sources
from media import SPEC, expected, gap, picture, pictures, png_chunk, read

SCENES = pictures(3)
GREY = picture()[..., 0]
DEEP = picture().astype(np.uint16)


def assert_shows(frames, scenes, within=1.0):
    scenes = [np.atleast_3d(scene).repeat(3 // np.atleast_3d(scene).shape[2], 2) for scene in scenes]
    assert max(gap(frame.pixels, expected(scene)) for frame, scene in zip(frames, scenes, strict=True)) < within


def write_pages(path, scenes, **options):
    first, *others = map(Image.fromarray, scenes)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def write_png(path, values, *chunks):
    """In 16 bits, of which Pillow writes only grey."""
    values = np.atleast_3d(values).astype(">u2")
    header = struct.pack(">IIBB3x", values.shape[1], len(values), 16, {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]])
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    parts = b"IHDR" + header, *chunks, b"IDAT" + data, b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(png_chunk, parts)))
    return path


def write_deep(path, values, codec, layout, container=None, **options):
    with av.open(str(path), "w", container) as file:
        stream = file.add_stream(codec, 25, options)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = values[0].shape[:2], layout
        for each in values:
            frame = av.VideoFrame(context.width, context.height, layout)
            stored = np.frombuffer(frame.planes[0], ">u2" if layout.endswith("be") else "<u2").reshape(len(each), -1)
            stored[:, : each[0].size] = each.reshape(len(each), -1)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_every_frame_of_an_animation_comes_with_its_time(tmp_path, name):
    frames = read(write_pages(tmp_path / name, SCENES, duration=[40, 200, 40], lossless=True))
    assert [(frame.number, frame.time) for frame in frames] == [(0, 0), (1, 0.04), (2, pytest.approx(0.24))]
    assert_shows(frames, SCENES, 5 if name == "a.gif" else 1)
    assert_shows(read(tmp_path / name, stride=2), SCENES[::2], 5 if name == "a.gif" else 1)


def test_the_stand_in_of_an_animated_png_is_no_frame_of_it(tmp_path):
    assert_shows(read(write_pages(tmp_path / "a.png", SCENES, default_image=True)), SCENES[1:])


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_the_pages_of_a_tiff_may_differ_in_size_and_kind(tmp_path, compression):
    scenes = [picture(), picture(90, 200, 1)[..., 0], picture(400, 300, 2)]
    source = sources.open_source(write_pages(tmp_path / "a.tif", scenes, compression=compression), SPEC)
    source.reserve = lambda size: pytest.fail("the largest page was not planned for")
    assert source.total == 3
    assert_shows(list(source), scenes)


def test_a_thumbnail_is_no_page(tmp_path):
    data = write_pages(tmp_path / "a.tif", SCENES, tiffinfo={254: 0}).read_bytes()
    plain, reduced = (struct.pack("<HHII", 254, 4, 1, kind) for kind in (0, 1))
    (tmp_path / "a.tif").write_bytes(data.replace(plain, reduced, 1))
    assert_shows(read(tmp_path / "a.tif"), SCENES[1:])
    (tmp_path / "a.tif").write_bytes(data.replace(plain, reduced))
    with pytest.raises(InputError, match="only a thumbnail"):
        read(tmp_path / "a.tif")


def test_a_jpeg_gives_its_further_views_and_not_its_maps(tmp_path):
    path = write_pages(tmp_path / "a.mpo", SCENES[:2], quality=98)
    assert_shows(read(path), SCENES[:2], 1.5)
    assert_shows(read(path.rename(tmp_path / "a.jpg")), SCENES[:1], 1.5)  # a phone stores its gain map so


def test_an_animation_that_is_cut_short_gives_what_it_has_and_says_so(tmp_path):
    data, events = write_pages(tmp_path / "a.png", SCENES).read_bytes(), []
    (tmp_path / "a.png").write_bytes(data[: len(data) * 5 // 6])
    assert_shows(read(tmp_path / "a.png", events=events), SCENES[:2])
    assert len(events) == 1 and "frame 2" in events[0]


@pytest.mark.parametrize("form", ["key", "palette", "16 bits", "16 bits of grey", "16-bit key"])
def test_transparent_pixels_show_white(tmp_path, form):
    path, scene = tmp_path / "a.png", GREY[..., None] if "grey" in form else picture()
    hidden, alpha = scene.copy(), np.full((96, 160), 65535)
    hidden[:, 80:], alpha[:, 80:] = 7, 0
    if form == "key":
        Image.fromarray(hidden).save(path, transparency=(7, 7, 7))
    elif form == "palette":
        image = Image.fromarray(hidden).quantize(dither=0)
        image.save(path := tmp_path / "a.gif", transparency=image.getpixel((159, 0)))
    elif form == "16-bit key":
        write_png(path, hidden * np.array([257]), b"tRNS" + bytes([7] * 6))
    else:
        write_png(path, np.dstack([hidden * np.array([257]), alpha]))
    assert_shows(read(path), [np.where(alpha[..., None], scene, 255).astype(np.uint8)], 2)


def _twelve_bit_tiff(path, values):
    pairs = values.reshape(-1, 2).astype(np.uint32)
    data = (pairs[:, 0] << 12 | pairs[:, 1]).astype(">u4").view(np.uint8).reshape(-1, 4)[:, 1:].tobytes()
    tags = {256: values.shape[1], 257: len(values), 258: 12, 259: 1, 262: 1, 273: 8, 278: len(values), 279: len(data)}
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in tags)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory + bytes(4))


TWELVE = np.round(DEEP * (4095 / 255)).astype(np.uint16)
STATED = {
    "sBIT.png": lambda path: write_png(path, TWELVE[..., 0], b"sBIT\x0c"),
    "sBIT, scaled.png": lambda path: write_png(path, TWELVE[..., 0] << 4, b"sBIT\x0c"),
    "colour, sBIT.png": lambda path: write_png(path, TWELVE, b"sBIT\x0c\x0c\x0c"),
    "packed.tif": lambda path: _twelve_bit_tiff(path, TWELVE[..., 0]),
    "largest value.tif": lambda path: Image.fromarray(TWELVE[..., 0]).save(path, tiffinfo={281: 4095}),
    "maxval.pgm": lambda path: path.write_bytes(b"P5 160 96 4095\n" + TWELVE[..., 0].astype(">u2").tobytes()),
    "text.pgm": lambda path: path.write_text(f"P2 160 96 4095\n{' '.join(map(str, TWELVE[..., 0].flat))}\n"),
    "colour.ppm": lambda path: path.write_bytes(b"P6 160 96 4095\n" + TWELVE.astype(">u2").tobytes()),
    "twelve.mkv": lambda path: write_deep(path, [TWELVE[..., 0]], "ffv1", "gray12le"),
    "filled.mkv": lambda path: write_deep(path, [DEEP[..., 0] * 256 + 128], "ffv1", "gray16le"),
    "colour, filled.png": lambda path: write_png(path, DEEP * 256 + 128),
}


@pytest.mark.parametrize("name", STATED)
def test_a_depth_that_is_stated_or_filled_is_used(tmp_path, name):
    STATED[name](tmp_path / name)
    assert_shows(read(tmp_path / name), [picture() if "colour" in name else GREY])


UNSTATED = {
    "a.png": lambda path, values: write_png(path, values[..., 0]),
    "a.tif": lambda path, values: Image.fromarray(values[..., 0]).save(path, compression="tiff_adobe_deflate"),
    "floats.tif": lambda path, values: Image.fromarray(values[..., 0].astype(np.float32)).save(path),
    "a.pgm": lambda path, values: path.write_bytes(b"P5 160 96 65535\n" + values[..., 0].astype(">u2").tobytes()),
    "a.mkv": lambda path, values: write_deep(path, [values[..., 0]], "ffv1", "gray16le"),
    "big-endian.mov": lambda path, values: write_deep(path, [values[..., 0]], "png", "gray16be"),
    "a.npy": lambda path, values: np.save(path, values[None, ..., 0]),
    "one frame.npy": lambda path, values: np.save(path, values[..., 0]),
    "false largest value.tif": lambda path, values: Image.fromarray(values[..., 0]).save(path, tiffinfo={281: 255}),
    "colour.png": write_png,
    "colour.tif": lambda path, values: write_deep(
        path, [values], "tiff", "rgb48le", "image2pipe", compression_algo="raw"
    ),
    "colour, lzw.tif": lambda path, values: write_deep(
        path, [values], "tiff", "rgb48le", "image2pipe", compression_algo="lzw"
    ),
    "colour.nut": lambda path, values: write_deep(path, [values], "rawvideo", "rgb48le"),
}


@pytest.mark.parametrize("name", UNSTATED)
@pytest.mark.parametrize(("low", "step"), [(0, 16), (29300, 4)], ids=["12 bits", "centikelvin"])
def test_narrow_data_is_refused_until_its_range_is_given(tmp_path, name, low, step):
    values = low + step * DEEP
    UNSTATED[name](tmp_path / name, values)
    assert_shows(
        read(tmp_path / name, replace(SPEC, value_range=(low, low + 255 * step))),
        [picture() if "colour" in name else GREY],
    )
    values[5, 5], values[10, 10] = 0, 65535  # a dead pixel and a hot one settle nothing
    UNSTATED[name](tmp_path / name, values)
    for place in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match="--range"):
            read(place)


def test_a_recording_that_has_filled_its_16_bits_may_go_dark(tmp_path):
    values = [DEEP[..., 0] * 0, DEEP[..., 0] * 256 + 128, DEEP[..., 0] * 16]
    for path in write_pages(tmp_path / "a.tif", values), write_deep(tmp_path / "a.mkv", values, "ffv1", "gray16le"):
        assert_shows(read(path), [GREY * 0, GREY, (GREY + 7) // 16])


def test_an_hdr_png_is_tone_mapped(tmp_path):
    grey = np.full((96, 160, 3), 0.38 * 65535)  # an 18% card in PQ, by ITU-R BT.2408
    assert read(write_png(tmp_path / "a.png", grey, b"cICP\x09\x10\x00\x01"))[0].pixels.mean() == pytest.approx(
        100, abs=2
    )


@pytest.mark.parametrize("name", ["a.png", "zipped.png", "a.jpg", "a.webp", "a.tif", "lzw.tif"])
def test_megabytes_of_metadata_take_no_more_than_is_planned(tmp_path, name):
    path, text, exif, info = tmp_path / name, "<x:xmpmeta>" + "a" * (8 << 20), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 3
    info.add_itxt("XML:com.adobe.xmp", text, zip=name == "zipped.png")
    options = {"pnginfo": info, "exif": exif, "quality": 98}
    if name.endswith(".tif"):
        options = {"tiffinfo": {274: 3, 270: text}, "compression": "tiff_lzw" if "lzw" in name else None}
    Image.fromarray(picture()).save(path, **options, **({"xmp": text.encode()} if name == "a.webp" else {}))
    if name == "a.jpg":
        path.write_bytes(b"\xff\xd8" + (b"\xff\xe1\xff\xff" + b"a" * 65533) * 128 + path.read_bytes()[2:])
    read(write_pages(tmp_path / "imports.gif", SCENES[:1]))
    tracemalloc.start()
    source = sources.open_source(path, SPEC)
    frames, (_, peak_bytes) = list(source), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_shows(frames, [picture()[::-1, ::-1].copy()], 1.5)
    assert peak_bytes < (source.decoder_bytes if name == "lzw.tif" else 2 << 20)
