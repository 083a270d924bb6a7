"""One contender in a process of its own. It runs a stretch of its stream each time that it is asked to.

Each builder returns a function from a batch of uint8 frames to class numbers, and imports only what it needs, so that
the process's peak is the contender's own.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np

import edge_tta
from edge_tta.memory import system


def rate(job):
    return 1e-3 * job["batch"] / 64 if "vit" in job["model"] else 2.5e-4 * min(1, job["batch"] / 32)


def normaliser(job):
    mean, std = (np.float32(job[key])[:, None, None] for key in ("mean", "std"))
    factor, term = 1 / (255 * std), -mean / std
    return lambda frames: np.ascontiguousarray(frames.transpose(0, 3, 1, 2)) * factor + term


def ours(job):
    options = {"batch_size": job["batch"]} if job["method"] in ("tent", "eata") else {}
    bundle = Path(job["folder"]) / f"{job['precision']}.etta"
    adapter = edge_tta.load(bundle, job["method"], threads=job["threads"], **options)
    return lambda frames: adapter(frames).class_id


def pytorch(job):
    import timm
    import torch

    torch.set_num_threads(job["threads"])
    layout = torch.channels_last if job["channels_last"] else torch.contiguous_format
    module = timm.create_model(job["model"], pretrained=True).eval().requires_grad_(False).to(memory_format=layout)
    for layer in module.modules() if job["method"] != "frozen" else ():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            layer.requires_grad_(True)
            layer.running_mean = layer.running_var = None
    trained = [each for each in module.parameters() if each.requires_grad]
    optimiser = torch.optim.SGD(trained, rate(job), momentum=0.9) if trained else None
    forward = torch.compile(module) if job["compiled"] else module
    mean, std = (255 * torch.tensor(job[key])[:, None, None] for key in ("mean", "std"))
    limit, running = 0.4 * math.log(1000), None

    def answer(frames):
        nonlocal running
        images = ((torch.from_numpy(frames).permute(0, 3, 1, 2) - mean) / std).contiguous(memory_format=layout)
        with torch.set_grad_enabled(optimiser is not None):
            logits = forward(images)
        losses = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        if job["method"] == "eata":
            p, kept = logits.softmax(1).detach(), losses < limit
            if running is not None:
                kept &= torch.cosine_similarity(p, running[None]) < 0.05
            if kept.any():
                running = p[kept].mean(0) if running is None else 0.9 * running + 0.1 * p[kept].mean(0)
            losses = (losses * (limit - losses.detach()).exp())[kept]
        if optimiser is not None and len(losses):
            losses.mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return logits.argmax(1).numpy()

    return answer


def onnx_runtime(job):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    # Idle threads would otherwise spin on while the decoder, or the next contender, needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(Path(job["folder"]) / f"{job['precision']}.onnx", options)
    normalise = normaliser(job)
    return lambda frames: session.run(None, {"image": normalise(frames)})[0].argmax(1)


def onnx_runtime_training(job):
    import onnxruntime
    from onnxruntime.training import api

    folder, options = Path(job["folder"]) / "training", onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options).train()
    optimiser, normalise = api.Optimizer(folder / "optimizer_model.onnx", module), normaliser(job)
    optimiser.set_learning_rate(10 * rate(job))  # its SGD has no momentum

    def answer(frames):
        _, logits = module(normalise(frames))
        optimiser.step()
        module.lazy_reset_grad()
        return logits.argmax(1)

    return answer


def batches(job):
    if job["stream"] == "video":
        from edge_tta.io.sources import open_source
        from edge_tta.io.sources.reader import Reader
        from edge_tta_runtime.info import Input

        for frame in Reader(open_source(job["file"], Input("image", (224, 224, 3)))):
            yield frame.pixels[None]
        return
    with open(job["file"], "rb") as file:
        while True:
            yield np.fromfile(file, np.uint8, job["batch"] * 224 * 224 * 3).reshape(-1, 224, 224, 3)


def main():
    job = json.loads(sys.argv[1])
    answer, stream = globals()[job["runtime"]](job), batches(job)
    for line in sys.stdin:
        found, start = [], time.perf_counter()
        while len(found) < int(line):
            found += answer(next(stream)).tolist()
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "classes": found, "peak_bytes": system.peak_bytes()}), flush=True)


if __name__ == "__main__":
    main()
