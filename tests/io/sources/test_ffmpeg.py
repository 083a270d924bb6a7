import io
import logging
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from edge_tta.io import sources
from edge_tta.io.sources import ffmpeg
from media import SPEC, expected, gap, picture, pictures, read, video_bytes, write_video


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_mjpeg_that_carries_exif_is_turned_upright(tmp_path, orientation):
    exif, jpeg = Image.Exif(), io.BytesIO()
    exif[0x0112], exif[0x010F] = orientation, "A camera maker"
    Image.fromarray(picture()).save(jpeg, "JPEG", exif=exif, quality=98)
    (tmp_path / "camera.mjpeg").write_bytes(jpeg.getvalue() * 3)
    upright = expected(np.asarray(ImageOps.exif_transpose(Image.open(jpeg))))
    assert [gap(frame.pixels, upright) < 2 for frame in read(tmp_path / "camera.mjpeg")] == [True] * 3


def test_a_tag_that_is_not_utf8_does_not_stop_a_file(tmp_path):
    (tmp_path / "old.mkv").write_bytes(video_bytes(pictures(2), "matroska").replace(b"Lavf", b"\xe9\xff\xfe\xe9"))
    assert len(read(tmp_path / "old.mkv")) == 2


def test_a_first_source_leaves_pyavs_logging_as_it_was(tmp_path):
    program = """
import logging, sys, av
from edge_tta.io import sources
from edge_tta_runtime.info import Input
log = logging.getLogger("libav")
settings = lambda: (av.logging.get_level(), av.logging.get_skip_repeated(), log.propagate, list(log.handlers))
before = settings()
assert [settings() for _ in sources.open_source(sys.argv[1], Input("image", (8, 8, 3)))] == [before] * 2
"""
    subprocess.run([sys.executable, "-c", program, write_video(tmp_path / "a.mp4", pictures(2))], check=True)


@pytest.mark.parametrize("level", [None, av.logging.PANIC, av.logging.VERBOSE])
def test_damage_is_noticed_and_not_logged_whatever_level_the_host_has_set(tmp_path, caplog, level):
    data, events = video_bytes(pictures(20), "matroska"), []
    (tmp_path / "cut.mkv").write_bytes(data[: len(data) // 2])
    av.logging.set_level(level)
    try:
        with caplog.at_level(logging.ERROR, "libav"):
            read(tmp_path / "cut.mkv", events=events)
            list(sources.open_source(write_video(tmp_path / "sound.mkv", pictures(3)), SPEC))
        assert av.logging.get_level() == level
    finally:
        av.logging.set_level(None)
    assert len(events) == 1 and "damaged" in events[0] and not caplog.records


def test_a_level_that_the_host_sets_during_a_read_is_kept():
    with ffmpeg.listening():
        av.logging.set_level(av.logging.WARNING)
    level = av.logging.get_level()
    av.logging.set_level(None)
    assert level == av.logging.WARNING
