"""QMF's training loss, for a classifier with one head for each modality. Needs PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .published.qmf import ENERGY_SCALE


def confidence(logits: Tensor) -> Tensor:
    return logits.logsumexp(dim=1) / ENERGY_SCALE


def fuse(modalities: Sequence[Tensor]) -> Tensor:
    """The logits that the method `qmf` will answer with."""
    return torch.stack([confidence(logits)[:, None] * logits for logits in modalities]).sum(dim=0)


def ranking_loss(weights: Tensor, difficulty: Tensor) -> Tensor:
    """Penalises a sample for being trusted more than the next one, if it has been the harder of the two to learn."""
    gap = difficulty - difficulty.roll(-1)
    return functional.relu(gap.sign() * (weights - weights.roll(-1)) - gap.abs()).mean()


class QmfLoss(nn.Module):
    """Keeps each training sample's summed past loss, by modality, so it must be told which samples a batch holds."""

    def __init__(self, samples: int, modalities: int, ranking_weight: float = 0.1) -> None:
        super().__init__()
        self.ranking_weight = ranking_weight
        self.register_buffer("history", torch.zeros(modalities, samples))

    def forward(self, modalities: Sequence[Tensor], labels: Tensor, indices: Tensor) -> Tensor:
        total = functional.cross_entropy(fuse(modalities), labels)
        for logits, history in zip(modalities, self.history, strict=True):
            losses = functional.cross_entropy(logits, labels, reduction="none")
            difficulty = (history[indices] - history.min()) / (history.max() - history.min()).clamp(min=1e-12)
            total = total + losses.mean() + self.ranking_weight * ranking_loss(confidence(logits), difficulty)
            history.index_add_(0, indices, losses.detach())
        return total
