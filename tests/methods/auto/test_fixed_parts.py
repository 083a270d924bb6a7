"""Lessons against frames that the test has spoilt itself, and the choice of keyframes."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from edge_tta.methods.auto import Config
from edge_tta.methods.auto.fixed.imitation import Imitation
from edge_tta.methods.auto.fixed.lessons import Lessons
from edge_tta.methods.auto.fixed.pictures import decoded
from edge_tta.methods.auto.fixed.scene import Scene
from edge_tta.methods.auto.fixed.view import ClearView, Window
from edge_tta_runtime.info import Input

SHAPE = (192, 256, 3)
DEPTH = np.linspace(0.15, 0.4, SHAPE[0])[:, None, None]


def ground(seed=0):
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(40, 220, (side, side, 3), np.uint8)) for side in (12, 64)]
    return np.mean([layer.resize(SHAPE[1::-1], Image.BICUBIC) for layer in layers], axis=0).astype(np.uint8)


def view(index, parked=False):
    frame = ground()
    frame[120:160, 40 * index :][:, :24] = (20, 30, 200)
    if parked:
        frame[24:64, 100:164] = 245
    return frame


SHIFTS = {
    "fog": lambda frame: np.sqrt(np.square(frame / 1.0) * DEPTH + 170**2 * (1 - DEPTH)),
    "dusk": lambda frame: frame * DEPTH,
    "blur": lambda frame: np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(2.5))),
    "grey": lambda frame: np.broadcast_to(frame.mean(axis=2, keepdims=True) * 0.6, SHAPE),
}


def noisy(frame, seed, deviation=1):
    return np.clip(frame + np.random.default_rng(seed).normal(0.5, deviation, SHAPE), 0, 255).astype(np.uint8)


def imitation(then, now, deviation=1):
    clear = [noisy(then(index), index) for index in range(5)]
    return Imitation(Scene.of(clear, clear[0]), [noisy(now(index), 9 + index, deviation) for index in range(5)])


def error(found, wanted):
    return np.abs(found - np.asarray(wanted, float)).mean()


@pytest.mark.parametrize("nudge", [0, 9])
@pytest.mark.parametrize("name", SHIFTS)
def test_a_lesson_is_the_clear_frame_under_the_shift(name, nudge):
    shift = SHIFTS[name]
    fit = imitation(view, lambda index: np.roll(shift(view(index)), nudge, 1))
    lesson, wanted = fit.shown(view(5), np.random.default_rng(0)), shift(view(5))
    assert fit.is_matched and fit.clarity < -Config.clarity
    assert error(lesson, wanted) < 2.5 and error(lesson[120:160, 200:224], wanted[120:160, 200:224]) < 6


@pytest.mark.parametrize("name", SHIFTS)
def test_the_end_of_a_shift_is_clearer(name):
    fit = imitation(lambda index: SHIFTS[name](view(index)), view)
    assert fit.is_matched and fit.clarity > Config.clarity


def test_a_warmer_lamp_is_a_cast_and_its_end_is_none():
    def warm(index):
        return view(index) * (1.2, 0.9, 0.4)

    assert imitation(view, warm).cast == pytest.approx(np.log((1.2 * 130 + 16) / (0.4 * 130 + 16)), abs=0.1)
    assert imitation(warm, view).cast == 0


def test_lessons_have_the_cameras_noise():
    fit = imitation(view, view, deviation=12)
    assert np.std(fit.shown(view(5), np.random.default_rng(0)) - view(5).astype(float)) == pytest.approx(12, rel=0.15)


def test_a_drop_on_the_lens_blurs_what_passes_behind_it_and_nothing_else():
    def wet(frame):
        frame = frame.copy()
        frame[40:72, 72:104] = np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(3)))[40:72, 72:104]
        return frame

    striped = view(0)
    striped[40:72] = 60 + 120 * (np.arange(SHAPE[1]) // 3 % 2)[:, None]
    lesson = imitation(view, lambda index: wet(view(index))).shown(striped, np.random.default_rng(0))
    behind, beside = (np.abs(np.diff(lesson[52:60, at : at + 8].astype(int), axis=1)).max() for at in (84, 168))
    assert behind < 60 and beside > 90  # the stripes differ by 120


def test_grease_on_half_of_the_lens_is_a_shift_and_blurs_only_what_passes_behind_it():
    def greasy(frame):
        return np.hstack(
            [np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(4)))[:, :128], frame[:, 128:]]
        )

    fit = imitation(view, lambda index: greasy(view(index)))
    assert fit.clarity < -Config.least_harm
    lessons = (fit.shown(view(index), np.random.default_rng(0))[140, 40 * index - 8 :][:16, 0] for index in (1, 5))
    behind, beside = (np.abs(np.diff(edge.astype(int))).max() for edge in lessons)
    assert behind < 25 and beside > 60  # at the edge of the blue thing


def test_stirring_adds_noise_over_what_moves_and_nowhere_else():
    fit = imitation(view, view, deviation=6)
    plain, stirred = (
        np.array([fit.shown(view(5), np.random.default_rng(seed), stirs=stirs) for seed in range(8)])
        for stirs in (False, True)
    )
    np.testing.assert_array_equal(plain[:, :100], stirred[:, :100])
    noises = [np.std(each[:, 120:160, 200:224, 2] - 200.0) for each in (plain, stirred)]
    assert noises[1] > 1.5 * noises[0]


def test_a_coloured_thing_that_is_as_bright_as_its_ground_is_seen():
    plain = [noisy(np.full(SHAPE, 100), index) for index in range(6)]
    plain[5][48:80, 48:80] = (200, 58, 58)
    things = Scene.of(plain[:5], plain[0]).things(plain[5])
    assert things[6:10, 6:10].all() and not things[12:].any()


def test_where_parts_always_lie_lessons_have_noise_and_no_trace_of_them():
    def jig(index):
        frame = ground()
        frame[24:168, 32:224] = ground(seed=1 + index)[24:168, 32:224]
        return frame

    bare = jig(0)
    bare[24:168, 32:224] = 120
    middle = imitation(jig, lambda index: jig(5 + index) * 0.5, 4).shown(bare, np.random.default_rng(0))[48:144, 56:200]
    blocks = middle.reshape(6, 16, 9, 16, 3)
    assert blocks.std(axis=(1, 3)).min() > 2.5 and blocks.mean(axis=(1, 3, 4)).std() < 2


@pytest.mark.parametrize("was_parked", [True, False])
def test_a_car_that_has_left_or_come_is_no_part_of_the_weather(was_parked):
    fog = SHIFTS["fog"]
    fit = imitation(lambda index: view(index, was_parked), lambda index: fog(view(index, not was_parked)))
    lesson = fit.shown(view(0, was_parked), np.random.default_rng(0))
    assert error(lesson[24:64, 100:164], fog(view(0, was_parked))[24:64, 100:164]) < 4


def test_a_part_that_is_taken_off_a_bare_table_is_no_blur():
    def table(index, has_part=False):
        frame = np.full(SHAPE, 150, np.uint8)
        frame[130:] = 210
        if has_part:
            frame[50:170, 110:140] = ground()[50:170, 110:140]
        return frame

    fit = imitation(lambda index: table(index, True), table)
    assert max(fit.optics.blur) < 1 and abs(fit.clarity) < Config.clarity


def test_trembling_leaves_are_no_noise_and_are_not_spread_over_the_road():
    def road(index, cars=0):
        frame = np.full(SHAPE, 140, np.uint8)
        frame[:, :144] = (ground() + np.random.default_rng(index).normal(0, 5, SHAPE))[:, :144]
        frame[8 * index :][: 64 * cars, 176:232] = ground(index)[: 64 * cars, 176:232]
        return frame

    fit = imitation(road, lambda index: road(index + 5, cars=1))
    lesson = fit.shown(road(0), np.random.default_rng(0))
    assert abs(fit.clarity) < 0.1 and lesson[:, 168:].std() < 2


@pytest.mark.parametrize("channels", [1, 3])
def test_a_collage_shows_strangers_under_anything_from_no_shift_to_all_of_it(channels):
    def shown(index):
        return view(index)[..., :channels].copy()

    clear = ClearView(Window.of(shown(0), Input("image", shown(0).shape, mean=(0,) * channels, std=(1,) * channels)))
    for index in range(6):
        clear.offer(shown(index), answer=0)
    scene = Scene.of([shown(index) for index in range(5)], shown(0))
    dusk = Imitation(scene, [shown(index) // 4 for index in range(5)])
    lessons = Lessons(clear.keyframes, dusk, Config(hardens=False, stirs=False), seed=0)
    plain, collages = ([lessons.varied(share, False) for _ in range(20)] for share in (0, 1))
    assert min(each.clear.std() for each in collages) > 1.1 * max(each.clear.std() for each in plain)
    plain, collages = ([each.shifted.mean() / each.clear.mean() for each in kind] for kind in (plain, collages))
    assert plain == pytest.approx([0.25] * 20, abs=0.03) and 0.22 < min(collages) < 0.4 and 0.85 < max(collages) <= 1


def test_another_view_is_not_matched():
    assert not imitation(view, lambda index: ground(seed=1)).is_matched


def test_a_rare_answer_is_kept_through_a_long_quiet_spell_and_is_trained_on():
    spec = Input("image", SHAPE)
    clear = ClearView(Window.of(view(0), spec))
    for index in range(120):
        clear.offer(noisy(view(0, parked=index == 3), index, 30), answer=int(index == 3))
    (rare,) = (decoded(each.jpeg) for each in clear.keyframes if each.answer)
    assert len(clear.keyframes) >= 16 and sum(len(each.jpeg) for each in clear.keyframes) <= ClearView.bytes_for(spec)
    lessons = Lessons(clear.keyframes, imitation(view, view), Config(), seed=0)
    held = [lesson.clear for lesson in lessons.held_out()]
    assert len(held) == pytest.approx(len(clear.keyframes) / 4, abs=1)
    assert not any(np.array_equal(each, rare) for each in held)
    assert any(np.array_equal(lessons.plain().clear, rare) for _ in range(30))
