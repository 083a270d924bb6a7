"""Each method beside its equations, written in plain float64 PyTorch, over five batches and on both engines."""

import copy
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import subjects
from edge_tta.methods.augment import augmented
from edge_tta.methods.published.dpal import first_tokens
from subjects import CLASSES, distance, tensors

BATCH, LIMIT = 16, 0.4 * math.log(CLASSES)
pytestmark = pytest.mark.parametrize("engine", subjects.ENGINES)


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def logits_of(net, batch):
    returned = net(*tensors(batch))
    return returned.get("logits", returned.get("out")) if isinstance(returned, dict) else returned


def affine(net, under=""):
    norms = [part for name, part in net.named_modules() if "Norm" in type(part).__name__ and name.startswith(under)]
    return [parameter for part in norms for parameter in part.parameters()]


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def track(name, engine, method, net, step, size=BATCH, **options):
    """`step` answers a batch and updates `net`, which the adapter must then be serving."""
    before = {key: value.detach().clone() for key, value in net.named_parameters()}
    with subjects.adapter(name, engine, method, batch_size=size, **options) as adapter:
        for seed in range(5):
            batch = subjects.frames(name, size, seed)
            assert distance(adapter(batch).logits, step(batch)) < 1e-3
        trained = [parameter.name for parameter in adapter.plan.trainable]
        moved = {key: (value - before[key]).flatten() for key, value in net.named_parameters()}
        assert {key for key in moved if moved[key].any()} <= set(trained)
        assert adapter.context.updates >= 3
        found = adapter.method.values - adapter.method.engine.source_values
        assert distance(found, torch.cat([moved[key] for key in trained])) < 5e-3
        return adapter.report()


def minimising(net, optimiser, loss):
    def step(batch):
        logits = logits_of(net, batch)
        descend(optimiser, loss(logits))
        return logits

    return step


def test_norm_is_training_mode(engine):
    batch = subjects.frames("convolutional", BATCH)
    with subjects.adapter("convolutional", engine, "norm") as adapter:
        assert distance(adapter(batch).logits, logits_of(subjects.reference("convolutional").train(), batch)) < 1e-4


@pytest.mark.parametrize("name", subjects.SUBJECTS)
@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_tent(engine, name, kind):
    net = subjects.reference(name).train()
    optimiser = torch.optim.SGD(affine(net), 0.01, 0.9) if kind == "sgd" else torch.optim.Adam(affine(net), 0.01)
    step = minimising(net, optimiser, lambda logits: entropy(logits).mean())
    track(name, engine, "tent", net, step, lr=0.01, optimizer=kind)


def test_the_example_of_a_custom_method(engine):
    method = runpy.run_path(Path(__file__).parents[2] / "examples" / "confident.py")["Confident"]
    net = subjects.reference("convolutional").train()

    def loss(logits):
        sure = logits[logits.softmax(1).amax(1) > 0.7]
        return functional.cross_entropy(sure, sure.argmax(1))

    step = minimising(net, torch.optim.SGD(affine(net), 0.01, 0.9), loss)
    track("convolutional", engine, method, net, step, lr=0.01, threshold=0.7)


# Each limit lets some samples of every batch through, and not all.
@pytest.mark.parametrize(("name", "similarity"), [("convolutional", 0.8), ("segmenter", 0.8), ("transformer", 0.9995)])
def test_eata(engine, name, similarity):
    net, running = subjects.reference(name).train(), []
    weight, fisher = 0, [0] * len(affine(net))
    if name == "convolutional":
        logits = logits_of(net, subjects.calibration()[0])
        gradients = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(1)), affine(net))
        weight, fisher = 50, [gradient**2 for gradient in gradients]
    start = [parameter.detach().clone() for parameter in affine(net)]

    def loss(logits):
        logits = logits.movedim(1, -1).reshape(-1, CLASSES)
        logits = logits[entropy(logits) < LIMIT]
        if running:
            logits = logits[functional.cosine_similarity(logits.softmax(1), running[-1][None]) < similarity]
        mean = logits.softmax(1).mean(0).detach()
        running.append(0.9 * running[-1] + 0.1 * mean if running else mean)
        pull = sum((f * (now - then) ** 2).sum() for f, now, then in zip(fisher, affine(net), start, strict=True))
        return ((LIMIT - entropy(logits)).exp().detach() * entropy(logits)).mean() + weight * pull

    step = minimising(net, torch.optim.SGD(affine(net), 0.005, 0.9), loss)
    track(name, engine, "eata", net, step, lr=0.005, similarity=similarity, fisher_weight=weight)


def sharpness_aware(net, batch, parameters, optimiser, reliable):
    """SAR's second half, from gradients that are already in place."""
    length = torch.cat([parameter.grad.flatten() for parameter in parameters]).norm()
    saved = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.data + 0.05 * parameter.grad / length
    logits = logits_of(net, batch)
    net.zero_grad()
    entropy(logits)[reliable & (entropy(logits) < LIMIT)].mean().backward()
    for parameter, data in zip(parameters, saved, strict=True):
        parameter.data = data
    optimiser.step()
    net.zero_grad()
    return logits


def test_sar(engine):
    net = subjects.reference("convolutional").train()
    parameters = affine(net, ("stem", "branch"))
    optimiser = torch.optim.SGD(parameters, 0.02, 0.9)

    def step(batch):
        logits = logits_of(net, batch)
        reliable = entropy(logits) < LIMIT
        entropy(logits)[reliable].mean().backward()
        sharpness_aware(net, batch, parameters, optimiser, reliable)
        return logits

    track("convolutional", engine, "sar", net, step, lr=0.02)


@pytest.mark.parametrize("predictor", [False, True])
def test_dpal(engine, predictor):
    net, tokens = subjects.reference("transformer"), first_tokens(subjects.model("transformer", engine).info)
    assert np.abs(list(tokens.values())).max() == pytest.approx(math.sqrt(6 / (3 * 8 * 8 + 16)), rel=0.05)
    update = [block.shift_token for block in net.blocks] + affine(net, ("blocks.0", "blocks.1", "blocks.2"))
    lifts = [value for key, value in net.named_parameters() if (".lift_" if predictor else ".lift_offset") in key]
    optimiser, lift_optimiser = (torch.optim.SGD(group, 0.01, 0.9) for group in (update, lifts))

    def step(batch):
        while tokens:
            name, token = tokens.popitem()
            net.get_parameter(name).data = torch.tensor(token).double()
        outputs = net(*tensors(batch))
        reliable, shifts = entropy(outputs["logits"]) < LIMIT, outputs["shifts"]
        loss = entropy(outputs["logits"])[reliable].mean()
        if predictor and shifts.any():
            loss -= reliable.double().mean() * functional.cosine_similarity(shifts[None], shifts[:, None], 3).mean()
        descend(lift_optimiser, loss)
        return sharpness_aware(net, batch, update, optimiser, reliable)

    track("transformer", engine, "dpal", net, step, lr=0.01, predictor=predictor, reset_below=0)


@pytest.mark.parametrize("layers", ["norm", "all"])
def test_surgeon_with_selection_and_consistency(engine, layers):
    net, rng = subjects.reference("convolutional").train(), np.random.default_rng(0)
    optimiser = torch.optim.Adam(affine(net) if layers == "norm" else net.parameters(), 1e-3)

    def step(batch):
        rng.choice(BATCH, 2, replace=False)  # the probe's draw
        logits, other = (
            logits_of(net, batch),
            logits_of(net, augmented(batch, subjects.model("convolutional").info, rng)),
        )
        reliable = entropy(logits)[entropy(logits) < LIMIT]
        consistency = -(logits.softmax(1) * other.log_softmax(1)).sum(1).mean()
        descend(optimiser, ((LIMIT - reliable).exp().detach() * reliable).mean() + 0.01 * CLASSES * consistency)
        return logits

    options = {"selection": True, "consistency": True, "bits": 32, "keep": 1, "layers": layers}
    track("convolutional", engine, "surgeon", net, step, lr=1e-3, **options)


class PrunedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale, keep):
        std = (x.var((0, 2, 3), unbiased=False, keepdim=True) + 1e-5).sqrt()
        u = (x - x.mean((0, 2, 3), keepdim=True)) / std
        least = u.abs().flatten().topk(int(keep * u.numel())).values[-1]
        context.saved = u * (u.abs() >= least), scale / std
        return u * scale

    @staticmethod
    def backward(context, g):
        u, gain = context.saved
        dx = gain * (g - g.mean((0, 2, 3), keepdim=True) - u * (g * u).mean((0, 2, 3), keepdim=True))
        return dx, (g * u).sum((0, 2, 3), keepdim=True)[0], None


def test_surgeon_prunes_each_layer_by_its_importance(engine):
    net, rng = subjects.reference("convolutional").train(), np.random.default_rng(0)
    norms = [part for part in net.modules() if isinstance(part, nn.BatchNorm2d)]
    sizes = torch.tensor([8 * 256, 16 * 64, 8 * 64, 12 * 16.0])
    total = sizes.sum() + 3 * 256 + 8 * 64 + 16 * 64 + 8 * 64 + 12
    keep = dict.fromkeys(norms, 1.0)
    for norm in norms:
        norm.forward = lambda x, n=norm: PrunedNorm.apply(x, n.weight[:, None, None], keep[n]) + n.bias[:, None, None]
    learn = minimising(net, torch.optim.SGD(affine(net), 0.01, 0.9), lambda logits: entropy(logits).mean())

    def step(batch):
        keep.update(dict.fromkeys(norms, 1.0))
        loss = entropy(logits_of(net, {"image": batch["image"][rng.choice(8, 2, replace=False)]})).mean()
        gradients = torch.autograd.grad(loss, [norm.weight for norm in norms])
        importance = torch.stack([gradient.square().mean().sqrt() for gradient in gradients]) * (total / sizes).log()
        keep.update(zip(norms, (importance / importance.max()).tolist(), strict=True))
        return learn(batch)

    options = {"bits": 32, "keep": 1, "ratios": "paper", "optimizer": "sgd", "lr": 0.01}
    report = track("convolutional", engine, "surgeon", net, step, size=8, **options)
    assert max(layer["pruning_ratio"] for layer in report["layers"]) == pytest.approx(1 - min(keep.values()), abs=0.01)


def robust(net, share):
    """Makes batch norms blend, and remember, the batch's statistics while `net.training`."""

    def forward(norm, x):
        mean, var = norm.running_mean, norm.running_var
        if norm.training:
            mean, var = mean.lerp(x.mean((0, 2, 3)), share), var.lerp(x.var((0, 2, 3), unbiased=False), share)
            norm.running_mean, norm.running_var = mean.detach(), var.detach()
        return (((x.movedim(1, -1) - mean) / (var + 1e-5).sqrt()) * norm.weight + norm.bias).movedim(-1, 1)

    for part in net.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.forward = lambda x, norm=part: forward(norm, x)
    return net


def test_rotta(engine):
    teacher, student = (robust(subjects.reference("convolutional"), 0.3) for _ in range(2))
    optimiser, rng, bank = torch.optim.Adam(affine(student), 0.01), np.random.default_rng(0), []

    def badness(item):
        return 1 / (1 + math.exp(-item["age"] / BATCH)) + item["entropy"] / math.log(CLASSES)

    def offer(new):
        counts = [sum(item["label"] == label for item in bank) for label in range(CLASSES)]
        under_quota = counts[new["label"]] < BATCH / CLASSES
        if under_quota and len(bank) < BATCH:
            return bank.append(new)
        rivals = [label for label in range(CLASSES) if counts[label] == max(counts)] if under_quota else [new["label"]]
        worst = max(
            (slot for slot in range(len(bank)) if bank[slot]["label"] in rivals), key=lambda i: badness(bank[i])
        )
        bank[worst] = new if badness(bank[worst]) > badness(new) else bank[worst]

    def step(batch):
        logits = logits_of(teacher.eval(), batch).detach()
        for image, label, uncertainty in zip(batch["image"], logits.argmax(1), entropy(logits), strict=True):
            offer({"image": image, "label": int(label), "entropy": float(uncertainty), "age": 0})
            for item in bank:
                item["age"] += 1
        held = {"image": np.stack([item["image"] for item in bank])}
        target = logits_of(teacher.train(), held).softmax(1).detach()
        answers = logits_of(student.train(), augmented(held, subjects.model("convolutional").info, rng))
        timeliness = torch.tensor([-item["age"] / BATCH for item in bank]).sigmoid()
        descend(optimiser, (timeliness * functional.cross_entropy(answers, target, reduction="none")).mean())
        for slow, fast in zip(affine(teacher), affine(student), strict=True):
            slow.data.lerp_(fast.data, 0.2)
        return logits

    track("convolutional", engine, "rotta", teacher, step, lr=0.01, share=0.3, teacher_rate=0.2)


@pytest.mark.parametrize("form", ["class", "pooled", "diagonal"])
def test_cafa(engine, form):
    net, (clean, labels) = subjects.reference("convolutional"), subjects.calibration()
    features = net.encode(*tensors(clean)).detach()
    means = torch.stack([features[labels == label].mean(0) for label in range(CLASSES)])
    covariances = torch.stack([features[labels == label].T.cov(correction=0) for label in range(CLASSES)])
    pooled = (features - means[labels]).T.cov(correction=0)[None]
    covariances = {"class": covariances, "pooled": pooled, "diagonal": covariances * torch.eye(12)}
    variances = covariances[form].diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    precisions = (0.9 * covariances[form] + 0.1 * variances * torch.eye(12)).inverse().expand(CLASSES, 12, 12)
    optimiser = torch.optim.Adam(affine(net.train()), 0.01)

    def step(batch):
        features = net.encode(*tensors(batch))
        logits, gaps = net.head(features), features[:, None] - means
        distances = torch.einsum("bci,cij,bcj->bc", gaps, precisions, gaps)
        descend(optimiser, (distances[range(BATCH), logits.argmax(1)] / distances.sum(1)).log().mean())
        return logits

    track("convolutional", engine, "cafa", net, step, lr=0.01, covariance=form)


def test_swr_nsp(engine):
    net, rng = subjects.reference("convolutional").train(), np.random.default_rng(0)
    info = subjects.model("convolutional", engine).info
    held = {key[8:]: torch.tensor(value).double() for key, value in info.prepared.items() if key.startswith("swr-nsp/")}
    optimiser, previous = torch.optim.Adam(net.parameters(), 1e-3), copy.deepcopy(net.state_dict())

    def nearest(features):
        projected = (features @ held["first"] + held["first_bias"]).relu() @ held["second"] + held["second_bias"]
        return functional.cosine_similarity(projected[:, None], held["prototypes"], dim=2) / 0.1

    def information(logits, certainty):
        return certainty * entropy(logits).mean() - 0.25 * entropy(logits.softmax(1).mean(0)[None].log())[0]

    def step(batch):
        features, other = net.encode(*tensors(batch)), net.encode(*tensors(augmented(batch, info, rng, 0.2)))
        logits = net.head(features)
        loss = information(logits, 0.2) + information(nearest(features), 0.8)
        loss += 0.1 * functional.cross_entropy(nearest(other), nearest(features).softmax(1).detach())
        for key, value in net.named_parameters():
            loss += 250 * held[f"penalty/{key}"][0] * (value - previous[key]).square().sum()
        previous.update(copy.deepcopy(net.state_dict()))
        descend(optimiser, loss)
        return logits

    track("convolutional", engine, "swr-nsp", net, step, lr=1e-3)


@pytest.mark.parametrize("axis", ["tokens", "elements"])
def test_2ltta(engine, axis):
    net = subjects.reference("two")
    attention = [net.image_encoder.attn.proj.weight, net.fusion.attn.qkv.weight, net.fusion.attn.proj.weight]
    optimiser = torch.optim.Adam(affine(net) + attention, 0.01)

    def step(batch):
        outputs = net(*tensors(batch))
        encoded, mean = outputs["image_features"], outputs["logits"].softmax(1).mean(0)
        limit, spread = (
            (LIMIT, entropy(encoded)) if axis == "tokens" else (0.4 * math.log(32), entropy(encoded.flatten(1)))
        )
        descend(optimiser, ((limit - spread).exp().detach() * spread).mean() + 0.5 * (mean * mean.log()).sum())
        return logits_of(net, batch)

    track("two", engine, "2ltta", net, step, lr=0.01, corrupted="image", axis=axis)


def test_qmf_fuses_the_modalities_that_are_there(engine):
    batch = subjects.frames("two", 3)
    outputs = subjects.reference("two")(*tensors(batch))
    votes = {name: outputs[f"{name}_logits"].logsumexp(1, True) / 10 * outputs[f"{name}_logits"] for name in batch}
    with subjects.adapter("two", engine, "qmf") as adapter:
        assert distance(adapter(batch).logits, votes["image"] + votes["audio"]) < 1e-4
        for name in batch:
            assert distance(adapter({name: batch[name]}).logits, votes[name]) < 1e-4


def test_roid(engine):
    net, rng = subjects.reference("convolutional").train(), np.random.default_rng(0)
    info, running = subjects.model("convolutional").info, [torch.full((CLASSES,), 1 / CLASSES).double()]
    optimiser, start = torch.optim.SGD(affine(net), 0.002, 0.9), [each.detach().clone() for each in affine(net)]

    def unit(values):
        return ((values - values.min()) / (values.max() - values.min())).detach()

    def step(batch):
        logits = logits_of(net, batch)
        p = logits.softmax(1)
        diversity = unit(1 - functional.cosine_similarity(p, running[-1][None]))
        kept = diversity >= diversity.mean()
        weights = (3 * diversity * unit(-entropy(logits))).exp()[kept]
        running.append(0.9 * running[-1] + 0.1 * p.mean(0).detach())
        capped = p[kept].clamp(max=0.99)
        ratio = -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)
        other = logits_of(net, augmented({"image": batch["image"][kept.numpy()]}, info, rng))
        both = -(p[kept] * other.log_softmax(1) + other.softmax(1) * logits[kept].log_softmax(1)).sum(1) / 2
        descend(optimiser, (weights * (ratio + both)).sum() / BATCH)
        for now, then in zip(affine(net), start, strict=True):
            now.data = 0.99 * now.data + 0.01 * then
        smoothing = max(1 / BATCH, 1 / CLASSES) / p.mean(0).max()
        return logits * CLASSES * (p.mean(0) + smoothing) / (1 + smoothing * CLASSES)

    track("convolutional", engine, "roid", net, step, lr=0.002)
