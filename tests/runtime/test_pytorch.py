"""What is particular to wrapping a module: it may be any module, and it stays the caller's."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import edge_tta
import graphs
import nets
import subjects
from edge_tta import InputError
from edge_tta_runtime.engine import Plan, Storage
from edge_tta_runtime.pytorch import TorchModel, compact
from subjects import IMAGE, distance

BATCH = subjects.frames("convolutional", 8)


def wrap(module, method="tent", **options):
    return edge_tta.wrap(module, method, inputs=(IMAGE,), batch_size=8, threads=1, **options)


class Awkward(nn.Module):
    """Views its activations, changes its input, ties weights, counts its calls and has layers that never run."""

    def __init__(self):
        super().__init__()
        self.conv, self.twin = nn.Conv2d(3, 3, 3, padding="same"), nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
        self.twin.weight = self.conv.weight
        self.norm, self.unused, self.plain = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.BatchNorm1d(768, affine=False)
        self.attention = nn.TransformerEncoderLayer(16, 2, 8, dropout=0, batch_first=True)
        self.head = nn.Linear(16, 4)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        x = nn.functional.leaky_relu(self.norm(self.conv(x.mul_(2))), 0.1)
        x = self.plain(nn.functional.hardtanh(self.twin(x), -0.5, 2).view(len(x), -1))
        return self.head(self.attention(x.view(len(x), -1, 16)).mean(1)), "something else"


def hugging_face():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    return ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=4, **sizes))


@pytest.mark.parametrize(
    "build",
    [
        Awkward,
        hugging_face,
        lambda: timm.create_model("test_efficientnet_gn", num_classes=4),
        lambda: timm.create_model("test_nfnet", num_classes=4),
        lambda: timm.create_model("test_convnext", num_classes=4, output_stride=8),
    ],
)
def test_gradients_of_any_module_match_autograd(build):
    torch.manual_seed(0)
    module = build()
    model, net = TorchModel(module, (IMAGE,)), copy.deepcopy(module).double().train()
    engine = model.open(Plan("gradients", 8, model.info.parameters), 1)
    recording = engine.forward(BATCH, engine.source_values, engine.source_statistics)
    logits = net(subjects.tensors(BATCH)[0].contiguous())
    logits = logits if isinstance(logits, torch.Tensor) else logits[0]
    (logits.square().sum() / 2).backward()
    expected = torch.cat([net.get_parameter(each.name).grad.flatten() for each in model.info.parameters])
    assert distance(engine.backward(recording, recording.outputs), expected) < 1e-4
    assert "features" in model.info.outputs


def test_the_callers_module_and_settings_are_left_as_found():
    module = Awkward().train()
    module.head.requires_grad_(False)
    before, pixels = copy.deepcopy(module), BATCH["image"].copy()
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    with edge_tta.wrap(module, "surgeon", inputs=(IMAGE,), layers="all", lr=0.1, threads=threads + 1) as adapter:
        adapter(pixels)
        assert adapter.context.updates == 1
    assert all(torch.equal(value, before.state_dict()[key]) for key, value in module.state_dict().items())
    assert all(part.training and not part._forward_pre_hooks for part in module.modules())
    assert [(p.requires_grad, p.grad) for p in module.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), random)
    assert np.array_equal(pixels, BATCH["image"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_learns_the_same_whatever_mode_the_host_is_in(mode):
    with wrap(subjects.source("convolutional")) as plain:
        plain(BATCH)
        with mode(), wrap(copy.deepcopy(subjects.source("convolutional"))) as adapter:
            adapter(BATCH)
            assert adapter.context.updates == 1 and np.array_equal(adapter.method.values, plain.method.values)


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_module_that_ends_in_a_softmax_adapts_as_one_that_does_not(last):
    module = subjects.source("convolutional")
    with wrap(module, lr=0.05) as plain, wrap(nn.Sequential(module, last), lr=0.05) as ending:
        assert all(distance(ending(BATCH).confidence, plain(BATCH).confidence) < 1e-4 for _ in range(3))
        assert "features" in ending.info.outputs


def test_a_half_precision_module_runs_in_single_precision():
    module = copy.deepcopy(subjects.source("convolutional")).half()
    with wrap(module) as half, wrap(subjects.source("convolutional")) as single:
        assert distance(half(BATCH).logits, single(BATCH).logits) < 0.02
    assert module.head.weight.dtype == torch.float16


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "cuda:x", *([] if torch.cuda.is_available() else ["cuda"])])
def test_a_device_that_is_not_there_is_an_error(device):
    with pytest.raises(InputError, match="device"):
        wrap(subjects.source("convolutional"), device=device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["tent", "surgeon"])
def test_cuda_agrees_with_the_cpu(method):
    with wrap(subjects.source("convolutional"), method) as cpu:
        with wrap(subjects.source("convolutional"), method, device="cuda") as cuda:
            assert all(distance(cuda(BATCH).logits, cpu(BATCH).logits) < 0.02 for _ in range(3))
        assert cuda.context.updates == 3


class Overwrites(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sigmoid().mul_(2).mean((2, 3))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(5, 2)), "fails on a batch of image 16x16x3"),
        (nn.Flatten(0, 2), "no row for each frame"),
        (nn.BatchNorm2d(3, track_running_stats=False), "running statistics"),
        (nn.Conv2d(3, 2, 1), "no norm layer"),
        (Overwrites(nn.BatchNorm2d(3)), "overwrites a tensor"),
    ],
)
def test_a_module_that_cannot_be_adapted_is_refused_with_the_reason(module, message):
    with pytest.raises(InputError, match=message):
        wrap(module)(BATCH)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3000), st.sampled_from([32, 8, 4, 2]), st.sampled_from([0, 0.1, 0.5, 1]))
def test_packing_with_tensor_operations_keeps_the_largest_values(size, bits, keep):
    values = torch.randn(size, generator=torch.Generator().manual_seed(size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compact, "_CHUNK", 1024)
        held = compact.Compact(values, Storage(bits, keep))
        found = held.unpack()
    kept = values.abs().topk(int(keep * size)).indices
    assert sorted(found.nonzero().flatten().tolist()) == sorted(kept.tolist())
    assert ((found - values)[kept].abs() <= (bits < 32) * 1.02 * values.abs().max() * (0.5**bits + 2**-8)).all()
    assert held.nbytes <= (len(kept) + 3 * 64) * (bits + 0.25) / 8 + (keep < 1) * (size / 8 + 3)


def test_the_threshold_of_a_large_tensor_is_estimated_closely():
    values = (torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 65)).flatten()
    assert compact.Compact(values, Storage(4, 0.25)).unpack().count_nonzero() / len(values) == pytest.approx(0.25, 0.02)


GROWTH = """
import json, numpy as np, torch, edge_tta
from torch import nn
def resident(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024
units = [part for n in range(24) for part in (nn.Conv2d(32 if n else 3, 32, 1), nn.BatchNorm2d(32), nn.ReLU())]
net = nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
frames = np.random.default_rng(0).integers(256, size=(32, 64, 64, 3), dtype=np.uint8)
image = {"size": 64, "mean": [0.5] * 3, "std": [0.5] * 3}
before = resident("VmRSS:")
with edge_tta.wrap(net, "tent", **image, batch_size=32, memory="260MiB", threads=1) as adapter:
    adapter(frames), adapter(frames)
    print(json.dumps([resident("VmHWM:") - before, adapter.context.backward_frames, adapter.plan.batch]))
"""


def test_the_process_grows_by_less_than_the_ceiling_where_plain_saving_would_not():
    output = subprocess.run([sys.executable, "-c", GROWTH], capture_output=True, text=True, check=True).stdout
    growth, backward_frames, batch = json.loads(output)
    assert growth < 260 * 2**20 < 24 * batch * 32 * 64 * 64 * 4
    assert backward_frames >= 2 * batch


@pytest.mark.parametrize(("last", "name"), [(nn.Sigmoid(), "sigmoid"), (nn.Softmax(1), "softmax"), (nn.Tanh(), None)])
def test_a_final_activation_is_named_and_taken_off_unless_it_is_kept(last, name):
    module = subjects.source("convolutional")
    model, logits = TorchModel(nn.Sequential(module, last), (IMAGE,)), module(subjects.tensors(BATCH)[0].float())

    def answer():
        engine = model.open(Plan("frozen", 1), 1)
        return engine.predict(BATCH, engine.source_values, engine.source_statistics)["logits"]

    assert model.final_activation == name
    assert distance(last(torch.from_numpy(answer())) if name else answer(), last(logits)) < 1e-5
    model.keep_final_activation()
    assert distance(answer(), last(logits)) < 1e-5


def test_frozen_batch_norms_are_batch_norms():
    from torchvision.ops import FrozenBatchNorm2d

    frozen = FrozenBatchNorm2d(4, eps=1e-3), timm.layers.FrozenBatchNormAct2d(4)
    module = nets.scrambled(nn.Sequential(nn.Conv2d(3, 4, 3), *frozen))
    model = TorchModel(module, (IMAGE,))
    assert [(each.name, each.epsilon) for each in model.info.batch_norms] == [
        ("1", np.float32(1e-3)),
        ("2", np.float32(1e-5)),
    ]
    assert [each.name for each in model.info.affine] == ["1.weight", "1.bias", "2.weight", "2.bias"]
    engine = model.open(Plan("frozen", 1), 1)
    found = engine.predict(BATCH, engine.source_values, engine.source_statistics)["logits"]
    assert distance(found, module(subjects.tensors(BATCH)[0].float())) < 1e-5
    assert tuple(module)[1:] == frozen


def test_a_plan_without_gradients_serves_its_values_and_saves_nothing():
    model = TorchModel(subjects.source("convolutional"), (IMAGE,))
    plan = Plan("statistics", 8, model.info.affine)
    engine = model.open(plan, 1)
    one, other = (engine.forward(BATCH, k * engine.source_values, engine.source_statistics) for k in (1, 2))
    assert distance(one.outputs["logits"], other.outputs["logits"]) > 0.1
    assert other.handle is None and model.cost(plan, 1)["saved"] == 0


def test_the_owner_of_an_onnx_file_is_sent_to_export(tmp_path):
    with pytest.raises(InputError, match="edge-tta export"):
        edge_tta.wrap(graphs.saved(graphs.folded(), tmp_path / "m.onnx"), **graphs.PIXELS)
