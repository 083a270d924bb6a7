"""MOTChallenge's table: frame (from 1), track, left, top, width, height, whether it counts, and from MOT16 a class."""

from collections.abc import Sequence
from pathlib import Path

from edge_tta_runtime.errors import InputError

from ...io.sources.files import VIDEO_SUFFIXES, list_files
from ...io.tables import read_labels
from .boxes import COUNTED, CROWD, IGNORED, Annotated, Annotation, frame_size, number_rows

_MOST_FRAMES = 10**6
_CLASSES = {
    -1: ("person", COUNTED),
    1: ("person", COUNTED),
    3: ("car", COUNTED),
    4: ("bicycle", COUNTED),
    5: ("motorbike", COUNTED),
    **dict.fromkeys((2, 7, 8, 12), ("person", IGNORED)),  # riding, sitting, a likeness, a reflection
    **dict.fromkeys((6, 9, 10, 11), ("", IGNORED)),  # other vehicles, and what hides people
    13: ("person", CROWD),
}


def _footage(place: Path, labels: Path) -> Sequence[Path] | Path:
    if not place.is_dir():
        return place
    videos = [] if (place / "img1").is_dir() else list_files(place, VIDEO_SUFFIXES)
    images = list_files(place / "img1" if (place / "img1").is_dir() else place)
    if len(videos) > 1 or not (videos or images):
        raise InputError(
            f"cannot tell which video {labels} labels. Give the video as DATA, and this with --annotations"
        )
    return Path(videos[0]) if videos else [Path(file) for file in images]


def read(path: Path, place: Path) -> Annotated:
    """Frames after the last one with a box are not scored."""
    rows, classes = number_rows(path), _CLASSES
    if (listed := path.with_name("labels.txt")).is_file():  # CVAT names its classes so
        classes = {number: (name, COUNTED) for number, name in enumerate(read_labels(listed), 1)}
    for where, numbers in rows:
        if len(numbers) < 6 or not (1 <= numbers[0] <= _MOST_FRAMES and numbers[0].is_integer()):
            raise InputError(f"{where} is not MOT's `frame,track,left,top,width,height`, with frames counted from 1")
    footage = _footage(place, path)
    size = frame_size(footage if isinstance(footage, Path) else footage[0])
    frames = [Annotation(size, [], overhang=1) for _ in range(int(max((row[0] for _, row in rows), default=0)))]
    for where, (frame, _, left, top, width, height, *rest) in rows:
        number = rest[1] if len(rest) in (2, 3) else 1  # MOT15 has a place in the world there, and only people
        if number not in classes:
            raise InputError(f"{where}: MOT has no class {number:g}. Name yours in {listed}, one a line")
        name, kind = classes[int(number)]
        kind = IGNORED if kind == COUNTED and rest[:1] == [0] else kind
        frames[int(frame) - 1].boxes.append((name, (left, top, left + width, top + height), kind, where))
    return Annotated(footage, frames, continuous=True)
