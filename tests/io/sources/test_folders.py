import glob
import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from edge_tta import InputError
from edge_tta.io import sources
from edge_tta.io.sources import files
from media import SPEC, expected, gap, pictures, read, video_bytes, write_video, write_wave

SCENES = pictures(11)


@pytest.fixture
def mixed(tmp_path):
    images = [Image.fromarray(scene) for scene in SCENES]
    (tmp_path / "5 more").mkdir()
    write_video(tmp_path / "1.mp4", SCENES[:3])
    images[3].save(tmp_path / "2.jpg", quality=98)
    images[4].save(tmp_path / "3.tif", save_all=True, append_images=images[5:6])
    (tmp_path / "4.recording").write_bytes(video_bytes(SCENES[6:8]))
    images[8].save(tmp_path / "5 more/no suffix", "PNG")
    np.save(tmp_path / "6.npy", SCENES[9:])
    (tmp_path / "7.mkv").write_bytes(bytes(99))
    (tmp_path / "labels.csv").write_text("café,1\n", "latin1")
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile 1.mp4\n")
    (tmp_path / "Thumbs.db").write_bytes(np.random.default_rng(0).bytes(3000))
    write_wave(tmp_path / "sound.wav", np.zeros(80))
    images[0].save(tmp_path / ".hidden.png")
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "5 more/loop").symlink_to(tmp_path)
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_all_that_opens_alone_is_read_and_the_rest_is_counted(mixed, pattern):
    source, events = sources.open_source(mixed / pattern, SPEC), []
    source.event = lambda kind, message: events.append(message)
    frames = list(source)
    assert [frame.number for frame in frames] == list(range(11)) and source.total is None
    assert "".join(os.path.relpath(frame.file, mixed)[0] for frame in frames) == "11123344566"
    assert max(gap(frame.pixels, expected(SCENES[frame.number])) for frame in frames) < 2
    hidden = {"hidden": 1} if pattern in ("", "**") else {}  # a pattern does not match it
    assert source.left_out == {"not a picture or video": 4, "unreadable": 1, "not a file": 1, **hidden}
    assert len(events) == 1 and "7.mkv" in events[0]


def test_a_stride_runs_on_through_the_files(mixed):
    frames = read(mixed, events=[], stride=2)
    assert [frame.number for frame in frames] == [0, 2, 4, 6, 8, 10]
    assert max(gap(frame.pixels, expected(SCENES[frame.number])) for frame in frames) < 2


def test_a_folder_with_nothing_readable_says_what_it_holds(tmp_path):
    (tmp_path / "notes.txt").write_text("words")
    with pytest.raises(InputError, match=r"no images or videos \(1 not a picture or video\)"):
        read(tmp_path)
    (tmp_path / "a.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"no file in .* can be read: .*a\.png"):
        read(tmp_path, events=[])


def test_a_folder_is_planned_for_its_largest_file(tmp_path):
    write_video(tmp_path / "1.mp4", SCENES[:1])
    Image.new("RGB", (2000, 1500)).save(tmp_path / "2.png")
    write_video(tmp_path / "3.mp4", pictures(1, 1920, 1080))
    source = sources.open_source(tmp_path, SPEC)
    source.reserve = lambda size: pytest.fail("the plan changed")
    assert len(list(source)) == 3 and source.decoder_bytes > 4 * 2000 * 1500


@pytest.mark.parametrize(
    "pattern", ["*.png", "*/*.png", "**/*.png", "[ab]/**/?.png", "a/../b/*g", ".*.png", "a/**/x/*"]
)
def test_a_pattern_matches_what_glob_matches(tmp_path, monkeypatch, pattern):
    for name in ("1.png", ".2.png", "a/3.png", "a/x/4.png", "a/x/55.png", "b/6.png", "b/7.PNG", ".c/8.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    for place in (pattern, f"{tmp_path}/{pattern}"):
        assert sorted(files.list_files(place)) == sorted(glob.glob(place, recursive=True)) != []


def test_a_linked_folder_is_read(tmp_path):
    for name in ("inside", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/a.png").touch()
    (tmp_path / "inside/link").symlink_to(tmp_path / "outside")
    assert files.list_files(tmp_path / "inside") == [str(tmp_path / "inside/link/a.png")]


@pytest.mark.parametrize("pattern", ["", "*.png"])
def test_many_long_names_are_sorted_without_being_held(tmp_path, pattern):
    names = [f"{tmp_path}/{'é' * 100} {number}.png" for number in range(8000)]
    for name in names:
        os.mknod(name)
    files.list_files(tmp_path)  # what it imports is not counted
    tracemalloc.start()
    listing = files.Listing(tmp_path / pattern, lambda path: "")
    in_order = [sum(ours == name for ours, name in zip(listing, names, strict=True)) for _ in range(2)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_order == [len(listing)] * 2 == [8000] * 2 and peak_bytes < 1 << 20
