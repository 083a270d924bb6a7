"""Average precision, and labels of boxes in each format."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detectors
import edge_tta
from edge_tta import InputError
from edge_tta.cli import main
from edge_tta.evaluation import box_labels, scores
from edge_tta.evaluation.box_labels.boxes import COUNTED, CROWD, IGNORED, Truth
from edge_tta.evaluation.scores.boxes import match
from media import write_video

SCENES = [detectors.scene(3 * index, scale=2) for index in range(4)]
HEIGHT, WIDTH = SCENES[0][0].shape[:2]
NAMES = ("airplane", "person")  # the model's
SPELT = ("aeroplane", "Person")  # the labels'


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("detector"), labels=NAMES)


@pytest.fixture(scope="module")
def score(bundle):
    with edge_tta.load(bundle, "frozen", threads=1) as adapter:
        return scores.of(adapter.task)


def coco(content):
    made = COCO()
    made.dataset = content
    made.createIndex()
    return made


def test_average_precision_is_that_of_pycocotools_and_a_weight_counts_as_copies(score):
    rng, labels, found, tallies = np.random.default_rng(0), [], [], []
    for image in range(30):
        boxes = rng.uniform((0, 0, 10, 10), (60, 60, 40, 40), (rng.integers(7), 4)).round()
        ids, crowd = rng.integers(2, size=len(boxes)), rng.random(len(boxes)) < 0.2
        near = np.concatenate([boxes, boxes, rng.uniform(10, 60, (250 if image == 3 else 3, 4))])
        near = (near + rng.normal(0, 1.5, near.shape)).round()
        classes = np.concatenate([ids, ids, rng.integers(2, size=len(near) - 2 * len(ids))])
        sure = rng.random(len(near))
        for box, number, many in zip(boxes.tolist(), ids, crowd, strict=True):
            labels.append({"image_id": image, "category_id": number, "bbox": box, "iscrowd": many, "area": 1})
        for box, number, value in zip(near.tolist(), classes, sure, strict=True):
            found.append({"image_id": image, "category_id": number, "bbox": box, "score": value})
        boxes[:, 2:] += boxes[:, :2]
        near[:, 2:] += near[:, :2]
        tallies.append(match(near, sure, classes, Truth(boxes, ids, np.where(crowd, CROWD, COUNTED))))
    labels = [{**label, "id": n} for n, label in enumerate(labels, 1)]
    lists = {"images": [{"id": n} for n in range(30)], "categories": [{"id": 0}, {"id": 1}], "info": {}}
    truth = coco({**lists, "annotations": labels})
    reference = COCOeval(truth, truth.loadRes(found), "bbox")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    weights = np.array([[1.0] * 30, [2] * 10 + [1] * 20])
    plain, weighted = score.pooled(tallies)(weights)
    assert plain == pytest.approx(100 * reference.stats[:2], abs=1e-9) and 5 < plain[0] < plain[1] < 95
    assert weighted == pytest.approx(score.pooled(tallies + tallies[:10])(np.ones((1, 40)))[0])


def test_an_ignored_box_and_a_class_with_no_labels_cost_nothing(score):
    boxes = np.array([[0.0, 0, 9, 9], [20, 20, 29, 29], [40, 40, 49, 49]])
    truth = Truth(boxes[1:], np.array([0, 0]), np.array([IGNORED, COUNTED]))
    tally = match(boxes, np.array([0.9, 0.8, 0.7]), np.array([1, 0, 0]), truth)
    assert score.pooled([tally])(np.ones((1, 1))).tolist() == [[100, 100]]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_images(folder):
    folder.mkdir(parents=True)
    for index, (pixels, _, _) in enumerate(SCENES):
        Image.fromarray(pixels).save(folder / f"{index}.png")


def objects(index):
    """Class, left, top, width and height."""
    return [(n, *box[:2].tolist(), *(box[2:] - box[:2]).tolist()) for n, box in enumerate(SCENES[index][1])]


def as_coco(root):
    write_images(root / "val")
    content = {
        "images": [
            {"id": n + 5, "file_name": f"C:\\shots\\{n}.png", "width": WIDTH, "height": HEIGHT} for n in range(4)
        ],
        "categories": [{"id": 9, "name": SPELT[0]}, {"id": 8, "name": SPELT[1]}, {"id": 1, "name": "unused"}],
        "annotations": [
            {"image_id": n + 5, "category_id": 9 - c, "bbox": box} for n in range(4) for c, *box in objects(n)
        ],
    }
    return write(root / "annotations/instances_val.json", json.dumps(content))


def as_voc(root):
    write_images(root / "JPEGImages")
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    for n in range(4):
        rows = [(SPELT[c], 0, corners.format(x, y, x + w, y + h)) for c, x, y, w, h in objects(n)]
        rows.append(("person", 1, corners.format(0, 60, 9, 69)))
        found = (
            "<object><name>{}</name><difficult>{}</difficult><bndbox>{}</bndbox></object>".format(*row) for row in rows
        )
        write(root / f"Annotations/{n}.xml", f"<annotation><filename>old.png</filename>{''.join(found)}</annotation>")
    return root / "Annotations"


def as_yolo(root):
    write_images(root / "valid/images")
    for n in range(4):
        (_, x, y, w, h), (_, *box) = objects(n)
        outline = np.divide([(x, y), (x + w, y), (x, y + h)], (WIDTH, HEIGHT)).ravel()
        centred = np.divide([box[0] + box[2] / 2, box[1] + box[3] / 2, *box[2:]], (WIDTH, HEIGHT) * 2)
        write(root / f"valid/labels/{n}.txt", f"1 {' '.join(map(str, outline))}\r\n\n0 {' '.join(map(str, centred))}")
    return write(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnames: [{SPELT[1]}, {SPELT[0]}]")


def as_mot(root):
    write_images(root / "img1")
    write(root / "gt/labels.txt", "\n".join(SPELT))
    rows = [f"{n + 1},{c},{x},{y},{w},{h},1,{c + 1},1" for n in range(4) for c, x, y, w, h in objects(n)]
    return write(root / "gt/gt.txt", "\n".join([*rows, "1,7,-20,60,30,9,0,1,1"]))


@pytest.mark.parametrize("written", [as_coco, as_voc, as_yolo, as_mot])
@pytest.mark.parametrize("named", [True, False])
def test_every_format_gives_the_same_boxes_by_its_file_or_its_folder(score, tmp_path, written, named):
    path = written(tmp_path)
    files, labels, _ = score.read(path if named else tmp_path, None)
    assert [file.name for file in files] == [f"{n}.png" for n in range(4)]
    for label, (_, boxes, ids) in zip(labels, SCENES, strict=True):
        truth = label.in_frame(WIDTH, HEIGHT)
        assert truth.boxes[truth.kinds == COUNTED] == pytest.approx(boxes)
        assert truth.class_ids[truth.kinds == COUNTED].tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("written", "file", "old", "new", "words"),
    [
        (as_coco, "annotations/instances_val.json", "Person", "zebra", r"no class 'zebra'.*--classes 0"),
        (as_coco, "annotations/instances_val.json", "2.png", "7.png", r"7\.png.*--annotations"),
        (as_coco, "annotations/instances_val.json", '"bbox": [0.0', '"bbox": [900', r"annotations\[0\].*far outside"),
        (as_coco, "annotations/instances_val.json", "bbox", "box", "has no 'bbox'"),
        (as_voc, "Annotations/1.xml", "</annotation>", "", r"1\.xml as PASCAL VOC"),
        (as_yolo, "valid/labels/1.txt", "\n0 ", "\n0 50 60 32 32\n0 ", r"1\.txt, line 3.*fractions"),
        (as_yolo, "valid/labels/1.txt", "\n0 ", "\n2 ", "no class 2"),
        (as_mot, "gt/gt.txt", "1,0,0.0", "1,0,about 0", "line 1.*not a number"),
        (as_mot, "gt/gt.txt", "1,7,-20", "0,7,-20", "line 9.*counted from 1"),
        (as_mot, "gt/gt.txt", "1,7,-20", "1,7,700", "line 9.*192x128"),
    ],
)
def test_bad_labels_are_named_with_their_place_and_the_mend(score, tmp_path, written, file, old, new, words):
    written(tmp_path)
    write(tmp_path / file, (tmp_path / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        score.read(tmp_path, None)


def test_mot_s_own_classes_and_flags(tmp_path):
    write_images(tmp_path / "img1")
    rows = [
        "1,1,0,0,9,9,1,1,1",
        "1,2,0,0,9,9,0,7,1",
        "1,3,0,0,9,9,0,3,1",
        "1,4,0,0,9,9,0,13,1",
        "2,1,0,0,9,9,1,-4.2,7,0",
    ]
    found = box_labels.read(write(tmp_path / "gt.txt", "\n".join(rows)), None)
    first, second = box_labels.numbered(found.labels, ["dog", "pedestrian"], (), "")
    assert (first.class_ids.tolist(), first.kinds.tolist()) == ([1] * 3, [COUNTED, IGNORED, CROWD])
    assert (second.class_ids.tolist(), second.kinds.tolist()) == ([1], [COUNTED])


def test_the_command_scores_a_video_with_its_labels_in_a_crop(bundle, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", np.array([pixels for pixels, _, _ in SCENES]))
    options = ["--annotations", as_mot(tmp_path), "--method=frozen", "--threads=1", "--json", f"--crop=0,0,{WIDTH},64"]
    done = CliRunner().invoke(main, ["eval", *map(str, [bundle, clip, *options])])
    assert done.exit_code == 0, done.output
    (condition,) = json.loads(done.stdout)["methods"][0]["conditions"]
    assert [(row["name"], row["count"], row["ap50"]) for row in condition["classes"]] == [("airplane", 4, 100)]


def test_a_shift_takes_from_a_detector_what_it_had_when_clear(bundle):
    frames = np.array([pixels for pixels, _, _ in SCENES])
    labels = [np.column_stack([boxes, ids]) for _, boxes, ids in SCENES]
    (fog,) = edge_tta.evaluate(bundle, (frames, labels), "frozen", shifts="contrast:5", threads=1)["methods"][0][
        "conditions"
    ]
    assert fog["measures"]["ap50"]["clear_score"] == 100 and fog["measures"]["ap50"]["score"] < 50
