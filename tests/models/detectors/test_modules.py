"""Small detectors of each library: boxes, raw outputs and gradients against the library's own."""

import importlib
import sys
import types

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import detectors
import edge_tta
from edge_tta import InputError
from edge_tta.models.inputs import normalised
from edge_tta.models.opening import resolve
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan

PIXELS = detectors.scene(7)[0]
SIZE = PIXELS.shape[:2]


def settled(module):
    """With statistics that suit the picture: a new network's own let the signal die away."""
    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.5)
    with torch.no_grad():
        module.train()(torch.rand(2, 3, *SIZE) * torch.from_numpy(PIXELS).permute(2, 0, 1) / 128)
    return module.eval()


def as_tensor(info):
    return torch.from_numpy(normalised(info.inputs, {info.inputs[0].name: PIXELS[None]})[0])


def check_raw_heads(path, module, raw_heads):
    """`raw_heads` gives the library's own, as a table. They and their gradients must be the bundle's."""
    bundle = Bundle(path)
    engine = bundle.open(Plan("gradients", 1, bundle.info.parameters), 1)
    frames = {bundle.info.inputs[0].name: PIXELS[None]}
    recording = engine.forward(frames, engine.source_values, engine.source_statistics, 0.0)
    ours = recording.outputs["logits"].copy()
    weights = np.random.default_rng(0).standard_normal(ours.shape, np.float32)
    gradient = engine.backward(recording, {"logits": weights.copy()})
    tensors = [module.state_dict(keep_vars=True)[each.name].requires_grad_() for each in bundle.info.parameters]
    theirs = raw_heads(as_tensor(bundle.info).repeat(2, 1, 1, 1))[:1]
    slopes = torch.autograd.grad((theirs * torch.from_numpy(weights)).sum(), tensors)
    expected = torch.cat([each.ravel() for each in slopes]).numpy()
    assert np.allclose(ours, theirs.detach(), atol=1e-3)
    assert np.linalg.norm(gradient - expected) < 1e-2 * np.linalg.norm(expected)
    return bundle.info


def check_boxes(found, boxes, scores, classes):
    boxes = np.clip(np.asarray(boxes), 0, SIZE[::-1] * 2)
    seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    assert seen.sum() > 3 and np.allclose(found.scores, np.asarray(scores)[seen], atol=1e-4)
    assert np.allclose(found.boxes, boxes[seen], atol=0.01) and found.class_ids.tolist() == classes[seen].tolist()


def test_ssdlite(tmp_path):
    from torchvision.models.detection import anchor_utils, ssd, ssdlite

    class Backbone(nn.Sequential):
        out_channels = (8, 8)

        def forward(self, image):
            fine = self[0](image)
            return {"0": fine, "1": self[1](fine)}

    torch.manual_seed(0)
    block = torchvision.ops.Conv2dNormActivation
    anchors = anchor_utils.DefaultBoxGenerator([[2], [2, 3]])
    head = ssdlite.SSDLiteHead([8, 8], anchors.num_anchors_per_location(), 4, nn.BatchNorm2d)
    backbone = settled(Backbone(block(3, 8, 3, 8), block(8, 8, 3, 5)))
    model = ssd.SSD(backbone, anchors, SIZE[::-1], 4, [0.5] * 3, [0.3] * 3, head, 0.28, detections_per_img=300).eval()
    for layer in (*head.classification_head.module_list, *head.regression_head.module_list):
        nn.init.normal_(layer[1].weight, std=4)
    edge_tta.export(model, tmp_path / "ssd.etta")
    with torch.no_grad():
        (theirs,) = model([torch.from_numpy(PIXELS).permute(2, 0, 1) / 255])
    for opened in (edge_tta.load, edge_tta.wrap):
        with opened(model if opened is edge_tta.wrap else tmp_path / "ssd.etta", "frozen", threshold=0.28) as adapter:
            check_boxes(adapter(PIXELS), theirs["boxes"], theirs["scores"], theirs["labels"].numpy())
    check_raw_heads(tmp_path / "ssd.etta", model, lambda x: torch.cat([*head([*backbone(x).values()]).values()], 2))


def test_detr_with_its_frozen_norms(tmp_path):
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=9, num_labels=3, init_std=0.4, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    pixels = {"size": SIZE, "mean": (0.5,) * 3, "std": (0.25,) * 3}
    edge_tta.export(model, tmp_path / "detr.etta", **pixels)

    def raw_heads(image):
        outputs = model(image)
        return torch.cat([outputs.pred_boxes.logit(), outputs.logits], 2)

    info = check_raw_heads(tmp_path / "detr.etta", model, raw_heads)
    with torch.no_grad():
        outputs = model(as_tensor(info))
    (theirs,) = transformers.DetrImageProcessor().post_process_object_detection(outputs, 0, [SIZE])
    order = theirs["scores"].argsort(descending=True)
    for opened, given in ((edge_tta.load, [tmp_path / "detr.etta"]), (edge_tta.wrap, [model])):
        with opened(*given, "frozen", threshold=0, **(pixels if opened is edge_tta.wrap else {})) as adapter:
            check_boxes(adapter(PIXELS), *(theirs[key][order].numpy() for key in ("boxes", "scores", "labels")))
            assert len(adapter.info.batch_norms) == 3


def test_other_detectors_are_refused_by_name():
    from torchvision.models.detection import RetinaNet

    backbone = nn.Conv2d(3, 4, 1)
    backbone.out_channels = 4
    with pytest.raises(InputError, match=r"not RetinaNet.*--task package.module:Class"):
        resolve(RetinaNet(backbone, 2))


@pytest.fixture
def ultralytics_model(monkeypatch, tmp_path):
    """Builds a few layers of a generation's kinds, with two levels."""
    for name, value in {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch, "save", torch.save)  # the package puts its own in
    library = pytest.importorskip("ultralytics.nn.tasks")

    def build(block, head="Detect", extra=(), **design):
        layers = [[-1, 1, "Conv", [16, 3, 8]], [-1, 1, block, [16, True]], [-1, 1, "Conv", [16, 3, 2]]]
        design |= {"nc": 3, "scale": "n", "backbone": layers, "head": [[[1, -1], 1, head, ["nc", *extra]]]}
        torch.manual_seed(0)
        model = settled(library.DetectionModel(design, verbose=False))
        for name, layer in model.model[-1].named_modules():
            if "cv3" in name and getattr(layer, "out_channels", 0) == 3:
                nn.init.constant_(layer.bias, -1.3)
        torch.save({"model": None, "ema": model, "train_args": {"imgsz": list(SIZE)}}, tmp_path / "best.pt")
        return model, tmp_path / "best.pt"

    return build


def test_a_yolo11_checkpoint(ultralytics_model, tmp_path):
    model, path = ultralytics_model("C3k2")
    edge_tta.export(path, tmp_path / "yolo.etta")

    def raw_heads(image):
        outputs = model(image)[1]
        return torch.cat([outputs["boxes"], outputs["scores"]], 1).transpose(1, 2)

    assert check_raw_heads(tmp_path / "yolo.etta", model, raw_heads).inputs[0].shape == PIXELS.shape


@pytest.mark.parametrize("generation", ["v8", "v10", "26"])
def test_wrapped_yolos_give_their_librarys_boxes(ultralytics_model, generation):
    designs = {"v8": {}, "v10": {"head": "v10Detect"}, "26": {"end2end": True, "reg_max": 1}}
    model, path = ultralytics_model("C2f", **designs[generation])
    model.end2end = generation != "v8"
    with edge_tta.wrap(path, "frozen") as adapter, torch.no_grad():
        found, output = adapter(PIXELS), model(as_tensor(adapter.info))[0]
    if generation == "v8":
        output = importlib.import_module("ultralytics.utils.nms").non_max_suppression(
            output, 0.25, 0.45, max_time_img=1e9
        )
    rows = output[0][output[0][:, 4] > 0.25].numpy()
    check_boxes(found, rows[:, :4], rows[:, 4], rows[:, 5])


def test_a_yolo_classifier_needs_no_option(ultralytics_model, tmp_path):
    design = {"nc": 3, "backbone": [[-1, 1, "Conv", [16, 3, 8]]], "head": [[-1, 1, "Classify", ["nc"]]]}
    model = settled(sys.modules["ultralytics.nn.tasks"].ClassificationModel(design, verbose=False))
    model.names = {1: "dent", 0: "sound", 2: "crack"}
    torch.save({"model": model, "train_args": {"imgsz": list(SIZE)}}, tmp_path / "best.pt")
    with edge_tta.wrap(tmp_path / "best.pt", "frozen") as adapter, torch.no_grad():
        found, chances = adapter(PIXELS), model(torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255)[0][0]
    assert (found.label, found.confidence) == (model.names[int(chances.argmax())], pytest.approx(float(chances.max())))


def test_a_pose_checkpoint_is_refused(ultralytics_model):
    with pytest.raises(InputError, match="YOLO pose model"):
        resolve(ultralytics_model("C2f", "Pose", [[2, 3]])[1])


def save_as_classes(path, modules, make):
    """Saves what `make` builds from empty classes of those modules, which are gone again when the file is read."""

    def layer(name, **attributes):
        home = next(module for module, names in modules.items() if name in names)
        made = vars(sys.modules[home]).setdefault(name, type(name, (nn.Module,), {"__module__": home}))()
        for key, value in attributes.items():
            setattr(made, key, value)
        return made

    with pytest.MonkeyPatch.context() as patch:
        for name in (*modules, *(name.partition(".")[0] for name in modules)):
            patch.setitem(sys.modules, name, types.ModuleType(name))
        torch.save(make(layer), path)
    return path


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_classic_yolov5_checkpoint_opens_without_its_code(tmp_path):
    torch.manual_seed(0)
    first, second, last = (nn.Conv2d(*sizes).half() for sizes in ((3, 4, 8, 8), (4, 4, 1), (8, 14, 1)))
    norm = nn.BatchNorm2d(4).half()

    def make(layer):
        layers = nn.Sequential(
            layer("Conv", conv=first, bn=norm, act=nn.SiLU(), f=-1),
            layer("Bottleneck", cv1=layer("Conv", conv=second, act=nn.SiLU()), cv2=nn.Identity(), add=True, f=-1),
            layer("Concat", f=[-1, -2]),
            layer("Detect", m=nn.ModuleList([last]), f=[2], no=7, stride=[8.0], anchors=torch.ones(1, 2, 2) * 2),
        )
        extras = {"best_fitness": np.ones(1), "note": WritesAFile(tmp_path / "written"), "opt": {"imgsz": 96}}
        return {"model": layer("Model", model=layers, names=["cat", "dog"]), **extras}

    modules = {"models.common": ("Conv", "Bottleneck", "Concat"), "models.yolo": ("Detect", "Model")}
    source = resolve(save_as_classes(tmp_path / "best.pt", modules, make))
    assert not (tmp_path / "written").exists() and source.labels == ("cat", "dog")
    assert source.task_options == {"head": "anchored", "grids": [[12, 12]], "strides": [8], "anchors": [[[16, 16]] * 2]}
    image = torch.rand(1, 3, 96, 96)
    early = nn.functional.silu(norm.float().eval()(first.float()(image)))
    maps = last.float()(torch.cat([early + nn.functional.silu(second.float()(early)), early], 1))
    assert torch.allclose(source.module.eval()(image), maps.permute(0, 2, 3, 1).reshape(1, -1, 7))


@pytest.mark.parametrize(
    ("home", "message"),
    [("models.yolo", "layer 'models.yolo.Odd'.*as ONNX"), ("ultralytics.nn.tasks", "pip install ultralytics.*ONNX")],
)
def test_a_checkpoint_whose_layers_are_not_here_says_what_to_do(tmp_path, monkeypatch, home, message):
    path = save_as_classes(tmp_path / "best.pt", {home: ("Odd",)}, lambda layer: {"model": layer("Odd")})
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    with pytest.raises(InputError, match=message):
        resolve(path)
