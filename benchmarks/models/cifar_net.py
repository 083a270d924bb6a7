"""The CIFAR-10 ResNet-20 of He et al., laid out to take the weights of akamaster/pytorch_resnet_cifar10.

python -m benchmarks.models.cifar_net resnet20.safetensors resnet20.etta
"""

import sys

from torch import nn
from torch.nn import functional

import edge_tta

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.added = (width - inputs) // 2
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        shortcut = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added)) if self.added else x
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + shortcut).relu()


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(inputs, width), Block(width, width), Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, len(LABELS))

    def forward(self, x):
        return self.linear(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))).mean((2, 3)))


if __name__ == "__main__":
    weights, bundle = sys.argv[1:]
    edge_tta.export(ResNet20(), bundle, weights=weights, size=32, mean=MEAN, std=STD, labels=LABELS)
