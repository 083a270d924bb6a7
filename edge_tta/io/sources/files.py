"""Finding the media in folders and globs."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGE_SUFFIXES = _suffixes("avif bmp gif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp")
VIDEO_SUFFIXES = _suffixes(
    "264 265 3gp avi flv h264 h265 hevc m2ts m4v mjpeg mjpg mkv mov mp4 mpeg mpg mts ogv ts webm wmv y4m"
)
AUDIO_SUFFIXES = _suffixes("aac aif aiff flac m4a mp3 oga ogg opus wav")
_CLUTTER = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails that other systems leave beside pictures
_DIGITS = re.compile(r"\d+")


def suffix(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1].lower()


def natural_key(path: str) -> str:
    """Sorts `frame2` before `frame10`, whatever the case."""
    return _DIGITS.sub(lambda digits: f"0{len(str(int(digits[0]))):03}{int(digits[0])}", path.casefold())


def list_files(place: str | os.PathLike[str], suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[str]:
    """The files with these suffixes that a glob matches, or in a folder and those beneath it, in natural order."""
    if os.path.isdir(place):
        paths = []
        for folder, children, names in os.walk(place):
            children[:] = [child for child in children if not child.startswith(_CLUTTER)]
            paths += [os.path.join(folder, name) for name in names if not name.startswith(".")]
    else:
        paths = glob.glob(os.path.expanduser(place), recursive=True)
    return sorted(sorted(path for path in paths if suffix(path) in suffixes and os.path.isfile(path)), key=natural_key)
