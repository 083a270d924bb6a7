"""Contenders that take gradient steps: Tent and EATA on PyTorch, and rehearsal steps."""

import math
from pathlib import Path

_REHEARSED_ROWS = 512  # of a detector's output, as many as edge-tta's own loss looks at


def rate(job):
    return 1e-3 * job["batch"] / 64 if "vit" in job["model"] else 2.5e-4 * min(1, job["batch"] / 32)


def pytorch(job):
    import timm
    import torch

    torch.set_num_threads(job["threads"])
    layout = torch.channels_last if job["channels_last"] else torch.contiguous_format
    module = timm.create_model(job["model"], pretrained=True).eval().requires_grad_(False).to(memory_format=layout)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            layer.requires_grad_(True)
            layer.running_mean = layer.running_var = None
    trained = [each for each in module.parameters() if each.requires_grad]
    optimiser = torch.optim.SGD(trained, rate(job), momentum=0.9)
    forward = torch.compile(module) if job["compiled"] else module
    mean, std = (255 * torch.tensor(job[key])[:, None, None] for key in ("mean", "std"))
    limit, running = 0.4 * math.log(1000), None

    def answer(frames):
        nonlocal running
        images = ((torch.from_numpy(frames).permute(0, 3, 1, 2) - mean) / std).contiguous(memory_format=layout)
        logits = forward(images)
        losses = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        if job["method"] == "eata":
            p, kept = logits.softmax(1).detach(), losses < limit
            if running is not None:
                kept &= torch.cosine_similarity(p, running[None]) < 0.05
            if kept.any():
                running = p[kept].mean(0) if running is None else 0.9 * running + 0.1 * p[kept].mean(0)
            losses = (losses * (limit - losses.detach()).exp())[kept]
        if len(losses):
            losses.mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return logits.argmax(1).tolist()

    return answer


def _lesson(frames):
    """The whole input is picture, so no rows repeat."""
    return frames[:, :640, :640]


def our_rehearsal(job):
    """One frame, statistics fixed, the task's distillation loss, and Adam on every norm's scale and shift."""
    from edge_tta import tasks
    from edge_tta.methods.optimisers import Optimiser
    from edge_tta_runtime.bundle import Bundle
    from edge_tta_runtime.engine import Plan, Storage

    bundle = Bundle(Path(job["folder"]) / "int8.etta")
    engine = bundle.open(Plan("gradients", 1, bundle.info.affine, storage=Storage(8), bf16=True), job["threads"])
    task, name, values = tasks.of(bundle.info), bundle.info.inputs[0].name, engine.source_values
    optimiser, target = Optimiser("adam"), None

    def step(frames):
        nonlocal values, target
        recording = engine.forward({name: _lesson(frames)}, values, engine.source_statistics, 0.0)
        logits = recording.outputs["logits"][0]
        target = task.target(logits) if target is None else target
        gradient = engine.backward(recording, {"logits": task.distillation(logits, target)[1][None]})
        values = optimiser.step(values, gradient, 1e-3)
        return [0]

    return step


def pytorch_rehearsal(job):
    """The same, with a cheaper loss: the squared error of a fixed set of rows."""
    import torch

    from edge_tta.models import detectors

    torch.set_num_threads(job["threads"])
    layout = torch.channels_last if job["channels_last"] else torch.contiguous_format
    module = detectors.from_module(detectors.from_checkpoint(job["checkpoint"]), None, None).module
    module = module.eval().requires_grad_(False).to(memory_format=layout)
    norms = [layer.requires_grad_(True) for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    optimiser = torch.optim.Adam([each for layer in norms for each in layer.parameters()], 1e-3, fused=True)
    forward, target = torch.compile(module) if job["compiled"] else module, None

    def step(frames):
        nonlocal target
        image = (torch.from_numpy(_lesson(frames)).permute(0, 3, 1, 2) / 255).contiguous(memory_format=layout)
        rows = forward(image)[0, :_REHEARSED_ROWS]
        target = rows.detach().clone() if target is None else target
        (rows - target).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        return [0]

    return step
