import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import edge_tta
import stripes
from edge_tta import reports
from edge_tta.cli import main
from edge_tta.evaluation import shifts
from edge_tta.memory import system
from edge_tta_runtime.errors import CeilingError, InputError
from media import write_video

IMAGES, LABELS = stripes.pictures(60)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("stripes") / "stripes.etta"
    edge_tta.export(stripes.network(), path, size=stripes.SIZE, mean=stripes.MEAN, std=stripes.STD)
    return path


def true_accuracy(images):
    with torch.no_grad():
        logits = stripes.network()((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    return pytest.approx(100 * (logits.argmax(1).numpy() == LABELS).mean())


def faint(severity):
    return np.array([shifts.apply("contrast", image, severity) for image in IMAGES])


def write_folders(root, images, name=str):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (root / name(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name(label) / f"{index}.png")
    return root


def frozen_scores(model, data, **options):
    report = edge_tta.evaluate(model, data, "frozen", threads=1, **options)
    return {condition["name"]: condition["score"] for condition in report["methods"][0]["conditions"]}


def command(*arguments):
    return CliRunner().invoke(main, ["eval", "--threads", "1", *map(str, arguments)])


def test_the_command_sets_methods_beside_frozen_each_with_its_own_peak(bundle, tmp_path):
    folder, paths = write_folders(tmp_path / "set", IMAGES), [tmp_path / "eval.json", tmp_path / "eval.html"]
    options = ["--method", "auto,tent", "--set", "tent.batch_size=8", "--shift", "contrast:4", "--shift", "clean"]
    done = command(bundle, folder, *options, "--report", paths[0], "--report", paths[1])
    assert done.exit_code == 0, done.output
    frozen, auto, tent = json.loads(paths[0].read_text())["methods"]
    assert [part["score"] for part in frozen["conditions"]] == [true_accuracy(faint(4)), true_accuracy(IMAGES)]
    assert auto["conditions"][0]["gain_interval"][0] > 10
    assert (frozen["backward_share"], tent["backward_share"], tent["updates"]) == (0, 1, 15)
    assert 20 << 20 < frozen["peak_bytes"] < tent["peak_bytes"] < system.resident_bytes() / 2  # this one holds PyTorch
    assert all(word in text for word in ("tent", "contrast:4") for text in (done.stdout, paths[1].read_text()))


def test_imagenet_c_is_read_as_published(bundle, tmp_path):
    for severity in (2, 5):
        write_folders(
            tmp_path / "digital" / "contrast" / str(severity), faint(severity), lambda label: f"n{label + 7:08}"
        )
    assert frozen_scores(bundle, tmp_path) == {"contrast:5": true_accuracy(faint(5))}
    assert frozen_scores(bundle, tmp_path, severity=2) == {"contrast:2": true_accuracy(faint(2))}


def test_cifar_c_is_read_as_published(bundle, tmp_path):
    np.save(tmp_path / "contrast.npy", np.concatenate([faint(severity) for severity in range(1, 6)]))
    np.save(tmp_path / "labels.npy", np.tile(LABELS, 5).astype(np.uint8))
    assert frozen_scores(bundle, tmp_path, shifts="contrast:3") == {"contrast:3": true_accuracy(faint(3))}
    with pytest.raises(InputError, match="It holds: contrast"):
        frozen_scores(bundle, tmp_path, shifts="fog")


def test_a_clear_clip_goes_through_the_camera_and_is_scored_against_its_own_answers(bundle, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", np.repeat(IMAGES[:8], 6, axis=0))
    report = edge_tta.evaluate(bundle, clip, "norm", frames=20, threads=1)
    assert (report["labelled"], report["simulated"], report["order"]) == (False, True, "fixed")
    assert report["conditions"] == ["clean", "night:3", "fog:3", "smear:3"] and report["frames"] == 7 * 20
    clean, *shifted = report["methods"][0]["conditions"]
    assert clean["score"] is None and {own["clear_score"] for own in shifted} == {100}
    assert report["methods"][0]["score"] == pytest.approx(np.mean([own["score"] for own in shifted]))
    assert "simulated" in reports.table(report)


def test_with_no_labels_and_no_shift_only_changed_answers_are_counted(bundle):
    with edge_tta.load(bundle, "norm", batch_size=8, threads=1, compare=True) as adapter:
        changed = sum(result.class_id != result.frozen.class_id for result in adapter.stream(faint(4)))
    report = edge_tta.evaluate(bundle, faint(4), {"norm": {"batch_size": 8}}, shifts="clean", order="filmed", threads=1)
    norm = report["methods"][1]
    assert (norm["score"], norm["gain"], norm["changed_frames"]) == (None, None, changed) and changed
    assert f"norm changed {changed} of 60 answers" in reports.table(report)


def test_labelled_data_is_scored_as_it_is_with_each_class_apart(bundle):
    report = edge_tta.evaluate(bundle, (faint(4), LABELS), "frozen", threads=1)
    (condition,) = report["methods"][0]["conditions"]
    assert (report["simulated"], condition["name"], condition["score"]) == (False, "clean", true_accuracy(faint(4)))
    assert [sum(condition["confusion"][str(n)].values()) for n in range(6)] == np.bincount(LABELS).tolist()


def test_a_folder_of_a_class_that_the_model_lacks_is_refused_unless_classes_are_chosen(bundle, tmp_path):
    write_folders(tmp_path, IMAGES, lambda label: "zebra" if label == 5 else str(label))
    done = command(bundle, tmp_path, "--method=frozen")
    assert done.exit_code == 2 and "zebra" in done.output and "--classes" in done.output
    assert frozen_scores(bundle, tmp_path, classes="0,1") == {"clean": 100}


@pytest.mark.parametrize("order", ["video", "narrow", "still", "dirichlet", "gradual", "belt"])
def test_every_order_runs_on_unlabelled_arrays(bundle, order):
    report = edge_tta.evaluate(bundle, IMAGES, "frozen", shifts="snow", order=order, frames=40, laps=2, threads=1)
    assert report["frames"] == (200 if order == "belt" else 80) and report["methods"][0]["gain_interval"] == [0, 0]


class Brightest(nn.Module):
    """Segments by the brightest channel."""

    def forward(self, image):
        return image * 1


def test_masks_are_scored_by_miou(tmp_path):
    for index, image in enumerate(IMAGES[:4]):
        mask = np.where(np.arange(32)[:, None] < 4, 11, image.argmax(axis=2)).astype(np.uint8)
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        Image.fromarray(mask).save(tmp_path / f"mask{index}.png")
    (tmp_path / "pairs.csv").write_text("image,mask\n" + "".join(f"{i}.png,mask{i}.png\n" for i in range(4)))
    found = frozen_scores(
        Brightest(), tmp_path / "pairs.csv", shifts="clean,colour_cast:5", size=32, mean=(0,) * 3, std=(1,) * 3
    )
    assert found["clean"] == 100 and found["colour_cast:5"] < 50


class Listener(nn.Module):
    def forward(self, image, audio):
        return audio + 0 * image.mean()


def test_of_several_inputs_only_the_chosen_one_is_shifted(tmp_path):
    np.savez(tmp_path / "pairs.npz", image=IMAGES, audio=np.eye(6, dtype=np.float32)[LABELS], label=LABELS)
    inputs = {"image": {"size": 32, "mean": stripes.MEAN, "std": stripes.STD}, "audio": (6,)}
    options = {"shifts": "gaussian_noise:5", "inputs": inputs}
    assert frozen_scores(Listener(), tmp_path / "pairs.npz", **options) == {"gaussian_noise:5": 100}
    assert frozen_scores(Listener(), tmp_path / "pairs.npz", shifted_inputs="audio", **options)["gaussian_noise:5"] < 90


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--shift", "mist"], "no shift called 'mist'"),
        (["--shift", "fog:9"], "severity"),
        (["--method", "magic"], "no method 'magic'"),
        (["--set", "rho=1"], "suits none"),
        (["--classes", "5-2"], "ranges"),
        (["--classes", "77"], "has no class '77'"),
        (["--onset", "5"], "fixed and belt"),
        (["--report", "out.txt"], ".html or .json"),
    ],
)
def test_a_mistake_is_named_with_status_2(bundle, tmp_path, options, words):
    np.savez(tmp_path / "set.npz", frames=IMAGES, label=LABELS)
    done = command(bundle, tmp_path / "set.npz", *options)
    assert done.exit_code == 2 and words in done.output


def test_errors_cross_from_a_method_s_process_as_they_are(bundle, tmp_path):
    with pytest.raises(CeilingError, match="smallest ceiling"):
        edge_tta.evaluate(bundle, IMAGES, memory="10MiB")
    with pytest.raises(InputError, match=r"absent\.etta"):
        edge_tta.evaluate(tmp_path / "absent.etta", IMAGES)
    with pytest.raises(InputError, match="labels must be 60 class numbers"):
        edge_tta.evaluate(bundle, (IMAGES, LABELS + 3))
