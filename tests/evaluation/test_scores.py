from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import toy
from edge_tta import InputError, tasks
from edge_tta.evaluation import results, scores
from edge_tta.preprocess.geometry import Geometry
from edge_tta.tasks import Result


def score_of(task, shape, labels=None, classes=()):
    return scores.of(tasks.of(tasks.assign(replace(toy.INFO, outputs={"logits": shape}), task, labels)), classes)


def compared(score, *sides):
    count = len(sides[0])
    tallies = results.Tallies("fog", list(sides), [0] * len(sides), count, range(count), [False] * count)
    return results.compare(score, [tallies])[-1]["conditions"][0]


def table(folder, text):
    for name in "ab":
        Image.new("RGB", (4, 4)).save(folder / f"{name}.png")
    (folder / "labels.csv").write_text(text)
    return folder / "labels.csv"


def test_miou_matches_a_worked_example_with_a_void_pixel_and_a_half_size_answer():
    score, truth = score_of("segment", (3, 1, 2)), np.array([[0, 0, 0, 1], [0, 255, 1, 1]])
    tally = score.tally(Result(mask=np.array([[0, 1]])), truth)
    assert compared(score, [tally])["score"] == pytest.approx(100 * (3 / 4 + 3 / 4) / 2)


def test_a_mask_is_laid_where_the_frame_lies_in_a_letterbox():
    truth = score_of("segment", (3, 8, 8)).truth(np.array([[1, 2]]), Geometry(16, 8, (0, -4, 16, 12), (0, 0, 16, 8)))
    assert truth[:, 0].tolist() == [-1, -1, 1, 1, 1, 1, -1, -1] and truth[3].tolist() == [1] * 4 + [2] * 4


def test_the_interval_is_paired_and_matches_the_normal_approximation():
    rng = np.random.default_rng(0)
    frozen = rng.random(2000) < 0.5
    method = frozen ^ (rng.random(2000) < 0.1)
    result = compared(score_of("classify", (2,)), *([(1, int(hit)) for hit in side] for side in (frozen, method)))
    gains = 100 * (method.astype(float) - frozen)
    assert result["gain"] == pytest.approx(gains.mean())
    reach = 1.96 * gains.std() / np.sqrt(len(gains))
    assert result["gain_interval"] == pytest.approx([gains.mean() - reach, gains.mean() + reach], abs=0.15 * reach)


def test_always_pass_scores_95_and_is_shown_up_by_class():
    result = compared(score_of("classify", (2,), ["pass", "fail"]), [(0, 0)] * 19 + [(1, 0)])
    assert result["score"] == 95 and result["confusion"] == {"pass": {"pass": 19}, "fail": {"pass": 1}}
    assert [(row["recall"], row["precision"]) for row in result["classes"]] == [(100, 95), (0, None)]


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\na.png,scratch;deep dent\nb.png,\n",
        'file,labels\na.png,"Scratch, deep_dent"\nb.png,\n',
        "file,seen by,tags\na.png,Ann,0 1\nb.png,Bo,\n",
        "file;rust;Deep dent;scratch\na.png;0;1;TRUE\nb.png;0;0;0\n",
    ],
)
def test_f1_reads_lists_or_columns_and_matches_a_worked_example(tmp_path, text):
    score = score_of("multilabel", (3,), ["scratch", "deep dent", "rust"])
    labels = score.read(table(tmp_path, text), None).labels
    tallies = [score.tally(Result(class_ids=ids), label) for ids, label in zip(([0, 1], [0]), labels, strict=True)]
    assert compared(score, tallies)["score"] == pytest.approx(100 * (2 / 3 + 1) / 2)


def test_a_label_that_the_model_lacks_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"line 3: the model has no class 'crack'.*--classes"):
        score_of("multilabel", (2,), ["a", "b"]).read(table(tmp_path, "file,labels\na.png,a\nb.png,crack\n"), None)


@pytest.mark.parametrize(
    ("task", "text", "words"),
    [
        ("multilabel", "file,a,crack\na.png,1,0\nb.png,0,1\n", "column 'crack'"),
        ("regress", 'file,a,b\na.png,"1,234",2\n', "line 2: the comma in 1,234"),
        ("regress", "file,a\na.png,1\n", "line 2: give 2 numbers"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, task, text, words):
    with pytest.raises(InputError, match=words):
        score_of(task, (2,), ["a", "b"]).read(table(tmp_path, text), None)


def test_a_smaller_error_is_a_gain_and_columns_go_by_name(tmp_path):
    score = score_of("regress", (2,), ["x", "y"])
    labels = score.read(table(tmp_path, "file;y;x\na.png;2;1,5\nb.png;;3\n"), None).labels
    sides = [[score.tally(Result(output=np.full(2, answer)), label) for label in labels] for answer in (0, 2)]
    result = compared(score, *sides)
    assert (result["score"], result["gain"]) == pytest.approx((1.5 / 3, 5 / 3))
    assert result["measures"]["rmse"]["score"] == pytest.approx((1.25 / 3) ** 0.5)


def test_a_depth_map_s_holes_are_left_out(tmp_path):
    Image.fromarray(np.array([[0, 300], [500, 700]], np.uint16)).save(tmp_path / "depth.png")
    score = score_of("regress", (1, 2, 2))
    (label,) = score.read(table(tmp_path, "image,map\na.png,depth.png\n"), None).labels
    tally = score.tally(Result(output=np.full((1, 2, 2), 400.0)), score.truth(label, Geometry.whole(4, 4)))
    assert compared(score, [tally])["score"] == pytest.approx(500 / 3)
