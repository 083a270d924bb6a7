"""Train a small batch-norm U-Net on CamVid's day frames, for `camvid.py` to adapt.

    python -m benchmarks.models.camvid_net CAMVID_FOLDER weights.pt

The dusk sequence and one whole day sequence are held out.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

HEIGHT, WIDTH = 120, 160
EPOCHS = 30
MEAN, STD = (0.4, 0.4, 0.4), (0.3, 0.3, 0.3)
LABELS = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "cyclist")
VOID = len(LABELS)
DUSK, HELD_OUT_DAY = "0001TP", "Seq05VD"


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _join(coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    return torch.cat([functional.interpolate(coarse, scale_factor=2, mode="bilinear"), fine], dim=1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down1 = nn.Sequential(_block(3, 16, 2), _block(16, 16))
        self.down2 = nn.Sequential(_block(16, 32, 2), _block(32, 32))
        self.down3 = nn.Sequential(_block(32, 64, 2), _block(64, 64, dilation=2), _block(64, 64, dilation=4))
        self.up2 = _block(96, 32)
        self.up1 = _block(48, 16)
        self.classify = nn.Conv2d(16, len(LABELS), 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        half = self.down1(images)
        quarter = self.down2(half)
        features = self.up1(_join(self.up2(_join(self.down3(quarter), quarter)), half))
        return functional.interpolate(self.classify(features), scale_factor=2, mode="bilinear")


def pairs(folder: Path) -> list[tuple[Path, Path]]:
    """Images and masks, in filming order."""
    with (folder / "pairs.csv").open() as file:
        return sorted((folder / row["image"], folder / row["mask"]) for row in csv.DictReader(file))


def _read(paths: list[Path], resample: Image.Resampling) -> torch.Tensor:
    return torch.from_numpy(np.stack([Image.open(path).resize((WIDTH, HEIGHT), resample) for path in paths]))


def train(folder: Path, epochs: int, batch: int = 8) -> UNet:
    day = [pair for pair in pairs(folder) if not pair[0].name.startswith((DUSK, HELD_OUT_DAY))]
    images = _read([image for image, _ in day], Image.Resampling.BILINEAR)
    images = ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    masks = _read([mask for _, mask in day], Image.Resampling.NEAREST).long()
    weights = torch.bincount(masks.flatten())[:VOID].float() ** -0.5  # poles and people are rare
    model = UNet().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = len(day) // batch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=epochs * steps)
    for epoch in range(epochs):
        for step, chosen in enumerate(torch.randperm(len(day))[: steps * batch].view(steps, batch)):
            x, y = images[chosen], masks[chosen]
            if step % 2:
                x, y = x.flip(-1), y.flip(-1)
            logits = model(x.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(logits, y, weights, ignore_index=VOID)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.save(train(arguments.folder, arguments.epochs).state_dict(), arguments.weights)
