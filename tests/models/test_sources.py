"""Export as users meet it: every kind of source, and what is refused."""

import copy

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import edge_tta
import nets
from edge_tta.cli import main
from edge_tta.exporting import checks, trainable
from edge_tta.exporting.graphs import to_onnx
from edge_tta.models.inputs import examples, normalised
from edge_tta.models.opening import resolve
from edge_tta_runtime.bundle import Bundle

SHAPE = {"size": 32, "mean": nets.MEAN, "std": nets.STD}
FLAGS = ["--mean", "0.485,0.456,0.406", "--std", "0.229 0.224 0.225"]


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def assert_same_answers(path, module, tolerance=1e-3):
    with edge_tta.load(path, "frozen") as adapter, torch.no_grad():
        batch = examples(adapter.info.inputs, 2)
        expected = module.eval()(torch.from_numpy(normalised(adapter.info.inputs, batch)[0]))
        np.testing.assert_allclose(adapter(batch).logits, expected, atol=tolerance)


@pytest.fixture(scope="module")
def traced():
    return to_onnx(resolve(nets.tiny_net(), **SHAPE), [], any_batch=True)


def test_a_function_with_a_training_checkpoint_labels_and_calibration(tmp_path):
    module = nets.scrambled(nets.tiny_net(), seed=5)
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(module).state_dict()}, tmp_path / "last.pt")
    (tmp_path / "labels.txt").write_text("\n".join("abcdefghij"))
    (tmp_path / "clean").mkdir()
    for index in range(8):
        Image.effect_noise((40, 50), 10 * index + 5).save(tmp_path / "clean" / f"{index}.png")
    files = ["--weights", tmp_path / "last.pt", "--labels", tmp_path / "labels.txt", "--calibrate", tmp_path / "clean"]
    result = export("nets:tiny_net", "-o", tmp_path / "m.etta", "--size", "32", *FLAGS, *files)
    assert result.exit_code == 0, result.output
    assert_same_answers(tmp_path / "m.etta", module)
    info = Bundle(tmp_path / "m.etta").info
    assert info.labels == tuple("abcdefghij")
    assert any(key.startswith("eata/") for key in info.prepared)


def test_an_onnx_file_with_a_free_batch_axis(traced, tmp_path):
    onnx.save(traced.proto, tmp_path / "m.onnx")
    assert export(tmp_path / "m.onnx", "-o", tmp_path / "m.etta", *FLAGS).exit_code == 0
    assert_same_answers(tmp_path / "m.etta", nets.tiny_net())
    assert len(Bundle(tmp_path / "m.etta").info.affine) == 8


def test_a_pt2_file(tmp_path):
    torch.export.save(torch.export.export(nets.tiny_net(), (torch.zeros(4, 3, 32, 32),)), tmp_path / "m.pt2")
    result = export(tmp_path / "m.pt2", "-o", tmp_path / "m.etta", *FLAGS)
    assert result.exit_code == 0, result.output
    assert_same_answers(tmp_path / "m.etta", nets.tiny_net())


def test_a_library_name_brings_its_preprocessing_and_class_names(tmp_path):
    import torchvision

    module = nets.scrambled(torchvision.models.shufflenet_v2_x0_5())
    torch.save(module.state_dict(), tmp_path / "w.pt")
    edge_tta.export("torchvision:shufflenet_v2_x0_5", tmp_path / "m.etta", weights=tmp_path / "w.pt", size=64)
    assert_same_answers(tmp_path / "m.etta", module)
    info = Bundle(tmp_path / "m.etta").info
    assert (info.inputs[0].mean, info.inputs[0].crop_fraction, info.labels[1]) == (nets.MEAN, 0.875, "goldfish")


@pytest.mark.parametrize("name", ["timm:test_resnet", "timm:test_vit", "torchvision:mobilenet_v3_small"])
def test_fine_tuned_weights_bring_their_own_class_count(name, tmp_path):
    import timm
    import torchvision

    library, model = name.split(":")
    module = (timm.create_model if library == "timm" else torchvision.models.get_model)(model, num_classes=7)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    source = resolve(name, weights=tmp_path / "w.pt")
    assert source.labels is None
    assert all(torch.equal(value, module.state_dict()[key]) for key, value in source.module.state_dict().items())


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_model_that_ends_in_probabilities_gives_its_logits(last, tmp_path):
    edge_tta.export(nets.tiny_net().append(last), tmp_path / "m.etta", **SHAPE)
    assert_same_answers(tmp_path / "m.etta", nets.tiny_net())


def test_the_callers_module_is_left_as_it_was(tmp_path):
    module = nets.tiny_net().train()
    before = copy.deepcopy(module.state_dict())
    edge_tta.export(module, tmp_path / "m.etta", **SHAPE)
    assert module.training and all(each.requires_grad and each.grad is None for each in module.parameters())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert_same_answers(tmp_path / "m.etta", module)


@pytest.mark.parametrize(
    ("choice", "layers"),
    [
        ("last:2", {"4.bn2", "6"}),
        ("first:25%", {"1"}),
        ("4", {"4.bn1", "4.bn2"}),
        ("*.bn1, 6", {"4.bn1", "6"}),
        ("all:10", {"10"}),
    ],
)
def test_trainable_picks_by_depth_or_name(traced, choice, layers):
    assert {each.layer for each in trainable.select(traced.parameters, choice, ()).values()} == layers


def test_a_pattern_that_matches_nothing_is_refused(traced):
    with pytest.raises(edge_tta.InputError, match="'layer9' matches no norm layer; they run from '1' to '6'"):
        trainable.select(traced.parameters, "layer9", ())


class Cumulative(nn.Module):
    def forward(self, x):
        return x.cumsum(3)


def test_an_operator_without_a_rule_is_named_with_the_layers_that_could_still_adapt(tmp_path):
    module = nets.tiny_net()
    module[2] = Cumulative()
    with pytest.raises(edge_tta.InputError, match=r"CumSum \(node '.+'\).*--trainable 4.bn1,4.bn2,6.*wrap"):
        edge_tta.export(module, tmp_path / "m.etta", **SHAPE)
    assert not list(tmp_path.iterdir())
    edge_tta.export(module, tmp_path / "m.etta", trainable="4.bn1,4.bn2,6", **SHAPE)
    assert_same_answers(tmp_path / "m.etta", module, 0.01)


def test_an_export_that_disagrees_with_its_source_is_not_written(traced, tmp_path, monkeypatch):
    onnx.save(traced.proto, tmp_path / "m.onnx")
    run = checks._run
    monkeypatch.setattr(checks, "_run", lambda model: (lambda a, b, c: (a, b, 1.2 * c))(*run(model)))
    result = export(tmp_path / "m.onnx", "-o", tmp_path / "m.etta", *FLAGS)
    assert result.exit_code == 1 and "gradients differ" in result.output
    assert not (tmp_path / "m.etta").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18"], "cannot tell what model"),
        (["timm:no_such_net"], "timm has no model"),
        (["nets:no_such_function"], "no_such_function"),
        (["no_such_package:net"], "no_such_package"),
        (["missing.onnx"], "there is no file"),
        (["junk.onnx"], "cannot load junk.onnx"),
        (["junk.pt2"], "cannot load junk.pt2"),
        (["nets:tiny_net"], "Give --size, --mean, --std"),
        (["nets:tiny_net", "--size", "32", "--mean", "124,116,104", "--std", "58"], "Divide them by 255"),
        (["nets:tiny_net", "--size", "32", "--mean", "0.5", "--std", "0.5,0.5"], "1 or 3 channels"),
        (["nets:tiny_net", "--size", "big"], "cannot read 'big'"),
        (["nets:tiny_net", "--weights", "junk.pt2"], "junk.pt2"),
        (["nets:tiny_net", "--size", "32", *FLAGS, "--prepare", "cafa"], "--calibrate"),
        (["nets:tiny_net", "--state", "junk.pt2"], "--format onnx"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_file(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("junk.onnx", "junk.pt2"):
        (tmp_path / name).write_text("not a model")
    result = export(*arguments, "-o", "m.etta")
    assert result.exit_code == 2 and message in result.output and "Traceback" not in result.output
    assert len(list(tmp_path.iterdir())) == 2
