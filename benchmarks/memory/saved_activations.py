"""Bytes held for the backward pass, and accuracy: `surgeon` beside Tent in plain PyTorch, at one batch size.

    python -m benchmarks.memory.saved_activations resnet18.tv_in1k BUNDLE IMAGES_CSV

BUNDLE is that timm model's. PyTorch's bytes are those of the distinct storages that autograd saves, weights left out.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch

import edge_tta
from edge_tta.evaluation import shifts
from edge_tta.io import sources, tables
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Input
from edge_tta_runtime.sizes import MIB


def pytorch_tent(name: str, spec: Input, batches: np.ndarray) -> tuple[np.ndarray, int]:
    model = timm.create_model(name, pretrained=True).eval().requires_grad_(False).to(memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().requires_grad_(True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.SGD(trained, 2.5e-4 * min(1, batches.shape[1] / 32), momentum=0.9)
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    answers = []
    for batch in batches:
        images = (torch.from_numpy(batch) / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logits = model(images.permute(0, 3, 1, 2))
        optimiser.zero_grad()
        (-logits.softmax(1) * logits.log_softmax(1)).sum(1).mean().backward()
        optimiser.step()
        answers.append(logits.argmax(1).numpy())
    return np.concatenate(answers), sum(size for address, size in saved.items() if address not in weights)


def ours(bundle: Path, method: str, batches: np.ndarray, threads: int) -> tuple[np.ndarray, int]:
    options = {} if method == "frozen" else {"batch_size": batches.shape[1]}
    answers, most = [], 0
    with edge_tta.load(bundle, method, threads=threads, **options) as adapter:
        for batch in batches:
            answers.append(adapter(batch).class_id)
            most = max(most, sum(adapter.context.saved_bytes.values()))
        print(f"{method}: the plan sets {adapter.plan.parts.get('saved', 0) / MIB:.1f} MiB aside for saved activations")
    return np.concatenate(answers), most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--frames", type=int, default=1600)
    parser.add_argument("--shift", default="gaussian_noise")
    parser.add_argument("--severity", type=float, default=4)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    info = Bundle(given.bundle).info
    spec, dataset = info.inputs[0], tables.read_dataset(given.images, info.labels)
    count = min(given.frames, len(dataset.files)) // given.batch * given.batch
    images = [sources.read_image(file, spec) for file in dataset.files[:count]]
    shifted = np.stack([shifts.apply(given.shift, image, given.severity, seed) for seed, image in enumerate(images)])
    batches = shifted.reshape(-1, given.batch, *spec.shape)
    results = {method: ours(given.bundle, method, batches, given.threads) for method in ("frozen", "surgeon")}
    results["PyTorch Tent"] = pytorch_tent(given.model, spec, batches)
    for name, (answers, saved_bytes) in results.items():
        accuracy = np.mean(answers == dataset.labels[:count])
        print(f"{name:<13} accuracy {accuracy:6.1%}  saved {saved_bytes / MIB:8.1f} MiB")
    print(f"surgeon holds {results['PyTorch Tent'][1] / results['surgeon'][1]:.1f} times fewer bytes")


if __name__ == "__main__":
    main()
