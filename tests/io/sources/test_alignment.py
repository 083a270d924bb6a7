from dataclasses import replace

import numpy as np
import pytest

from edge_tta import InputError
from edge_tta.io import sources
from edge_tta.io.sources.alignment import Aligned
from edge_tta_runtime.info import Input
from media import SPEC, expected, gap, pictures, read, write_video, write_wave

AUDIO = Input("audio", (1, 800), "tensor")
RAMP = np.arange(16000) - 8000


def aligned(stride=1, **inputs):
    feed = Aligned(
        {name: sources.open_source(place, replace(spec, name=name)) for name, (place, spec) in inputs.items()}, stride
    )
    frames = []
    while not feed.ended:
        frames += filter(None, [feed.take()])
    feed.close()
    return frames


def test_each_frame_gets_the_sound_that_plays_while_it_shows(tmp_path):
    video, sound = write_video(tmp_path / "a.mp4", pictures(50)), write_wave(tmp_path / "a.wav", RAMP)
    frames = aligned(image=(video, SPEC), audio=(sound, AUDIO))
    assert [frame.number for frame in frames] == list(range(50))
    for frame in frames[1:-1]:
        middle = 320 * frame.number + 160
        assert (frame.pixels["audio"][0] * 32768 == RAMP[middle - 400 : middle + 400]).all()


def test_the_stream_goes_on_when_either_input_ends(tmp_path):
    video = write_video(tmp_path / "a.mp4", pictures(10), rate=10)
    short, long = write_wave(tmp_path / "short.wav", RAMP[:4000]), write_wave(tmp_path / "long.wav", RAMP[:12000])
    present = [sorted(frame.pixels) for frame in aligned(image=(video, SPEC), audio=(short, AUDIO))]
    assert present == [["audio", "image"]] * 5 + [["image"]] * 5
    present = [sorted(frame.pixels) for frame in aligned(image=(video, SPEC), audio=(long, AUDIO))]
    assert present == [["audio", "image"]] * 10 + [["audio"]] * 5


def test_videos_at_different_rates_are_matched_by_time(tmp_path):
    scenes = pictures(30)
    slow, fast = write_video(tmp_path / "a.mp4", scenes[:10], rate=10), write_video(tmp_path / "b.ts", scenes, rate=30)
    frames = aligned(2, left=(slow, SPEC), right=(fast, SPEC))
    assert [frame.number for frame in frames] == [0, 2, 4, 6, 8]
    assert all(gap(frame.pixels["right"], expected(scenes[3 * frame.number])) < 2 for frame in frames)


def test_rows_are_matched_by_number_and_a_row_of_nan_is_missing(tmp_path):
    rows = np.arange(4.0)[:, None].repeat(3, 1)
    rows[2] = np.nan
    np.save(tmp_path / "rows.npy", rows)
    video = write_video(tmp_path / "a.mp4", pictures(5))
    frames = aligned(image=(video, SPEC), sensor=(tmp_path / "rows.npy", Input("sensor", (3,), "tensor")))
    assert [frame.pixels.get("sensor", [None])[0] for frame in frames] == [0, 1, None, 3, None]


def test_sound_is_mixed_down_and_resampled(tmp_path):
    tone = 16000 * np.sin(2 * np.pi * 100 * np.arange(4410) / 44100)
    path = write_wave(tmp_path / "stereo.wav", np.stack([tone, 0 * tone], axis=1), 44100)
    (frame,) = read(path, AUDIO, sample_rate=8000)
    assert np.abs(frame.pixels[0] - 8000 / 32768 * np.sin(2 * np.pi * np.arange(800) / 80))[20:-20].max() < 0.005


def test_live_sound_gives_its_latest_samples(tmp_path):
    frames = read(write_wave(tmp_path / "a.wav", RAMP), AUDIO, live=True)
    assert len(frames) > 2 and (frames[-1].pixels[0] * 32768 == RAMP[-800:]).all()


def test_a_folder_of_sounds_gives_one_frame_for_each(tmp_path):
    for index in (10, 2):
        write_wave(tmp_path / f"{index}.wav", np.full(100, index))
    assert [(frame.pixels.sum() * 32768, frame.time) for frame in read(tmp_path, AUDIO)] == [(200, None), (1000, None)]


@pytest.mark.parametrize(("array", "cause"), [(np.zeros((5, 7)), "takes shape"), (np.array([{}]), "of numbers")])
def test_an_array_that_does_not_suit_the_input_is_refused_at_once(tmp_path, array, cause):
    np.save(tmp_path / "rows.npy", array)
    with pytest.raises(InputError, match=cause):
        sources.open_source(tmp_path / "rows.npy", AUDIO)
