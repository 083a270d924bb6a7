"""Train the U-Net of `camvid_net.py` to segment the vehicles of one fixed view, as a user would for their camera.

    python -m benchmarks.models.traffic_net highway.mp4 traffic.etta

Its labels come from background subtraction, on frames that `accuracy/fixed_view.py` does not use.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import edge_tta
from benchmarks.accuracy.footage import decoded
from benchmarks.models.camvid_net import HEIGHT, MEAN, STD, WIDTH, UNet

STEPS, BATCH = 160, 4


def main(clip, bundle):
    frames = torch.tensor(np.array(decoded(clip, (WIDTH, HEIGHT), 400, 900)[::4])).permute(0, 3, 1, 2) / 255
    gaps = (frames - frames.median(0).values).abs().amax(1, keepdim=True)
    masks = (functional.avg_pool2d(gaps, 5, 1, 2) > 0.12)[:, 0].long()
    images = (frames - MEAN[0]) / STD[0]
    torch.manual_seed(0)
    model = UNet()
    model.classify = nn.Conv2d(model.classify.in_channels, 2, 1)
    optimiser = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for chosen in torch.randint(len(images), (STEPS, BATCH)):
        optimiser.zero_grad()
        functional.cross_entropy(model(images[chosen]), masks[chosen]).backward()
        optimiser.step()
        schedule.step()
    described = {"size": (HEIGHT, WIDTH), "mean": MEAN, "std": STD, "labels": ("road", "vehicle")}
    edge_tta.export(model.eval(), bundle, precision="int8", **described)


if __name__ == "__main__":
    main(*sys.argv[1:])
