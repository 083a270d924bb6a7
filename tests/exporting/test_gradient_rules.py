"""Every lowering and gradient rule, against float64 autograd with batch statistics."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nets
from edge_tta.exporting.graphs import to_onnx
from edge_tta.exporting.lowering import lower
from edge_tta.models.inputs import examples, normalised
from edge_tta.models.opening import resolve
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.graph.ir import leading_to
from edge_tta_runtime.graph.verifier import verify
from edge_tta_runtime.info import spans

C = 20  # no whole number of vectors on any processor that has wide ones


class Probe(nn.Module):
    """Runs each function on a normalised map, and returns all their results, so that one trace serves many cases."""

    def __init__(self, cases):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, C, 3, padding=1), nn.BatchNorm2d(C)
        self.layers = nn.ModuleDict({name: case for name, case in cases.items() if isinstance(case, nn.Module)})
        self.functions = {name: case for name, case in cases.items() if name not in self.layers}

    def forward(self, image):
        x = self.norm(self.stem(image))
        return {
            "logits": x.mean((2, 3)),
            **{name: case(x) for name, case in [*self.layers.items(), *self.functions.items()]},
        }


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.parts)


class Token(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.gain = nn.Parameter(torch.randn(1, 1, C)), nn.Parameter(torch.randn(C))

    def forward(self, x):
        return torch.cat([self.token.expand(len(x), -1, -1), tokens(x)], 1) * self.gain


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def attention(x, qkv):
    q, k, v = qkv(tokens(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def unpooled(x, *window, **options):
    pooled, indices = F.max_pool2d(x.relu(), *window, return_indices=True, **options)  # with ties, at zero
    return F.max_unpool2d(pooled.cos() + pooled.flip(3), indices, *window, output_size=x.shape[2:])


def conv(*arguments, **options):
    return nn.Conv2d(C, *arguments, **options)


torch.manual_seed(0)
CASES = {
    "conv": conv(70, 3, padding=1),
    "conv_strided": conv(8, (5, 3), (2, 3), (2, 0)),
    "conv_pointwise_strided": conv(33, 1, 2),
    "conv_dilated": conv(16, 3, padding=3, dilation=3),
    "conv_grouped": conv(40, 3, 2, 1, groups=10),
    "conv_wide_groups": conv(48, 1, groups=2),
    "conv_deep": nn.Sequential(conv(150, 1), nn.Conv2d(150, 140, 3, padding=1)),
    "conv_depthwise": conv(C, 5, 2, 2, groups=C),
    "conv_depth_multiplier": conv(2 * C, 3, groups=C),
    "conv_mirrored": conv(8, 3, padding=1, padding_mode="reflect"),
    "conv_transposed": nn.ConvTranspose2d(C, 6, 3, 2, 1, 1),
    "conv_1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(C, 9, 5, 2, 1), nn.BatchNorm1d(9), nn.MaxPool1d(2)),
    "linear": Lambda(lambda x, layer: layer(tokens(x)), nn.Linear(C, 7)),
    "linear_flat": nn.Sequential(nn.Flatten(), nn.Linear(C * 11 * 13, 5)),
    "norm_residual": Lambda(lambda x, a, b: F.relu(b(a(x)) + x), conv(C, 1), nn.BatchNorm2d(C)),
    "norm_residual_smooth": Lambda(lambda x, a, b: F.silu(b(a(x)) + x), conv(C, 1), nn.BatchNorm2d(C)),
    "norm_smooth": nn.Sequential(conv(C, 1), nn.BatchNorm2d(C), nn.Hardswish()),
    "norm_without_affine": nn.Sequential(conv(C, 1), nn.BatchNorm2d(C, affine=False), nn.LeakyReLU(0.2)),
    "group_norm": nn.Sequential(nn.GroupNorm(4, C), nn.ReLU()),
    "instance_norm": nn.Sequential(nn.GELU(), nn.InstanceNorm2d(C, affine=True)),
    "layer_norm": Lambda(lambda x, norm: norm(tokens(x)) + tokens(x), nn.LayerNorm(C)),
    "layer_norm_of_maps": nn.LayerNorm((11, 13)),
    "attention": Lambda(attention, nn.Linear(C, 3 * 24)),
    "squeeze_excite": Lambda(lambda x, a: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), conv(C, 1)),
    "token": Token(),
    "prelu": nn.PReLU(C),
    "max_pool": nn.MaxPool2d(3, 2, 1),
    "max_pool_ceil": nn.MaxPool2d(2, 2, ceil_mode=True),
    "average_pool": nn.AvgPool2d(3, 2, 1),
    "average_pool_inside": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "max_pool_wide": nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.MaxPool2d((17, 19), 2, 3)),
    "max_unpool": lambda x: unpooled(x, 2, ceil_mode=True),
    "max_unpool_overlapping": lambda x: unpooled(x, 3, 2, 1),
    "adaptive_average_pool": nn.AdaptiveAvgPool2d((6, 7)),
    "adaptive_average_pool_up": nn.AdaptiveAvgPool2d((22, 14)),
    "adaptive_max_pool": nn.AdaptiveMaxPool2d((3, 5)),
    "reduce_max": lambda x: x.amax(1) + x.max(3)[0].amin((1, 2))[:, None, None] + x.amax((1, 2, 3), keepdim=True)[:, 0],
    "reduce_max_long": lambda x: x.flatten(1).amax(1, keepdim=True),
    "maximum": lambda x: torch.maximum(x[:, :10], x[:, 10:]) * torch.minimum(x[:, 3:4], x[:, 10:].flip(3)),
    "log_softmax": lambda x: (200 * x).log_softmax(1),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x[:, :, 1:, 1:], 2),
    "chosen": lambda x: torch.where((x > 0.3) & ~(x.flip(1) >= 1) | (x < -1), x, x * x) * (x <= 1.5),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "spelt_out_gelu": lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)),
    "spelt_out_hard_swish": lambda x: x * F.relu6(x + 3) / 6,
    "bilinear": lambda x: F.interpolate(x, (30, 17), mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "pixel_shuffle": nn.PixelShuffle(2),
    "concatenate": lambda x: torch.cat([x, x.relu()[:, 3:9], -x], 1),
    "channel_shuffle": lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).relu(),
    "split": lambda x: torch.mul(*x.chunk(2, 1)),
    "slice_and_pad": lambda x: F.pad(x[:, :, ::2, 1:], (1, 0, 0, 2, 3, 3), value=0.5),
    "roll": lambda x: x.roll((2, -3), (2, 3)),
    "gather": lambda x: x[:, :, 4].index_select(2, torch.tensor([5, 0, 5])),
    "masked": lambda x: x.masked_fill(torch.arange(13) % 3 == 0, 2.0),
    "reduce": lambda x: x.sum(1) + x.mean(3).sum((1, 2))[:, None, None] + x.norm(dim=1),
    "softmax": lambda x: x.softmax(1) + x.softmax(3),
    "arithmetic": lambda x: (1 - x) / (x * x + 2) - x**3,
    **{f.__name__: f for f in (F.relu6, F.hardsigmoid, F.silu, F.gelu, F.elu, F.mish, F.softplus)},
    **{f.__name__: f for f in (torch.tanh, torch.sigmoid, torch.erf, torch.exp, torch.abs, torch.sin, torch.cos)},
    "gelu_tanh": nn.GELU("tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "root_and_log": lambda x: (x * x + 1).sqrt().log(),
}


@pytest.fixture(scope="module")
def probe():
    module = nets.scrambled(Probe(CASES))
    traced = to_onnx(resolve(module, size=(11, 13), mean=nets.MEAN, std=nets.STD), [])
    return module, lower(traced.proto, traced.info, {each.name: each for each in traced.parameters})


def test_every_case_runs_on_our_own_ops(probe):
    verify(probe[1].graph, probe[1].arrays)
    assert not [op.attrs for op in probe[1].graph.ops if op.kind == "onnx"]


@pytest.mark.parametrize("name", ["gelu", "hard_swish"])
def test_an_activation_that_is_spelt_out_becomes_one_op(probe, name):
    graph = probe[1].graph
    last = leading_to(graph.ops, [graph.outputs[f"spelt_out_{name}"]])[3:]  # after the pixels, the stem and its norm
    assert [op.attrs.get("activation") for op in last] == [[name], None]  # and the copy to channels first


def assert_close(ours, theirs, scale=None):
    theirs = theirs.detach().numpy().ravel()
    assert np.linalg.norm(ours.ravel() - theirs) <= 1e-4 * (scale or np.linalg.norm(theirs))


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_autograd(probe, name):
    module, model = probe
    reference, batch = copy.deepcopy(module).double(), examples(model.info.inputs, 3)
    images = torch.from_numpy(normalised(model.info.inputs, batch)[0]).double()
    engine = model.open(Plan("gradients", 3, model.info.parameters, (name,)), 2)
    state = batch, engine.source_values, engine.source_statistics
    assert_close(engine.predict(*state)[name], reference(images)[name])

    recording, expected = engine.forward(*state), reference.train()(images)[name]
    assert_close(recording.outputs[name], expected)
    upstream = np.random.default_rng(0).standard_normal(expected.shape, np.float32)
    gradient = engine.backward(recording, {name: upstream})
    expected.backward(torch.from_numpy(upstream).double())
    wanted = {key: value.grad for key, value in reference.named_parameters() if value.grad is not None}
    largest = max(float(value.norm()) for value in wanted.values())
    places = spans(model.info.parameters)
    for key, value in wanted.items():  # a bias before a norm has no gradient, only rounding noise
        assert_close(gradient[places[key]], value, max(float(value.norm()), 0.02 * largest))
