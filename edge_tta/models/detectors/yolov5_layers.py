"""What the layers of a classic YOLOv5 checkpoint compute. Class and attribute names are those that the files use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim=1)


class Conv(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        for name in ("conv", "bn", "act"):
            image = getattr(self, name)(image) if hasattr(self, name) else image
        return image


class Focus(nn.Module):
    """Up to release 5: each square of four pixels becomes one pixel, read column by column."""

    def forward(self, image: Tensor) -> Tensor:
        return self.conv(_stacked([image[:, :, line::2, column::2] for column in (0, 1) for line in (0, 1)]))


class Bottleneck(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        change = self.cv2(self.cv1(features))
        return features + change if self.add else change


class C3(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        deep, shallow = self.m(self.cv1(features)), self.cv2(features)
        return self.cv3(_stacked([deep, shallow]))


class SPP(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        narrow = self.cv1(features)
        return self.cv2(_stacked([narrow, *(pool(narrow) for pool in self.m)]))


class SPPF(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        scales = [self.cv1(features)]
        while len(scales) < 4:
            scales.append(self.m(scales[-1]))
        return self.cv2(_stacked(scales))


class Concat(nn.Module):
    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        return _stacked(parts)


class Detect(nn.Module):
    """Only holds its convolutions and anchors, as `Model` holds the layers: `yolo_module.RawHeads` runs them."""


class Segment(Detect):
    """Known so that it can be refused by name."""


class Model(nn.Module):
    pass


DWConv, DetectionModel, SegmentationModel, Proto = Conv, Model, Model, Model
