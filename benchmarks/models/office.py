"""Fine-tune a timm model on the `amazon` photographs of Office-Caltech, in the ways that users do.

    python -m benchmarks.models.office OFFICE_FOLDER OUTPUT_FOLDER [--model NAME] [--ways head,soft,all]

`head` trains a new last layer only, so its batch norms keep ImageNet's statistics. `soft` is that head with a
quarter of the confidence, as heavy weight decay leaves one. `all` goes on from `head` through every layer. Each is
exported in int8, plain and calibrated on the training images. Every fifth image is held out, and listed in
`held_out.csv`. Weights that are in the output folder already are only exported again.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

import edge_tta

SIZE, BATCH = 224, 16
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _images(files: list[Path]) -> torch.Tensor:
    pixels = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (SIZE, SIZE)) for file in files])
    return ((torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def _step(optimiser: torch.optim.Optimizer, logits: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser.zero_grad()
    functional.cross_entropy(logits, labels).backward()
    optimiser.step()


def train_head(model: nn.Module, files: list[Path], labels: torch.Tensor) -> None:
    with torch.no_grad():
        batches = (_images(files[start : start + BATCH]) for start in range(0, len(files), BATCH))
        features = torch.cat([model.forward_head(model.forward_features(x), pre_logits=True) for x in batches])
    optimiser = torch.optim.AdamW(model.get_classifier().parameters(), 2e-3, weight_decay=0.1)
    for _ in range(200):
        _step(optimiser, model.get_classifier()(features), labels)


def soften(model: nn.Module, files: list[Path], labels: torch.Tensor) -> None:
    for parameter in model.get_classifier().parameters():
        parameter.data /= 4


def train_all(model: nn.Module, files: list[Path], labels: torch.Tensor) -> None:
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-4)
    for chosen in torch.randperm(len(files)).tensor_split(len(files) // BATCH):
        _step(optimiser, model(_images([files[index] for index in chosen])), labels[chosen])
    model.eval()


def main(office: Path, folder: Path, backbone: str, ways: list[str]) -> None:
    found = sorted((office / "amazon").resolve().glob("*/*.jpg"))
    names = sorted({file.parent.name for file in found})
    files = [file for index, file in enumerate(found) if index % 5]
    labels = torch.tensor([names.index(file.parent.name) for file in files])
    shuffled = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    for table, listed in {"training.csv": shuffled, "held_out.csv": found[::5]}.items():
        with (folder / table).open("w", newline="") as stream:
            csv.writer(stream).writerows([("file", "label"), *((file, file.parent.name) for file in listed)])

    torch.manual_seed(0)
    model = timm.create_model(backbone, pretrained=True, num_classes=len(names)).eval()
    for name in ways:
        train, head = {"head": train_head, "soft": soften, "all": train_all}[name], folder / "office_head.pt"
        if name != "head":
            model.load_state_dict(torch.load(head))
        weights = folder / f"office_{name}.pt"
        if not weights.exists():
            train(model.to(memory_format=torch.channels_last), files, labels)
            torch.save(model.state_dict(), weights)
        model.load_state_dict(torch.load(weights))
        described = {"size": SIZE, "mean": MEAN, "std": STD, "labels": names, "precision": "int8"}
        for ending, calibrate in {"int8": None, "calibrated.int8": folder / "training.csv"}.items():
            edge_tta.export(model, folder / f"office_{name}.{ending}.etta", calibrate=calibrate, **described)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("office", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="mobilenetv2_100.ra_in1k")
    parser.add_argument("--ways", default="head,soft,all", help="the others need head, now or before")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    main(arguments.office, arguments.folder, arguments.model, arguments.ways.split(","))
